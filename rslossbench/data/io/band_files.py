"""Groups files that hold one band each into scenes, as Sentinel and Landsat products require."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rslossbench._utils.text import fold_name, normalize_text
from rslossbench.data.io.band_stack import BandStack, find_axis_mapping
from rslossbench.data.io.band_tokens import (
    find_band_token,
    get_band_key,
    is_auxiliary_name,
    is_band_name,
    replace_token,
)
from rslossbench.data.io.discovery import FileMatch, RasterOpener, find_files
from rslossbench.data.io.formats import as_raster_source
from rslossbench.data.io.raster import RasterSource
from rslossbench.errors import UserError

_SEPARATORS = "_-. "
_MAX_BANDS_PER_FILE = 2  # a band and its alpha channel
# Sentinel-2 has a band at up to three resolutions, and Sentinel-1 numbers its polarizations.
_RESOLUTION_PATTERN = re.compile(r"(?<![^\W_])r?([126]0)m(?![^\W_])", re.IGNORECASE)
_SENTINEL_1_NUMBER_PATTERN = re.compile(r"(?<=-[0-9a-f]{6})-00\d\Z")
_PRODUCT_SUFFIX_PATTERN = re.compile(r"_(sr|\(raw\))\Z", re.IGNORECASE)


@dataclass(frozen=True)
class BandScene(FileMatch):
    """The band files of one scene. `path` is the first file, and `name` does not contain a band name.

    Attributes:
        bands: The files in band order, by band name.
    """

    bands: Mapping[str, FileMatch] = field(default_factory=dict, hash=False)

    @property
    def raster(self) -> RasterSource:
        """A new stack of the bands."""
        return self.create_raster()

    @property
    def paths(self) -> list[Path]:
        """The file of each band."""
        return [file.path for file in self.bands.values()]

    def create_raster(self, open_raster: RasterOpener = as_raster_source) -> RasterSource:
        """Return the stack of the bands."""
        return BandStack({name: file.create_raster(open_raster) for name, file in self.bands.items()})


def group_band_files(
    files: Sequence[FileMatch], extra_names: Collection[str] = ()
) -> tuple[list[BandScene], list[FileMatch]]:
    """Find the files whose paths differ only in a band name, and that cover the same extent with one band each.

    Args:
        files: Any raster files.
        extra_names: Band names to recognize in addition to the usual ones.

    Returns:
        The scenes with their bands in the standard order, and the files that belong to no scene. The auxiliary files
        of a scene, and coarser copies of its bands, are in neither.
    """
    scenes, grouped_files = [], set()
    are_bands: dict[tuple[str, ...], bool] = {}  # one scene decides for all scenes with the same band names
    all_names = {fold_name(file.name) for file in files}
    for candidate, members in find_candidate_scenes(files, extra_names):
        if len(names := tuple(candidate.bands)) > 1:
            if names not in are_bands:
                are_bands[names] = _is_one_scene(candidate, all_names)
            if are_bands[names]:
                scenes.append(candidate)
                grouped_files.update(members)
    directories = {_find_safe_directory(path) or path.parent for scene in scenes for path in scene.paths}

    def belongs_to_scene(file: FileMatch) -> bool:
        is_auxiliary = file.path.parent in directories and is_auxiliary_name(file.path.stem)
        return file in grouped_files or is_auxiliary or _find_safe_directory(file.path) in directories

    return scenes, [file for file in files if not (scenes and belongs_to_scene(file))]


def find_candidate_scenes(
    files: Sequence[FileMatch], extra_names: Collection[str] = ()
) -> list[tuple[BandScene, list[FileMatch]]]:
    """Group files by name alone. Each scene is returned with its files, including the coarser copies of its bands."""
    groups: dict[tuple[str, ...], list[tuple[str, FileMatch]]] = defaultdict(list)
    for file in files:
        token = find_band_token(file.name, extra_names) or find_band_token(file.path.parent.name, extra_names)
        if token and not is_auxiliary_name(file.path.stem):
            template = _remove_band_parts(normalize_text(file.path.with_suffix("").as_posix()), token)
            groups[template, file.path.suffix.lower(), file.variable or ""].append((token, file))
    candidates = []
    for members in groups.values():
        finest_members: dict[tuple[int, int, str], tuple[str, FileMatch]] = {}
        for token, file in sorted(members, key=lambda member: _RESOLUTION_PATTERN.findall(member[1].path.stem)):
            finest_members.setdefault(get_band_key(token), (token, file))
        bands = dict(member for _, member in sorted(finest_members.items()))
        candidates.append((create_band_scene(bands), [file for _, file in members]))
    return candidates


def create_band_scene(bands: Mapping[str, FileMatch]) -> BandScene:
    """Return the scene of `bands`, named after its SAFE directory, or after its first file without the band name."""
    token, file = next(iter(bands.items()))
    if safe_directory := _find_safe_directory(file.path):
        name = wildcard_text = normalize_text(safe_directory.stem)
    else:
        parts = _remove_band_parts(file.name, token).split("/")
        parts = [part for part in (_PRODUCT_SUFFIX_PATTERN.sub("", part.strip(_SEPARATORS)) for part in parts) if part]
        repeats_directory = len(parts) > 1 and parts[-1] == parts[-2]
        name = "/".join(parts[:-1] if repeats_directory else parts) or normalize_text(file.path.resolve().parent.name)
        wildcard_text = name if repeats_directory else file.wildcard_text.replace(token, "").strip(_SEPARATORS)
    return BandScene(file.path, name, wildcard_text, file.variable, bands)


def rename_bands(scene: BandScene, bands: Sequence[tuple[str, FileMatch]]) -> BandScene:
    """Return `scene` with other bands. A repeated name, such as B04 of a second date, is numbered."""
    unique_bands: dict[str, FileMatch] = {}
    for index, (name, file) in enumerate(bands, start=1):
        unique_bands[f"{name} ({index})" if name in unique_bands else name] = file
    return replace(scene, bands=unique_bands)


def _remove_band_parts(text: str, token: str) -> str:
    """Remove the band name, with its preceding separator, and the other parts in which band files differ."""
    text = _RESOLUTION_PATTERN.sub("\0", replace_token(_SENTINEL_1_NUMBER_PATTERN.sub("", text), token, "\0"))
    return re.sub(r"[_\-. ]?\0", "", text)


def _find_safe_directory(path: Path) -> Path | None:
    if ".safe" not in str(path).lower():
        return None
    return next((parent for parent in path.parents if parent.suffix.lower() == ".safe"), None)


def _is_one_scene(candidate: BandScene, all_names: Collection[str]) -> bool:
    """Distinguish bands from tiles or plots with names such as B1 and B2."""
    try:
        all_metadata = [file.create_raster().metadata for file in candidate.bands.values()]
    except UserError:  # reading the stack reports the unreadable file
        return True
    grids = [metadata.grid for metadata in all_metadata]
    for name, metadata in zip(candidate.bands, all_metadata, strict=True):
        if is_band_name(name) and metadata.band_count > _MAX_BANDS_PER_FILE:
            return False
    if any(find_axis_mapping(grid, grids[0]) is None for grid in grids):
        return False
    if all(grid.transform for grid in grids):
        return True
    # Without a georeference, the evidence is weaker: B1 is a tile if it has two bands, or if A1 or C1 exists.
    if any(metadata.band_count == 2 and not metadata.has_alpha for metadata in all_metadata):
        return False
    return not any(
        fold_name(replace_token(file.name, token, letter + token[1:])) in all_names
        for token, file in candidate.bands.items()
        for letter in "ac"
    )


def get_band_globs(scenes: Sequence[BandScene], directory: Path) -> list[str] | None:
    """Return one glob per band, relative to `directory`, that matches exactly that band's file in each scene.

    Returns:
        None if the scenes have different bands or no such globs are found. One scene always has globs.
    """
    if len({tuple(map(get_band_key, scene.bands)) for scene in scenes}) > 1:
        return None
    patterns = []
    for files in zip(*(scene.bands.values() for scene in scenes), strict=True):
        paths = [
            file.path.relative_to(directory) if file.path.is_relative_to(directory) else file.path for file in files
        ]
        expected_paths = {file.path for file in files}
        for pattern in _generalize_paths(paths):
            if {file.path for file in find_files(pattern, directory)} == expected_paths:
                patterns.append(f"{pattern}:{files[0].variable}" if files[0].variable else pattern)
                break
        else:
            return None
    return patterns


def _generalize_paths(paths: Sequence[Path]) -> list[str]:
    """Return globs that match all `paths`: with the common suffix of each component, then also with its prefix."""
    if len(paths) == 1:
        return [paths[0].as_posix()]
    if len({len(path.parts) for path in paths}) > 1:
        return []

    def generalize_names(names: Sequence[str], keeps_prefix: bool) -> str:
        if len(set(names)) == 1:
            return glob.escape(names[0])
        prefix = re.sub(r"[^\W_]+\Z", "", os.path.commonprefix(list(names))) if keeps_prefix else ""
        suffix = os.path.commonprefix([name[len(prefix) :][::-1] for name in names])[::-1]
        return "*".join(map(glob.escape, (prefix, re.sub(r"\A[^\W_]+", "", suffix))))

    components = list(zip(*(path.parts for path in paths), strict=True))
    return [
        Path(*(generalize_names(names, keeps_prefix) for names in components)).as_posix()
        for keeps_prefix in (False, True)
    ]
