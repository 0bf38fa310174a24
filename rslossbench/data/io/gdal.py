"""Rasters that GDAL reads: GeoTIFF, PNG, JPEG, ENVI, VRT and others."""

import copy
import hashlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.hashing import get_or_compute_for_files, hash_file
from rslossbench.data.io.errors import translate_errors
from rslossbench.data.io.file_state import read_file_state
from rslossbench.data.io.gdal_metadata import (
    EXIF_ORIENTATION_TAG,
    get_metadata_identity,
    read_gdal_metadata,
    read_gdal_orientation,
)
from rslossbench.data.io.grid import Grid, iter_row_slices
from rslossbench.data.io.header_cache import GdalHeader, get_or_read_header
from rslossbench.data.io.orientation import TRANSPOSING_ORIENTATIONS, orient_window_reader, parse_orientation
from rslossbench.data.io.raster import UPRIGHT, OrientationMode, PixelWindow, RasterMetadata, RasterSource, WindowReader
from rslossbench.data.io.sidecars import apply_georeference_sidecars, apply_sentinel_2_product
from rslossbench.data.io.tiff_directory import BUFFER_BYTES, TiffDirectory
from rslossbench.errors import UserError

ENVI_DATA_SUFFIXES = ("", ".img", ".dat", ".bsq", ".bil", ".bip", ".raw", ".bin")

_SELF_CONTAINED_DRIVERS = ("GTiff", "PNG", "JPEG")  # whose files refer to no others
_MAX_PLAIN_TIFF_BYTES = 2**20  # decoded; for a larger file, the time to open it with GDAL is negligible
_MAX_SMALL_BYTES = 2**16  # decoded; hashing these takes less time than a cache entry
_MAX_RETAINED_FILES = 4096
_GDAL_OPTIONS = {
    "GDAL_CACHEMAX": 2**28,  # the default is 5% of physical memory
    "GDAL_DISABLE_READDIR_ON_OPEN": True,  # listing the directory on every open is quadratic in its file count
    "GDAL_ERROR_ON_LIBJPEG_WARNING": True,  # by default, the missing part of a truncated JPEG is read as gray
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": False,  # this code path does not detect a truncated file
}


@contextmanager
def ignore_georeference_warnings() -> Iterator[None]:
    """Suppress rasterio's warnings about rasters without a georeference.

    Warning filters are process-wide and rasterio also replaces them, so a thread pool must be wrapped in this too.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Dataset has no geotransform|The given matrix is equal to Affine.identity")
        yield


@contextmanager
def open_gdal_dataset(path: Path, mode: str = "r", **profile: Any) -> Iterator[Any]:
    """Call `rasterio.open` with this package's GDAL options, which stay in effect until the block exits."""
    import rasterio

    with rasterio.Env(**_GDAL_OPTIONS):
        with ignore_georeference_warnings():
            try:
                dataset = rasterio.open(path.absolute(), mode, **profile)
            except UnicodeEncodeError:
                raise UserError(
                    f"The path {str(path.absolute())!r} is not UTF-8, which GDAL requires. It may be Windows-1252 or "
                    "GBK, as in a ZIP file from Windows. Rename the file or directory."
                ) from None
        with dataset:
            yield dataset


