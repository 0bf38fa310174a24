"""Decides whether an existing output file may be replaced, and replaces files atomically.

Each output has a record of its owner, which identifies what it was made from, and a digest of its content. A file is
replaced only if it has a record, the owner is the same and the digest still matches, or if the user passes
`--overwrite`. The record is stored in the file if its format has metadata, and otherwise in a manifest beside it.
"""

import hashlib
import io
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from rslossbench._utils.filesystem import (
    atomic_path,
    hold_lock_file,
    hold_owner_lock,
    remove_path,
    translate_write_errors,
)
from rslossbench._utils.hashing import hash_json
from rslossbench.errors import UserError

RECORD_KEY = "rslossbench_output"
"""The metadata key of a record that is stored in the output file."""
MANIFEST_FILE = ".rslossbench-outputs.json"
_INPUT_KEY = "input"
"""The key of `DeferredContent.input_hash` in the stored owner of a figure."""
_PDF_RECORD_PATTERN = re.compile(rb"%" + RECORD_KEY.encode() + rb" (.*)\n")

type Owner = Mapping[str, str]
"""Identifies what an output was made from. Each key is a noun for messages, such as "run"."""


class OutputConflictError(UserError):
    """An existing file may not be replaced."""


@dataclass(frozen=True)
class OutputRecord:
    """The owner of an output file, and the digest of its content when it was written."""

    owner: Owner
    digest: str

    @classmethod
    def parse(cls, text: str | None) -> Self | None:
        """Parse a result of `serialize`. Return None if `text` is missing or damaged."""
        try:
            fields = json.loads(text or "")
            return cls(dict(fields["owner"]), fields["digest"])
        except (ValueError, TypeError, KeyError):
            return None

    def serialize(self) -> str:
        """Return the record as ASCII JSON."""
        return json.dumps(asdict(self))


@dataclass(frozen=True)
class DeferredContent:
    """The content of a file that is slow to produce. `render` is not called if the file has that content already."""

    input_hash: str
    render: Callable[[], bytes]


@dataclass(frozen=True)
class Output(ABC):
    """A file that a command is about to write. A subclass implements one way to store the record."""

    path: Path
    owner: Owner

    @abstractmethod
    def read_record(self) -> OutputRecord | None:
        """Return the record of the existing file, or None if it has none."""

    @abstractmethod
    def compute_digest(self) -> str:
        """Return the digest of the existing file's content."""

    def find_owner_conflict(self, previous_owner: Owner) -> str | None:
        """Return a clause that says how `previous_owner` differs from `owner`, or None if they are the same."""
        nouns = (noun for noun, value in self.owner.items() if previous_owner.get(noun) != value)
        return next((f"it was written for another {noun}" for noun in nouns), None)

    def validate_replaceable(self, overwrite: bool) -> None:
        """Raise `OutputConflictError` if `path` exists, unless it is unchanged output of `owner` or `overwrite` is set.

        Raises:
            OutputConflictError: Also if `path` is not a regular file, regardless of `overwrite`.
        """
        if not os.path.exists(self.path):  # noqa: PTH110 (Path.exists raises PermissionError before Python 3.14)
            return
        if not self.path.is_file():
            raise OutputConflictError(f"{self.path} is not a regular file. Choose another output path.")
        if not overwrite and (cause := self._find_conflict()):
            raise OutputConflictError(
                f"{self.path} was not overwritten: {cause}. Pass --overwrite to replace it, or choose another output "
                "path."
            )

    def _find_conflict(self) -> str | None:
        try:
            if (record := self.read_record()) is None:
                return "it was not written by this command, or was written by a version that stored no checksum"
            if cause := self.find_owner_conflict(record.owner):
                return cause
            return None if self.compute_digest() == record.digest else "it was modified after it was written"
        except OSError as error:
            return f"it cannot be read to verify its checksum ({error.strerror or error})"


