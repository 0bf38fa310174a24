"""Finds the run directories, pending records and suite records below some directories."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rslossbench._utils.hashing import hash_json
from rslossbench._utils.text import find_stored_path
from rslossbench.errors import UserError
from rslossbench.storage.directory import RunDirectory
from rslossbench.storage.layout import (
    CONFIG_FILE,
    ENVIRONMENT_FILE,
    METRICS_FILE,
    PENDING_DIRECTORY,
    SUITE_FILE,
    WEIGHTS_FILE,
)
from rslossbench.storage.reader import RunDirectoryError
from rslossbench.storage.record import RunRecord
from rslossbench.storage.schema import PendingRunRecord, SuiteRecord
from rslossbench.storage.tuning import TRIALS_DIRECTORY


@dataclass
class RunCollection:
    """The input of a report."""

    runs: dict[str, RunRecord] = field(default_factory=dict)
    """By run id."""
    pending_records: list[PendingRunRecord] = field(default_factory=list)
    suites: list[SuiteRecord] = field(default_factory=list)
    searched_directories: Sequence[Path] = ()

    def add(self, path: Path) -> None:
        """Read a run directory, a pending record or a suite record. A damaged one is added as a pending record."""
        try:
            if path.is_dir():
                run = RunRecord(path).load()
                # A copy from another machine is the same run, not another seed.
                duplicate = self.runs.get(run.metadata.id)
                if duplicate is None or _get_completeness(run) > _get_completeness(duplicate):
                    self.runs[run.metadata.id] = run
            elif path.name == SUITE_FILE:
                self.suites.append(RunDirectory(path.parent).read_json(path.name, SuiteRecord))
            else:
                record = RunDirectory(path.parent).read_json(path.name, PendingRunRecord)
                self.pending_records.append(record.model_copy(update={"output_directory": path.parents[1]}))
        except RunDirectoryError as error:
            reason = str(error).replace(f"{path.parent}{os.sep}", "")
            self.pending_records.append(PendingRunRecord(status="unreadable", reason=reason))

    def hide_test_scores(self) -> None:
        """Remove the test scores from the loaded runs, as `--score val` requires."""
        for run in self.runs.values():
            run.metrics.test = None

    def get_unresolved_records(self) -> list[PendingRunRecord]:
        """Return the distinct pending records, without those whose run finished in another directory."""
        finished_keys = {
            hash_json(run.metadata.config.model_dump() | {"options": run.metadata.given_options})
            for run in self.runs.values()
        }
        records = {
            hash_json(record.config.model_dump() if record.config else record.reason): record
            for record in self.pending_records
        }

        def is_unresolved(key: str, record: PendingRunRecord) -> bool:
            if record.id is None:
                return key not in finished_keys
            # A run that fails in test scoring or in a metric plugin keeps its directory.
            run = self.runs.get(record.id)
            return run is None or (record.status == "failed" and run.path.parent == record.output_directory)

        return [record for key, record in records.items() if is_unresolved(key, record)]


def read_run_directories(directories: Sequence[Path]) -> RunCollection:
    """Read everything in and below `directories`.

    Raises:
        UserError: If a directory does not exist, or none contains a run.
    """
    collection, visited = RunCollection(searched_directories=directories), set[str]()
    for directory in map(find_stored_path, directories):
        if not directory.is_dir():
            raise UserError(f"There is no directory {directory}. Name one that contains runs, as in `report runs`.")
        for path in _iter_record_paths(directory, visited):
            collection.add(path)
    if not (collection.runs or collection.pending_records):
        raise UserError(f"There are no runs in {' or '.join(map(str, directories))}. `rslossbench run` creates them.")
    return collection


def _iter_record_paths(root: Path, visited: set[str]) -> Iterator[Path]:
    for directory, subdirectories, filenames in os.walk(root, followlinks=True):
        is_visited = (real_path := os.path.realpath(directory)) in visited
        visited.add(real_path)
        is_run = len({CONFIG_FILE, METRICS_FILE, WEIGHTS_FILE, ENVIRONMENT_FILE} & {*filenames}) > 1
        # Hidden names are temporary.
        searched_names = sorted(name for name in subdirectories if name[0] != "." and name != TRIALS_DIRECTORY)
        subdirectories[:] = [] if is_visited or is_run else searched_names
        if is_visited:
            continue
        if is_run:
            yield Path(directory)
        else:
            is_pending = Path(directory).name == PENDING_DIRECTORY
            names = (name for name in sorted(filenames) if name[0] != "." and name.endswith(".json"))
            yield from (Path(directory, name) for name in names if is_pending or name == SUITE_FILE)


def _get_completeness(run: RunRecord) -> tuple[bool, int]:
    return run.metrics.test is not None, sum(map(len, run.metrics.extra_basis.values()))
