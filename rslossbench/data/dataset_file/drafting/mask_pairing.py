"""Finds the images that each group of masks labels."""

import os
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from rslossbench.data.dataset_file.drafting.file_tree import (
    MAX_INDIVIDUAL_FILES,
    Files,
    FileTree,
    get_file_key,
    partition_items,
)
from rslossbench.data.dataset_file.drafting.name_hints import (
    count_alternative_words,
    get_subject_words,
    infer_split,
    split_words,
)
from rslossbench.data.io.discovery import FileMatch, find_pairs
from rslossbench.data.io.warp import GridPair
from rslossbench.errors import UserError

type Pairs = list[tuple[FileMatch, FileMatch]]
"""Images, each with its mask."""

_MAX_SUBGROUPS = 32
_ALSO_PAIRED = "Check the pairing, or add a modality to images: the masks also pair with"


def pair_masks(tree: FileTree, mask_groups: Sequence[Files], image_groups: Sequence[Files]) -> list[Pairs]:
    """Return the pairs of each source. Masks that are in none get a remark."""
    sources: list[Pairs] = []
    ranks_by_image: dict[FileMatch, tuple[int, int]] = {}
    unpaired_groups = []
    for masks in sorted(mask_groups, key=lambda masks: count_alternative_words(_get_path(tree, masks[0]))):
        rank = count_alternative_words(_get_path(tree, masks[0]))
        # File names repeat across directories, so only the most similar paths qualify: masks/train needs images/train.
        candidates = _select_most_similar(tree, masks, image_groups)
        if not (results := _pair_group(tree, masks, candidates)):
            unpaired_groups.append(masks)
        elif ranks_by_image.get(results[0][0][0], rank) < rank:
            tree.add_remark("Other labels cover the same images as", masks)
        else:
            sources += results
            ranks_by_image.update((image, rank) for pairs in results for image, _ in pairs)
            paired_masks = {mask for pairs in results for _, mask in pairs}
            tree.add_remark("No image pairs with", (mask for mask in masks if mask not in paired_masks))
    unlabelled_groups = [images for images in image_groups if ranks_by_image.keys().isdisjoint(images)]
    for masks in unpaired_groups:
        results = _pair_group(tree, masks, [images for images in unlabelled_groups if may_pair(tree, masks, images)])
        if not results and len(masks) <= MAX_INDIVIDUAL_FILES:
            results = [pairs for mask in masks if (pairs := _pair_by_grid(tree, mask, image_groups, len(masks) == 1))]
        sources += results
        paired_masks = {mask for pairs in results for _, mask in pairs}
        tree.add_remark("No image pairs with", (mask for mask in masks if mask not in paired_masks))
    return sources


def may_pair(tree: FileTree, masks: Files, images: Files) -> bool:
    """Return whether the groups do not name different splits."""
    return len({infer_split(_get_path(tree, files[0])) for files in (masks, images)} - {None}) < 2


def _select_most_similar(tree: FileTree, masks: Files, image_groups: Sequence[Files]) -> list[Files]:
    """Return the groups whose paths resemble those of `masks` most."""
    scored_groups = [
        (get_similarity(tree, masks, images), images) for images in image_groups if may_pair(tree, masks, images)
    ]
    best_score = max((score for score, _ in scored_groups), default=None)
    return [images for score, images in scored_groups if score == best_score]


def _pair_group(tree: FileTree, masks: Files, image_groups: Sequence[Files]) -> list[Pairs]:
    """Pair by name. If that fails, assume that a group has several files per scene, and pair its subgroups."""
    image_groups = [_select_same_directories(tree, masks, images) for images in image_groups]
    if results := _pair_with_each(tree, masks, image_groups):
        return results
    subgroups = [subgroup for images in image_groups for part in _iter_partitions(images) for subgroup in part]
    if results := _pair_with_each(tree, masks, subgroups):
        return results
    for partition in _iter_partitions(masks):
        for candidates in (image_groups, subgroups):
            if results := [pairs for subgroup in partition for pairs in _pair_with_each(tree, subgroup, candidates)]:
                return results
    return []


def _select_same_directories(tree: FileTree, masks: Files, images: Files) -> Files:
    """Return the images of site2 for the masks of site2, since site1 may have images with the same file names."""
    mask_names = set.intersection(*(set(_get_path(tree, mask).parent.parts) for mask in masks))
    shared_counts = [len(mask_names.intersection(_get_path(tree, image).parent.parts)) for image in images]
    max_count = max(shared_counts)
    return [image for image, count in zip(images, shared_counts, strict=True) if count == max_count]