class FigureOutput(Output):
    """A figure whose record is stored in the file."""

    @abstractmethod
    def add_record(self, content: bytes, owner: Owner) -> bytes:
        """Return the file `content` with a record of `owner`."""

    def write(self, content: bytes | DeferredContent, overwrite: bool) -> None:
        """Write the file `content` with its record.

        Raises:
            UserError: If the existing file may not be replaced, or the write fails.
        """
        self.validate_replaceable(overwrite)
        owner = self.owner
        if isinstance(content, DeferredContent):
            owner = {**owner, _INPUT_KEY: content.input_hash}
            if self.path.is_file() and replace(self, owner=owner)._find_conflict() is None:
                return
            content = content.render()
        with replace_files([self.path]) as [temporary_path]:
            temporary_path.write_bytes(self.add_record(content, owner))


class PdfOutput(FigureOutput):
    """A PDF file with the record in a comment. The digest covers all other bytes."""

    def read_record(self) -> OutputRecord | None:
        """Return the record in the comment."""
        match = _PDF_RECORD_PATTERN.search(self.path.read_bytes())
        return OutputRecord.parse(match and match[1].decode("latin-1"))

    def compute_digest(self) -> str:
        """Return the digest of the file without the comment."""
        return hashlib.sha256(_PDF_RECORD_PATTERN.sub(b"", self.path.read_bytes())).hexdigest()

    def add_record(self, content: bytes, owner: Owner) -> bytes:
        """Insert the comment after the cross-reference table, where it changes no offset."""
        record, index = OutputRecord(owner, hashlib.sha256(content).hexdigest()), content.rindex(b"startxref")
        return content[:index] + f"%{RECORD_KEY} {record.serialize()}\n".encode() + content[index:]


class PngOutput(FigureOutput):
    """A PNG file with the record in a text chunk. The digest covers the pixels."""

    def read_record(self) -> OutputRecord | None:
        """Return the record in the text chunk."""
        from PIL import Image, UnidentifiedImageError

        with suppress(UnidentifiedImageError, Image.DecompressionBombError), Image.open(self.path) as image:
            return OutputRecord.parse(image.info.get(RECORD_KEY))
        return None

    def compute_digest(self) -> str:
        """Return the digest of the pixels."""
        return _hash_png_pixels(self.path.read_bytes())

    def add_record(self, content: bytes, owner: Owner) -> bytes:
        """Add the text chunk."""
        from PIL import Image, PngImagePlugin

        text_chunks, buffer = PngImagePlugin.PngInfo(), io.BytesIO()
        text_chunks.add_text(RECORD_KEY, OutputRecord(owner, _hash_png_pixels(content)).serialize())
        with Image.open(io.BytesIO(content)) as image:
            image.save(buffer, "PNG", pnginfo=text_chunks, compress_level=3, dpi=image.info.get("dpi"))
        return buffer.getvalue()


def _hash_png_pixels(content: bytes) -> str:
    from PIL import Image

    with Image.open(io.BytesIO(content)) as image:
        return hash_json([image.size, hashlib.sha256(image.convert("RGBA").tobytes()).hexdigest()])


@dataclass(frozen=True)
class _ManifestOutput(Output):
    """A file whose record is in a manifest. The digest covers the bytes."""

    record: OutputRecord | None
    owner_conflict: str | None

    def read_record(self) -> OutputRecord | None:
        return self.record

    def compute_digest(self) -> str:
        return hashlib.sha256(self.path.read_bytes()).hexdigest()

    def find_owner_conflict(self, previous_owner: Owner) -> str | None:
        return self.owner_conflict

    def has_digest(self, digest: str | None) -> bool:
        """Return whether the file exists with that digest."""
        with suppress(OSError):
            return self.path.is_file() and self.compute_digest() == digest
        return False


