"""Creates random pixel-level splits of a dataset whose sources all label the same scene, such as Trento."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.decoding import Codes, iter_code_chunks
from rslossbench.data.io.grid import Grid
from rslossbench.data.io.warp import GridPair
from rslossbench.data.spec import HEIGHT_MODALITIES, IGNORE, SPLITS, Dataset, Scene, Source, Split
from rslossbench.errors import Unsuitable
from rslossbench.limits import MAX_RANDOM_SPLIT_PIXELS
from rslossbench.split_spec import NO_HOLDOUT, STANDARD_SPLIT, parse_split

_MAX_MULTISPECTRAL_BANDS = 16
_MAX_SPARSE_PIXELS = 250_000
_MAX_SPARSE_FRACTION = 2 / 3


@dataclass(frozen=True, eq=False)
class SingleSceneSplitter:
    """Detects a single-scene dataset, and resamples its splits. The labels are read on first use."""

    dataset: Dataset

    @cached_property
    def is_single_scene(self) -> bool:
        """Whether every source has exactly one scene, and all have the same imagery."""
        return all(
            len(source.scenes) == 1 and _has_same_imagery(source.scenes[0], self._scene)
            for source in self.dataset.sources
        )

    @property
    def suits_pixel_classifiers(self) -> bool:
        """Whether the dataset is one scene that is hyperspectral, sparsely labelled, or a small height model."""
        if not self.is_single_scene:
            return False
        rasters = self._scene.rasters
        if "hsi" in rasters or any(
            raster.exists and raster.metadata.band_count > _MAX_MULTISPECTRAL_BANDS for raster in rasters.values()
        ):
            return True
        if self._pixel_count < _MAX_SPARSE_PIXELS and all(map(self._is_height_modality, rasters)):
            return True
        if self.dataset.background is not None or self._pixel_count > MAX_RANDOM_SPLIT_PIXELS:
            return False
        labels, _ = self._joint_labels
        return bool(np.count_nonzero(labels) < min(_MAX_SPARSE_PIXELS, _MAX_SPARSE_FRACTION * self._pixel_count))

    def resample_split(self, split: str, holdout: str, seed: int) -> Dataset:
        """Return the dataset with its labelled pixels reassigned to the splits.

        Args:
            split: A normalized value of `--split`. "standard" preserves the training and test pixels.
            holdout: A value of `--holdout`, which moves some training pixels to validation.
            seed: The seed of both samples.

        Raises:
            Unsuitable: If the dataset is not a single scene, or the sample leaves too few classes or pixels.
        """
        from rslossbench.data.splits import pixel_masks  # imports SciPy

        self._validate_options(split, holdout)
        rng = np.random.default_rng(seed)
        labels, label_sets = self._joint_labels
        excluded_labels = []
        if split == STANDARD_SPLIT:
            train_mask = self._overlay_codes(self.dataset.get_sources("train")) > 0
            test_mask = (labels > 0) & ~train_mask
        else:
            train_mask, test_mask = pixel_masks.sample_split_masks(*parse_split(split), labels, rng)
            common_labels = np.intersect1d(labels[train_mask], labels[test_mask])
            if len(common_labels) < 2:
                raise Unsuitable(
                    f"--split {split} with seed {seed} leaves fewer than two classes in both training and test. "
                    "Use smaller blocks or a narrower buffer, or --split random."
                )
            excluded_labels = [label_sets[index] for index in np.setdiff1d(labels[labels > 0], common_labels)]
            is_common = np.isin(labels, common_labels)
            train_mask, test_mask = train_mask & is_common, test_mask & is_common

        val_mask = np.zeros_like(train_mask)
        if holdout != NO_HOLDOUT:
            val_mask = pixel_masks.sample_holdout_mask(holdout, labels * train_mask, rng)
            if not val_mask.any():
                raise Unsuitable(f"--holdout {holdout} is empty: no class has enough training pixels or regions.")
        return replace(
            self.dataset,
            sources=self._create_sources({"train": train_mask & ~val_mask, "val": val_mask, "test": test_mask}),
            left_out=[name for name in self.dataset.classes if frozenset([name]) in excluded_labels],
            lacks_standard_split=None,
        )

    def merge_sources(self) -> Dataset:
        """Return the dataset with one source for each set of labels, if several sources label a single scene."""
        if len(self.dataset.sources) == 1 or not self.is_single_scene or self._pixel_count > MAX_RANDOM_SPLIT_PIXELS:
            return self.dataset
        sources = [
            _create_source("+".join(source.name for source in group), None, group[0], self._overlay_codes(group))
            if len(group) > 1
            else group[0]
            for group in self._source_groups
        ]
        return replace(self.dataset, sources=sources)

    def _is_height_modality(self, modality: str) -> bool:
        """Return whether the modality is named as a height, or is one band of floats, unlike a grayscale photograph."""
        raster, bands = self._scene.rasters[modality], self._scene.get_reading(modality).bands
        if modality.lower() in HEIGHT_MODALITIES:
            return True
        if not raster.exists or np.dtype(raster.metadata.dtype).kind != "f":
            return False
        return (len(bands) if bands else raster.metadata.band_count) == 1

    @property
    def _scene(self) -> Scene:
        return self.dataset.sources[0].scenes[0]

    @property
    def _grid(self) -> Grid:
        return self._scene.first_image.metadata.grid

    @property
    def _pixel_count(self) -> int:
        return math.prod(self._grid.shape)

    @cached_property
    def _codes_by_source(self) -> dict[Source, Codes]:
        """The label codes, training sources first. No-data pixels are included, so all modalities get one split."""
        for source in self.dataset.sources:
            for shapes in source.scenes[0].shapes:
                shapes.prepare([(self._scene.first_image.name, self._grid)])
        grid_pair = GridPair(self._grid, self._grid)
        return {
            source: np.concatenate(list(iter_code_chunks(source, source.scenes[0], grid_pair)))
            for source in sorted(self.dataset.sources, key=lambda source: SPLITS.index(source.split or "train"))
        }

    @cached_property
    def _joint_labels(self) -> tuple[NDArray[np.uint16], list[frozenset[str]]]:
        """The [H, W] indices into the label sets, and those sets, sorted by class names. The first set is empty.

        A pixel's set is the intersection over the sources, so that one source's background does not hide another's
        roads from the sample. If an intersection is empty, the first non-empty set is used. The order of the sets
        determines the order of the random draws.
        """
        labels, label_sets = np.zeros(self._grid.shape, dtype=np.uint16), [frozenset[str]()]
        for source, codes in self._codes_by_source.items():
            members = self.dataset.get_label_table(source).members
            source_sets = [frozenset(compress(self.dataset.classes, row)) for row in members]
            pair_ids = labels.astype(np.uint32) * len(source_sets) + codes
            unique_ids = np.flatnonzero(np.bincount(pair_ids.ravel()))
            pairs = [
                (label_sets[pair // len(source_sets)], source_sets[pair % len(source_sets)]) for pair in unique_ids
            ]
            intersections = [first & second or first or second for first, second in pairs]
            label_sets = sorted({frozenset[str](), *intersections}, key=sorted)
            lookup_table = np.zeros(unique_ids[-1] + 1, dtype=np.uint16)
            lookup_table[unique_ids] = list(map(label_sets.index, intersections))
            labels = lookup_table[pair_ids]
        return labels, label_sets

    def _validate_options(self, split: str, holdout: str) -> None:
        option = f"--holdout {holdout}" if split == STANDARD_SPLIT else f"--split {split}"
        if not self.is_single_scene:
            raise Unsuitable(f"{option} splits the pixels of one scene, but this dataset has several images.")
        if self._pixel_count > MAX_RANDOM_SPLIT_PIXELS:
            raise Unsuitable(
                f"{option} supports a scene of up to {MAX_RANDOM_SPLIT_PIXELS:,} pixels, not {self._pixel_count:,}."
            )
        if split == STANDARD_SPLIT and not self.dataset.get_sources("train"):
            raise Unsuitable(f"{option} requires a source with split = 'train', or --split blocks, regions or random.")
        if split == STANDARD_SPLIT and any(source.split in (None, "val") for source in self.dataset.sources):
            raise Unsuitable(f"{option} creates validation pixels, but the standard split already has them.")

    def _overlay_codes(self, sources: Sequence[Source]) -> Codes:
        """Return each pixel's first nonzero code among `sources`."""
        codes = [self._codes_by_source[source] for source in sources]
        return reduce(lambda first, second: np.where(first > 0, first, second), codes)

    @cached_property
    def _source_groups(self) -> list[list[Source]]:
        """The sources by their labels. Unless merged, a few training pixels would weigh as much as all others."""
        groups: dict[tuple[frozenset[str], ...], list[Source]] = defaultdict(list)
        for source in self._codes_by_source:
            groups[tuple(source.distinct_labels)].append(source)
        return list(groups.values())

    def _create_sources(self, masks: Mapping[Split, NDArray[np.bool_]]) -> list[Source]:
        sources = []
        for group in self._source_groups:
            codes = self._overlay_codes(group)
            for split, mask in masks.items():
                if (split_codes := codes * mask).any():
                    name = split if len(self._source_groups) == 1 else f"{group[0].name}:{split}"
                    sources.append(_create_source(name, split, group[0], split_codes))
        return sources


def _create_source(name: str, split: Split | None, template: Source, codes: Codes) -> Source:
    """Return a source with the imagery and the labels of `template`, and the mask `codes`."""
    labels = dict(enumerate([[IGNORE], *map(sorted, template.distinct_labels)]))
    return Source(name, split, [template.scenes[0].copy_with(mask=codes, shapes=())], labels, template.weight)


def _has_same_imagery(scene: Scene, other_scene: Scene) -> bool:
    if scene.rasters.keys() != other_scene.rasters.keys():
        return False
    for modality, raster in scene.rasters.items():
        other_raster = other_scene.rasters[modality]
        if scene.get_reading(modality) != other_scene.get_reading(modality) or raster.exists != other_raster.exists:
            return False
        if raster is other_raster or not raster.exists:
            continue
        if raster.content_hash != other_raster.content_hash or raster.metadata.grid != other_raster.metadata.grid:
            return False
    return True
