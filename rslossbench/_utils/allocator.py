"""Tunes glibc's allocator for training on the CPU, in the processes that rslossbench owns."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Parameters of mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4

_DEFAULT_MMAP_MAX = 65536
_MAX_DYNAMIC_MMAP_THRESHOLD = 2**25

_is_tuning_allowed = False
_is_trim_disabled = False
_block_count = 0
_lock = threading.RLock()  # the garbage collector may close a generator's block while the lock is held


def allow_allocator_tuning() -> None:
    """Let `disable_malloc_trim` take effect in this process.

    `mallopt` changes the allocator permanently, so only an entry point may call this, never a library function.
    """
    global _is_tuning_allowed
    _is_tuning_allowed = True


@contextmanager
def disable_malloc_trim() -> Iterator[None]:
    """Make glibc retain freed pages within the block. This does nothing before `allow_allocator_tuning`.

    By default glibc returns large blocks to the kernel, which must then zero them again at every training step.
    """
    global _is_trim_disabled
    with defer_malloc_trim():
        if _is_tuning_allowed and platform.libc_ver()[0] == "glibc":
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_MAX, 0)
            libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
            _is_trim_disabled = True
        yield


@contextmanager
def defer_malloc_trim() -> Iterator[None]:
    """Extend each `disable_malloc_trim` within the block to the end of the block, so that scenes reuse the pages."""
    global _block_count, _is_trim_disabled
    with _lock:
        _block_count += 1
    try:
        yield
    finally:
        with _lock:
            _block_count -= 1
            if _is_trim_disabled and not _block_count:
                _is_trim_disabled = False
                _restore_malloc_trim()


def _restore_malloc_trim() -> None:
    libc = ctypes.CDLL(None)
    # Any mallopt call disables glibc's dynamic thresholds, so set them to the maximum that they would reach.
    libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
    libc.mallopt(_M_MMAP_THRESHOLD, _MAX_DYNAMIC_MMAP_THRESHOLD)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MAX_DYNAMIC_MMAP_THRESHOLD)
    libc.malloc_trim(0)
