"""Caches decoded arrays: in memory for a small dataset, and otherwise in the user's cache directory."""

import errno
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.filesystem import NO_SPACE_ERRNOS, atomic_path, get_cache_directory, remove_path
from rslossbench._utils.hashing import hash_json, hash_source, read_checksummed_json, write_checksummed_json
from rslossbench.data.cache_eviction import CacheLease, clean_up_cache
from rslossbench.data.mapped_array import ArrayChunks, ArrayLayout, MappedArray, write_arrays
from rslossbench.data.scenes import Array
from rslossbench.errors import UserError

__all__ = ["MAX_IN_MEMORY_BYTES", "ArrayCache", "ArrayChunks", "MappedArray", "add_received_entry"]

MAX_IN_MEMORY_BYTES = 2**29
_MANIFEST_NAME = "manifest"

_received_entries: dict[str, Mapping[str, Array]] = {}


def add_received_entry(key: str, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Make an item of another process's `get_memory_entries` a hit for every `ArrayCache` of this process."""
    for array in arrays.values():
        array.flags.writeable = False
    _received_entries[key] = arrays


class ArrayCache:
    """Arrays keyed by a hash of their content, so that the runs of a grid decode each scene once."""

    def __init__(self) -> None:
        self._entries: dict[str, Mapping[str, Array]] = {}
        self._directory = get_cache_directory().absolute() / "scenes"
        self._lease: CacheLease | None = None
        self._disk_entries: dict[str, _DiskEntry] = {}
        self._lock = threading.Lock()
        clean_up_cache(self._directory)

    def get_or_create(
        self, key: str, row_count: int, iter_chunks: Callable[[], ArrayChunks], on_disk: bool
    ) -> Mapping[str, Array]:
        """Return the read-only arrays for `key`, and create them on a cache miss.

        Args:
            key: A hash of everything that determines the arrays.
            row_count: The length of each array.
            iter_chunks: Yields the rows of the arrays, from top to bottom. It is called again if a file is damaged.
            on_disk: Whether to store the arrays in the cache directory, where other processes reuse them.

        Returns:
            The arrays by name.

        Raises:
            UserError: If the cache directory is full or not writable.
        """
        if key not in self._entries:
            if on_disk:
                arrays = self._get_disk_entry(key, row_count, iter_chunks).open_arrays()
            else:
                arrays = _received_entries.get(key) or _concatenate_chunks(row_count, iter_chunks())
            self._entries.setdefault(key, arrays)  # another thread may have stored it first
        return self._entries[key]

    def get_memory_entries(self) -> dict[str, Mapping[str, Any]]:
        """Return the entries that are not on disk, by key."""
        entries = self._entries.copy().items()
        return {key: arrays for key, arrays in entries if all(isinstance(item, np.ndarray) for item in arrays.values())}

    def _get_disk_entry(self, key: str, row_count: int, iter_chunks: Callable[[], ArrayChunks]) -> "_DiskEntry":
        # The source hash invalidates the entries when a reader is fixed.
        name = hash_json([key, hash_source("rslossbench.data", "rslossbench.datasets")])[:32]
        with self._lock:
            self._lease = self._lease or CacheLease(self._directory)
            if name not in self._disk_entries:
                self._lease.add_entry(name)
                self._disk_entries[name] = _DiskEntry(self._directory / name, row_count, iter_chunks, self._lease)
            return self._disk_entries[name]


def _concatenate_chunks(row_count: int, chunks: ArrayChunks) -> Mapping[str, Array]:
    arrays: dict[str, NDArray[Any]] = {}
    top = 0
    for chunk in chunks:
        for name, rows in chunk.items():
            if name not in arrays:
                arrays[name] = np.empty((row_count, *rows.shape[1:]), rows.dtype)
            arrays[name][top : top + len(rows)] = rows
        top += len(rows)
    for array in arrays.values():
        array.flags.writeable = False  # later runs share the array
    return arrays


class _DiskEntry:
    """A directory with a .npy file for each array, and a manifest with their layouts and checksums."""

    def __init__(self, path: Path, row_count: int, iter_chunks: Callable[[], ArrayChunks], lease: CacheLease) -> None:
        self._path, self._row_count, self._iter_chunks, self._lease = path, row_count, iter_chunks, lease
        self._layouts: dict[str, ArrayLayout] = {}
        self._lock = threading.Lock()

    def open_arrays(self) -> Mapping[str, Array]:
        """Return the arrays by name. A missing or damaged entry is written first."""
        with self._lock:
            self._layouts = self._layouts or self._read_layouts()
            if self._layouts:
                with suppress(OSError):
                    os.utime(self._path)  # the time of last use, for eviction
            else:
                self._replace_files()
        return {
            name: MappedArray(self._path / f"{name}.npy", layout, self._repair_files)
            for name, layout in self._layouts.items()
        }

    def _read_layouts(self) -> dict[str, ArrayLayout]:
        """Return the layouts in the manifest, or none if it is damaged or an array has the wrong size."""
        with suppress(OSError, ValueError):
            manifest = read_checksummed_json(self._path / _MANIFEST_NAME, self._path.name)
            layouts = {name: ArrayLayout(*fields) for name, fields in manifest.items()}
            if all((self._path / f"{name}.npy").stat().st_size == layouts[name].file_size for name in layouts):
                return layouts
        return {}

    def _repair_files(self, is_intact: Callable[[], bool]) -> None:
        with self._lock:
            if not is_intact():  # otherwise another thread has repaired them
                self._replace_files()

    def _replace_files(self) -> None:
        if self._path.exists():
            self._lease.warn_once("A decoded scene in the cache is damaged, and is decoded again.")
            remove_path(self._path)
        try:
            try:
                self._write_files()
            except FileNotFoundError:  # the cache directory was cleared meanwhile
                self._write_files()
            except OSError as error:
                if error.errno not in NO_SPACE_ERRNOS or not self._lease.evict_unused_entries():
                    raise
                self._write_files()
        except OSError as error:
            hint = "Free disk space, or set" if error.errno in NO_SPACE_ERRNOS else "Set"
            if error.errno == errno.EFBIG:
                hint = "Raise the file size limit (ulimit -f), or set"
            raise UserError(
                f"Cannot cache the decoded scenes in {self._path.parent}: {error.strerror or error}. "
                f"{hint} RSLOSSBENCH_CACHE to another directory."
            ) from error

    def _write_files(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(self._path, self._lease.owner_id) as draft_path:
            draft_path.mkdir()
            layouts = write_arrays(draft_path, self._row_count, self._iter_chunks(), self._lease.reserve_bytes)
            if self._layouts and layouts != self._layouts:
                raise UserError("The dataset's files have changed since the command started. Repeat the command.")
            write_checksummed_json(draft_path / _MANIFEST_NAME, self._path.name, layouts)
        self._layouts = self._layouts or self._read_layouts() or layouts  # another process may have written it first
