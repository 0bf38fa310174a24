"""The user's directories, atomic writes, and the removal of the drafts that killed processes leave."""

import errno
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

from platformdirs import user_cache_path

from rslossbench.errors import UserError

NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT)

_MAX_STEM_LENGTH = 150  # leaves room for the suffix within a filesystem's 255 bytes
_OWNER_LOCK_NAME = ".rslossbench-{}.lock"
_OWNER_LOCK_PATTERN = re.compile(r"\.rslossbench-([0-9a-f]{8})\.lock")
_DRAFT_PATTERN = re.compile(r"\..+\.([0-9a-f]{8})\.draft(\..+)?")  # GDAL adds sidecar files, such as .aux.xml
_UNOWNED_DRAFT_TIMEOUT_SECONDS = 600
_SWEEP_INTERVAL_SECONDS = 60


def expand_user(path: Path | str) -> Path:
    """Expand a leading ~. Unlike `Path.expanduser`, this does not raise on a file named ~notes.toml."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _get_cache_root() -> Path:
    return expand_user(os.environ.get("RSLOSSBENCH_CACHE") or user_cache_path("rslossbench"))


def get_data_directory(override: Path | str | None = None) -> Path:
    """Return the parent directory of the named datasets."""
    return expand_user(override or os.environ.get("RSLOSSBENCH_DATA") or _get_cache_root() / "data")


def get_cache_directory() -> Path:
    """Return the directory of values that can be recomputed, which is safe to delete."""
    return _get_cache_root() / "derived"


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` within the block to a `UserError` that names `path` and the cause."""
    try:
        yield
    except OSError as error:
        hint = " Free disk space, and repeat the command." if error.errno in NO_SPACE_ERRNOS else ""
        raise UserError(f"Cannot write {path}: {error.strerror or error}.{hint}") from error


def remove_path(path: Path) -> None:
    """Delete a file or a directory tree. Errors are ignored."""
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


@contextmanager
def hold_lock_file(path: Path, blocking: bool = False) -> Iterator[bool]:
    """Yield whether this process holds the lock at `path`. The file is deleted on release, unless the process dies."""
    from filelock import FileLock, Timeout

    lock, process_id = FileLock(path, thread_local=False), os.getpid()
    with suppress(Timeout):
        lock.acquire(blocking=blocking, poll_interval=0.2)
    if not lock.is_locked:
        yield False
        return
    try:
        yield True
    finally:
        if os.getpid() == process_id:  # a forked child does not own the lock
            # Deleted before the release, since filelock rejects a lock on a deleted file and then creates another.
            remove_path(path)
            lock.release()


@contextmanager
def hold_owner_lock(directory: Path) -> Iterator[str]:
    """Yield a new owner id, whose drafts in `directory` are not stale until the block exits or the process dies."""
    owner_id = uuid.uuid4().hex[:8]
    with ExitStack() as stack:
        # Without a lock, the write is still attempted, and raises the more specific error.
        with suppress(OSError):
            if directory.is_dir():  # filelock would create it
                stack.enter_context(hold_lock_file(directory / _OWNER_LOCK_NAME.format(owner_id), blocking=True))
        yield owner_id


def is_owner_alive(directory: Path, owner_id: str) -> bool:
    """Return whether a process holds the lock of `owner_id`, or may hold it. A stale lock file is deleted."""
    path = directory / _OWNER_LOCK_NAME.format(owner_id)
    try:
        if not path.exists():
            return False
        with hold_lock_file(path) as is_acquired:
            return not is_acquired
    except OSError:
        return True


def remove_stale_drafts(directory: Path, unowned_pattern: str = "") -> None:
    """Delete the drafts and lock files that killed processes have left in `directory`. Errors are ignored.

    Args:
        directory: The directory of the drafts.
        unowned_pattern: A glob for the names that are deleted after a timeout if they have no lock file. Others are
            kept, since a name such as .notes.20240115.draft may be the user's.
    """
    with suppress(OSError):
        names = [name for name in os.listdir(directory) if name[0] == "."]  # noqa: PTH208 (faster without `Path`)
        owner_ids = [match[1] for match in map(_OWNER_LOCK_PATTERN.fullmatch, names) if match]
        is_alive = {owner_id: is_owner_alive(directory, owner_id) for owner_id in owner_ids}
        for match in filter(None, map(_DRAFT_PATTERN.fullmatch, names)):
            path = directory / match[0]
            if match[1] in is_alive:
                is_stale = not is_alive[match[1]]
            else:
                is_stale = fnmatchcase(path.name, unowned_pattern) and _has_timed_out(path)
                is_stale = is_stale and not is_owner_alive(directory, match[1])
            if is_stale:
                remove_path(path)


def _has_timed_out(draft_path: Path) -> bool:
    """Return whether a draft without a lock file has been unmodified for long enough to have no writer."""
    try:
        modification_time = max(path.stat().st_mtime for path in (draft_path, *draft_path.glob("*")))
    except OSError:
        return False
    return time.time() - modification_time > _UNOWNED_DRAFT_TIMEOUT_SECONDS


@lru_cache(maxsize=256)
def _remove_stale_drafts_once(directory: Path, interval_index: int) -> None:
    """The cache avoids a listing for each of the thousands of files that may be written to one directory."""
    remove_stale_drafts(directory)


@contextmanager
def atomic_path(path: Path, owner_id: str | None = None) -> Iterator[Path]:
    """Yield a hidden path at which to create a file or directory. It is renamed to `path` if the block succeeds.

    The stale drafts beside `path` are deleted first.

    Args:
        path: The destination.
        owner_id: From `hold_owner_lock`, so that many writes share one lock. None acquires a new lock.
    """
    _remove_stale_drafts_once(path.parent.absolute(), int(time.monotonic() // _SWEEP_INTERVAL_SECONDS))
    with nullcontext(owner_id) if owner_id else hold_owner_lock(path.parent) as draft_owner_id:
        # Not tempfile, whose owner-only permissions would lock other users out of a shared directory.
        temporary_path = path.with_name(f".{path.name[:_MAX_STEM_LENGTH]}.{draft_owner_id}.draft")
        try:
            yield temporary_path
            try:
                temporary_path.replace(path)
            except OSError:
                if not (temporary_path.is_dir() and path.is_dir()):  # otherwise another process created it first
                    raise
        finally:
            remove_path(temporary_path)


def write_bytes_durably(path: Path, content: bytes | memoryview) -> None:
    """Replace `path` atomically, after `content` has reached the disk. Missing parent directories are created."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
