"""Spatial k-fold cross-validation: assigns whole images, or the blocks of a large scene, to folds.

Each fold has one or more partitions, and partition `p` belongs to fold `p % fold_count`. A run tests on one fold,
validates on the first partition of the next, and trains on the rest. A stratum is a set of sources with equal labels.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.hashing import hash_json
from rslossbench.data.loading import LoadedDataset
from rslossbench.data.spec import Dataset, Scene, Source, Split
from rslossbench.data.splits.blocks import TARGET_BLOCK_COUNT, Assignment, BlockGrid, assign_blocks
from rslossbench.data.splits.images import MAX_UNDIVIDED_FRACTION, apply_assignments, list_unsplit_scenes
from rslossbench.data.splits.spatial_index import SpatialIndex, find_connected_groups, group_indices

_MIN_PARTITION_COUNT = 5  # so that validation takes at most a fifth of the data
_MIN_BLOCKS_PER_FOLD = 5
_MAX_UNDIVIDED_FOLDS = 1.5  # a group with more pixels than this many folds may be divided into blocks
_POOLED_TEST_WARNING = (
    "K-fold pools the dataset's test split with its other data, so the scores are not comparable with those on "
    "the standard split, and the models have trained on parts of that test split."
)
_MISSING_CLASS_WARNING = (
    "A fold's training, validation or test data lacks a class. A fold's means exclude the classes that its scored "
    "split lacks, and a class without training pixels cannot be learned."
)


def list_fold_warnings(data: LoadedDataset, unsplit_dataset: Dataset) -> list[str]:
    """Return the warnings about one fold. Those on missing classes, which differ in each fold, become a single one."""
    class_warnings = list(data.iter_missing_class_warnings())
    warnings = [_POOLED_TEST_WARNING] if unsplit_dataset.get_sources("test") else []
    warnings += [_MISSING_CLASS_WARNING] if class_warnings else []
    return warnings + [warning for warning in data.warnings if warning not in class_warnings]


def pool_sources(dataset: Dataset) -> Dataset:
    """Return `dataset` without its declared splits.

    A validation or test source has no meaningful `weight`. It gets the weight per pixel of its stratum's other sources.
    """
    weights, pixel_counts = defaultdict[Hashable, float](float), Counter[Hashable]()
    for source in dataset.sources:
        if source.split in (None, "train"):
            weights[_get_stratum(source)] += source.weight
            pixel_counts[_get_stratum(source)] += sum(map(_count_pixels, source.scenes))
    sources = []
    for source in dataset.sources:
        stratum, weight = _get_stratum(source), source.weight
        if source.split in ("val", "test") and stratum in weights:
            weight = weights[stratum] * sum(map(_count_pixels, source.scenes)) / pixel_counts[stratum]
        sources.append(replace(source, split=None, weight=weight, origin=None))
    return replace(dataset, sources=sources, lacks_standard_split=None)


@dataclass(frozen=True, eq=False)
class FoldSplitter:
    """Creates the folds of a dataset. They depend on `split_seed`, and on neither the masks nor a run's seed.

    Attributes:
        dataset: A dataset whose sources have no split, with the placements of `locate_scenes`.
        fold_count: The number of folds.
    """

    dataset: Dataset
    fold_count: int

    def create_fold(self, fold: int) -> Dataset:
        """Return the dataset of the run that tests on `fold`, which starts at 1."""
        splits: list[Split] = ["train"] * self._partition_count
        splits[fold % self.fold_count] = "val"
        for partition in range(fold - 1, self._partition_count, self.fold_count):
            splits[partition] = "test"
        assignments: dict[int, Assignment] = {
            index: {splits[partition]: None} for index, partition in self._partitions.items()
        }
        for group in self._divided_groups:
            scenes = [self._scenes[index] for index in group]
            zones = assign_blocks(scenes, self.dataset.modalities, partial(self._create_zones, splits))
            assignments |= zip(group, zones, strict=True)
        return apply_assignments(self.dataset, self._source_scenes, assignments)

    @property
    def _partition_count(self) -> int:
        return self.fold_count * math.ceil(_MIN_PARTITION_COUNT / self.fold_count)

    @property
    def _min_group_count(self) -> int:
        """The fewest whole groups that give every run all three splits."""
        return 4 if self.fold_count == 2 else self.fold_count

    @cached_property
    def _source_scenes(self) -> list[tuple[Source, Scene]]:
        return list_unsplit_scenes(self.dataset)

    @cached_property
    def _scenes(self) -> list[Scene]:
        return [scene for _, scene in self._source_scenes]

    @cached_property
    def _spatial_groups(self) -> list[list[int]]:
        return SpatialIndex(self._scenes, self.dataset.modalities).find_spatial_groups()

    @cached_property
    def _divided_groups(self) -> list[list[int]]:
        """The spatial groups that are too large, or too few, to be assigned whole."""
        total_counts = self._count_stratum_pixels(range(len(self._scenes)))
        group_counts = self._count_stratum_groups(self._spatial_groups)
        max_fraction = max(MAX_UNDIVIDED_FRACTION, _MAX_UNDIVIDED_FOLDS / self.fold_count)
        return [
            group
            for group in self._spatial_groups
            if any(
                count > max_fraction * total_counts[stratum] or group_counts[stratum] < self._min_group_count
                for stratum, count in self._count_stratum_pixels(group).items()
            )
        ]

    @cached_property
    def _whole_groups(self) -> list[list[int]]:
        """The other spatial groups, joined by `Scene.group` unless that would leave too few."""
        divided_indices = {index for group in self._divided_groups for index in group}
        scenes = {index: scene for index, scene in enumerate(self._scenes) if index not in divided_indices}

        def join_groups(links: Sequence[list[int]]) -> list[list[int]]:
            groups = find_connected_groups([*self._spatial_groups, *links], len(self._scenes))
            return [group for group in groups if group[0] in scenes]

        # A `held_out_box` marks an overlap that no search has located, which may extend to other scenes with a box.
        box_indices = [index for index, scene in scenes.items() if scene.held_out_box]
        names = [scene.group if index in scenes else "" for index, scene in enumerate(self._scenes)]
        named_links = [indices for name, indices in group_indices(names).items() if name]
        groups, named_groups = join_groups([box_indices]), join_groups([box_indices, *named_links])
        named_counts = self._count_stratum_groups(named_groups)
        has_enough_groups = all(
            named_counts[stratum] >= min(count, self._min_group_count)
            for stratum, count in self._count_stratum_groups(groups).items()
        )
        return named_groups if has_enough_groups else groups

    @cached_property
    def _partitions(self) -> dict[int, int]:
        """The partition of each whole scene. Largest first, a group joins the one with the least of its strata."""
        sized_groups = [(self._count_stratum_pixels(group), group) for group in self._whole_groups]
        seed = self.dataset.split_seed
        sized_groups.sort(key=lambda item: (-item[0].total(), hash_json([seed, self._scenes[item[1][0]].name])))
        loads = [Counter[Hashable]() for _ in range(self._partition_count)]
        partitions: dict[int, int] = {}
        for pixel_counts, group in sized_groups:
            costs = [sum(load[stratum] for stratum in pixel_counts) for load in loads]
            partition = costs.index(min(costs))
            loads[partition] += pixel_counts
            partitions |= dict.fromkeys(group, partition)
        return partitions

    def _count_stratum_pixels(self, indices: Sequence[int]) -> Counter[Hashable]:
        pixel_counts = Counter[Hashable]()
        for source, scene in map(self._source_scenes.__getitem__, indices):
            pixel_counts[_get_stratum(source)] += _count_pixels(scene)
        return pixel_counts

    def _count_stratum_groups(self, groups: Sequence[list[int]]) -> Counter[Hashable]:
        return Counter(stratum for group in groups for stratum in self._count_stratum_pixels(group))

    def _create_zones(self, splits: Sequence[Split], bounds: NDArray[np.float64]) -> dict[Split, Any]:
        """Return the zone of each split. The test blocks stay whole, so that the folds test every pixel."""
        grid = BlockGrid.from_bounds(bounds, max(TARGET_BLOCK_COUNT, _MIN_BLOCKS_PER_FOLD * self.fold_count))
        rng = np.random.default_rng(self.dataset.split_seed % 2**64)
        # Consecutive blocks cover the partitions in random order, which spreads each fold over the scene.
        block_count = math.prod(grid.shape)
        partitions = np.concatenate(
            [rng.permutation(min(len(splits), block_count - start)) for start in range(0, block_count, len(splits))]
        )
        zones = grid.merge_blocks(np.array(splits)[partitions].reshape(grid.shape))
        buffers = {split: zone.buffer(2 * grid.half_buffer, join_style="mitre") for split, zone in zones.items()}
        zones["val"] -= buffers["test"]
        zones["train"] -= buffers["test"] | buffers["val"]
        return {split: grid.segmentize(zone) for split, zone in zones.items()}


def _get_stratum(source: Source) -> Hashable:
    return tuple(source.distinct_labels)


def _count_pixels(scene: Scene) -> int:
    return math.prod(scene.first_image.metadata.grid.shape)
