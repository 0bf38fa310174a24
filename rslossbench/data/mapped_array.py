"""Arrays in .npy files with a CRC-32 for each block of rows, which is verified when the block is first read."""

import io
import math
import mmap
import os
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib.format import write_array_header_1_0
from numpy.typing import NDArray

from rslossbench.errors import UserError

_MAX_BLOCK_BYTES = 2**18
_MAX_READ_ATTEMPTS = 3  # another process may be replacing the same file

type ArrayChunks = Iterator[Mapping[str, NDArray[Any]]]
"""Consecutive row chunks of one or more arrays, by array name."""


class ArrayLayout(NamedTuple):
    """The JSON-serializable description of a .npy file. `checksums` has the CRC-32 of each block of rows."""

    dtype: str
    shape: list[int]
    header_size: int
    header_checksum: int
    checksums: list[int]

    @property
    def row_bytes(self) -> int:
        """The size of one row."""
        return math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize

    @property
    def rows_per_block(self) -> int:
        """The number of rows that share a checksum."""
        return max(1, _MAX_BLOCK_BYTES // self.row_bytes)

    @property
    def file_size(self) -> int:
        """The size of the header and all rows."""
        return self.header_size + self.shape[0] * self.row_bytes


class MappedArray:
    """A read-only array in a .npy file, which is memory-mapped only for the duration of each read.

    Persistent maps would exhaust the file descriptors on thousands of tiles, and accumulate in resident memory.

    Args:
        path: The file.
        layout: The expected content of the file.
        repair_file: Rewrites a missing or damaged file. It receives a function that repeats the failed check.
    """

    def __init__(
        self, path: Path, layout: ArrayLayout, repair_file: Callable[[Callable[[], bool]], None] | None = None
    ) -> None:
        self.shape: tuple[int, ...] = tuple(layout.shape)
        self.dtype: np.dtype[Any] = np.dtype(layout.dtype)
        self._path, self._layout, self._repair_file = path, layout, repair_file
        # One attribute, so that a thread never combines the blocks of one file state with another state.
        self._verification: tuple[tuple[int, ...], set[int]] = ((), set())

    def __getitem__(self, index: Any) -> NDArray[Any]:
        for _ in range(_MAX_READ_ATTEMPTS):
            if (buffer := self._map_verified(index)) is not None:
                return np.array(np.ndarray(self.shape, self.dtype, buffer, self._layout.header_size)[index])
            if self._repair_file:
                self._repair_file(lambda: self._map_verified(index) is not None)
        raise UserError(f"{self._path} is damaged and cannot be replaced. Set RSLOSSBENCH_CACHE to another directory.")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[...], dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedArray, (self._path, self._layout)  # a plugin may send it to a process, but `repair_file` has locks

    def _map_verified(self, index: Any) -> mmap.mmap | None:
        """Return a map of the file, or None if the file is unreadable or the rows of `index` are damaged."""
        with suppress(OSError):
            with self._path.open("rb", buffering=0) as file:
                stat = os.fstat(file.fileno())
                if stat.st_size != self._layout.file_size:
                    return None
                buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            if self._verify_blocks(memoryview(buffer), (stat.st_ino, stat.st_ctime_ns), index):
                return buffer
        return None

    def _verify_blocks(self, content: memoryview, file_state: tuple[int, ...], index: Any) -> bool:
        """Return whether the blocks of `index` are intact. A block is verified once for each `file_state`."""
        layout = self._layout
        verified_state, unverified_blocks = self._verification
        if file_state != verified_state:
            if zlib.crc32(content[: layout.header_size]) != layout.header_checksum:
                return False
            unverified_blocks = set(range(len(layout.checksums)))
            self._verification = file_state, unverified_blocks
        if unverified_blocks:
            for block in unverified_blocks.intersection(self._get_blocks(index)):
                block_bytes = layout.rows_per_block * layout.row_bytes
                start = layout.header_size + block * block_bytes
                if zlib.crc32(content[start : start + block_bytes]) != layout.checksums[block]:
                    return False
                unverified_blocks.discard(block)
        return True

    def _get_blocks(self, index: Any) -> Iterable[int]:
        """Return the indices of the blocks that a NumPy index reads, or of all blocks for an unusual index."""
        row_index = index[0] if isinstance(index, tuple) and index else index
        if isinstance(row_index, slice):
            rows = np.arange(*row_index.indices(self.shape[0]))
        elif (rows := np.asarray(row_index)).dtype.kind not in "iu":
            return range(len(self._layout.checksums))
        return set((rows.astype(np.intp).ravel() % self.shape[0] // self._layout.rows_per_block).tolist())


def write_arrays(
    directory: Path, row_count: int, chunks: ArrayChunks, reserve_bytes: Callable[[int], None]
) -> dict[str, ArrayLayout]:
    """Write each array of `chunks` to NAME.npy.

    Args:
        directory: The directory of the files.
        row_count: The length of each array.
        chunks: The rows of the arrays.
        reserve_bytes: Receives the size of each array before it is written.

    Returns:
        The layouts by array name.
    """
    # Not open_memmap: written pages stay resident, and a full disk raises SIGBUS instead of OSError.
    writers: dict[str, _ArrayWriter] = {}
    with ExitStack() as stack:
        if isinstance(chunks, Generator):
            stack.callback(chunks.close)  # after an error, GDAL must close its files on the thread that opened them
        for chunk in chunks:
            for name, rows in chunk.items():
                if name not in writers:
                    reserve_bytes(row_count * rows[0].nbytes)
                    file = stack.enter_context((directory / f"{name}.npy").open("wb"))
                    writers[name] = _ArrayWriter(file, rows.dtype.str, (row_count, *rows.shape[1:]))
                writers[name].write_rows(rows)
    return {name: writer.layout for name, writer in writers.items()}


class _ArrayWriter:
    def __init__(self, file: BinaryIO, dtype: str, shape: tuple[int, ...]) -> None:
        header = io.BytesIO()
        write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
        self.layout = ArrayLayout(dtype, list(map(int, shape)), header.tell(), zlib.crc32(header.getvalue()), [])
        self._file, self._written_row_count = file, 0
        file.write(header.getvalue())

    def write_rows(self, rows: NDArray[Any]) -> None:
        rows = np.ascontiguousarray(rows)
        self._file.write(rows.data)
        checksums, rows_per_block = self.layout.checksums, self.layout.rows_per_block
        while len(rows):
            block_offset = self._written_row_count % rows_per_block
            if block_offset == 0:
                checksums.append(0)
            block_rows, rows = rows[: rows_per_block - block_offset], rows[rows_per_block - block_offset :]
            checksums[-1] = zlib.crc32(block_rows.data, checksums[-1])
            self._written_row_count += len(block_rows)
