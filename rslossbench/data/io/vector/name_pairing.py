"""Pairs images with per-image vector files and annotations by name. Either side may have unpaired entries."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import takewhile
from pathlib import Path

from rslossbench._utils.text import fold_name
from rslossbench.data.io.discovery import FileMatch, find_pairs, tokenize_name
from rslossbench.data.io.vector.annotations import AnnotatedImage, AnnotationFile
from rslossbench.errors import UserError

type Pairs = dict[int, int]
"""The index of a candidate, by image index."""
type PathKey = tuple[str, ...]

_MAX_TRAILING_NUMBERS = 3


def get_path_key(path: Path) -> PathKey:
    """Return the case-folded components of the absolute path, without the suffix."""
    return tuple(fold_name(os.path.splitext(os.path.abspath(path))[0]).split(os.sep))  # noqa: PTH100, PTH122, PTH206


def pair_annotations(files: Sequence[AnnotationFile], image_paths: Sequence[Path]) -> list[list[AnnotatedImage]]:
    """Return the entries of `files` for each image. Raises `UserError` if a name is ambiguous."""
    image_keys = list(map(get_path_key, image_paths))
    entries = [entry for file in files for entry in file.images]
    has_file_per_image = all(file.format != "COCO" for file in files)
    if has_file_per_image and len(entries) == len(image_keys) == 1:
        return [entries]
    paired_entries: list[list[AnnotatedImage]] = [[] for _ in image_keys]

    def add_pairs(pair_keys: Callable[..., Pairs], path_index: int) -> None:
        used_entries = {entry for image_entries in paired_entries for entry in image_entries}
        entries_by_key: dict[PathKey, list[AnnotatedImage]] = defaultdict(list)
        for entry in entries:
            if entry not in used_entries and path_index < len(entry.image_paths):
                entries_by_key[get_path_key(entry.image_paths[path_index])].append(entry)
        if keys := list(entries_by_key):
            for image_index, key_index in pair_keys(image_keys, keys).items():
                paired_entries[image_index] = paired_entries[image_index] or entries_by_key[keys[key_index]]

    add_pairs(pair_by_stem, 0)
    if not all(paired_entries):
        add_pairs(pair_by_stem, 1)
    if has_file_per_image and not any(paired_entries):
        add_pairs(pair_by_similar_name, 0)
    return paired_entries


def pair_by_stem(images: Sequence[PathKey], candidates: Sequence[PathKey]) -> Pairs:
    """Pair paths that have the same stem. If a stem is repeated, the directories determine its pairs.

    Raises:
        UserError: If the directories do not determine the pair of an image.
    """
    pairs: Pairs = {}
    for depth in range(max(map(len, images), default=0), 0, -1):
        pairs = _pair_unique_keys([key[-depth:] for key in images], [key[-depth:] for key in candidates]) | pairs
    image_stems = {key[-1] for index, key in enumerate(images) if index not in pairs}
    if not image_stems.isdisjoint(key[-1] for key in candidates):  # such as north/images/1 and north/labels/1
        similar_pairs = pair_by_similar_name(images, candidates).items()
        pairs = {image: other for image, other in similar_pairs if images[image][-1] == candidates[other][-1]} | pairs

    def count_shared_names(image: PathKey, candidate: PathKey) -> int:
        return len(set(image[:-1]).intersection(candidate[:-1]))

    # val/1 is not the annotation of train/1 if other images in train have annotations in a directory named train.
    max_counts: Counter[PathKey] = Counter()
    for image_index, index in pairs.items():
        directory = images[image_index][:-1]
        max_counts[directory] = max(max_counts[directory], count_shared_names(images[image_index], candidates[index]))

    def is_plausible(image: PathKey, candidate: PathKey) -> bool:
        return count_shared_names(image, candidate) >= max_counts[image[:-1]]

    pairs = {image: index for image, index in pairs.items() if is_plausible(images[image], candidates[index])}
    paired_indices = set(pairs.values())
    unpaired_candidates = {key[-1]: key for index, key in enumerate(candidates) if index not in paired_indices}
    for index, image in enumerate(images):
        if index not in pairs and (key := unpaired_candidates.get(image[-1])) and is_plausible(image, key):
            raise UserError(
                f"Several images or annotations are named {image[-1]!r}, so they cannot be paired. "
                "Use one source for each directory of images, with only its annotations in path."
            )
    return pairs


def pair_by_similar_name(images: Sequence[PathKey], candidates: Sequence[PathKey]) -> Pairs:
    """Pair paths by the rules for images and masks."""
    names_by_depth = zip(*(key[:-1] for key in (*images, *candidates)), strict=False)
    root_length = len(list(takewhile(lambda names: len(set(names)) == 1, names_by_depth)))
    image_indices, candidate_indices = (
        {FileMatch(Path(str(index)), "/".join(key[root_length:])): index for index, key in enumerate(keys)}
        for keys in (images, candidates)
    )
    pairs = find_pairs(list(image_indices), list(candidate_indices))
    return {image_indices[image]: candidate_indices[candidate] for image, candidate in pairs}


def pair_by_trailing_numbers(images: Sequence[PathKey], candidates: Sequence[PathKey]) -> Pairs:
    """Pair stems that end in the same numbers, such as 3band_AOI_1_img7 and Geo_AOI_1_img7. The pairs are guesses."""
    image_numbers, candidate_numbers = (
        [tuple(token for token in tokenize_name(key[-1]) if isinstance(token, int)) for key in keys]
        for keys in (images, candidates)
    )
    alternatives = [
        _pair_unique_keys([key[-count:] for key in image_numbers], [key[-count:] for key in candidate_numbers])
        for count in range(_MAX_TRAILING_NUMBERS, 0, -1)
    ]
    return max(alternatives, key=len)


def _pair_unique_keys(image_keys: Sequence[Hashable], candidate_keys: Sequence[Hashable]) -> Pairs:
    image_counts, candidate_counts = Counter(image_keys), Counter(candidate_keys)
    indices = {
        key: index for index, key in enumerate(candidate_keys) if image_counts[key] == candidate_counts[key] == 1
    }
    return {index: indices[key] for index, key in enumerate(image_keys) if key in indices}
