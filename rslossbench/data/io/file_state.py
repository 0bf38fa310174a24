"""The state of an image file and of its sidecars, which changes whenever their content does."""

# pathlib would triple the time for each file.
# ruff: noqa: PTH116, PTH118, PTH208
import os
import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from rslossbench._utils.hashing import get_file_version, is_recently_modified
from rslossbench._utils.text import fold_name

_IMAGE_SUFFIXES = (".tif", ".tiff", ".png", ".jpg", ".jpeg")


class FileState(NamedTuple):
    """The path and `get_file_version` of an image, and of each file in its directory that may be a sidecar."""

    image: str
    sidecars: str


def read_file_state(path: str) -> FileState | None:
    """Return the state of a TIFF, PNG or JPEG file, or None if it is another file or too recent to have a state."""
    directory, filename = os.path.split(path)
    if not filename.lower().endswith(_IMAGE_SUFFIXES):
        return None
    try:
        path.encode()  # GDAL must reject a path that is not UTF-8
        if is_recently_modified(directory_stat := os.stat(directory or os.curdir)):
            return None
        sidecar_paths = _index_sidecars(directory, get_file_version(directory_stat))
        descriptions = []
        for file_path in (path, *sidecar_paths.get(fold_name(filename.rpartition(".")[0]), ())):
            if is_recently_modified(stat := os.stat(file_path)):
                return None
            descriptions.append(f"{file_path}{get_file_version(stat)}")
    except (OSError, ValueError):
        return None
    return FileState(descriptions[0], "".join(descriptions[1:]))


@lru_cache(maxsize=256)
def _index_sidecars(directory: str, version: tuple[int, ...]) -> dict[str, list[str]]:
    """Return the paths of all files but images, under each prefix of their name that a dot or underscore follows."""
    paths_by_stem = defaultdict(list)
    for filename in sorted(os.listdir(directory or os.curdir)):
        if not filename.lower().endswith(_IMAGE_SUFFIXES):
            for match in re.finditer("[._]", filename):
                paths_by_stem[fold_name(filename[: match.start()])].append(os.path.join(directory, filename))
    return dict(paths_by_stem)
