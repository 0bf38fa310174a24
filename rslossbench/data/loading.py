"""Decodes and validates the scenes of a dataset, one split at a time."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

from rslossbench.data import cache
from rslossbench.data.decoding import SceneDecoder, create_image_readers
from rslossbench.data.harmonization import harmonize_readers
from rslossbench.data.io.gdal import ignore_georeference_warnings
from rslossbench.data.io.grid import Grid
from rslossbench.data.io.images import ImageReader
from rslossbench.data.io.vector.shapes import Shapes
from rslossbench.data.normalization import DecodedScenes, RangeNormalizer
from rslossbench.data.resolution import validate_pixel_sizes
from rslossbench.data.scenes import LabelledScene, LabelledSource, TrainingData
from rslossbench.data.spec import Dataset, Source, Split
from rslossbench.data.splits.leakage import LeakageFilter
from rslossbench.errors import UserError

_MAX_THREADS = 8
_MAX_SMALL_SCENE_UPDATES = 100  # an update takes a tenth of the time to decode a small scene
_MIN_PIXELS_FOR_THREADS = 2**16  # on smaller scenes, threads only contend for the GIL

ProgressCallback = Callable[[str, int, int], None]
"""Receives the stage name, the number of completed items and the total number of items."""


class NoLabelsError(UserError):
    """A source has no labelled pixel in one of its splits."""


@dataclass(eq=False)
class LoadedDataset:
    """A dataset restricted to some modalities. Each split is decoded on first access.

    Attributes:
        dataset: The dataset. A source without a split appears only in `decoders`.
        modalities: The modalities to decode, in band order.
        shared_cache: A cache shared with other instances. None creates a private cache.
        on_progress: Called as scenes are decoded.
    """

    dataset: Dataset
    modalities: Sequence[str]
    shared_cache: cache.ArrayCache | None = None
    on_progress: ProgressCallback = lambda stage, completed, total: None

    def __post_init__(self) -> None:
        self._decoded_scenes: dict[Split, DecodedScenes] = {}
        self._normalized_scenes: dict[Split, DecodedScenes] = {}
        self._labelled_sources: dict[Split, list[LabelledSource]] = {}
        self._shape_warnings: list[str] = []
        self._reader_warnings: list[str] = []

    @cached_property
    def decoders(self) -> list[SceneDecoder]:
        """A decoder for each scene of each source. The first access validates the files' metadata."""
        scenes = [(source, scene) for source in self.dataset.sources for scene in source.scenes]
        scene_readers = [create_image_readers(self.dataset, scene, self.modalities) for _, scene in scenes]
        scene_readers, self._reader_warnings = harmonize_readers(self.dataset, scene_readers)
        _validate_band_counts(scene_readers)
        self._shape_warnings = _prepare_shapes(self.dataset)
        on_disk = _estimate_decoded_bytes(scene_readers) > cache.MAX_IN_MEMORY_BYTES
        array_cache = self.shared_cache or cache.ArrayCache()
        return [
            SceneDecoder(source, scene, readers, array_cache, on_disk)
            for (source, scene), readers in zip(scenes, scene_readers, strict=True)
        ]

    @cached_property
    def normalizer(self) -> RangeNormalizer:
        """The normalizer, fitted to the training split."""
        if not self.dataset.get_sources("train"):
            raise UserError("The dataset has no source to train on. Omit a source's split, or set it to 'train'.")
        validate_pixel_sizes(self.dataset)  # not in `decoders`, since `evaluate` accepts any pixel sizes
        return RangeNormalizer(self.get_decoded_scenes("train"), self.modalities, self.dataset.check_values)

    @cached_property
    def training_data(self) -> TrainingData:
        """The training and validation splits."""
        train, val = self.get_labelled_sources("train"), self.get_labelled_sources("val")
        return TrainingData(self.dataset.classes, self.dataset.background, train, val)

    @property
    def warnings(self) -> list[str]:
        """The warnings about the splits that have been decoded so far."""
        return [
            *self.iter_missing_class_warnings(),
            *self._leakage_filter.warnings,
            *(self.normalizer.warnings if self._normalized_scenes else []),
            *self._shape_warnings,
            *self._reader_warnings,
        ]

    def decode_scenes(self, decoders: Sequence[SceneDecoder], stage: str) -> list[LabelledScene]:
        """Decode scenes in parallel, without leakage filtering, and report the progress under the name `stage`."""
        scenes = []
        use_threads = any(math.prod(decoder.grid_pair.grid.shape) >= _MIN_PIXELS_FOR_THREADS for decoder in decoders)
        update_interval = 1 if use_threads else math.ceil(len(decoders) / _MAX_SMALL_SCENE_UPDATES)
        with ignore_georeference_warnings(), ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
            map_function = pool.map if use_threads else map
            for scene in map_function(SceneDecoder.decode_scene, decoders):
                scenes.append(scene)
                if len(scenes) % update_interval == 0 or len(scenes) == len(decoders):
                    self.on_progress(stage, len(scenes), len(decoders))
        return scenes

    def get_decoded_scenes(self, split: Split) -> DecodedScenes:
        """Return the scenes of `split` in dataset order, after leakage filtering and in their stored units.

        Raises:
            NoLabelsError: If a source has no labelled pixel in `split`.
        """
        if split not in self._decoded_scenes:
            decoders = [decoder for decoder in self.decoders if decoder.source.split == split]
            unfiltered_scenes = dict(zip(decoders, self.decode_scenes(decoders, f"reading {split}"), strict=True))
            scenes = {
                decoder: decoder.exclude_overlaps(self._leakage_filter.find_overlapping_scenes(decoder))
                for decoder in decoders
            }
            for source in dict.fromkeys(source.root for source in self.dataset.get_sources(split)):
                if source not in self._leakage_filter.superseded_sources:
                    _validate_has_labels(source, split, unfiltered_scenes, scenes)
            self._decoded_scenes[split] = scenes
        return self._decoded_scenes[split]

    def get_normalized_scenes(self, split: Split) -> DecodedScenes:
        """Return the decoded scenes of `split` in common units, as methods receive them."""
        if split not in self._normalized_scenes:
            self._normalized_scenes[split] = self.normalizer.normalize_scenes(self.get_decoded_scenes(split))
        return self._normalized_scenes[split]

    def get_labelled_sources(self, split: Split) -> list[LabelledSource]:
        """Return the normalized scenes of `split` by source, without the sources that have no labelled pixel."""
        if split not in self._labelled_sources:
            scenes_by_source: dict[Source, list[LabelledScene]] = defaultdict(list)
            for decoder, scene in self.get_normalized_scenes(split).items():
                scenes_by_source[decoder.source].append(scene)
            sources = [
                LabelledSource(source.name, self.dataset.get_label_table(source), source.weight, scenes)
                for source, scenes in scenes_by_source.items()
            ]
            self._labelled_sources[split] = [source for source in sources if source.labelled_pixel_count]
        return self._labelled_sources[split]

    @cached_property
    def _leakage_filter(self) -> LeakageFilter:
        return LeakageFilter(self.decoders, self.dataset.modalities)

    def iter_missing_class_warnings(self) -> Iterator[str]:
        """Yield a warning for each decoded split that lacks a foreground class."""
        dataset = self.dataset
        has_automatic_split = any(source.root.split is None for source in dataset.sources)
        hint = " Try another split_seed, or set each source's split." if has_automatic_split else ""
        expected_classes = [name for name in dataset.foreground_classes if name not in dataset.left_out]
        for split, scenes in self._decoded_scenes.items():
            present_labels: set[frozenset[str]] = set()
            for decoder, scene in scenes.items():
                present_labels.update(compress(decoder.source.distinct_labels, scene.pixel_count_by_code[1:]))
            missing_classes = [repr(name) for name in expected_classes if frozenset([name]) not in present_labels]
            if scenes and missing_classes:
                effect = "no method can learn" if split == "train" else "its mIoU excludes"
                yield f"The {split} split has no pixel of {' or '.join(missing_classes)}, which {effect}.{hint}"


