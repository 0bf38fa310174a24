"""Builds a `Dataset` from a dataset file."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rslossbench._utils.text import fold_name
from rslossbench._utils.toml import read_toml
from rslossbench.data.background import find_background_candidates
from rslossbench.data.dataset_file.rasters import SceneFinder, format_no_match
from rslossbench.data.dataset_file.schema import ANY_MODALITY, PLACEHOLDER, DatasetConfig, SourceConfig
from rslossbench.data.dataset_file.vectors import build_vectors
from rslossbench.data.io.discovery import find_files
from rslossbench.data.io.images import Reading
from rslossbench.data.io.vector.vector_formats import has_vector_suffix
from rslossbench.data.layers import stack_layers
from rslossbench.data.spec import BACKGROUND, IGNORE, PIXEL_RECIPE, Dataset, Scene, Source
from rslossbench.data.splits.pixels import SingleSceneSplitter
from rslossbench.errors import UserError, make_unknown_name_error, prefix_errors

type DatasetOpener = Callable[[str, Mapping[str, Any]], Dataset]

_DEFAULT_MODALITY = "image"
_READING_KEYS = ("bands", "nodata", "alpha", "scale", "offset", "orientation")


def load_dataset_file(path: Path, open_named_dataset: DatasetOpener) -> Dataset:
    """Parse a dataset file, and find and pair the files that it refers to.

    Args:
        path: The TOML file. Relative paths in it start from its directory.
        open_named_dataset: A function that returns a registered dataset, given its name and options.

    Returns:
        The dataset. No pixels have been read.

    Raises:
        UserError: If the file is invalid or refers to missing files. The message starts with `path`.
    """
    with prefix_errors(str(path)):
        return _DatasetBuilder(read_toml(path, DatasetConfig), path.parent, open_named_dataset).build_dataset()


class _DatasetBuilder:
    def __init__(self, config: DatasetConfig, base_directory: Path, open_named_dataset: DatasetOpener) -> None:
        self._config = config
        self._base_directory = base_directory
        self._open_named_dataset = open_named_dataset
        self._classes = [name.lower() if name.lower() in (BACKGROUND, IGNORE) else name for name in config.classes]
        self._classes_by_folded_name = {fold_name(name): name for name in (*self._classes, IGNORE)}
        self._background_class = self._resolve_background_class()
        self._default_label = self._background_class if self._background_class in self._classes else IGNORE
        self._scene_finder = SceneFinder(base_directory)

    def build_dataset(self) -> Dataset:
        names = [
            config.name or config.dataset or f"source {index + 1}" for index, config in enumerate(self._config.source)
        ]
        _validate_unique_names("source name", names)
        _validate_unique_names("class", map(fold_name, self._classes))
        configured_sources: list[tuple[SourceConfig, Source]] = []
        named_datasets = []
        for name, config in zip(names, self._config.source, strict=True):
            with prefix_errors(f"in the source {name!r}"):
                if config.dataset:
                    named_datasets.append(self._open_named_dataset(config.dataset, config.options))
                    sources = self._build_named_sources(name, config, named_datasets[-1])
                else:
                    sources = [self._build_file_source(name, config)]
                configured_sources += [(config, _apply_read_options(source, config)) for source in sources]
        dataset = Dataset(
            self._classes,
            _assign_modality_names(configured_sources),
            synthetic=self._config.synthetic or any(dataset.synthetic for dataset in named_datasets),
            resolution_m=None if self._config.resolution_m == "native" else self._config.resolution_m,
            keeps_native_resolution=self._config.resolution_m == "native",
            check_values=self._config.check_values,
            split_seed=self._config.split_seed,
            isolated_pixels=any(dataset.isolated_pixels for dataset in named_datasets),
            background_class=self._background_class,
        )
        if candidates := find_background_candidates(dataset):
            raise UserError(
                f"No class is named {BACKGROUND!r}, and it is ambiguous whether {candidates[0]!r} stands for "
                "everything that a source does not label. Above the first source, name the class that does, as in "
                f"background = {candidates[0]!r}, or add background = false if no class does."
            )
        if SingleSceneSplitter(dataset).suits_pixel_classifiers:
            # Uniformly sampled pixels are mostly background, which a short training then predicts everywhere.
            recipe = PIXEL_RECIPE if dataset.background is None else replace(PIXEL_RECIPE, sampling="balanced")
            return replace(dataset, recipe=recipe)
        return dataset

    def _resolve_background_class(self) -> str | None:
        name = self._config.background
        if not name:
            return BACKGROUND if name is None else None
        if (class_name := self._classes_by_folded_name.get(fold_name(name), IGNORE)) == IGNORE:
            hint = "Write background = false if there is no background class."
            raise make_unknown_name_error("class in background,", name, self._classes, hint)
        return class_name

    def _resolve_label(self, names: Sequence[str]) -> list[str]:
        """Validate the class names of a label, and return them in the letter case of `classes`."""
        if PLACEHOLDER in names:
            raise UserError(f"Replace each {PLACEHOLDER!r} with 'ignore' or with a class that is listed in classes.")
        if unknown_names := [name for name in names if fold_name(name) not in self._classes_by_folded_name]:
            valid_names = [*self._classes, IGNORE]
            raise make_unknown_name_error("class", unknown_names[0], valid_names, "List every class in classes.")
        label = [self._classes_by_folded_name[fold_name(name)] for name in names]
        if IGNORE in label and len(set(label)) > 1:
            raise UserError(f"The label {list(names)} mixes 'ignore' with classes. Use either 'ignore' or classes.")
        return label

    def _build_file_source(self, name: str, config: SourceConfig) -> Source:
        labels = {key: self._resolve_label(label) for key, label in config.labels.items()}
        excluded_paths = {file.path for pattern in config.exclude for file in find_files(pattern, self._base_directory)}
        find_paths = partial(self._find_vector_paths, excluded_paths)
        shapes = [build_vectors(vectors_config, find_paths, self._resolve_label) for vectors_config in config.vectors]
        scenes = [replace(scene, shapes=shapes) for scene in self._scene_finder.find_scenes(config, excluded_paths)]
        source = Source(name, config.split, scenes, labels or {"0": [self._default_label]}, config.weight)
        source.mask_decoder  # noqa: B018 (validates the keys now, so that an error names the dataset file)
        return stack_layers(source, self._background_class)

    def _find_vector_paths(self, excluded_paths: set[Path], key: str, pattern: str) -> list[Path]:
        files = find_files(pattern, self._base_directory, has_vector_suffix)
        if not (paths := [file.path for file in files if file.path not in excluded_paths]):
            raise UserError(format_no_match(key, pattern, self._base_directory))
        return paths

    def _map_classes(self, config: SourceConfig, dataset: Dataset) -> dict[str, list[str]]:
        """Return the label, in terms of this file's classes, for each class of a named dataset."""
        overrides = {fold_name(key): self._resolve_label(label) for key, label in config.labels.items()}
        if unknown_names := sorted(overrides.keys() - set(map(fold_name, dataset.classes))):
            raise make_unknown_name_error(f"class of {config.dataset},", unknown_names[0], dataset.classes)
        labels = {}
        for class_name in dataset.classes:
            is_listed = fold_name(class_name) in self._classes_by_folded_name
            candidates = [class_name] if is_listed else dataset.spans.get(class_name, [class_name])
            label = [self._classes_by_folded_name.get(fold_name(name), self._default_label) for name in candidates]
            label = overrides.get(fold_name(class_name), label)
            labels[class_name] = [IGNORE] if IGNORE in label else label
        if set().union(*labels.values()) <= {self._default_label, IGNORE}:
            raise UserError(
                f"None of the classes of {config.dataset} ({', '.join(dataset.classes)}) is listed in classes. "
                f"Map them, as in labels = {{ {dataset.classes[-1]} = {self._classes[-1]!r} }}."
            )
        return labels

    def _build_named_sources(self, name: str, config: SourceConfig, dataset: Dataset) -> list[Source]:
        labels = self._map_classes(config, dataset)

        def rename_classes(classes: Iterable[str]) -> set[str]:
            label = {target_name for class_name in classes for target_name in labels[class_name]}
            return {IGNORE} if IGNORE in label else label

        sources = [source for source in dataset.sources if not config.only or (source.split or "train") in config.only]
        if not sources:
            raise UserError(f"{config.dataset} has no predefined {' or '.join(config.only)} split.")
        train_weight = sum(source.weight for source in sources if (config.split or source.split) in ("train", None))
        return [
            replace(
                source,
                name=name if len(sources) == 1 else f"{name}/{source.name}",
                split=config.split or source.split,
                weight=config.weight * source.weight / (train_weight or 1),
                renamed=source.remap_classes(rename_classes),
            )
            for source in sources
        ]


