"""Transfers one file over HTTP, with retries, and resumes a partial file that an earlier attempt or command left."""

import re
import time
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

import requests
from pydantic import BaseModel, ValidationError
from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn
from urllib3 import exceptions as urllib3_exceptions
from urllib3.util import Retry

from rslossbench.errors import format_error

_TIMEOUT_SECONDS = 30  # for a connection, and for each read
_BACKOFF_SECONDS = (0.5, 1, 2, 4, 8)  # before the retries that follow the last progress
_MAX_RETRY_AFTER_SECONDS = 300
_CHUNK_BYTES = 2**20
_TRANSIENT_CLIENT_ERRORS = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class _TransientError(OSError):
    """A failure after which the request is repeated, at the earliest after `retry_after_seconds`."""

    def __init__(self, message: str, retry_after_seconds: float = 0) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


# urllib3's Retry does not cover the response body, so one loop here handles the failures of both phases.
_RETRIED_ERRORS = (_TransientError, requests.ConnectionError, requests.Timeout, urllib3_exceptions.HTTPError)


class _RemoteVersion(BaseModel):
    """The response headers that identify the version of a remote file."""

    etag: str | None
    last_modified: str | None
    size: int | None

    @property
    def validator(self) -> str | None:
        """The value for If-Range, which does not accept a weak ETag."""
        return self.etag if self.etag and not self.etag.startswith("W/") else self.last_modified

    def contradicts(self, other: "_RemoteVersion") -> bool:
        """Return whether a header that both have differs. A response to If-Range may omit Last-Modified."""
        return any(value is not None and getattr(other, name) not in (None, value) for name, value in self)


def download_file(url: str, path: Path, has_checksum: bool) -> None:
    """Download a file. The caller must exclude concurrent calls with the same `path`.

    Args:
        url: The address of the file.
        path: Created when the file is complete. Until then, the bytes are in a sibling with the suffix ".part".
        has_checksum: Whether the caller verifies the file. Without a checksum, the partial file of an earlier command
            is resumed only if the server sent an ETag or Last-Modified header.

    Raises:
        OSError: If the failure is permanent, or the retries are exhausted. The partial file is kept.
    """
    partial_file = _PartialFile(path)
    if not (has_checksum or (partial_file.version and partial_file.version.validator)):
        partial_file.discard()
    columns = *Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        progress.add_task(path.name, total=None)
        retry_count, max_size = 0, partial_file.size
        while True:
            try:
                _request_remainder(url, partial_file, progress)
                break
            except _RETRIED_ERRORS as error:
                if partial_file.size > max_size:
                    retry_count, max_size = 0, partial_file.size
                cause = str(error) if isinstance(error, _TransientError) else format_error(error)
                if retry_count == len(_BACKOFF_SECONDS):
                    raise ConnectionError(f"{url} failed {retry_count + 1} times: {cause}") from error
                delay_seconds = max(_BACKOFF_SECONDS[retry_count], getattr(error, "retry_after_seconds", 0))
                progress.console.out(f"Retrying {path.name} in {delay_seconds:.3g} s: {cause}", highlight=False)
                time.sleep(delay_seconds)
                retry_count += 1
    partial_file.path.replace(path)
    partial_file.discard()


class _PartialFile:
    """The first bytes of a remote file, and their `version`, which is None if they cannot be resumed."""

    def __init__(self, final_path: Path) -> None:
        self.path = final_path.with_name(f"{final_path.name}.part")
        self._version_path = final_path.with_name(f"{final_path.name}.part.json")
        self.version: _RemoteVersion | None = None
        with suppress(FileNotFoundError, ValidationError):
            self.version = _RemoteVersion.model_validate_json(self._version_path.read_bytes())

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def restart(self, version: _RemoteVersion | None) -> None:
        self.discard()
        if version:
            self._version_path.write_text(version.model_dump_json())
        self.version = version

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
        self._version_path.unlink(missing_ok=True)
        self.version = None


def _request_remainder(url: str, partial_file: _PartialFile, progress: Progress) -> None:
    """Complete `partial_file` with one request, or raise an exception."""
    headers = {"Accept-Encoding": "identity"}  # byte ranges refer to the encoded body
    if partial_file.version and partial_file.size:
        headers["Range"] = f"bytes={partial_file.size}-"
        if validator := partial_file.version.validator:
            headers["If-Range"] = validator
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            if partial_file.version and partial_file.size == partial_file.version.size:
                return  # the last command was killed between the last byte and the rename
            partial_file.discard()
            raise _TransientError("the remote file is shorter than the partial file")
        _validate_status(response)
        (offset, version), known_version = _parse_headers(response), partial_file.version
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            partial_file.restart(version)
        elif offset != partial_file.size or not (version and known_version) or version.contradicts(known_version):
            partial_file.discard()  # not every server evaluates If-Range
            raise _TransientError("the remote file has changed")
        [task_id], expected_size = progress.task_ids, version.size if version else None
        progress.reset(task_id, total=expected_size, completed=partial_file.size)
        with partial_file.path.open("ab") as file:
            # Unlike iter_content, read1 does not drop the bytes that arrived before an error.
            while chunk := response.raw.read1(_CHUNK_BYTES, decode_content=True):
                file.write(chunk)
                file.flush()
                progress.advance(task_id, len(chunk))
    if expected_size not in (None, partial_file.size):
        raise _TransientError(f"received {partial_file.size:,} of {expected_size:,} bytes")


def _validate_status(response: requests.Response) -> None:
    """Raise `_TransientError` or `requests.HTTPError` for an error status."""
    if response.status_code >= HTTPStatus.INTERNAL_SERVER_ERROR or response.status_code in _TRANSIENT_CLIENT_ERRORS:
        retry_after_seconds = 0.0
        with suppress(urllib3_exceptions.InvalidHeader):
            retry_after_seconds = Retry().get_retry_after(response.raw) or 0
        message = f"HTTP {response.status_code} {response.reason}"
        if retry_after_seconds > _MAX_RETRY_AFTER_SECONDS:
            raise requests.HTTPError(f"{message}, with a Retry-After of {retry_after_seconds:,.0f} seconds")
        raise _TransientError(message, retry_after_seconds)
    response.raise_for_status()


def _parse_headers(response: requests.Response) -> tuple[int, _RemoteVersion | None]:
    """Return the body's offset in the remote file, and the file's version, or None if the body is compressed."""
    headers = response.headers
    if headers.get("Content-Encoding", "identity") != "identity":
        return 0, None
    offset, size = 0, response.raw.length_remaining
    if match := re.fullmatch(r"bytes (\d+)-\d+/(\d+)", headers.get("Content-Range", "")):
        offset, size = map(int, match.groups())
    return offset, _RemoteVersion(etag=headers.get("ETag"), last_modified=headers.get("Last-Modified"), size=size)
