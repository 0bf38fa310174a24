"""Writes a tiled or Cloud Optimized GeoTIFF, region by region and from top to bottom."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.filesystem import remove_path
from rslossbench._utils.ownership import RECORD_KEY, OutputRecord, Owner
from rslossbench.data.io.band_stack import BandStack
from rslossbench.data.io.gdal import GdalFile, open_gdal_dataset
from rslossbench.data.io.geotiff_output import (
    BLOCK_SIZE,
    PixelDigest,
    compute_content_digest,
    hash_blocks,
    translate_to_os_error,
)
from rslossbench.data.io.grid import Grid
from rslossbench.data.io.raster import RasterSource

_TILED_OPTIONS = {
    "driver": "GTiff",
    "tiled": True,
    "blockxsize": BLOCK_SIZE,
    "blockysize": BLOCK_SIZE,
    "bigtiff": "if_safer",
    "compress": "deflate",
    "zlevel": 3,
}
_STAGING_OPTIONS = _TILED_OPTIONS | {"sparse_ok": True, "zlevel": 1}
_COG_OPTIONS = {
    "driver": "COG",
    "blocksize": BLOCK_SIZE,
    "bigtiff": "if_safer",
    "compress": "deflate",
    "level": 3,
    "resampling": "nearest",  # "mode" takes 14 times as long, also in empty blocks
}


class BlockWriter:
    """Writes only the blocks of an open file that have data, each once, since a compressed block is never replaced."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.pixel_digest = PixelDigest(file.nodata)

    def start_region(self, top: int, left: int, shape: tuple[int, int]) -> Callable[[NDArray[Any]], None]:
        """Return a function that appends [bands, rows, columns] values to a window of `shape`.

        No block may have data of two regions.
        """
        file, bottom, right = self._file, top + shape[0], left + shape[1]
        buffer_left = left - left % BLOCK_SIZE
        buffer_shape = min(BLOCK_SIZE, file.height), min(right + -right % BLOCK_SIZE, file.width) - buffer_left
        buffer = np.full((file.count, *buffer_shape), file.nodata, dtype=file.dtypes[0])

        def append_rows(rows: NDArray[Any]) -> None:
            nonlocal top
            while rows.size:
                offset = top % BLOCK_SIZE
                count = min(rows.shape[1], BLOCK_SIZE - offset)
                buffer[:, offset : offset + count, left - buffer_left : right - buffer_left] = rows[:, :count]
                if offset + count == BLOCK_SIZE or top + count == bottom:
                    self._write_blocks(top - offset, buffer_left, buffer[:, : file.height - (top - offset)])
                    buffer.fill(file.nodata)
                rows, top = rows[:, count:], top + count

        return append_rows

    def _write_blocks(self, top: int, left: int, pixels: NDArray[Any]) -> None:
        for offset in range(0, pixels.shape[2], BLOCK_SIZE):
            block, block_left = pixels[:, :, offset : offset + BLOCK_SIZE], left + offset
            if self.pixel_digest.add_block(top, block_left, block):
                self._file.write(block, window=((top, top + block.shape[1]), (block_left, block_left + block.shape[2])))


@contextmanager
def open_geotiff_writer(
    path: Path,
    owner: Owner,
    profile: Mapping[str, Any],
    band_names: Sequence[str],
    tags: Mapping[str, str],
    palette: Sequence[tuple[int, int, int]] = (),
    is_sparse: bool = False,
    is_cog: bool = False,
) -> Iterator[BlockWriter]:
    """Write to a staging file, and copy it to a GeoTIFF with an ownership record on exit.

    Args:
        path: The file to create, usually a temporary path of `replace_files`.
        owner: The owner to record.
        profile: A result of `read_grid_profile`, with "dtype" and "nodata".
        band_names: The description of each band.
        tags: The metadata tags.
        palette: The RGB color of each value of the first band.
        is_sparse: Whether to omit the blocks without data, which some readers other than GDAL do not support.
        is_cog: Whether to write a Cloud Optimized GeoTIFF, which has overviews but which GDAL does not edit in place.

    Yields:
        The writer of the pixels.

    Raises:
        OSError: If the file cannot be written.
    """
    import rasterio.shutil

    staging_path = path.with_name(f"{path.name}.tif")
    try:
        with translate_to_os_error():
            with open_gdal_dataset(staging_path, "w", count=len(band_names), **profile, **_STAGING_OPTIONS) as file:
                file.descriptions = tuple(band_names)
                file.update_tags(**tags)
                if palette:
                    file.write_colormap(1, {index: (*color, 255) for index, color in enumerate(palette)})
                yield (writer := BlockWriter(file))
            # Closing a file writes its last blocks and its tags, and rasterio does not raise if that fails.
            with suppress(OSError), translate_to_os_error():
                pixel_digest = writer.pixel_digest.get_hex()
                with open_gdal_dataset(staging_path, "r+", driver="GTiff") as file:
                    record = OutputRecord(owner, compute_content_digest(file, pixel_digest)).serialize()
                    file.update_tags(**{RECORD_KEY: record})
                    options = _COG_OPTIONS if is_cog else _TILED_OPTIONS
                    if profile["dtype"] == "float32":
                        options = options | {"predictor": "yes" if is_cog else 3}
                    rasterio.shutil.copy(file, path.absolute(), sparse_ok=is_sparse, **options)
                with open_gdal_dataset(path, GEOREF_SOURCES="NONE") as file:
                    if hash_blocks(file) == pixel_digest and file.tags().get(RECORD_KEY) == record:
                        return
        raise OSError("the file is incomplete. Check the free disk space and the file size limit")
    finally:
        remove_path(staging_path)


def read_grid_profile(grid: Grid, raster: RasterSource) -> dict[str, Any]:
    """Return the size and georeference of `grid` for rasterio, or else the control points or RPCs of `raster`."""
    from affine import Affine

    profile: dict[str, Any] = {"height": grid.height, "width": grid.width}
    if grid.transform:
        profile |= {"crs": grid.crs, "transform": Affine(*grid.transform)}
    reference = raster.reference if isinstance(raster, BandStack) else raster
    if grid.is_georeferenced or not isinstance(reference, GdalFile):
        return profile
    with open_gdal_dataset(reference.data_path) as file:
        if grid.transform:
            return profile | {"crs": file.crs}  # a grid omits a local CRS
        control_points, crs = file.gcps
        return profile | ({"gcps": control_points, "crs": crs} if control_points else {"rpcs": file.rpcs})
