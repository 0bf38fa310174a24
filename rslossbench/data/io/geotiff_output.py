"""The ownership record of a GeoTIFF that `predict` writes, and the sidecar files that a GIS adds to it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.hashing import hash_json
from rslossbench._utils.ownership import RECORD_KEY, Output, OutputRecord
from rslossbench.data.io.gdal import GdalFile, open_gdal_dataset
from rslossbench.errors import UserError

BLOCK_SIZE = 256
RUN_TAG = "rslossbench_run"
GEOTIFF_SUFFIXES = (".tif", ".tiff")
_SIDECAR_SUFFIXES = (".aux.xml", ".aux", ".ovr", ".ovr.aux.xml", ".msk", ".msk.ovr", ".vat.dbf", ".vat.cpg")
# Written by GDAL, QGIS and ArcGIS when they open a file or build its overviews.
_DERIVED_TAG_PREFIXES = ("STATISTICS_", "OVR_RESAMPLING_ALG", "DataType", "RepresentationType")
_USER_DEFINED_ELEMENTS = (b"<CategoryNames", b"<GDALRasterAttributeTable")


class PixelDigest:
    """A digest of the blocks of a raster that have data. It does not depend on the order in which they are added."""

    def __init__(self, nodata: float | None) -> None:
        self._nodata = nodata
        self._block_digests: dict[tuple[int, int], str] = {}

    def add_block(self, top: int, left: int, block: NDArray[Any]) -> bool:
        """Add a block of shape [bands, rows, columns], and return whether it has data."""
        if has_data := not ((block == self._nodata) | np.isnan(block)).all():
            self._block_digests[top, left] = hashlib.sha256(block.tobytes()).hexdigest()
        return has_data

    def get_hex(self) -> str:
        """Return the digest of the blocks so far."""
        return hash_json(sorted(self._block_digests.items()))


class GeoTiffOutput(Output):
    """A GeoTIFF with the record in a tag.

    The digest covers what GDAL reads from the file and its sidecars: the pixels, the georeference, the palette, the
    nodata value, the mask flags, the band names and the tags. It excludes statistics, overviews and compression.
    """

    @property
    def sidecar_paths(self) -> list[Path]:
        """The files that would describe the previous content after a replacement."""
        paths = dict.fromkeys([self.path, self.path.resolve()] if self.path.is_symlink() else [self.path])
        return [path.with_name(path.name + suffix) for path in paths for suffix in _SIDECAR_SUFFIXES]

    def read_record(self) -> OutputRecord | None:
        """Return the record in the tag."""
        with _open_file(self.path) as file:
            return OutputRecord.parse(file.tags().get(RECORD_KEY))

    def compute_digest(self) -> str:
        """Return the digest, or an empty string if the file has class names or an attribute table in a sidecar."""
        for path in filter(Path.exists, self.sidecar_paths):
            content = path.read_bytes() if path.name.endswith(".aux.xml") else b""
            if path.suffix == ".dbf" or any(element in content for element in _USER_DEFINED_ELEMENTS):
                return ""
        with _open_file(self.path) as file:
            return compute_content_digest(file, hash_blocks(file))


def is_prediction_file(path: Path) -> bool:
    """Return whether `path` is a class map or a probability raster that `predict` wrote."""
    if path.suffix.lower() in GEOTIFF_SUFFIXES:
        with suppress(UserError):
            return RUN_TAG in GdalFile(path).tags
    return False


def compute_content_digest(file: Any, pixel_digest: str) -> str:
    """Return the digest of an open GeoTIFF whose `PixelDigest` is known."""
    return hash_json((pixel_digest, _read_metadata(file)))


def hash_blocks(file: Any) -> str:
    """Return the `PixelDigest` of an open GeoTIFF, without reading the blocks that a sparse file omits."""
    digest = PixelDigest(file.nodata)
    has_same_blocks = file.block_shapes[0] == (BLOCK_SIZE, BLOCK_SIZE)
    for top, left in product(range(0, file.height, BLOCK_SIZE), range(0, file.width, BLOCK_SIZE)):
        offset_tag = f"BLOCK_OFFSET_{left // BLOCK_SIZE}_{top // BLOCK_SIZE}"
        if not has_same_blocks or file.get_tag_item(offset_tag, "TIFF", bidx=1):
            digest.add_block(top, left, file.read(window=((top, top + BLOCK_SIZE), (left, left + BLOCK_SIZE))))
    return digest.get_hex()


def _read_metadata(file: Any) -> list[Any]:
    """Return the metadata that the digest covers, as JSON values."""
    from rasterio.enums import ColorInterp

    control_points, control_point_crs = file.gcps
    georeference = [
        [crs and crs.to_wkt() for crs in (file.crs, control_point_crs)],
        file.transform[:6],
        [(point.row, point.col, point.x, point.y, point.z) for point in control_points],
        file.tags(ns="RPC"),
    ]
    palette = file.colormap(1) if file.colorinterp[0] == ColorInterp.palette else None
    tags = [
        {key: value for key, value in file.tags(band).items() if not key.startswith(_DERIVED_TAG_PREFIXES)}
        for band in range(file.count + 1)
    ]
    tags[0].pop(RECORD_KEY, None)
    mask_flags = [sum(flag.value for flag in flags) for flags in file.mask_flag_enums]
    bands = [file.dtypes, file.nodatavals, file.descriptions, file.scales, file.offsets, mask_flags]
    return [file.shape, georeference, palette, bands, tags]


@contextmanager
def _open_file(path: Path) -> Iterator[Any]:
    with translate_to_os_error(), open_gdal_dataset(path) as file:
        yield file


@contextmanager
def translate_to_os_error() -> Iterator[None]:
    """Raise rasterio's errors as `OSError`, which the functions of `ownership` handle."""
    from rasterio._err import CPLE_BaseError  # `rasterio.shutil.copy` does not wrap it
    from rasterio.errors import RasterioError

    try:
        yield
    except (RasterioError, CPLE_BaseError) as error:
        raise OSError(str(error.__cause__ or error).rstrip(".")) from None
