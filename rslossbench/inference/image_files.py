"""Resolves the IMAGE arguments of one modality to its images, which may be band files or map tiles."""

from collections.abc import Sequence
from pathlib import Path

from rslossbench.data.io.band_files import BandScene, group_band_files, rename_bands
from rslossbench.data.io.band_tokens import find_band_token, get_band_key
from rslossbench.data.io.discovery import FileMatch
from rslossbench.data.io.geotiff_output import is_prediction_file
from rslossbench.data.io.scene_files import find_raster_files, find_scene_files
from rslossbench.data.io.tiles import TileFile, TileScheme, georeference_tiles, validate_tile_scheme
from rslossbench.errors import UserError
from rslossbench.storage.inputs import InputSpec


def find_image_files(
    patterns: Sequence[str], inputs: InputSpec, modality: str, like: str | None, tile_scheme: TileScheme | None
) -> list[FileMatch]:
    """Find the images of one modality.

    Args:
        patterns: Files, directories or globs. Band files among their matches are stacked by name, as the run's were.
            A comma-separated list names the files of a stack explicitly. Outputs of `predict` are omitted, unless
            there is no other match.
        inputs: The imagery of the run.
        modality: The modality.
        like: The name of the only source whose bands to consider, or None for all sources.
        tile_scheme: The scheme of map tiles, or None to detect it.

    Raises:
        UserError: If a pattern matches nothing, a scene lacks a band, or the band order or tile scheme is ambiguous.
    """
    specs = inputs.get_specs(modality, like)
    band_lists = [spec.stacked_files for spec in specs if spec.stacked_files]
    if names := inputs.band_names.get(modality):
        band_lists += [
            tuple(filter(None, band_list))
            for band_list in (names.descriptions, names.standard_names)
            if band_list and all(band_list) and len(set(band_list)) == len(band_list)  # names repeat for each date
        ]
    files: list[FileMatch] = []
    listed_scenes: list[FileMatch] = []
    for pattern in patterns:
        if matches := find_raster_files(pattern, Path()):
            files += matches
        elif "," in pattern and (scenes := find_scene_files(pattern.split(","), Path())):
            listed_scenes += [_select_bands(scene, band_lists) or scene for scene in scenes]
        else:
            raise UserError(f"No image matches {pattern}.")
    if len(files) > 1:
        # A class map's color table is decoded to RGB, so an earlier map in the directory would pass as a tile.
        files = [file for file in files if not is_prediction_file(file.path)] or files
    if any(spec.file_bands > 1 for spec in specs):
        files = _stack_band_files(files, band_lists)
    files = georeference_tiles([*files, *listed_scenes], tile_scheme)
    validate_tile_scheme(files[0], tile_scheme)
    is_assumed_xyz = tile_scheme is None and isinstance(files[0], TileFile) and not files[0].is_tms
    if is_assumed_xyz and any(spec.is_tms for spec in specs):
        raise UserError(
            f"The run was trained on TMS tiles, and the path {files[0].path} does not determine whether y counts from "
            "the south. Pass --tile-scheme tms or --tile-scheme xyz."
        )
    return files


def _stack_band_files(files: list[FileMatch], band_lists: Sequence[Sequence[str]]) -> list[FileMatch]:
    extra_names = {name for band_list in band_lists for name in band_list}
    scenes, other_files = group_band_files(files, extra_names)
    stacks = []
    for scene in scenes:
        if (stack := _select_bands(scene, band_lists)) is None:
            requirement = f"needs {', '.join(band_lists[0])}" if band_lists else "does not record its band names"
            raise UserError(
                f"The scene of {scene.path} has files of the bands {', '.join(scene.bands)}, but the run "
                f"{requirement}. List the files in the run's band order, separated by commas, as in "
                f"{','.join(map(str, scene.paths[:2]))}."
            )
        stacks.append(stack)
    directories = {path.parent for scene in scenes for path in scene.paths}

    def is_unused_layer(file: FileMatch) -> bool:
        """Return whether a file beside band files is another layer, such as a mask, and not an image or a band."""
        is_candidate = file.path.parent in directories and not find_band_token(file.name, extra_names)
        return is_candidate and file.create_raster().metadata.band_count == 1

    return [*stacks, *(file for file in other_files if not is_unused_layer(file))]


def _select_bands(scene: FileMatch, band_lists: Sequence[Sequence[str]]) -> FileMatch | None:
    """Return `scene` with the bands of the first list that it has all of, or None if there is no such list."""
    if not isinstance(scene, BandScene):
        return None
    bands = {get_band_key(name): (name, file) for name, file in scene.bands.items()}
    for band_list in band_lists:
        if bands.keys() >= set(keys := list(map(get_band_key, band_list))):
            return rename_bands(scene, [bands[key] for key in keys])
    return None
