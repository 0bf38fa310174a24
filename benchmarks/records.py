"""The result files: what a part measured, and with which commit and hardware."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from rslossbench._utils.filesystem import atomic_path

ROOT = Path(__file__).parents[1]
RESULTS_DIRECTORY = ROOT / "benchmarks" / "results"

type Cell = str | int | float


@dataclass(frozen=True)
class Table:
    """Measurements in rows. The docs show a float with two decimals; use a string for another format."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    data: Any = None
    """JSON values that are stored but not shown, such as single trials."""


@dataclass(frozen=True)
class SuiteResult:
    """The command line of a suite, and its `--json` output."""

    command: str
    comparison: dict[str, Any]


@dataclass(frozen=True)
class Record:
    """The content of one result file."""

    commit: str
    """The last commit that changed the package."""
    hardware: str
    software: str
    result: list[Table] | SuiteResult


def read_record(name: str) -> Record | None:
    """Return the record of the part `name`, or None if it has no result file."""
    path = RESULTS_DIRECTORY / f"{name}.json"
    return TypeAdapter(Record).validate_json(path.read_bytes()) if path.exists() else None


def write_record(name: str, record: Record) -> None:
    """Replace the result file of the part `name`."""
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    with atomic_path(RESULTS_DIRECTORY / f"{name}.json") as path:
        path.write_text(json.dumps(asdict(record), indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
