"""Divides the rasters of a directory tree into groups of images and groups of masks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.indices import get_evenly_spaced_indices
from rslossbench.data.dataset_file.drafting.file_tree import MAX_INDIVIDUAL_FILES, FileTree, partition_items
from rslossbench.data.dataset_file.drafting.name_hints import (
    Role,
    count_alternative_words,
    get_name_role,
    infer_role,
    infer_split,
)
from rslossbench.data.io.band_files import BandScene
from rslossbench.data.io.discovery import FileMatch, tokenize_name
from rslossbench.data.io.raster import RasterSource
from rslossbench.errors import UserError

_WINDOW_SIZE = 96
_WINDOW_CENTERS = (0.2, 0.5, 0.8)
_MAX_MASK_BANDS = 4
_MAX_MASK_VALUES = 32
_MAX_NAMED_MASK_VALUES = 100
_BINARY_TOLERANCE = 24


def group_rasters(tree: FileTree, files: Sequence[FileMatch]) -> dict[Role, list[list[FileMatch]]]:
    """Return the groups of each role. A group's files share their directory, split and variable."""
    groups: dict[Role, list[list[FileMatch]]] = {"image": [], "mask": []}
    for directory_files in tree.partition_by_directory(files):
        roles = {file: role for batch in _iter_batches(tree, directory_files) for file, role in _classify(tree, batch)}
        directory_name = tree.get_relative_path(directory_files[0].path).parent.name
        if get_name_role(directory_name) == "image" and "image" not in roles.values():  # imagery with few values
            roles = {file: get_role_hint(tree, file) or role for file, role in roles.items()}

        def get_key(file: FileMatch, roles: dict[FileMatch, Role] = roles) -> tuple[Any, ...]:
            path = tree.get_relative_path(file.path)
            is_alternative = roles[file] == "mask" and count_alternative_words(path)[1] > 0
            bands = tuple(file.bands) if isinstance(file, BandScene) else ()
            return roles[file], bands, file.variable, infer_split(path), is_alternative

        for members in partition_items(filter(roles.__contains__, directory_files), get_key):
            has_unique_names = len({file.name for file in members}) == len(members)
            by_suffix = [members] if has_unique_names else partition_items(members, _get_suffix)
            groups[roles[members[0]]] += by_suffix
    return groups


def _sample_pixels(raster: RasterSource) -> NDArray[Any]:
    """Return the [N, bands] values of windows along the diagonal, or of the entire raster if it is small."""
    shape = raster.metadata.grid.shape
    starts = [[max(0, int(length * center) - _WINDOW_SIZE // 2) for length in shape] for center in _WINDOW_CENTERS]
    with raster.open() as read_window:
        windows = [
            read_window(slice(top, top + _WINDOW_SIZE), slice(left, left + _WINDOW_SIZE))[0]
            for top, left in (starts if max(shape) > _WINDOW_SIZE else [[0, 0]])
        ]
    return np.concatenate([window.reshape(-1, window.shape[2]) for window in windows])


def _get_suffix(file: FileMatch) -> str:
    return file.path.suffix.lower()


def get_role_hint(tree: FileTree, file: FileMatch) -> Role | None:
    """Return the role that the path of `file` suggests."""
    return "image" if isinstance(file, BandScene) else infer_role(tree.get_relative_path(file.path), file.variable)


def _iter_batches(tree: FileTree, files: Sequence[FileMatch]) -> Iterator[list[FileMatch]]:
    """Yield the files that can be classified together: those with the same suffix, hint and recurring affixes."""
    if len(files) <= MAX_INDIVIDUAL_FILES:
        yield from ([file] for file in files)
        return
    affixes = {file: _get_affixes(file) for file in files}
    counts = Counter(affix for file in files for affix in affixes[file])

    def get_key(file: FileMatch) -> tuple[Any, ...]:
        recurring_affixes = tuple(affix for affix in affixes[file] if counts[affix] > 1)
        return _get_suffix(file), file.variable, get_role_hint(tree, file), recurring_affixes

    yield from partition_items(files, get_key)


def _get_affixes(file: FileMatch) -> list[tuple[int, str]]:
    """Return the (index, token) of the first and last token of a file's stem, unless they are numbers."""
    tokens = tokenize_name(file.path.stem)
    return [(index, token) for index in (0, -1) if tokens and isinstance(token := tokens[index], str)]


def _classify(tree: FileTree, batch: Sequence[FileMatch]) -> list[tuple[FileMatch, Role]]:
    """Give every file of `batch` the role of most of a sample. Return no files if the sample is unreadable."""
    votes = []
    for index in get_evenly_spaced_indices(len(batch), MAX_INDIVIDUAL_FILES):
        try:
            votes.append(_is_mask(tree.get_raster(batch[index]), get_role_hint(tree, batch[index])))
        except UserError as error:
            tree.add_error(error)
    role: Role = "mask" if sum(votes) > len(votes) / 2 else "image"
    return [(file, role) for file in batch] if votes else []


def _is_mask(raster: RasterSource, hint: Role | None) -> bool:
    """Classify a raster by the distribution of its values. The hint of its path decides the doubtful cases."""
    band_count = raster.metadata.band_count
    if band_count > _MAX_MASK_BANDS:
        return False
    pixels = _sample_pixels(raster)[:, :3]
    row_bytes = np.ascontiguousarray(pixels).view(f"V{pixels.shape[1] * pixels.itemsize}")
    counts = np.sort(np.unique(row_bytes, return_counts=True)[1])
    is_gray = band_count == 1 or bool((pixels == pixels[:, :1]).all())
    if hint == "mask":
        # Lossy compression and antialiasing add values to a mask, but it keeps large uniform regions.
        uniform_fraction = np.mean(row_bytes[1:] == row_bytes[:-1])
        return bool(len(counts) <= _MAX_NAMED_MASK_VALUES or uniform_fraction > 0.4 or _is_nearly_binary(pixels))
    if len(counts) == 1:  # a blank tile
        return hint is None and band_count == 1
    has_few_values = len(counts) <= min(_MAX_MASK_VALUES, len(pixels) / 4)
    if hint == "image":
        return has_few_values and is_gray
    return has_few_values or (is_gray and _is_nearly_binary(pixels))


def _is_nearly_binary(pixels: NDArray[Any]) -> bool:
    """Return whether nearly all values are close to 0 or 255, and both occur."""
    if pixels.dtype != np.uint8:
        return False
    is_low, is_high = pixels <= _BINARY_TOLERANCE, pixels >= 255 - _BINARY_TOLERANCE
    return bool(is_low.any() and is_high.any() and np.mean(is_low | is_high) > 0.8)
