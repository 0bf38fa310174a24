"""Lets the tiles of a dataset share one header that GDAL has read, since GDAL takes about 1 ms for each.

The signature of a file consists of all its bytes except the pixels and the origin of a GeoTIFF. Files without sidecars
whose signatures are equal therefore have the same header, apart from that origin.
"""

import os
import struct
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

from rslossbench.data.io.raster import RasterMetadata
from rslossbench.data.io.tiff_directory import BUFFER_BYTES, TiffDirectory

_MAX_HEADER_COUNT = 256
_MAX_SEGMENT_BYTES = 2**16
_PNG_START = b"\x89PNG\r\n\x1a\n"
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_JPEG_HUFFMAN_TABLE, _JPEG_SCAN = 0xFFC4, 0xFFDA

type _Origin = tuple[float, float] | None


class GdalHeader(NamedTuple):
    """What GDAL reports about a raster file.

    Attributes:
        metadata: The metadata.
        driver: The name of the format.
        paths: The data file, then its sidecars and, for a VRT, its direct sources.
        mask_bands: The numbers of the bands whose masks are read.
    """

    metadata: RasterMetadata
    driver: str
    paths: list[Path]
    mask_bands: list[int]


_headers: dict[Hashable, GdalHeader] = {}


def get_or_read_header(
    path: Path, options: Hashable, read_header: Callable[[], GdalHeader], is_standalone: Callable[[], bool]
) -> GdalHeader:
    """Return `read_header()`, or the equal header that is derived from an earlier file.

    Args:
        path: A file that has no sidecar.
        options: Everything but the file that `read_header` depends on.
        read_header: Reads the header of `path` with GDAL.
        is_standalone: Returns whether the file still had no sidecar when `read_header` returned.
    """
    try:
        with path.open("rb", buffering=BUFFER_BYTES) as file:
            signature, origin = _read_signature(file)
    except (OSError, ValueError, struct.error):
        return read_header()
    if (header := _headers.get((options, signature))) is not None:
        metadata = _move_origin(header.metadata, origin)
        if metadata is not None:
            return GdalHeader(metadata, header.driver, [path.absolute()], header.mask_bands)
    header = read_header()
    moved_metadata = _move_origin(header.metadata, origin)
    # The grids differ if the origin is the center of a pixel.
    if is_standalone() and len(header.paths) == 1 and moved_metadata and moved_metadata.grid == header.metadata.grid:
        if len(_headers) >= _MAX_HEADER_COUNT:
            _headers.clear()
        _headers[options, signature] = header
    return header


def _move_origin(metadata: RasterMetadata, origin: _Origin) -> RasterMetadata | None:
    """Return `metadata` with its first pixel's corner at `origin`, or None if its grid is not north-up."""
    if origin is None:
        return metadata
    match metadata.grid.transform:
        case (x_size, x_skew, _, y_skew, y_size, _) if x_size > 0 > y_size:
            transform = (x_size, x_skew, origin[0], y_skew, y_size, origin[1] + 0.0)  # GDAL also turns y = -0 into 0
            return replace(metadata, grid=replace(metadata.grid, transform=transform))
    return None


def _read_signature(file: BinaryIO) -> tuple[Hashable, _Origin]:
    start = file.read(len(_PNG_START))
    if start == _PNG_START:
        return _read_png_chunks(file), None
    if start.startswith(_JPEG_START):
        return _read_jpeg_segments(file), None
    file.seek(0)
    return TiffDirectory(file).split_origin()


def _read_png_chunks(file: BinaryIO) -> tuple[bytes, ...]:
    chunks = [b""]
    while chunks[-1][:4] != b"IEND":
        length, chunk_type = struct.unpack(">I4s", file.read(8))
        if chunk_type == b"IDAT":
            file.seek(length + 4, os.SEEK_CUR)
            chunks += [] if chunks[-1] == chunk_type else [chunk_type]  # GDAL ignores the chunks that follow it
        elif length <= _MAX_SEGMENT_BYTES:
            chunks.append(chunk_type + file.read(length + 4))
        else:
            raise ValueError(f"a chunk has {length} bytes")
    return tuple(chunks)


def _read_jpeg_segments(file: BinaryIO) -> tuple[tuple[int, bytes], ...]:
    file.seek(-len(_JPEG_END), os.SEEK_END)
    if file.read() != _JPEG_END:
        raise ValueError("the file is truncated, or has a mask after its image")
    file.seek(len(_JPEG_START))
    segments, marker = [], 0
    while marker != _JPEG_SCAN:
        marker, length = struct.unpack(">HH", file.read(4))
        if marker >> 8 != 0xFF or length < 2:
            raise ValueError("a segment is malformed")
        content = file.read(length - 2)
        if marker != _JPEG_HUFFMAN_TABLE:  # an encoder may fit these to each image
            segments.append((marker, content))
    return tuple(segments)
