"""The orientation tag of TIFF and EXIF, which states how to flip and transpose stored pixels for display."""

import os
import struct
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.raster import UPRIGHT, PixelWindow, WindowReader

_ORIENTATION_TAG = 274
_BIGTIFF_VERSION = 43
_PNG_SIGNATURE_BYTES = 8
_PNG_CHUNK_HEADER = struct.Struct(">I4s")
_PNG_CHECKSUM_BYTES = 4

TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
_ROW_REVERSING_ORIENTATIONS = (3, 4, 6, 7)  # of the stored rows
_COLUMN_REVERSING_ORIENTATIONS = (2, 3, 7, 8)


def parse_orientation(value: Any) -> int:
    """Return the value of an orientation tag. Like image viewers, treat any value but 2 to 8 as upright."""
    return int(value) if str(value) in map(str, range(2, 9)) else UPRIGHT


def read_orientation(path: Path, driver: str) -> int:
    """Return the orientation tag of a TIFF, PNG or WebP file, which GDAL does not report. Other files are upright."""
    read_tags = {"GTiff": _read_tiff_tags, "PNG": _read_png_tags, "WEBP": _read_webp_tags}.get(driver)
    # GDAL has opened the file, so these errors are due to malformed EXIF data, which viewers also ignore.
    with warnings.catch_warnings(action="ignore"), suppress(OSError, SyntaxError, ValueError, struct.error):
        if read_tags:
            with path.open("rb") as file:
                return parse_orientation(read_tags(file).get(_ORIENTATION_TAG))
    return UPRIGHT


def _read_tiff_tags(file: BinaryIO) -> Any:
    # Image.open rejects most band counts and data types of remote sensing.
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    header = file.read(16)
    directory = ImageFileDirectory_v2(header if _BIGTIFF_VERSION in header[2:4] else header[:8])
    file.seek(directory.next)
    directory.load(file)
    return directory


def _read_png_tags(file: BinaryIO) -> Any:
    # Image.getexif decodes all pixels to reach a chunk that may follow them.
    from PIL.Image import Exif

    exif = Exif()
    file.seek(_PNG_SIGNATURE_BYTES)
    while True:
        length, chunk_type = _PNG_CHUNK_HEADER.unpack(file.read(_PNG_CHUNK_HEADER.size))
        if chunk_type == b"eXIf":
            exif.load(file.read(length))
        if chunk_type in (b"eXIf", b"IEND"):
            return exif
        file.seek(length + _PNG_CHECKSUM_BYTES, os.SEEK_CUR)


def _read_webp_tags(file: BinaryIO) -> Any:
    from PIL.WebPImagePlugin import WebPImageFile

    return WebPImageFile(file).getexif()


def orient_window_reader(read_stored_window: WindowReader, shape: tuple[int, int], orientation: int) -> WindowReader:
    """Return a reader of the displayed image, whose height and width are `shape`."""
    if orientation == UPRIGHT:
        return read_stored_window
    is_transposed = orientation in TRANSPOSING_ORIENTATIONS
    row_step = -1 if orientation in _ROW_REVERSING_ORIENTATIONS else 1
    column_step = -1 if orientation in _COLUMN_REVERSING_ORIENTATIONS else 1

    def orient_array(stored_array: NDArray[Any]) -> NDArray[Any]:
        array = stored_array[::row_step, ::column_step]
        return np.ascontiguousarray(array.swapaxes(0, 1) if is_transposed else array)

    def read_window(rows: slice, columns: slice) -> PixelWindow:
        height, width = shape
        if is_transposed:
            rows, columns, height, width = columns, rows, width, height
        values, valid_mask = read_stored_window(
            _get_stored_slice(rows, height, row_step), _get_stored_slice(columns, width, column_step)
        )
        return orient_array(values), None if valid_mask is None else orient_array(valid_mask)

    return read_window


def _get_stored_slice(displayed_slice: slice, length: int, step: int) -> slice:
    start, stop, _ = displayed_slice.indices(length)
    return slice(start, stop) if step == 1 else slice(length - stop, length - start)
