"""Reads the files of a run directory, and verifies them against their checksums."""

import csv
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from rslossbench._utils.hashing import hash_file, store_file_hash
from rslossbench.errors import UserError, format_error
from rslossbench.storage.checksums import (
    CHECKSUMS_KEY,
    MISMATCH_CAUSE,
    SETTINGS_KEY,
    hash_bytes,
    hash_existing_files,
    hash_settings,
    matches_own_checksum,
    validate_checksum,
)
from rslossbench.storage.layout import (
    CONFIG_FILE,
    CURVES_FILE,
    ENVIRONMENT_FILE,
    FORMAT_VERSION,
    METRICS_FILE,
    SCENES_FILE,
    TRAINING_FILES,
    WEIGHTS_FILE,
    get_scored_split,
    is_run_file,
)
from rslossbench.storage.schema import RunEnvironment, RunMetadata, RunMetrics, SplitCounts

_logger = logging.getLogger("rslossbench")


class RunDirectoryError(UserError):
    """A run directory is damaged, or has a later format."""


class DamagedFileError(RunDirectoryError):
    """A file is missing, or differs from what was written. `run` rebuilds the files of a run."""

    def __init__(self, description: str, hint: str = "") -> None:
        super().__init__(description + hint)
        self.description = description


@dataclass(frozen=True)
class RunDirectoryReader:
    """Reads one run. config.json has the checksums of the training files, and metrics.json those of the scores."""

    path: Path

    def read_json[Model: BaseModel](self, name: str, model: type[Model]) -> Model:
        """Read the file `name` as an instance of `model`.

        Raises:
            RunDirectoryError: If the file is missing, does not match `model`, or has a later format.
        """
        content = self._parse_json(name)
        content.pop("format")
        content.pop(CHECKSUMS_KEY, None)
        with self._translate_read_errors(name):
            return model.model_validate(content)

    def is_modified(self, name: str) -> bool:
        """Return whether the file `name` differs from its checksum. `read_json` accepts it, as users edit files."""
        try:
            self._validate_file(name)
        except DamagedFileError:
            return True
        return False

    def read_weights(self) -> dict[str, NDArray[Any]]:
        """Return the method's state, or raise `RunDirectoryError`."""
        path = self.path / WEIGHTS_FILE
        expected_checksum = self._parse_json(CONFIG_FILE).get(CHECKSUMS_KEY, {}).get(WEIGHTS_FILE)
        if self.is_modified(CONFIG_FILE):
            _logger.warning("%s was changed after it was written, and is used as it is.", self.path / CONFIG_FILE)
        with self._translate_read_errors(WEIGHTS_FILE):
            if expected_checksum:
                # Not the cached hash: a failing disk changes no timestamp. `run` must then see the damage too.
                checksum = hash_bytes(path.read_bytes())
                store_file_hash(path, checksum)
                validate_checksum(checksum, expected_checksum)
            return load_file(path)

    def read_curves(self) -> list[dict[str, str]]:
        """Return the rows of curves.csv, or raise `RunDirectoryError`."""
        self._validate_file(CURVES_FILE)
        with self._translate_read_errors(CURVES_FILE):
            return list(csv.DictReader((self.path / CURVES_FILE).read_text(encoding="utf-8").splitlines()))

    def read_intact_metrics(self) -> RunMetrics | None:
        """Return the content of metrics.json, or None if it is damaged or the run must be trained."""
        with suppress(DamagedFileError):
            if self.is_trained() and not self.is_modified(METRICS_FILE):
                return self.read_json(METRICS_FILE, RunMetrics)
        return None

    def is_trained(self) -> bool:
        """Return whether the directory exists, and the files that only training can produce are intact."""
        return self.path.exists() and self.find_training_damage() is None

    def find_training_damage(self) -> DamagedFileError | None:
        """Return the error for the first damaged file that only training can produce, if there is one.

        Raises:
            RunDirectoryError: If the run has a later format, or the user may not read it.
        """
        try:
            config = self._parse_json(CONFIG_FILE)
            if checksums := config.get(CHECKSUMS_KEY):
                # The removal of a private path, or an added note, must not cost a training.
                if not matches_own_checksum(CONFIG_FILE, config):
                    self.read_json(CONFIG_FILE, RunMetadata)
                    if hash_settings(config) != checksums.get(SETTINGS_KEY) or WEIGHTS_FILE not in checksums:
                        raise self._make_damage_error(CONFIG_FILE, MISMATCH_CAUSE)
                for name in filter(checksums.__contains__, TRAINING_FILES[1:]):
                    with self._translate_read_errors(name):
                        path = self.path / name
                        validate_checksum(hash_file(path) if path.is_file() else None, checksums[name])
            else:
                self.read_json(CONFIG_FILE, RunMetadata)
                self.read_json(ENVIRONMENT_FILE, RunEnvironment)
                with self._translate_read_errors(WEIGHTS_FILE), safe_open(self.path / WEIGHTS_FILE, "numpy"):
                    pass  # opening compares the header with the size of the file
        except DamagedFileError as error:
            return error
        return None

    def find_scoring_damage(self, split: str) -> DamagedFileError | None:
        """Return the error for the first damaged file that scoring `split` writes, if there is one."""
        try:
            if checksums := self._read_verified_json(METRICS_FILE).get(CHECKSUMS_KEY):
                names = [name for name in checksums if get_scored_split(name) == split]
                actual_checksums = hash_existing_files(self.path, names)
                for name in names:
                    with self._translate_read_errors(name):
                        validate_checksum(actual_checksums.get(name), checksums[name])
            elif split != "train" and self.read_json(METRICS_FILE, RunMetrics).get_scores(split):
                self.read_json(SCENES_FILE.format(split=split), SplitCounts)
        except DamagedFileError as error:
            return error
        return None

    def _read_checksums(self, name: str) -> dict[str, str]:
        """Return the checksums in the file `name`, or none if it is damaged."""
        try:
            return dict(self._read_verified_json(name).get(CHECKSUMS_KEY, {}))
        except DamagedFileError:
            return {}

    def _validate_file(self, name: str) -> None:
        """Raise `DamagedFileError` if the file `name` has a checksum, and does not match it."""
        if name in (CONFIG_FILE, METRICS_FILE):
            self._read_verified_json(name)
        elif (
            checksum := self._parse_json(METRICS_FILE if get_scored_split(name) else CONFIG_FILE)
            .get(CHECKSUMS_KEY, {})
            .get(name)
        ):
            with self._translate_read_errors(name):
                validate_checksum(hash_bytes((self.path / name).read_bytes()), checksum)

    def _read_verified_json(self, name: str) -> dict[str, Any]:
        content = self._parse_json(name)
        if not matches_own_checksum(name, content):
            raise self._make_damage_error(name, MISMATCH_CAUSE)
        return content

    def _parse_json(self, name: str) -> dict[str, Any]:
        with self._translate_read_errors(name):
            content: dict[str, Any] = json.loads((self.path / name).read_bytes())
            if (format_version := content["format"]) > FORMAT_VERSION:
                raise RunDirectoryError(f"{self.path} has format {format_version}. Upgrade rslossbench to open it.")
            if not isinstance(content.get(CHECKSUMS_KEY, {}), dict):
                raise ValueError(f"{CHECKSUMS_KEY} is not an object")
            return content

    @contextmanager
    def _translate_read_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except PermissionError as error:  # the file may be intact, so it must not be rebuilt
            raise RunDirectoryError(f"Cannot read {self.path / name}: {error.strerror}.") from error
        except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
            cause = format_error(error).removeprefix("ValueError: ")
            if isinstance(error, ValidationError):
                details = error.errors()[0]
                cause = f"{'.'.join(map(str, details['loc']))}: {details['msg']}"
            raise self._make_damage_error(name, cause) from error

    def _make_damage_error(self, name: str, cause: str) -> DamagedFileError:
        hint = " `run` rebuilds it, with the options that created the run." if is_run_file(name) else ""
        return DamagedFileError(f"{self.path / name} is damaged ({cause}).", hint)
