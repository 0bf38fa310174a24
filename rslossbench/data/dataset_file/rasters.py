"""Finds the image and mask files of a source, and pairs them into scenes."""

import glob
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from pathlib import Path

from rslossbench.data.dataset_file.schema import SourceConfig
from rslossbench.data.io.arrays import ArrayFile
from rslossbench.data.io.discovery import FileMatch, pair_files
from rslossbench.data.io.formats import as_raster_source
from rslossbench.data.io.georeference import GeoreferencedRaster
from rslossbench.data.io.raster import MissingRaster, RasterSource
from rslossbench.data.io.scene_files import find_raster_files, find_scene_files
from rslossbench.data.io.sidecars import parse_crs
from rslossbench.data.io.tiles import TileFile, georeference_tiles, validate_tile_scheme
from rslossbench.data.spec import Scene
from rslossbench.errors import UserError


def format_no_match(key: str, pattern: str, base_directory: Path, noun: str = "file") -> str:
    """Return the error message for a key whose glob matches nothing."""
    return f"{key} = {pattern!r} matches no {noun} in {base_directory.absolute()}. Check the path."


class SceneFinder:
    """Finds the scenes of the sources of one dataset file, whose relative paths start from `base_directory`."""

    def __init__(self, base_directory: Path) -> None:
        self._base_directory = base_directory
        # Sources that refer to the same file share its metadata and content hash.
        self._get_raster: Callable[..., RasterSource] = cache(as_raster_source)

    def find_scenes(self, config: SourceConfig, excluded_paths: Collection[Path]) -> list[Scene]:
        """Return the scenes of a source, with their names, images and masks.

        Args:
            config: A source that has `images`.
            excluded_paths: The files to skip.

        Raises:
            UserError: If a glob matches nothing, or files cannot be paired.
        """
        mask_files = self._find_masks(config.masks, excluded_paths) if config.masks else []
        # An image glob such as *.tif may also match masks such as *_mask.tif.
        mask_keys = {(file.path, file.variable) for file in mask_files}

        def is_image(file: FileMatch) -> bool:
            return file.path not in excluded_paths and (file.path, file.variable) not in mask_keys

        files_by_modality = {
            modality: georeference_tiles(
                find_scene_files(patterns, self._base_directory, is_image, mask_files), config.tile_scheme
            )
            for modality, patterns in config.images.items()
        }
        image_files = next((files for files in files_by_modality.values() if files), None)
        if image_files is None:
            noun = "file other than masks" if mask_files else "file"
            raise UserError(
                format_no_match("images", next(iter(config.images.values()))[0], self._base_directory, noun)
            )
        if isinstance(first_file := image_files[0], TileFile):
            mask_files = georeference_tiles(mask_files, "tms" if first_file.is_tms else "xyz")
        validate_tile_scheme(first_file, config.tile_scheme)

        pair_rasters = partial(self._pair_rasters, image_files, _validate_crs(config.crs) if config.crs else None)
        rasters_by_modality = {
            modality: pair_rasters(files, config.images[modality], f"{modality} file", config.bands_first)
            for modality, files in files_by_modality.items()
        }
        masks = pair_rasters(mask_files, [config.masks], "mask") if config.masks else None
        scenes = []
        for index, file in enumerate(image_files):
            images = {modality: rasters[index] for modality, rasters in rasters_by_modality.items()}
            scenes.append(Scene(file.name, images, masks[index] if masks else None))
        _validate_row_order(scenes[0])
        return scenes

    def _find_masks(self, pattern: str, excluded_paths: Collection[Path]) -> list[FileMatch]:
        files = [file for file in find_raster_files(pattern, self._base_directory) if file.path not in excluded_paths]
        if not files:
            raise UserError(format_no_match("masks", pattern, self._base_directory))
        return files

    def _pair_rasters(
        self,
        image_files: Sequence[FileMatch],
        crs: str | None,
        files: Sequence[FileMatch],
        patterns: Sequence[str],
        description: str,
        bands_first: bool | None = None,
    ) -> list[RasterSource]:
        """Return one raster per image from `files`, the matches of `patterns`."""

        def open_raster(path: Path) -> RasterSource:
            raster = self._get_raster(path, bands_first=bands_first)
            return GeoreferencedRaster(raster, crs) if crs else raster

        if not files:
            return [MissingRaster(format_no_match("images", patterns[0], self._base_directory))] * len(image_files)
        is_literal_path = len(files) == 1 and glob.escape(patterns[0]) == patterns[0] and not files[0].wildcard_text
        if is_literal_path and len(image_files) > 1:
            mosaic = files[0].create_raster(open_raster)
            if mosaic.metadata.grid.is_georeferenced:
                return [mosaic] * len(image_files)
        paired_files = files if files is image_files else pair_files(image_files, files, description)
        return [file.create_raster(open_raster) for file in paired_files]


def _validate_crs(text: str) -> str:
    from pyproj.exceptions import CRSError

    try:
        crs = parse_crs(text)
    except CRSError:
        crs = None
    if crs is None:
        raise UserError(f"crs = {text!r} is not a geographic or projected CRS known to PROJ, such as 'EPSG:32616'.")
    return crs


def _validate_row_order(scene: Scene) -> None:
    """Reject an array mask without coordinates for a NetCDF image that is flipped to north-up when it is read."""
    image, mask = next(iter(scene.images.values())), scene.mask
    if not (isinstance(image, ArrayFile) and isinstance(mask, ArrayFile)):
        return
    if image.is_bottom_up and mask.metadata.grid.transform is None:
        raise UserError(
            f"{image.name} stores its rows from south to north, and {mask.name} has no coordinates, so its row order "
            "is ambiguous. Save the mask with the image's coordinates, or as a GeoTIFF."
        )