def _validate_band_counts(scene_readers: Sequence[dict[str, ImageReader]]) -> None:
    for readers in scene_readers:
        for modality, reader in readers.items():
            first_reader = scene_readers[0][modality]
            if reader.band_count != first_reader.band_count:
                raise UserError(
                    f"{reader.raster.name} has {reader.band_count} bands, but {first_reader.raster.name} has "
                    f"{first_reader.band_count}. Select the same number in each source, such as bands = [1, 2, 3]."
                )


def _estimate_decoded_bytes(scene_readers: Sequence[dict[str, ImageReader]]) -> int:
    """Return the size of the distinct decoded images, plus one byte per pixel for labels."""
    byte_counts = {}
    for readers in scene_readers:
        for reader in readers.values():
            grid, pixel_bytes = reader.grid_pair.grid, reader.band_count * reader.dtype.itemsize + 1
            byte_counts[reader.raster.content_hash, grid, reader.reading] = math.prod(grid.shape) * pixel_bytes
    return sum(byte_counts.values())


def _prepare_shapes(dataset: Dataset) -> list[str]:
    """Validate all vector labels against the images that they label, and return the warnings."""
    images_by_shapes: dict[Shapes, list[tuple[str, Grid]]] = defaultdict(list)
    for source in dict.fromkeys(source.root for source in dataset.sources):
        for scene in source.scenes:
            for shapes in scene.shapes:
                images_by_shapes[shapes].append((scene.first_image.name, scene.first_image.metadata.grid))
    warnings = (warning for shapes, images in images_by_shapes.items() for warning in shapes.prepare(images))
    return list(dict.fromkeys(warnings))


def _has_labels(source: Source, scenes: DecodedScenes) -> bool:
    return any(scene.labelled_count_by_row.any() for decoder, scene in scenes.items() if decoder.source.root is source)


def _validate_has_labels(
    source: Source, split: Split, unfiltered_scenes: DecodedScenes, filtered_scenes: DecodedScenes
) -> None:
    # The held-out scenes of an automatic split may miss sparse labels.
    if _has_labels(source, filtered_scenes) or (source.split is None and split != "train"):
        return
    if _has_labels(source, unfiltered_scenes):
        cause = "outside the pixels of another split or source. Use images that do not overlap"
    else:
        cause = "with valid imagery. Check its labels, and exclude any band that has no data"
    raise NoLabelsError(f"In the {split} split, the source {source.name!r} has no labelled pixel {cause}.")
