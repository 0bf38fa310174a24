"""Reads a dataset's files from the ZIP files in its directory, which may be read-only."""

import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PureWindowsPath

from rslossbench._utils.filesystem import atomic_path, get_cache_directory, translate_write_errors
from rslossbench._utils.hashing import get_or_compute_for_files
from rslossbench.data.io.discovery import find_files
from rslossbench.datasets.download import ARCHIVE_ERRORS
from rslossbench.errors import UserError, format_error

_CHUNK_BYTES = 2**20


def iter_archived_files(root: Path, is_required: Callable[[str], bool]) -> Iterator[Path]:
    """Extract files from the ZIP files in and below `root` to the cache directory, and yield their paths.

    Args:
        root: The dataset's directory.
        is_required: Receives the name of each archived file, without its directories.

    Raises:
        UserError: If an archive is damaged, or the cache directory is not writable.
    """
    for archive_path in (file.path for file in find_files("**/*.zip", root)):
        try:
            with zipfile.ZipFile(archive_path) as archive:
                for member in archive.infolist():
                    if is_required(name := PureWindowsPath(member.filename).name) and not member.is_dir():
                        yield _extract_member(archive, member, name)
        except (*ARCHIVE_ERRORS, OSError, RuntimeError) as error:  # RuntimeError: encrypted, or unsupported compression
            raise UserError(f"Cannot unpack {archive_path} ({format_error(error)}). Replace or remove it.") from error


def _extract_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str) -> Path:
    path = get_cache_directory() / "archives" / f"{member.CRC:08x}-{member.file_size}" / name
    if not path.is_file() or get_or_compute_for_files("crc32", [path], partial(_compute_crc, path)) != member.CRC:
        with archive.open(member) as source, translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_path(path) as temporary_path, temporary_path.open("wb") as destination:
                shutil.copyfileobj(source, destination)
    return path


def _compute_crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            crc = zlib.crc32(chunk, crc)
    return crc
