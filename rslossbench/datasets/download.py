"""Downloads, verifies and extracts a dataset's files. They enter its directory only when all of them are valid."""

import gzip
import hashlib
import shutil
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from rslossbench._utils.filesystem import hold_lock_file
from rslossbench._utils.offline import is_offline
from rslossbench.errors import UserError, format_error

# Holds the partial and finished downloads until all are installed, so that a later command can reuse them.
_DOWNLOAD_DIRECTORY_NAME = ".download"
# Holds the verified files while they are moved into the dataset's directory, so that an interrupted move can resume.
_STAGING_DIRECTORY_NAME = ".unpacked"
_LOCK_FILE_NAME = ".download.lock"
ARCHIVE_ERRORS = (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, tarfile.TarError, zlib.error)

type _ErrorFinder = Callable[[Path], str | None]


@dataclass(frozen=True)
class Download:
    """A file of a dataset.

    Attributes:
        name: The file name. If the dataset's directory already contains this file, it is not downloaded.
        url: None if the publisher requires registration.
        checksum: "algorithm:digest", or None if no checksum is published.
    """

    name: str
    url: str | None = None
    checksum: str | None = None

    @property
    def is_archive(self) -> bool:
        """Whether the file is extracted rather than stored."""
        return self.name.endswith((".zip", ".tar.gz"))


def ensure_downloaded(
    root: Path,
    is_present: Callable[[], bool],
    downloads: Sequence[Download],
    registration_url: str = "",
    find_error: _ErrorFinder = lambda directory: None,
    description: str = "The dataset",
) -> None:
    """Download and extract files into `root`, unless they are present. Existing files are never overwritten.

    Args:
        root: The dataset's directory.
        is_present: Returns whether `root` contains the required files, outside its hidden directories.
        downloads: The files. If one fails, the others are kept in a hidden directory for the next call.
        registration_url: The page from which users obtain the files that have no `url`.
        find_error: Receives the directory of the extracted files after each download is added to it, and returns an
            error message or None.
        description: The subject of error messages.

    Raises:
        UserError: If the files cannot be downloaded, or are invalid.
    """
    # In this order, because another process may be moving the files.
    if is_present() and not (root / _STAGING_DIRECTORY_NAME).exists():
        return
    missing_downloads = [download for download in downloads if not _get_local_path(root, download).is_file()]
    locations = " and ".join(download.url or download.name for download in missing_downloads)
    verb = "unpack" if any(download.is_archive for download in downloads) else "download"
    manual_hint = f"{verb} {locations or 'the local archives'} into {root}"
    data_directory_hint = "or set --data-dir or RSLOSSBENCH_DATA to the parent directory of your copy."
    if not (root / _STAGING_DIRECTORY_NAME).exists():
        if any(download.url is None for download in missing_downloads):
            raise UserError(
                f"{description} is not in {root}, and its publisher requires registration. "
                f"Download {locations} from {registration_url} into that directory, {data_directory_hint}"
            )
        if missing_downloads and is_offline():
            raise UserError(
                f"{description} is not in {root}, and RSLOSSBENCH_OFFLINE forbids downloads. "
                f"Either {manual_hint}, {data_directory_hint}"
            )
    try:
        with _lock_directory(root):
            if has_staged_files := (root / _STAGING_DIRECTORY_NAME).exists():
                _merge_directory(root / _STAGING_DIRECTORY_NAME, root)
            elif not is_present():  # another command may have installed the files in the meantime
                _install_downloads(root, downloads, find_error)
    except OSError as error:  # requests raises OSError
        raise UserError(
            f"Cannot download or unpack into {root} ({format_error(error)}). "
            f"Repeat the command to resume, or {manual_hint}, {data_directory_hint}"
        ) from error
    if has_staged_files:  # which may be those of other downloads
        ensure_downloaded(root, is_present, downloads, registration_url, find_error, description)
    elif not is_present():
        raise UserError(f"The files unpacked into {root} do not have the expected directory layout.")


def _get_local_path(root: Path, download: Download) -> Path:
    """Return the path of the user's own copy if there is one, or else the path to download to."""
    return path if (path := root / download.name).is_file() else root / _DOWNLOAD_DIRECTORY_NAME / download.name


