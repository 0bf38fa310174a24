"""Hashes of values, files and code, and a disk cache of JSON values."""

import ast
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rslossbench._utils.filesystem import get_cache_directory, remove_path
from rslossbench.errors import UserError

_MIN_CACHED_FILE_BYTES = 2**20
_TIMESTAMP_RESOLUTION_SECONDS = 2.0  # of FAT, the coarsest among common file systems
_FRACTIONAL_RESOLUTION_SECONDS = 0.25  # a timestamp with a fraction of a second advances at least every 16 ms
_MAX_VALUE_COUNT = 50_000
_RECENT_USE_SECONDS = 24 * 3600
_encode_json = json.JSONEncoder(sort_keys=True).encode


def hash_json(value: Any) -> str:
    """Return the SHA-256 of a JSON-serializable value."""
    return hashlib.sha256(_encode_json(value).encode()).hexdigest()


def is_cache_key(name: str) -> bool:
    """Return whether a filename is a hash of 32 digits. Eviction keeps any other file, which may be the user's."""
    return re.fullmatch(r"[0-9a-f]{32}", name) is not None


def write_checksummed_json(path: Path, key: str, value: Any) -> None:
    """Write `value` with a checksum of itself and `key`. The checksum detects a partial write, too."""
    content = json.dumps(value).encode()
    path.write_bytes(_compute_checksum(key, content) + b"\n" + content)


def read_checksummed_json(path: Path, key: str) -> Any:
    """Return the value that `write_checksummed_json` wrote under `key`, or raise `OSError` or `ValueError`."""
    checksum, _, content = path.read_bytes().partition(b"\n")
    if checksum != _compute_checksum(key, content):
        raise ValueError(f"{path} does not match its checksum")
    return json.loads(content)


def _compute_checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).hexdigest().encode()


def get_or_compute(key: Any, compute: Callable[[], Any], is_key_valid: Callable[[], bool] = lambda: True) -> Any:
    """Return the JSON value of `compute()`. It is cached on disk under `key`, if `is_key_valid()` afterwards."""
    try:
        path = _get_value_path(key)
    except TypeError:  # the key is not JSON-serializable
        return compute()
    with suppress(OSError, ValueError):
        value = read_checksummed_json(path, path.name)
        with suppress(OSError):
            os.utime(path)  # the time of last use, for eviction
        return value
    value = compute()
    if is_key_valid():
        _store_value(path, value)
    return value


def _get_value_path(key: Any) -> Path:
    return get_cache_directory() / "values" / hash_json(key)[:32]


def _store_value(path: Path, value: Any) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_checksummed_json(path, path.name, value)
    except OSError:
        remove_path(path)
    _evict_values(path.parent)


@cache  # once for each process, since it lists the directory
def _evict_values(directory: Path) -> None:
    """Delete the least recently used values beyond `_MAX_VALUE_COUNT`, except those that a large dataset still uses."""
    with suppress(OSError), os.scandir(directory) as iterator:
        entries = [entry for entry in iterator if is_cache_key(entry.name)]
        if len(entries) > _MAX_VALUE_COUNT:
            entries.sort(key=lambda entry: entry.stat().st_mtime)
            for entry in entries[:-_MAX_VALUE_COUNT]:
                if time.time() - entry.stat().st_mtime > _RECENT_USE_SECONDS:
                    remove_path(Path(entry))


def get_or_compute_for_files(key: Any, paths: Iterable[Path], compute: Callable[[], Any]) -> Any:
    """Call `get_or_compute`, with a cache entry that is valid until the size or timestamps of one of `paths` change."""
    stats = {path: path.stat() for path in paths}
    if not stats or any(map(is_recently_modified, stats.values())):
        return compute()
    return get_or_compute([key, _describe_file_states(stats)], compute)


def is_recently_modified(stat: os.stat_result) -> bool:
    """Return whether a further write could be within the timestamp resolution, and so keep `get_file_version`."""
    now, resolution = time.time(), _TIMESTAMP_RESOLUTION_SECONDS
    if stat.st_mtime_ns % 10**9 and stat.st_ctime_ns % 10**9:
        resolution = min(resolution, _FRACTIONAL_RESOLUTION_SECONDS)
    return min(abs(now - stat.st_mtime), abs(now - stat.st_ctime)) < resolution


def get_file_version(stat: os.stat_result) -> tuple[int, ...]:
    """Return numbers that every write changes. Unlike the modification time, ctime cannot be restored afterwards."""
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _describe_file_states(stats: Mapping[Path, os.stat_result]) -> dict[str, tuple[int, ...]]:
    return {os.path.abspath(path): get_file_version(stat) for path, stat in stats.items()}  # noqa: PTH100 (faster)


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a file. A large file is read again only if its size or timestamps have changed."""

    def compute_hash() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    try:
        if path.stat().st_size < _MIN_CACHED_FILE_BYTES:
            return hashlib.sha256(path.read_bytes()).hexdigest()
        return str(get_or_compute_for_files("sha256", [path], compute_hash))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def store_file_hash(path: Path, file_hash: str) -> None:
    """Set the cached value of `hash_file(path)`, from content that the caller has just written or read."""
    with suppress(OSError):
        stat = path.stat()
        # With timestamps in whole seconds, a write that follows at once would leave the state of the file unchanged.
        if stat.st_size >= _MIN_CACHED_FILE_BYTES and stat.st_ctime_ns % 10**9:
            _store_value(_get_value_path(["sha256", _describe_file_states({path: stat})]), file_hash)


@cache
def hash_source(*modules: str) -> str:
    """Return a hash of the bytes of the Python files of these modules and packages.

    It is memoized because it must describe the code that this process has imported, and not a later edit.
    """
    return hash_json([hash_file(file) for file in _list_python_files(modules)])


@cache
def hash_code(*modules: str) -> str:
    """Return a hash like `hash_source`, which ignores comments, docstrings and formatting."""
    return str(get_or_compute(["code", hash_source(*modules)], lambda: hash_python_files(_list_python_files(modules))))


def hash_python_files(files: Iterable[Path]) -> str:
    """Return a hash of the present code of `files`, which ignores comments, docstrings and formatting."""
    return hash_json([hash_syntax_tree(file.read_bytes()) for file in files])


def hash_syntax_tree(code: bytes) -> str:
    """Return a hash of Python source that ignores comments, docstrings and formatting."""
    with suppress(SyntaxError):  # a package may contain files that are never imported
        code = ast.unparse(_DocstringRemover().visit(ast.parse(code))).encode()
    return hashlib.sha256(code).hexdigest()


class _DocstringRemover(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def _list_python_files(modules: tuple[str, ...]) -> list[Path]:
    files = []
    for spec in filter(None, map(find_spec, modules)):
        for directory in spec.submodule_search_locations or ():
            files += sorted(Path(directory).rglob("*.py"))
        if spec.submodule_search_locations is None and spec.has_location and spec.origin:
            files.append(Path(spec.origin))
    return files
