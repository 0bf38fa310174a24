"""The tags of a single-page TIFF, and the pixels of the simplest ones. GDAL takes ten times as long for a tile."""

import os
import struct
import zlib
from typing import Any, BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray

BUFFER_BYTES = 2**12
"""The buffer size for reading a header. Python's default reads most of a tile after each seek."""
_BYTE_ORDERS: dict[bytes, Literal["<", ">"]] = {b"II*\0": "<", b"MM\0*": ">"}
_TYPE_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8}
_TYPE_CODES = {3: "H", 4: "I", 12: "d"}
_MAX_TAG_BYTES = 2**16

_WIDTH, _HEIGHT, _BITS_PER_SAMPLE, _COMPRESSION, _PHOTOMETRIC, _FILL_ORDER = 256, 257, 258, 259, 262, 266
_STRIP_OFFSETS, _ORIENTATION, _SAMPLE_COUNT, _ROWS_PER_STRIP, _STRIP_SIZES, _PLANAR = 273, 274, 277, 278, 279, 284
_PREDICTOR, _TILE_WIDTH, _TILE_HEIGHT, _TILE_OFFSETS, _TILE_SIZES = 317, 322, 323, 324, 325
_PIXEL_SCALE, _TIE_POINT, _TRANSFORMATION = 33550, 33922, 34264
_POINTER_TAGS = frozenset({330, 400, 513, 34665, 34853})  # further directories, and the tables of old-style JPEG
_UNCOMPRESSED = 1
_SUPPORTED_VALUES = {
    _COMPRESSION: (_UNCOMPRESSED, 8, 32946),  # the other two are Deflate
    _PHOTOMETRIC: (1, 2, 3),  # gray, RGB and palette
    _FILL_ORDER: (1,),
    _PLANAR: (1,),
    _PREDICTOR: (1,),
}


class TiffDirectory:
    """The first image file directory of a TIFF.

    Raises:
        ValueError: If the file is malformed or a BigTIFF, or has another directory or an orientation.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._tags: dict[int, tuple[int, bytes]] = {}
        header = file.read(8)
        try:
            self._byte_order = order = _BYTE_ORDERS[header[:4]]
            file.seek(struct.unpack(f"{order}I", header[4:])[0])
            [tag_count] = struct.unpack(f"{order}H", file.read(2))
            entries, next_offset = file.read(12 * tag_count), file.read(4)
            for code, tag_type, count, content in struct.iter_unpack(f"{order}HHI4s", entries):
                if (size := count * _TYPE_SIZES[tag_type]) > _MAX_TAG_BYTES:
                    raise ValueError(f"tag {code} has {size} bytes")
                if size > len(content):
                    file.seek(struct.unpack(f"{order}I", content)[0])
                    content = file.read(size)
                if len(content) < size:
                    raise ValueError(f"tag {code} is truncated")
                self._tags[code] = tag_type, content[:size]
        except (KeyError, struct.error) as error:
            raise ValueError("the directory is malformed") from error
        has_other_directory = next_offset != bytes(4) or not _POINTER_TAGS.isdisjoint(self._tags)
        if has_other_directory or len(self._tags) != tag_count or self._get_value(_ORIENTATION, 1) != 1:
            raise ValueError("the tags do not determine the metadata")

    def _get_values(self, code: int) -> tuple[Any, ...]:
        """Return the numbers of a tag, or none if it is absent or has an unusual type."""
        tag_type, content = self._tags.get(code, (0, b""))
        if tag_type not in _TYPE_CODES:
            return ()
        count = len(content) // _TYPE_SIZES[tag_type]
        return struct.unpack(f"{self._byte_order}{count}{_TYPE_CODES[tag_type]}", content)

    def _get_value(self, code: int, default: int) -> int:
        """Return the integer of a tag with one value, `default` if it is absent, or 0 if it has another type."""
        if code not in self._tags:
            return default
        tag_type, content = self._tags[code]
        return int.from_bytes(content, "little" if self._byte_order == "<" else "big") if tag_type in (3, 4) else 0

    def split_origin(self) -> tuple[tuple[Any, ...], tuple[float, float] | None]:
        """Return the tags without the positions of the blocks and of the first pixel, and that pixel's (x, y)."""
        tags: dict[int, Any] = dict(self._tags)
        for code in (_STRIP_OFFSETS, _STRIP_SIZES, _TILE_OFFSETS, _TILE_SIZES):
            if code in tags:
                tags[code] = len(self._get_values(code))
        origin = None
        if _PIXEL_SCALE in tags and _TRANSFORMATION not in tags:
            match self._get_values(_TIE_POINT):
                case (0, 0, 0, float(x), float(y), z):
                    origin, tags[_TIE_POINT] = (x, y), z
        return (self._byte_order, *tags.items()), origin

    def read_pixels(self, file: BinaryIO, shape: tuple[int, int, int], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return the [H, W, bands] values, whose `shape` and `dtype` GDAL has reported.

        Raises:
            ValueError: If the encoding is not supported, or a block is missing or damaged.
        """
        get_value = self._get_value
        is_supported = all(get_value(code, 1) in values for code, values in _SUPPORTED_VALUES.items())
        if not is_supported or set(self._get_values(_BITS_PER_SAMPLE)) != {8 * dtype.itemsize}:
            raise ValueError("the encoding is not supported")
        height, width, band_count = get_value(_HEIGHT, 0), get_value(_WIDTH, 0), get_value(_SAMPLE_COUNT, 1)
        if (height, width, band_count) != shape:
            raise ValueError(f"the shape is not {shape}")
        is_tiled, is_compressed = _TILE_WIDTH in self._tags, get_value(_COMPRESSION, 1) != _UNCOMPRESSED
        block_height = get_value(_TILE_HEIGHT, 0) if is_tiled else min(get_value(_ROWS_PER_STRIP, height), height)
        block_width = get_value(_TILE_WIDTH, width)
        offsets, sizes = map(
            self._get_values, (_TILE_OFFSETS, _TILE_SIZES) if is_tiled else (_STRIP_OFFSETS, _STRIP_SIZES)
        )
        corners = [(top, left) for top in range(0, height, block_height) for left in range(0, width, block_width)]
        values = np.empty(shape, dtype)
        file_size, row_bytes = file.seek(0, os.SEEK_END), block_width * band_count * dtype.itemsize
        stored_dtype = dtype.newbyteorder(self._byte_order)
        for (top, left), offset, size in zip(corners, offsets, sizes, strict=True):
            window = values[top : top + block_height, left : left + block_width]
            expected_size = row_bytes * (block_height if is_tiled else len(window))
            if not 0 < offset <= file_size - size or not (is_compressed or size == expected_size):
                raise ValueError("a block is sparse or truncated")
            file.seek(offset)
            content = _inflate(file.read(size), expected_size) if is_compressed else file.read(row_bytes * len(window))
            block = np.frombuffer(content, stored_dtype).reshape(-1, block_width, band_count)
            window[:] = block[: len(window), : window.shape[1]]
        return values


def _inflate(content: bytes, expected_size: int) -> bytes:
    decompressor = zlib.decompressobj()
    try:
        content = decompressor.decompress(content, expected_size + 1)
    except zlib.error as error:
        raise ValueError("a block is damaged") from error
    if len(content) != expected_size or not decompressor.eof:
        raise ValueError("a block has the wrong size")
    return content