def _pair_by_grid(tree: FileTree, mask: FileMatch, image_groups: Sequence[Files], allows_tie: bool) -> Pairs:
    """Pair a mask whose name is of no help with an image on the same grid, or with the images that it covers."""
    mask_grid = tree.get_raster(mask).metadata.grid
    groups = [images for images in image_groups if may_pair(tree, [mask], images)]
    scores = {}
    for image in (image for images in groups if len(images) <= MAX_INDIVIDUAL_FILES for image in images):
        if (info := tree.inspect_image(image, mask)) and info.grid.matches(mask_grid):
            scores[image] = get_similarity(tree, [mask], [image]), rank_image(tree, image)
    if scores:
        best_image, *other_images = sorted(scores, key=scores.__getitem__, reverse=True)
        if other_images and scores[other_images[0]] == scores[best_image] and not allows_tie:
            return []
        tree.add_remark(_ALSO_PAIRED, other_images)
        return [(best_image, mask)]
    if not mask_grid.is_georeferenced:
        return []
    georeferenced_groups = [
        [image for image in images if (info := tree.inspect_image(image)) and info.grid.is_georeferenced]
        for images in groups
    ]
    results = [[(image, mask) for image in images if _can_align(tree, image, mask)] for images in georeferenced_groups]
    return max(results, key=len, default=[])


def _pair_with_each(tree: FileTree, masks: Files, image_groups: Sequence[Files]) -> list[Pairs]:
    """Give each mask to the group that pairs with the most masks."""
    results: list[Pairs] = []
    paired_masks: set[FileMatch] = set()
    candidates = [pairs for images in image_groups if (pairs := _pair_by_name(tree, masks, images))]
    for pairs in sorted(candidates, key=lambda pairs: (len(pairs), rank_image(tree, pairs[0][0])), reverse=True):
        if any(mask in paired_masks for _, mask in pairs):
            used_images = {image for result in results for image, _ in result}
            tree.add_remark(_ALSO_PAIRED, (image for image, _ in pairs if image not in used_images))
        elif aligned_pairs := [(image, mask) for image, mask in pairs if _can_align(tree, image, mask)]:
            results.append(aligned_pairs)
            paired_masks.update(mask for _, mask in aligned_pairs)
    return results


def _pair_by_name(tree: FileTree, masks: Files, images: Files) -> Pairs:
    """Pair the files under the names that the loader would derive from their globs."""
    files = {get_file_key(file): file for file in (*images, *masks)}
    for globs in dict.fromkeys(zip(tree.list_patterns(images), tree.list_patterns(masks), strict=False)):
        image_matches, mask_matches = map(tree.select_matches, globs, (images, masks))
        if image_matches and mask_matches and (pairs := find_pairs(image_matches, mask_matches)):
            return [(files[get_file_key(image)], files[get_file_key(mask)]) for image, mask in pairs]
    return []


def _can_align(tree: FileTree, image: FileMatch, mask: FileMatch) -> bool:
    if not (info := tree.inspect_image(image, mask)):
        return False
    try:
        raster = tree.get_raster(mask)
        GridPair(info.grid, info.grid).align_grid(raster.metadata.grid, raster.name)
    except UserError:
        return False
    return True


def rank_image(tree: FileTree, image: FileMatch) -> tuple[bool, int]:
    """Of several products of one scene, prefer RGB, and then the one with the most bands."""
    info = tree.inspect_image(image)
    return "rgb" in get_subject_words(_get_path(tree, image)), info.band_count if info else 0


def get_similarity(tree: FileTree, masks: Files, images: Files) -> tuple[bool, int, int]:
    """Return whether the splits are equal, the number of shared words, and that of shared directories."""
    paths = [_get_path(tree, files[index]) for files in (masks, images) for index in (0, -1)]
    shared_words = set.intersection(*map(get_subject_words, paths))
    shared_directories = os.path.commonprefix([path.parent.parts for path in paths])
    return infer_split(paths[0]) == infer_split(paths[-1]), len(shared_words), len(shared_directories)


def _get_path(tree: FileTree, file: FileMatch) -> PurePosixPath:
    return tree.get_relative_path(file.path)


def _iter_partitions(files: Files) -> Iterator[list[list[FileMatch]]]:
    """Yield the partitions by the last word of the names, by their first word and by directory."""
    for partition in (
        partition_items(files, lambda file: split_words(file.path.stem)[-1:]),
        partition_items(files, lambda file: split_words(file.path.stem)[:1]),
        partition_items(files, lambda file: file.path.parent.name),
    ):
        if 1 < len(partition) <= _MAX_SUBGROUPS and (subgroups := [part for part in partition if len(part) > 1]):
            yield subgroups
