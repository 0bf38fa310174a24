"""Bounds the size of the scene cache, by evicting the least recently used entries that no live process uses.

A process lists the entries that it uses in one lease file, which is valid for as long as it holds one owner lock.
"""

import errno
import gc
import logging
import os
import re
import shutil
import threading
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import ByteSize, TypeAdapter, ValidationError

from rslossbench._utils.filesystem import hold_owner_lock, is_owner_alive, remove_path, remove_stale_drafts
from rslossbench._utils.hashing import is_cache_key
from rslossbench.errors import UserError

_LIMIT_VARIABLE = "RSLOSSBENCH_CACHE_LIMIT"
_MAX_DEFAULT_LIMIT_BYTES = 50 * 10**9
_DEFAULT_DISK_FRACTION = 0.25
_RESCAN_FRACTION = 0.1
_LEASE_DIRECTORY = ".leases"

_logger = logging.getLogger("rslossbench")
_open_leases: weakref.WeakSet["CacheLease"] = weakref.WeakSet()


class _EntryUsage(NamedTuple):
    last_use_time: int
    name: str
    byte_count: int


class CacheLease:
    """Protects entries from eviction until it is garbage-collected or its process exits, which trims the cache.

    Attributes:
        owner_id: The id for the drafts of new entries.

    Raises:
        UserError: If RSLOSSBENCH_CACHE_LIMIT is invalid.
    """

    def __init__(self, directory: Path) -> None:
        self._directory, self._configured_limit = directory, _read_configured_limit()
        self._lock = threading.Lock()
        self._logged_warnings: set[str] = set()
        self._bytes_until_scan = 0
        _open_leases.add(self)
        with suppress(OSError):  # a read-only cache can still be read
            (directory / _LEASE_DIRECTORY).mkdir(parents=True, exist_ok=True)
        stack = ExitStack()
        self.owner_id = stack.enter_context(hold_owner_lock(directory))
        self._path = directory / _LEASE_DIRECTORY / self.owner_id
        weakref.finalize(self, _release_lease, self._path, stack, self._configured_limit, os.getpid())

    def add_entry(self, name: str) -> None:
        """Protect the entry `name`. Without the protection, an evicted entry is decoded again when it is read."""
        with suppress(OSError), self._path.open("a") as file:
            file.write(f"{name}\n")

    def reserve_bytes(self, byte_count: int) -> None:
        """Evict entries so that `byte_count` more bytes fit the limit. Raise `OSError` if they do not fit the disk."""
        with self._lock:
            self._bytes_until_scan -= byte_count
            if self._bytes_until_scan < 0:
                used_bytes, limit = _trim_cache(self._directory, self._configured_limit, byte_count)
                if used_bytes > limit and len(_open_leases) > 1:
                    gc.collect()  # the lease of an earlier call in this process may be held only by a reference cycle
                    used_bytes, limit = _trim_cache(self._directory, self._configured_limit, byte_count)
                # A scan reads the metadata of every entry, so the interval grows with the size of the cache.
                self._bytes_until_scan = int(max(used_bytes, limit) * _RESCAN_FRACTION)
                if used_bytes > limit:
                    self.warn_once(
                        "The scenes in use exceed the cache limit, so later commands decode them again. "
                        f"Raise {_LIMIT_VARIABLE} to keep them."
                    )
        if byte_count > shutil.disk_usage(self._directory).free:
            raise OSError(errno.ENOSPC, f"one scene requires {byte_count / 1e9:,.1f} GB")

    def evict_unused_entries(self) -> bool:
        """Evict all entries that are not in use, regardless of the limit, and return whether there were any."""
        return _evict_entries(self._directory, _scan_entries(self._directory), 0)[1] > 0

    def warn_once(self, message: str) -> None:
        """Log a warning, unless this lease has logged it."""
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            _logger.warning(message)


def clean_up_cache(directory: Path) -> None:
    """Delete the drafts and leases of killed processes, and trim the cache as those processes would have on exit."""
    remove_stale_drafts(directory, unowned_pattern="*.draft")
    if _remove_stale_leases(directory):
        _trim_cache(directory, _read_configured_limit())


def _read_configured_limit() -> int | None:
    if not (text := os.environ.get(_LIMIT_VARIABLE)):
        return None
    with suppress(ValidationError):
        if re.fullmatch(r"[\d.]+ ?[A-Za-z]*", text):  # pydantic ignores trailing text, and would read 1,5GB as 1 byte
            return int(TypeAdapter(ByteSize).validate_python(text))
    raise UserError(f"{_LIMIT_VARIABLE} must be a size such as 500MB or 20GB, unlike {text!r}.")


def _release_lease(path: Path, owner_lock: ExitStack, configured_limit: int | None, process_id: int) -> None:
    if os.getpid() == process_id:  # not in a forked child
        remove_path(path)
        owner_lock.close()
        _trim_cache(path.parents[1], configured_limit)


def _remove_stale_leases(directory: Path) -> bool:
    """Delete the leases of dead processes, and return whether there were any."""
    stale_paths = [path for path in directory.glob(f"{_LEASE_DIRECTORY}/*") if not is_owner_alive(directory, path.name)]
    for path in stale_paths:
        remove_path(path)
    return bool(stale_paths)


def _trim_cache(directory: Path, configured_limit: int | None, reserved_bytes: int = 0) -> tuple[int, int]:
    """Evict entries until the rest and `reserved_bytes` fit the limit. Return their total size, and the limit."""
    entries, limit = _scan_entries(directory), configured_limit
    if limit is None:
        limit = _MAX_DEFAULT_LIMIT_BYTES
        with suppress(OSError):
            available_bytes = shutil.disk_usage(directory).free + sum(entry.byte_count for entry in entries)
            limit = min(limit, int(available_bytes * _DEFAULT_DISK_FRACTION))
    return _evict_entries(directory, entries, limit - reserved_bytes)[0] + reserved_bytes, limit


def _scan_entries(directory: Path) -> list[_EntryUsage]:
    """Return the entries of all code versions, from the least to the most recently used."""
    entries = []
    with suppress(OSError), os.scandir(directory) as iterator:
        for entry in iterator:
            if is_cache_key(entry.name):
                with suppress(OSError), os.scandir(entry) as files:  # another process may be evicting it
                    byte_count = sum(file.stat().st_size for file in files)
                    entries.append(_EntryUsage(entry.stat().st_mtime_ns, entry.name, byte_count))
    return sorted(entries)


def _evict_entries(directory: Path, entries: list[_EntryUsage], max_bytes: int) -> tuple[int, int]:
    """Delete unused entries until at most `max_bytes` remain. Return the remaining bytes and the freed bytes."""
    remaining_bytes = total_bytes = sum(entry.byte_count for entry in entries)
    if total_bytes > max_bytes:
        _remove_stale_leases(directory)
        leased_names: set[str] = set()
        for path in directory.glob(f"{_LEASE_DIRECTORY}/*"):
            with suppress(OSError):
                leased_names.update(path.read_text(errors="replace").split())
        for entry in entries:
            if remaining_bytes > max_bytes and entry.name not in leased_names:
                remove_path(directory / entry.name)
                remaining_bytes -= entry.byte_count
    return remaining_bytes, total_bytes - remaining_bytes
