"""Splits the sources that have no `split` automatically, without spatial overlap between the splits.

A spatial group is a list of the indices of scenes that overlap, directly or transitively. A small group is assigned to
one split, and a large group is divided into blocks.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from rslossbench._utils.hashing import hash_json
from rslossbench.data.dataset_cache import get_or_compute_for_dataset
from rslossbench.data.layers import get_labelled_scenes
from rslossbench.data.loading import ProgressCallback
from rslossbench.data.spec import SPLITS, Dataset, Scene, Source, Split
from rslossbench.data.splits.blocks import HELD_OUT_SPLITS, Assignment, assign_blocks, create_standard_zones
from rslossbench.data.splits.overlap.scenes import locate_scenes
from rslossbench.data.splits.seeding import select_two_subsets
from rslossbench.data.splits.spatial_index import SpatialIndex

_HELD_OUT_FRACTION = 0.2
MAX_UNDIVIDED_FRACTION = 0.3  # a group with more of a source's pixels is divided into blocks
_MAX_ENUMERATED_GROUPS = 20  # with more groups, two random orders almost never give the same split


def assign_splits(dataset: Dataset, on_progress: ProgressCallback = lambda stage, completed, total: None) -> Dataset:
    """Replace each source without a split by up to three sources, for training, validation and testing.

    The sources are split jointly, because their scenes may overlap. The result depends on the scenes' names and
    positions and on `dataset.split_seed`, but not on the masks' content.

    Args:
        dataset: The dataset. Sources that have a split keep it.
        on_progress: Called during the search for overlapping images.

    Returns:
        The dataset with every source assigned to a split, and with the placements of `locate_scenes`.
    """
    dataset = locate_scenes(dataset, on_progress)
    source_scenes = list_unsplit_scenes(dataset)
    if not source_scenes:
        return dataset
    scene_sources, scenes = zip(*source_scenes, strict=True)

    def compute_records() -> list[dict[Split, str | None]]:
        assignments = _assign_scenes(dataset, scenes, scene_sources)
        return [
            {split: None if zone is None else zone.hex() for split, zone in assignments[index].items()}
            for index in range(len(scenes))
        ]

    assignments: dict[int, Assignment] = {
        index: {split: None if zone is None else bytes.fromhex(zone) for split, zone in record.items()}
        for index, record in enumerate(get_or_compute_for_dataset("assignments", dataset, compute_records))
    }
    return apply_assignments(dataset, source_scenes, assignments)


def list_unsplit_scenes(dataset: Dataset) -> list[tuple[Source, Scene]]:
    """Return the labelled scenes of the sources that have no split, each with its source."""
    return [(source, scene) for source in dataset.sources if not source.split for scene in get_labelled_scenes(source)]


def apply_assignments(
    dataset: Dataset, source_scenes: Sequence[tuple[Source, Scene]], assignments: Mapping[int, Assignment]
) -> Dataset:
    """Replace the sources that have no split. `assignments` is keyed by index into `source_scenes`."""
    scenes_by_split: dict[tuple[Source, Split], list[Scene]] = defaultdict(list)
    for index, (source, scene) in enumerate(source_scenes):
        for split, zone in assignments[index].items():
            scenes_by_split[source, split].append(scene if zone is None else _restrict_scene(scene, zone))
    derived_sources = [
        source.derive(split, split=split, scenes=scenes_by_split[source, split])
        for source in dataset.sources
        for split in SPLITS
        if (source, split) in scenes_by_split
    ]
    return replace(dataset, sources=[*(source for source in dataset.sources if source.split), *derived_sources])


def _restrict_scene(scene: Scene, zone: bytes) -> Scene:
    if scene.zone is not None:
        import shapely

        zone = shapely.to_wkb((shapely.from_wkb(zone) & shapely.from_wkb(scene.zone)).buffer(0))  # polygons only
    return scene.copy_with(zone=zone)


def _assign_scenes(dataset: Dataset, scenes: Sequence[Scene], scene_sources: Sequence[Source]) -> dict[int, Assignment]:
    """Return the assignments by scene index. `scene_sources` has the source of each scene."""
    grids = [scene.first_image.metadata.grid for scene in scenes]

    def count_pixels(indices: Sequence[int]) -> Counter[Source]:
        pixel_counts: Counter[Source] = Counter()
        for index in indices:
            pixel_counts[scene_sources[index]] += math.prod(grids[index].shape)
        return pixel_counts

    total_counts = count_pixels(range(len(scenes)))
    held_out_splits = {source: _get_held_out_splits(dataset, source) for source in total_counts}
    assignments: dict[int, Assignment] = {}
    undivided_groups: dict[Source, list[list[int]]] = {source: [] for source in total_counts}
    for group in SpatialIndex(scenes, dataset.modalities).find_spatial_groups():
        group_counts = count_pixels(group)
        splits = {split for source in group_counts for split in held_out_splits[source]}
        is_large = any(count > MAX_UNDIVIDED_FRACTION * total_counts[source] for source, count in group_counts.items())
        if splits and is_large:
            create_zones = partial(create_standard_zones, splits, dataset.split_seed)
            block_assignments = assign_blocks([scenes[index] for index in group], dataset.modalities, create_zones)
            assignments |= zip(group, block_assignments, strict=True)
        else:
            for source in group_counts:
                undivided_groups[source].append(group)

    # The source with the fewest groups goes first, because groups assigned by another source affect its ratios most.
    for source, groups in sorted(undivided_groups.items(), key=lambda item: len(item[1])):
        groups = _shuffle_groups(groups, scenes, dataset.split_seed)
        # A mosaic weighs as much as its chips. Mosaics go first, so that isolated chips cannot fill a quota alone.
        weights = {group[0]: len(group) if any(scenes[index].placement for index in group) else 1 for group in groups}
        for subset in ([group for group in groups if weights[group[0]] > 1], groups):
            _assign_groups(subset, weights, held_out_splits[source], assignments)
    return assignments


def _shuffle_groups(groups: Sequence[list[int]], scenes: Sequence[Scene], seed: int) -> list[list[int]]:
    """Return the groups in the order in which they fill the test quota and then the validation quota."""
    hash_seed = seed if len(groups) > _MAX_ENUMERATED_GROUPS else 0
    groups = sorted(groups, key=lambda group: hash_json([hash_seed, scenes[group[0]].name]))
    if len(groups) > _MAX_ENUMERATED_GROUPS:
        return groups
    return select_two_subsets(groups, round(_HELD_OUT_FRACTION * len(groups)), seed)


def _get_held_out_splits(dataset: Dataset, source: Source) -> list[Split]:
    """Return the held-out splits whose explicit sources do not already annotate every class that `source` does."""

    def get_single_class_labels(sources: Sequence[Source]) -> set[frozenset[str]]:
        return {label for source in sources for label in source.distinct_labels if len(label) == 1}

    foreground_labels = get_single_class_labels([source]) - {frozenset([dataset.background_class])}
    splits = []
    for split in HELD_OUT_SPLITS:
        explicit_sources = dataset.get_sources(split)
        if not (explicit_sources and foreground_labels <= get_single_class_labels(explicit_sources)):
            splits.append(split)
    return splits


def _assign_groups(
    groups: Sequence[list[int]],
    weights: Mapping[int, int],
    held_out_splits: Sequence[Split],
    assignments: dict[int, Assignment],
) -> None:
    """Add the unassigned groups to `assignments`: in order, to fill the held-out quotas, and then to training.

    `weights` has the weight of each group, by its first index. A group is held out if at least half of it fits.
    """
    quota = round(_HELD_OUT_FRACTION * sum(weights[group[0]] for group in groups))
    totals: Counter[Split] = Counter()
    for group in groups:
        totals.update(dict.fromkeys(assignments.get(group[0], ()), weights[group[0]]))
    for group in groups:
        if group[0] not in assignments:
            weight = weights[group[0]]
            split: Split = next((split for split in held_out_splits if totals[split] + weight / 2 <= quota), "train")
            totals[split] += weight
            assignments |= {index: {split: None} for index in group}
