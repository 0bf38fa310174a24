"""Selection of a raster reader by file suffix."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.arrays import ARRAY_SUFFIXES, CONTAINER_FORMATS, ArrayFile
from rslossbench.data.io.gdal import ENVI_DATA_SUFFIXES, GdalFile
from rslossbench.data.io.raster import ArrayRaster, RasterSource
from rslossbench.data.io.tiff_pages import is_page_stack

type Raster = Path | NDArray[Any] | RasterSource
"""A file, or an array of shape [H, W] or [H, W, bands]. `cube.mat:HSI` selects one variable of a file."""

_TIFF_SUFFIXES = (".tif", ".tiff", ".gtif", ".gtiff", ".geotiff")
_IMAGE_SUFFIXES = (
    *_TIFF_SUFFIXES,
    *(".png", ".jpg", ".jpeg", ".jp2", ".j2k", ".bmp", ".gif", ".webp", ".pgm", ".ppm", ".vrt", ".img", ".asc", ".ntf"),
)
_VARIABLE_PATTERN = re.compile(f"(.*?(?:{'|'.join(map(re.escape, CONTAINER_FORMATS))})):(.+)", re.IGNORECASE)


def is_raster_file(path: Path) -> bool:
    """Return whether a file that matched a wildcard is a raster, rather than a sidecar or an unrelated file."""
    suffix = path.suffix.lower()
    if suffix in (*ARRAY_SUFFIXES, *_IMAGE_SUFFIXES):
        return True
    header_paths = (path.with_suffix(".hdr"), path.with_name(f"{path.name}.hdr"))
    return suffix in ENVI_DATA_SUFFIXES and any(header_path.exists() for header_path in header_paths)


def split_variable(text: str) -> tuple[str, str | None]:
    """Split `cube.mat:HSI` or `a.h5:group/image` into the path and the variable, which is None if there is none."""
    match = _VARIABLE_PATTERN.fullmatch(text) if ":" in text else None
    return (match[1], match[2]) if match else (text, None)


def as_raster_source(
    raster: Raster | str, array_name: str = "an array", bands_first: bool | None = None
) -> RasterSource:
    """Wrap a path or an array in the `RasterSource` for its format, without reading its pixels.

    Args:
        raster: A path, an array, or a `RasterSource`, which is returned unchanged.
        array_name: The name of an in-memory array in error messages.
        bands_first: The axis order of an `ArrayFile`, or None if it is unknown.

    Returns:
        The raster source.
    """
    if isinstance(raster, RasterSource):
        return raster
    if isinstance(raster, np.ndarray):
        return ArrayRaster(raster, array_name)
    filename, variable = split_variable(str(raster))
    path = raster if isinstance(raster, Path) and variable is None else Path(filename)
    suffix = path.suffix.lower()
    if suffix in ARRAY_SUFFIXES or (suffix in _TIFF_SUFFIXES and is_page_stack(path)):
        return ArrayFile(path, variable, bands_first)
    return GdalFile(path)