class GdalFile(RasterSource):
    """A raster file in a format that GDAL reads.

    The `content_hash` of a TIFF covers the decoded pixels and mask, so it does not depend on overviews, compression,
    tiling or tags that do not affect decoding. That of any other format covers the bytes of its files.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = str(path)
        self._orientation_mode: OrientationMode | None = None
        self._uses_declarations = True
        # Before any content is read, so that a cached value is never older than the state in its key.
        self._state = read_file_state(self.name)

    def with_orientation(self, mode: OrientationMode | None) -> RasterSource:
        """Return the raster with its orientation tag applied or ignored. By default, a tagged JPEG is rejected."""
        return self if mode in (None, self._orientation_mode) else self._copy_with(_orientation_mode=mode)

    def without_declarations(self) -> RasterSource:
        """Return the raster without its per-band metadata, per-band masks and orientation tag."""
        return self._copy_with(_uses_declarations=False)

    def _copy_with(self, **attributes: Any) -> Self:
        raster = copy.copy(self)
        vars(raster).update(attributes)
        for cached_name in ("_header", "metadata", "content_hash"):
            vars(raster).pop(cached_name, None)
        return raster

    @property
    def exists(self) -> bool:
        """Whether the file is present."""
        return self._state is not None or self.path.exists()

    @property
    def content_version(self) -> str | None:
        """The state of the file and its sidecars, and the options."""
        return self._state and f"{''.join(self._state)} {self._orientation_mode} {self._uses_declarations}"

    @property
    def tags(self) -> Mapping[str, str]:
        """The dataset-level metadata, even of a raster that exceeds the limits of `metadata`."""
        return self._header.metadata.tags

    @property
    def _is_standalone(self) -> bool:
        """Whether the file is known to have no sidecar."""
        return self._state is not None and not self._state.sidecars

    @property
    def _is_small(self) -> bool:
        return self._decoded_byte_count <= _MAX_SMALL_BYTES

    @cached_property
    def _decoded_byte_count(self) -> int:
        metadata = self.metadata
        return math.prod(metadata.grid.shape) * metadata.band_count * np.dtype(metadata.dtype).itemsize

    @cached_property
    def data_path(self) -> Path:
        """The path to open. GDAL opens an ENVI raster by its data file, but users often specify the header."""
        if not self.exists:
            raise UserError(f"The file {self.path} does not exist.")
        if self.path.suffix.lower() != ".hdr":
            return self.path
        for suffix in (*ENVI_DATA_SUFFIXES, *map(str.upper, ENVI_DATA_SUFFIXES)):
            if (data_path := self.path.with_name(self.path.stem + suffix)).is_file():
                return data_path
        raise UserError(f"{self.path} has no data file in its directory, such as {self.path.stem}.img. Copy both.")

    @contextmanager
    def open(self) -> Iterator[WindowReader]:
        """Yield a window reader. Its validity mask combines the file's internal or `.msk` masks, if it has any."""
        is_retained = self._is_small and self._state is not None and not self._header.mask_bands
        if (pixels := _read_retained_pixels(self) if is_retained else self._read_plain_tiff()) is not None:
            yield lambda rows, columns: (pixels[rows, columns].copy(), None)
        else:
            with self._open_with_gdal() as read_window:
                yield read_window

    @contextmanager
    def _open_with_gdal(self) -> Iterator[WindowReader]:
        from rasterio.errors import RasterioError

        metadata = self.metadata
        # Parsing the CRS again would dominate the time for a small tile. The option also hides sidecars, whose nodata
        # value fills the missing blocks of a sparse file, so it is used only if there are none.
        is_single_tiff = self._header.driver == "GTiff" and len(self._header.paths) == 1
        options: dict[str, Any] = {"GEOREF_SOURCES": "NONE"} if is_single_tiff else {}
        if self._is_standalone:
            options["driver"] = self._header.driver  # so that no other driver probes the file
        with ExitStack() as stack:
            with translate_errors(self.path, RasterioError):
                dataset = stack.enter_context(open_gdal_dataset(self.data_path, **options))
            has_mixed_dtypes = len(set(dataset.dtypes)) > 1

            def read_window(rows: slice, columns: slice) -> PixelWindow:
                window = rows.indices(dataset.height)[:2], columns.indices(dataset.width)[:2]
                height, width = (stop - start for start, stop in window)
                values = np.empty((height, width, metadata.band_count), dtype=metadata.dtype)
                with translate_errors(self.path, RasterioError):
                    if has_mixed_dtypes:  # rasterio reads only one data type per call
                        for index in range(metadata.band_count):
                            values[..., index] = dataset.read(index + 1, window=window)
                    else:
                        dataset.read(window=window, out=values.transpose(2, 0, 1))
                    masks = [dataset.read_masks(band, window=window) > 0 for band in self._header.mask_bands]
                return values, np.logical_and.reduce(masks) if masks else None

            yield orient_window_reader(read_window, metadata.grid.shape, metadata.orientation)

    def _read_plain_tiff(self) -> NDArray[Any] | None:
        """Return all pixels without GDAL if possible. Otherwise GDAL reads the file, and reports any damage."""
        metadata, header = self.metadata, self._header
        is_plain = header.driver == "GTiff" and not header.mask_bands and metadata.orientation == UPRIGHT
        if is_plain and self._is_standalone and self._decoded_byte_count <= _MAX_PLAIN_TIFF_BYTES:
            with suppress(OSError, ValueError), self.path.open("rb", buffering=BUFFER_BYTES) as file:
                shape = (*metadata.grid.shape, metadata.band_count)
                return TiffDirectory(file).read_pixels(file, shape, np.dtype(metadata.dtype))
        return None

    @cached_property
    def _header(self) -> GdalHeader:
        if self._is_standalone:
            options = self._orientation_mode, self._uses_declarations
            return get_or_read_header(self.path, options, self._read_header, lambda: self._is_standalone)
        return self._read_header()

    def _read_header(self) -> GdalHeader:
        from rasterio.errors import RasterioError

        with translate_errors(self.path, RasterioError), open_gdal_dataset(self.data_path) as dataset:
            self._validate_dataset(dataset)
            paths = [Path(name) for name in dataset.files]
            header = GdalHeader(self._read_dataset_metadata(dataset), dataset.driver, paths, self._find_masks(dataset))
        # GDAL detects the format regardless of the suffix, and a sidecar may be newer than this instance.
        if header.driver not in _SELF_CONTAINED_DRIVERS or read_file_state(self.name) != self._state:
            self._state = None
        return header

    def _read_dataset_metadata(self, dataset: Any) -> RasterMetadata:
        metadata = apply_georeference_sidecars(read_gdal_metadata(dataset), self.data_path)
        if self._uses_declarations:
            metadata = apply_sentinel_2_product(metadata, self.data_path.absolute())
        else:
            metadata = replace(
                metadata, declared_bands=(), transparent_indices=(), has_joint_nodata=False, is_lossy=False
            )
        if (self._orientation_mode or ("apply" if self._uses_declarations else "ignore")) == "ignore":
            return metadata
        orientation, grid = read_gdal_orientation(dataset, metadata), metadata.grid
        is_transposed = orientation in TRANSPOSING_ORIENTATIONS
        return replace(metadata, grid=Grid(grid.width, grid.height) if is_transposed else grid, orientation=orientation)

    def _find_masks(self, dataset: Any) -> list[int]:
        """Return the numbers of the bands with a stored mask, as opposed to one derived from alpha or nodata."""
        from rasterio.enums import MaskFlags

        flags_by_band = dataset.mask_flag_enums
        if flags_by_band[0] == [MaskFlags.per_dataset]:
            return [1]
        return [band for band, flags in enumerate(flags_by_band, start=1) if not flags and self._uses_declarations]

    def _validate_dataset(self, dataset: Any) -> None:
        if not dataset.count:
            raise UserError(f"{self.path} contains several pages or rasters. Export its bands as a single GeoTIFF.")
        if self._orientation_mode is None and parse_orientation(dataset.tags().get(EXIF_ORIENTATION_TAG)) != UPRIGHT:
            raise UserError(
                f"{self.path} has an EXIF orientation tag, which only some labelling tools apply. Set orientation = "
                "'apply' in its source if the labels match the image as displayed, or 'ignore' if they match the "
                "stored pixels (predict: --orientation)."
            )
        if dataset.driver == "ENVI":  # GDAL pads a truncated file with zeros
            tags = dataset.tags(ns="ENVI")
            pixel_bytes = dataset.height * dataset.width * dataset.count * np.dtype(dataset.dtypes[0]).itemsize
            expected_size, size = int(tags.get("header_offset", 0)) + pixel_bytes, self.data_path.stat().st_size
            if tags.get("file_compression", "0") == "0" and size < expected_size:
                raise UserError(
                    f"{self.data_path} is truncated: it has {size:,} bytes, but its header specifies "
                    f"{expected_size:,}. Copy the file again."
                )

    def _read_metadata(self) -> RasterMetadata:
        return self._header.metadata

    def _get_identity(self) -> Any:
        metadata_identity = get_metadata_identity(self.metadata)
        _, driver, paths, _ = self._header
        if driver == "GTiff":
            return [metadata_identity, self._get_pixel_digests(metadata_identity)]
        if driver == "VRT":
            return [metadata_identity, hash_file(paths[0]), _get_vrt_source_identities(paths[1:])]
        # A GIS writes these sidecars merely on opening a file. What is read from them is part of the metadata.
        return [metadata_identity, [hash_file(path) for path in paths if not path.name.endswith((".aux.xml", ".ovr"))]]

    def _get_pixel_digests(self, metadata_identity: Any) -> Any:
        """Return `_hash_pixels()`, cached on disk until one of the raster's files changes."""
        if self._is_small:
            return self._hash_pixels()
        from rasterio import __gdal_version__

        with translate_errors(self.path, OSError):
            key = ["pixel digests", __gdal_version__, metadata_identity, self._header.mask_bands]
            return get_or_compute_for_files(key, self._header.paths, self._hash_pixels)

    def _hash_pixels(self) -> list[str]:
        """Return the digests of the values and of the mask. Separate digests do not depend on the chunk size."""
        value_digest, mask_digest = hashlib.sha256(), hashlib.sha256()
        height, width = self.metadata.grid.shape
        with self.open() as read_window:
            for rows in iter_row_slices(height, width * self.metadata.band_count):
                values, valid_mask = read_window(rows, slice(None))
                value_digest.update(values.data)
                if valid_mask is not None:
                    mask_digest.update(valid_mask.data)
        return [value_digest.hexdigest(), mask_digest.hexdigest()]


