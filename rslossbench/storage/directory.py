"""Writes and repairs a run directory, which appears atomically. docs/reference/run-directories.md gives the format."""

import csv
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from safetensors.numpy import save

from rslossbench._utils.filesystem import atomic_path, translate_write_errors, write_bytes_durably
from rslossbench._utils.hashing import hash_file, store_file_hash
from rslossbench._utils.scheduling import release_host_lock
from rslossbench.errors import UserError
from rslossbench.storage.checksums import (
    CHECKSUMS_KEY,
    SETTINGS_KEY,
    add_checksums,
    hash_bytes,
    hash_settings,
)
from rslossbench.storage.layout import (
    CONFIG_FILE,
    CURVES_FILE,
    DAMAGED_DIRECTORY,
    ENVIRONMENT_FILE,
    FORMAT_VERSION,
    METRICS_FILE,
    TRAINING_FILES,
    WEIGHTS_FILE,
    get_scored_split,
    is_run_file,
)
from rslossbench.storage.reader import DamagedFileError, RunDirectoryReader
from rslossbench.storage.schema import RunEnvironment, RunMetadata, RunMetrics


@dataclass(frozen=True)
class RunDirectory(RunDirectoryReader):
    """Reads and writes the files of one run.

    Attributes:
        destination: For a draft, the path to which it is renamed.
    """

    destination: Path | None = None
    _written_checksums: dict[str, str] = field(default_factory=dict, compare=False, repr=False)

    def write_json(self, name: str, content: BaseModel) -> None:
        """Write `content` and the format version to the file `name`."""
        fields = {"format": FORMAT_VERSION, **content.model_dump()}
        if name == METRICS_FILE:
            written = {key: checksum for key, checksum in self._written_checksums.items() if get_scored_split(key)}
            written_splits = set(map(get_scored_split, written))
            stored = {
                key: value
                for key, value in self._read_checksums(name).items()
                if get_scored_split(key) not in written_splits
            }
            fields = add_checksums(name, json.loads(_encode_json(fields)), stored | written)  # as a reader parses it
        self.write_bytes(name, _encode_json(fields))

    def write_weights(self, state: Mapping[str, NDArray[Any]]) -> None:
        """Write the method's state."""
        # safetensors ignores strides, so channels-last weights must be made contiguous first.
        with release_host_lock():
            arrays = {name: np.asarray(array, order="C") for name, array in state.items()}
            self.write_bytes(WEIGHTS_FILE, save(arrays, metadata={"rslossbench_format": str(FORMAT_VERSION)}))

    def write_curves(self, points: Sequence[Mapping[str, Any]]) -> None:
        """Write the learning curve, with a row for each of `points`."""
        text = io.StringIO()
        writer = csv.DictWriter(text, list(points[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(points)
        self.write_bytes(CURVES_FILE, text.getvalue().encode())

    def write_bytes(self, name: str, content: bytes) -> None:
        """Replace the file `name` atomically. A damaged or edited file of the run is moved to `DAMAGED_DIRECTORY`."""
        path = self.path / name
        with release_host_lock(), translate_write_errors((self.destination or self.path) / name):
            checksum = hash_bytes(content)
            if is_run_file(name) and path.exists() and not self._is_replaceable(name, checksum):
                self._move_to_damaged_directory([name])
            write_bytes_durably(path, content)
            self._written_checksums[name] = checksum

    def reset_damaged_metrics(self) -> None:
        """Replace a damaged metrics.json of a trained run with one that has no scores."""
        if self.read_intact_metrics() is None:
            fit_seconds = self.read_json(ENVIRONMENT_FILE, RunEnvironment).model_dump().get("fit_seconds", 0)
            self.write_json(METRICS_FILE, RunMetrics(val=None, test=None, seconds={"fit": fit_seconds}))

    def read_files(self) -> dict[str, bytes]:
        """Return the content of every file outside `DAMAGED_DIRECTORY`, by relative path."""
        return {name: (self.path / name).read_bytes() for name in self._list_files() if (self.path / name).is_file()}

    def install_files(self, files: Mapping[str, bytes]) -> None:
        """Create the directory from another's `read_files`, or add the scores that the other has gained."""
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in files):
            raise UserError("A worker sent a file whose path is outside the run directory.")
        is_trained = self.is_trained()
        if is_trained and (self.path / WEIGHTS_FILE).read_bytes() != files[WEIGHTS_FILE]:
            return  # another command created it meanwhile, and the files of two trainings must not be mixed
        with nullcontext(self) if is_trained else self.create_atomically() as directory:
            for name in sorted(files, key=METRICS_FILE.__eq__):  # last, since it lists the scored splits
                if not (is_trained and name in TRAINING_FILES):
                    directory.write_bytes(name, files[name])

    @contextmanager
    def create_atomically(self) -> Iterator["RunDirectory"]:
        """Yield a temporary directory, which is renamed to `path` if the block succeeds.

        If `path` holds a damaged run, its files are replaced, and all other files in it are kept.
        """
        with ExitStack() as stack:
            with translate_write_errors(self.path):
                temporary_directory = RunDirectory(stack.enter_context(atomic_path(self.path)), self.path)
                temporary_directory.path.mkdir()
            yield temporary_directory
            temporary_directory._add_training_checksums()
            with translate_write_errors(self.path):
                if self.path.is_dir() and not self.is_trained():
                    self._replace_run_files(temporary_directory)
                is_discarded = self.path.exists()
                stack.close()
        if not is_discarded:  # so that the next command does not read the weights of every run
            store_file_hash(self.path / WEIGHTS_FILE, temporary_directory._written_checksums[WEIGHTS_FILE])

    def _add_training_checksums(self) -> None:
        config = self._parse_json(CONFIG_FILE)
        if CHECKSUMS_KEY not in config:  # a worker's copy has them
            checksums = {name: value for name, value in self._written_checksums.items() if name in TRAINING_FILES}
            checksums[SETTINGS_KEY] = hash_settings(config)
            self.write_bytes(CONFIG_FILE, _encode_json(add_checksums(CONFIG_FILE, config, checksums)))

    def _replace_run_files(self, temporary_directory: "RunDirectory") -> None:
        new_names = [name for name in temporary_directory._list_files() if (temporary_directory.path / name).is_file()]
        old_names = [name for name in self._list_files() if is_run_file(name) or name in new_names]
        # Without config.json, a directory that an interruption leaves incomplete counts as damaged.
        self._move_to_damaged_directory(sorted(old_names, key=CONFIG_FILE.__ne__))
        for name in sorted(new_names, key=CONFIG_FILE.__eq__):
            _move_file(temporary_directory.path / name, self.path / name)

    def _move_to_damaged_directory(self, names: Sequence[str]) -> None:
        directories = (self.path / DAMAGED_DIRECTORY / str(number) for number in count(1))
        directory = next(path for path in directories if not any((path / name).exists() for name in names))
        for name in names:
            _move_file(self.path / name, directory / name)

    def _list_files(self) -> list[str]:
        names = (path.relative_to(self.path).as_posix() for path in self.path.rglob("[!.]*"))
        return [name for name in names if not name.startswith(f"{DAMAGED_DIRECTORY}/")]

    def _is_replaceable(self, name: str, new_checksum: str) -> bool:
        """Return whether replacing the existing file `name` loses nothing that was edited or damaged."""
        if name in (CONFIG_FILE, METRICS_FILE):
            with suppress(DamagedFileError):
                self.read_json(name, RunMetadata if name == CONFIG_FILE else RunMetrics)
                if not self.is_modified(name):
                    return True
        path = self.path / name
        return path.is_file() and hash_file(path) in (new_checksum, self._read_checksums(METRICS_FILE).get(name))


def _encode_json(content: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(content, indent=1, allow_nan=False)}\n".encode()


def _move_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.rename(destination)


def find_run_directory(output_directory: Path, slug: str, run_id: str) -> RunDirectory:
    """Return the directory `SLUG_ID`, or an existing one with the same id and another slug.

    The slug contains filenames, which can change while the id does not.
    """
    name = f"{slug}_{run_id}"
    if output_directory.is_dir() and not (output_directory / name).exists():
        name = _list_names_by_id(output_directory.absolute(), output_directory.stat().st_mtime_ns).get(run_id, name)
    return RunDirectory(output_directory / name)


@lru_cache(maxsize=1)
def _list_names_by_id(output_directory: Path, modification_time: int) -> dict[str, str]:
    """The cache, which `modification_time` invalidates, spares a large grid one listing for each run."""
    return {path.name.rpartition("_")[2]: path.name for path in output_directory.glob("[!.]*/")}