def _validate_unique_names(description: str, names: Iterable[str]) -> None:
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"The {description} {duplicates[0]!r} is used twice. Names must be unique.")


def _apply_read_options(source: Source, config: SourceConfig) -> Source:
    """Return `source` with the `Reading` options and the `pixel_size_m` of `config`."""
    modalities = source.scenes[0].images.keys() - {ANY_MODALITY}
    tables = {key: getattr(config, key) for key in _READING_KEYS}
    for key, table in tables.items():
        if unknown_names := sorted(table.keys() - {ANY_MODALITY, *modalities}):
            raise make_unknown_name_error(f"modality in {key},", unknown_names[0], modalities)

    def get_reading(scene: Scene, modality: str) -> Reading:
        values = {key: table.get(modality, table.get(ANY_MODALITY)) for key, table in tables.items()}
        # A non-finite value is always nodata, and could not be stored in the run's JSON files.
        if not math.isfinite(values["nodata"] or 0):
            del values["nodata"]
        overrides = {key: value for key, value in values.items() if value is not None}
        return replace(scene.readings.get(modality, Reading()), **overrides)

    scenes = [
        replace(
            scene,
            readings={modality: get_reading(scene, modality) for modality in scene.images},
            pixel_size_m=config.pixel_size_m or scene.pixel_size_m,
        )
        for scene in source.scenes
    ]
    return replace(source, scenes=scenes)


def _assign_modality_names(configured_sources: Sequence[tuple[SourceConfig, Source]]) -> list[Source]:
    """Give each unnamed modality the name that the other sources use, or a default if they use none or several.

    The only modality of a named dataset also counts as unnamed if `bands` is set, because its name no longer applies.
    """

    def is_unnamed(config: SourceConfig, source: Source) -> bool:
        modalities = list(source.scenes[0].images)
        return modalities == [ANY_MODALITY] or (len(modalities) == 1 and bool(config.dataset and config.bands))

    named_sources = [source for config, source in configured_sources if not is_unnamed(config, source)]
    names = {modality for source in named_sources for modality in source.scenes[0].images}
    common_name = names.pop() if len(names) == 1 else _DEFAULT_MODALITY

    def rename_modality(scene: Scene) -> Scene:
        [image], [reading] = scene.images.values(), scene.readings.values()
        return replace(scene, images={common_name: image}, readings={common_name: reading})

    return [
        replace(source, scenes=list(map(rename_modality, source.scenes))) if is_unnamed(config, source) else source
        for config, source in configured_sources
    ]