@lru_cache(maxsize=_MAX_RETAINED_FILES)
def _read_retained_pixels(raster: GdalFile) -> NDArray[Any]:
    """Read a small file once for its hash, for decoding and for the overlap search."""
    if (pixels := raster._read_plain_tiff()) is not None:
        return pixels
    with raster._open_with_gdal() as read_window:
        return read_window(slice(None), slice(None))[0]


def _get_vrt_source_identities(paths: Sequence[Path]) -> list[Any]:
    """Return the identities of a VRT's source files and, recursively, of their sidecars and sources.

    Sources are identified by their bytes, including `.ovr` files, because a VRT that resamples reads overviews.
    """
    from rasterio.errors import RasterioError

    identities: list[Any] = []
    pending_paths, visited_paths = list(paths), set()
    while pending_paths:
        path = pending_paths.pop()
        if path.name.endswith(".aux.xml") or path.resolve() in visited_paths:
            continue
        visited_paths.add(path.resolve())
        identities.append(hash_file(path))
        # GDAL cannot open a header, or the data file of a raw band.
        with suppress(RasterioError), open_gdal_dataset(path) as dataset:
            pending_paths += map(Path, dataset.files)
            if dataset.count:
                identities.append(get_metadata_identity(read_gdal_metadata(dataset)))
    return identities
