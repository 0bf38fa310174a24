"""Imagery that is read from its files on demand, with only the most recent rows in memory."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.grid import VALUES_PER_CHUNK
from rslossbench.data.io.images import ImageReader
from rslossbench.data.io.raster import PixelWindow
from rslossbench.data.scenes import Imagery

_MAX_ROWS_PER_CHUNK = 256
_MIN_CACHED_VALUES = 2**25
_VALUES, _VALID_MASK = 0, 1  # indices into a PixelWindow


class _ChunkedArray:
    """The values or the valid mask of a raster, as an array that is sliced by rows and optionally by columns."""

    def __init__(self, read_chunk: Callable[[int], Any], field_index: int, height: int) -> None:
        self._read_chunk, self._field_index = read_chunk, field_index
        first_chunk = read_chunk(0)[field_index]
        self._rows_per_chunk = len(first_chunk)
        self.shape, self.dtype = (height, *first_chunk.shape[1:]), first_chunk.dtype

    def __getitem__(self, index: Any) -> NDArray[Any]:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        top, bottom, _ = rows.indices(self.shape[0])
        parts = []
        for chunk_top in range(top - top % self._rows_per_chunk, bottom, self._rows_per_chunk):
            chunk = self._read_chunk(chunk_top // self._rows_per_chunk)[self._field_index]
            parts.append(chunk[max(0, top - chunk_top) : bottom - chunk_top, columns])
        return np.concatenate(parts)


@contextmanager
def open_imagery(readers: Mapping[str, ImageReader], min_cached_rows: int) -> Iterator[Imagery]:
    """Open each modality's reader, and yield imagery that caches at least the last `min_cached_rows` rows read."""
    rasters, valid_masks = {}, []
    with ExitStack() as stack:
        for modality, reader in readers.items():
            read_chunk = _make_chunk_reader(stack.enter_context(reader.open()), reader, min_cached_rows)
            height = reader.grid_pair.grid.height
            rasters[modality] = _ChunkedArray(read_chunk, _VALUES, height)
            if read_chunk(0)[_VALID_MASK] is not None:
                valid_masks.append(_ChunkedArray(read_chunk, _VALID_MASK, height))
        yield Imagery(rasters, valid_masks)


def _make_chunk_reader(
    read_rows: Callable[[slice], PixelWindow], reader: ImageReader, min_cached_rows: int
) -> Callable[[int], PixelWindow]:
    grid = reader.grid_pair.grid
    rows_per_chunk = max(1, min(_MAX_ROWS_PER_CHUNK, int(VALUES_PER_CHUNK // reader.values_per_row)))
    # On a narrow image, one batch of tiles spans many rows.
    cached_rows = max(min_cached_rows, _MIN_CACHED_VALUES // (grid.width * reader.band_count))

    @lru_cache(maxsize=cached_rows // rows_per_chunk + 2)
    def read_chunk(index: int) -> PixelWindow:
        return read_rows(slice(index * rows_per_chunk, min((index + 1) * rows_per_chunk, grid.height)))

    return read_chunk