def _read_manifest(path: Path) -> tuple[Owner, dict[str, str], dict[str, str]]:
    """Return the owner, and the digests and input hashes by filename. They are empty if the manifest is unusable."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        manifest = json.loads(path.read_bytes())
        return dict(manifest["owner"]), dict(manifest["digests"]), dict(manifest.get("inputs", {}))
    return {}, {}, {}


def write_files_with_manifest(
    directory: Path,
    contents: Mapping[str, bytes | DeferredContent],
    owner: Owner,
    find_owner_conflict: Callable[[Owner], str | None],
    overwrite: bool,
) -> None:
    """Write all files and their manifest, or none. Delete the unmodified files that only the earlier manifest lists.

    Args:
        directory: The directory of the files. It is created if necessary.
        contents: The content of each file, by its path within `directory`.
        owner: The owner to record.
        find_owner_conflict: Replaces `Output.find_owner_conflict`.
        overwrite: Whether to replace any existing file.

    Raises:
        UserError: If an existing file may not be replaced, or a write fails.
    """
    with ExitStack() as stack:
        with translate_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
            # Otherwise a concurrent command could compare the new files with the old manifest.
            stack.enter_context(hold_lock_file((directory / MANIFEST_FILE).with_suffix(".lock"), blocking=True))
        previous_owner, previous_digests, previous_inputs = _read_manifest(directory / MANIFEST_FILE)
        owner_conflict = find_owner_conflict(previous_owner)

        def get_output(name: str) -> _ManifestOutput:
            record = OutputRecord(previous_owner, previous_digests[name]) if name in previous_digests else None
            return _ManifestOutput(directory / name, owner, record, owner_conflict)

        files, digests, inputs = {}, {}, {}
        for name, content in contents.items():
            output = get_output(name)
            if isinstance(content, DeferredContent):
                inputs[name] = content.input_hash
                if previous_inputs.get(name) == content.input_hash and output.has_digest(previous_digests.get(name)):
                    digests[name] = previous_digests[name]
                    continue
            files[name] = content.render() if isinstance(content, DeferredContent) else content
            digests[name] = hashlib.sha256(files[name]).hexdigest()
            if not output.has_digest(digests[name]):  # replacing a file with the same bytes loses nothing
                output.validate_replaceable(overwrite)
        files[MANIFEST_FILE] = json.dumps({"owner": owner, "digests": digests, "inputs": inputs}, indent=1).encode()
        with replace_files([directory / name for name in files]) as temporary_paths:
            for name, temporary_path in zip(files, temporary_paths, strict=True):
                with translate_write_errors(directory / name):
                    temporary_path.write_bytes(files[name])
        for name in previous_digests.keys() - digests.keys() if overwrite or not owner_conflict else ():
            output = get_output(name)
            # A manifest may come from elsewhere, so that its names cannot be trusted.
            if output.has_digest(previous_digests[name]) and output.path.resolve().is_relative_to(directory.resolve()):
                remove_path(output.path)


def get_relative_path(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`, so that a record stays valid when their common parent is moved."""
    try:
        return Path(os.path.relpath(path.resolve(), directory.resolve())).as_posix()
    except ValueError:  # the paths are on different Windows drives
        return path.resolve().as_posix()


@contextmanager
def replace_files(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Yield a temporary path for each of `paths`. They are renamed to `paths` only if the block succeeds.

    Missing parent directories are created, and the target of a symbolic link is replaced instead of the link.

    Raises:
        UserError: If the block or a rename raises `OSError`.
    """
    with translate_write_errors(paths[0]), ExitStack() as stack:
        temporary_paths: list[Path] = []
        owner_ids: dict[Path, str] = {}  # a lock for each file could exceed the limit on open files
        for path in reversed(paths):  # the stack renames in reverse order
            with translate_write_errors(path):
                if (directory := path.resolve().parent) not in owner_ids:
                    directory.mkdir(parents=True, exist_ok=True)
                    owner_ids[directory] = stack.enter_context(hold_owner_lock(directory))
                temporary_paths.insert(0, stack.enter_context(atomic_path(path.resolve(), owner_ids[directory])))
        yield temporary_paths
        for path, temporary_path in zip(paths, temporary_paths, strict=True):
            with translate_write_errors(path), temporary_path.open("r+b") as file:
                os.fsync(file.fileno())  # a network file system may report a full disk only now