@contextmanager
def _lock_directory(root: Path) -> Iterator[None]:
    """Exclude other processes from installing files in `root`. The lock is released if this process dies."""
    root.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if not stack.enter_context(hold_lock_file(root / _LOCK_FILE_NAME)):
            print(f"Waiting for another command that downloads into {root}.", file=sys.stderr)
            stack.enter_context(hold_lock_file(root / _LOCK_FILE_NAME, blocking=True))
        try:
            yield
        finally:
            with suppress(OSError):  # it contains downloads for a later command
                (root / _DOWNLOAD_DIRECTORY_NAME).rmdir()


def _install_downloads(root: Path, downloads: Sequence[Download], find_error: _ErrorFinder) -> None:
    output_directory = root / _DOWNLOAD_DIRECTORY_NAME / "unpacked"
    output_directory.parent.mkdir(exist_ok=True)
    repeated_downloads: set[Download] = set()
    while True:
        shutil.rmtree(output_directory, ignore_errors=True)  # the remains of a killed process
        for download in downloads:
            _fetch_file(download, _get_local_path(root, download))
        output_directory.mkdir()
        try:
            for download in downloads:
                _unpack_file(download, root, output_directory, find_error)
            output_directory.rename(root / _STAGING_DIRECTORY_NAME)
            break
        except UserError as error:
            if (root / download.name).is_file():
                raise
            # The cause may be a corrupt partial file or transfer, so the file is downloaded once more.
            _get_local_path(root, download).unlink()
            if download in repeated_downloads or is_offline():
                raise
            print(f"Downloading {download.name} again: {error}", file=sys.stderr)
            repeated_downloads.add(download)
        finally:
            shutil.rmtree(output_directory, ignore_errors=True)
    for download in downloads:
        (root / _DOWNLOAD_DIRECTORY_NAME / download.name).unlink(missing_ok=True)
    _merge_directory(root / _STAGING_DIRECTORY_NAME, root)


def _fetch_file(download: Download, path: Path) -> None:
    if download.url and not path.is_file():
        from rslossbench.datasets.transfer import download_file

        download_file(download.url, path, has_checksum=bool(download.checksum))


def _unpack_file(download: Download, root: Path, output_directory: Path, find_error: _ErrorFinder) -> None:
    """Verify a file and extract or copy it to `output_directory`, or raise `UserError` if it is invalid."""
    path = _get_local_path(root, download)
    location = str(path if path.parent == root else download.url)
    if download.checksum:
        algorithm, _, digest = download.checksum.partition(":")
        with path.open("rb") as file:
            if hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest() != digest:
                raise UserError(f"{location} does not match its published checksum.")
    if download.is_archive:
        try:
            _extract_archive(path, output_directory, location)
        except ARCHIVE_ERRORS as error:
            raise UserError(f"Cannot unpack {location} ({format_error(error)}).") from error
    elif path.parent != root:
        shutil.copyfile(path, output_directory / download.name)
    if error_message := find_error(output_directory):
        raise UserError(f"In {location}, {error_message}.")


def _extract_archive(archive_path: Path, output_directory: Path, location: str) -> None:
    """Extract the regular files of an archive. Links are skipped, because they could point outside the directory."""

    def normalize_name(name: str) -> str:
        # extractall would silently rewrite an unsafe name. PureWindowsPath parses both separators, and drives.
        path = PureWindowsPath(name)
        if path.anchor or ".." in path.parts:
            raise UserError(f"{location} contains {name!r}, a path outside the output directory.")
        return path.as_posix()

    def filter_member(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo | None:
        if not member.isfile():
            return None
        member = member.replace(name=normalize_name(member.name))
        # Default permissions and times: the directory may be shared, or on a disk that purges old files.
        member.mode = member.mtime = None  # type: ignore[assignment]
        return tarfile.data_filter(member, destination)

    if archive_path.suffix == ".zip":
        with zipfile.ZipFile(archive_path) as zip_file:
            members = [member for member in zip_file.infolist() if not member.is_dir()]
            for member in members:
                member.filename = normalize_name(member.filename)
            zip_file.extractall(output_directory, members)
    else:
        with tarfile.open(archive_path) as tar_file:
            tar_file.extractall(output_directory, filter=filter_member)


def _merge_directory(source_directory: Path, target_directory: Path) -> None:
    """Move the files that `target_directory` lacks into it, and delete `source_directory`."""
    for source_path in list(source_directory.iterdir()):
        if not (target_path := target_directory / source_path.name).exists():
            source_path.rename(target_path)
        elif source_path.is_dir():
            _merge_directory(source_path, target_path)
    shutil.rmtree(source_directory)
