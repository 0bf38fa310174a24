"""The `checksums` key of config.json and metrics.json: the SHA-256 of that file itself and of the files it covers.

A file and the checksums that it holds are replaced in one rename, so a killed process cannot leave them inconsistent.
"""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rslossbench._utils.hashing import get_or_compute_for_files, hash_file, hash_json

CHECKSUMS_KEY = "checksums"
SETTINGS_KEY = "settings"
"""The key of `hash_settings` among the checksums of config.json."""
MISMATCH_CAUSE = "it does not match its checksum"

_SETTING_KEYS = (
    *("id", "method_id", "total_steps", "classes", "background_class"),
    *("left_out", "bands", "inputs", "synthetic"),
)
_PATH_OPTIONS = ("dataset", "weights")


def hash_settings(content: Mapping[str, Any]) -> str:
    """Return a hash of the values in config.json that `predict` and `report` use. Paths and added keys are excluded."""
    config = {key: value for key, value in content["config"].items() if key not in _PATH_OPTIONS}
    return hash_json([config, [content.get(key) for key in _SETTING_KEYS]])


def hash_bytes(content: bytes) -> str:
    """Return the SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()


def add_checksums(name: str, content: Mapping[str, Any], checksums: Mapping[str, str]) -> dict[str, Any]:
    """Return `content`, the JSON object of the file `name`, with `checksums` and with its own checksum."""
    other_checksums = {key: value for key, value in sorted(checksums.items()) if key != name}
    own_checksum = hash_json({**content, CHECKSUMS_KEY: other_checksums})
    return {**content, CHECKSUMS_KEY: {name: own_checksum, **other_checksums}}


def validate_checksum(actual: str | None, expected: str) -> None:
    """Raise `ValueError` unless a file's checksum, which is None if the file is missing, equals `expected`."""
    if actual != expected:
        raise ValueError("it is missing" if actual is None else MISMATCH_CAUSE)


def matches_own_checksum(name: str, content: Mapping[str, Any]) -> bool:
    """Return whether the JSON object of the file `name` matches its own checksum, or has no checksums."""
    checksums = content.get(CHECKSUMS_KEY)
    return checksums is None or add_checksums(name, content, checksums)[CHECKSUMS_KEY] == checksums


def hash_existing_files(directory: Path, names: Iterable[str]) -> dict[str, str]:
    """Return the SHA-256 of each of `names` that is a file. They are read again only after one of them has changed."""
    paths = {name: path for name in names if (path := directory / name).is_file()}

    def compute_hashes() -> dict[str, str]:
        return {name: hash_file(path) for name, path in paths.items()}

    return dict(get_or_compute_for_files(["run files", list(paths)], paths.values(), compute_hashes))
