"""Resolves a value of `images` to one entry per scene, which is a file or the band files of that scene."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from rslossbench._utils.text import normalize_text
from rslossbench.data.io.band_files import (
    BandScene,
    create_band_scene,
    find_candidate_scenes,
    get_band_globs,
    group_band_files,
    rename_bands,
)
from rslossbench.data.io.band_tokens import find_band_token, get_band_key
from rslossbench.data.io.discovery import FileMatch, find_files, format_paths, pair_files
from rslossbench.data.io.formats import split_variable
from rslossbench.errors import UserError


def find_raster_files(pattern: str, base_directory: Path) -> list[FileMatch]:
    """Call `find_files`, and also search inside SAFE directories and the root directory of z/x/y tiles."""
    directory_pattern = pattern.strip().rstrip("/\\")
    if directory_pattern.lower().endswith(".safe"):
        return find_files(f"{directory_pattern}/**/*", base_directory)
    return find_files(pattern, base_directory) or find_files(
        f"{directory_pattern}/[0-9]*/[0-9]*/[0-9]*", base_directory
    )


def find_scene_files(
    patterns: str | Sequence[str],
    base_directory: Path,
    is_included: Callable[[FileMatch], bool] = lambda _: True,
    masks: Sequence[FileMatch] = (),
) -> list[FileMatch]:
    """Find the scenes of one modality.

    Args:
        patterns: A glob, whose matches are scenes or band files, or a list of globs whose matches are stacked.
        base_directory: The directory that relative globs start from.
        is_included: A filter for the matches, which applies before they are grouped.
        masks: The source's masks. Files that have one mask each are not bands, whatever their names.

    Returns:
        A file or a `BandScene` per scene. The list is empty if no glob matches a file.

    Raises:
        UserError: If a scene lacks a band, or it is ambiguous which files are bands.
    """
    patterns = [patterns] if isinstance(patterns, str) else patterns
    all_files = [list(filter(is_included, find_raster_files(pattern, base_directory))) for pattern in patterns]
    if not any(all_files):
        return []
    if len(patterns) == 1:
        [files] = all_files
        return files if len(files) == len(masks) else _stack_matches(files, patterns[0], base_directory)
    if unmatched := [pattern for pattern, files in zip(patterns, all_files, strict=True) if not files]:
        raise UserError(f"In images, {unmatched[0]!r} matches no file in {base_directory.absolute()}. Check the path.")
    all_scenes = list(map(_find_single_band_scenes, all_files))
    name_counts = Counter(next(iter(scenes[0].bands)) for scenes in all_scenes if scenes)
    for index, (pattern, files, scenes) in enumerate(zip(patterns, all_files, all_scenes, strict=True)):
        # A word in the files of several globs, as in rgb/red_hill.tif and dsm/red_hill.tif, does not name a band.
        if not scenes or name_counts[next(iter(scenes[0].bands))] > 1:
            all_scenes[index] = [
                file if isinstance(file, BandScene) else create_band_scene({_get_band_name(pattern): file})
                for file in _stack_matches(files, pattern, base_directory)
            ]
    scenes, scene_bands = all_scenes[0], [list(scene.bands.items()) for scene in all_scenes[0]]
    for pattern, other_scenes in zip(patterns[1:], all_scenes[1:], strict=True):
        for bands, other in zip(scene_bands, pair_files(scenes, other_scenes, f"band file {pattern!r}"), strict=True):
            bands += other.bands.items()
    return list(map(rename_bands, scenes, scene_bands))


def _stack_matches(files: list[FileMatch], pattern: str, base_directory: Path) -> list[FileMatch]:
    """Return the scenes that `files` form if they are band files, and otherwise `files`."""
    scenes, other_files = group_band_files(files)
    if not scenes:
        return files
    fullest = max(scenes, key=lambda scene: len(scene.bands))
    keys = set(map(get_band_key, fullest.bands))
    if incomplete := next((scene for scene in scenes if set(map(get_band_key, scene.bands)) != keys), None):
        cause = f"the scene of {incomplete.path} has the bands {', '.join(incomplete.bands)}"
    elif other_files:
        cause = f"it also matches {format_paths(other_files)}"
    else:
        return list(scenes)
    globs = get_band_globs(scenes, base_directory) or get_band_globs([fullest], base_directory)
    raise UserError(
        f"{pattern!r} matches the files of the bands {', '.join(fullest.bands)}, but {cause}. "
        f"List the files to stack, as in images = {json.dumps(globs, ensure_ascii=False)}."
    )


def _find_single_band_scenes(files: Sequence[FileMatch]) -> list[BandScene]:
    """Return a scene per file if all paths name the same band, and otherwise none.

    Coarser copies and quality masks of that band, which a glob such as **/*_B04*.jp2 also matches, are omitted.
    """
    scenes = [scene for scene, _ in find_candidate_scenes(files)]
    if files[0].variable or len({get_band_key(name) for scene in scenes for name in scene.bands}) != 1:
        return []
    return scenes if all(find_band_token(file.path.as_posix()) for file in files) else []


def _get_band_name(pattern: str) -> str:
    """Return the variable of a glob, its band name, or its last word: "dem" for */s1_dem.tif and for dem/*.tif."""
    file_pattern, variable = split_variable(normalize_text(pattern))
    if variable:
        return variable.rpartition("/")[2]
    words = re.findall(r"[^\W_]+", re.sub(r"\.\w+\Z|\[[^]]+\]", "", file_pattern))
    return find_band_token(re.split(r"[/\\]", file_pattern)[-1]) or (words[-1] if words else "band")
