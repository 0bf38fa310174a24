"""The files of a run that has no result yet: a record for reports, a lock, and checkpoints."""

from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rslossbench._utils.filesystem import hold_lock_file, remove_path, remove_stale_drafts, translate_write_errors
from rslossbench._utils.hashing import hash_json
from rslossbench.errors import UserError
from rslossbench.runs.planner import PlannedRun
from rslossbench.storage.directory import RunDirectory
from rslossbench.storage.layout import PENDING_DIRECTORY
from rslossbench.storage.schema import PendingRunRecord

_RUN_DRAFT_PATTERN = f".*_{'[0-9a-f]' * 16}.*.draft"


def _get_path(run: PlannedRun, suffix: str) -> Path:
    # Not keyed by run id, so that a fix to the code or the data replaces the record of the failed attempt.
    key = hash_json([run.config.get_non_default_values(), run.config.options])[:16]
    return run.request.output_directory / PENDING_DIRECTORY / f"{run.slug}_{key}.{suffix}"


def get_pending_record_path(run: PlannedRun) -> Path:
    """Return the path of the run's pending record."""
    return _get_path(run, "json")


def get_checkpoint_directory(run: PlannedRun) -> Path:
    """Return the directory of the run's checkpoints. It is named by the run id, which renaming a file preserves."""
    return _get_checkpoint_directory(get_pending_record_path(run), run.id)


def _get_checkpoint_directory(record_path: Path, run_id: str) -> Path:
    return record_path.with_name(f"{run_id}.checkpoints")


def _read_recorded_id(record_path: Path) -> str | None:
    with suppress(UserError):
        return RunDirectory(record_path.parent).read_json(record_path.name, PendingRunRecord).id
    return None


def _read_attempt_ids(record_path: Path) -> set[str]:
    """Return the run ids of the record and of the earlier attempts with other code or data that it has replaced."""
    run_ids = {_read_recorded_id(record_path) or ""}
    with suppress(OSError, ValueError):
        run_ids.update(record_path.with_suffix(".attempts").read_text().split())
    return set(filter(str.isalnum, run_ids))  # they become parts of paths


def write_pending_record(run: PlannedRun, status: str, reason: str) -> None:
    """Record why the run has no result.

    Raises:
        UserError: If the record cannot be written.
    """
    record = PendingRunRecord(
        status=status,
        reason=reason,
        config=run.config,
        id=None if run.data.skip_reason else run.id,
        synthetic=run.data.loaded.dataset.synthetic,
    )
    path = get_pending_record_path(run)
    # The checkpoints of other attempts are kept until the run finishes, since the user may revert an edit.
    attempt_ids = _read_attempt_ids(path) - {record.id}
    if run_ids := [run_id for run_id in attempt_ids if _get_checkpoint_directory(path, run_id).exists()]:
        RunDirectory(path.parent).write_bytes(path.with_suffix(".attempts").name, " ".join(run_ids).encode())
    RunDirectory(path.parent).write_json(path.name, record)


def remove_pending_files(run: PlannedRun) -> None:
    """Delete the files of a finished run."""
    record_path = get_pending_record_path(run)
    if any(path.exists() for path in (record_path, record_path.with_suffix(".lock"), get_checkpoint_directory(run))):
        _remove_record(record_path, run.id)


def _remove_record(path: Path, run_id: str) -> None:
    """Delete a record and its checkpoints, unless a command with other code or data holds the lock of that name."""
    with suppress(OSError), hold_lock_file(path.with_suffix(".lock")) as is_acquired:
        if is_acquired:
            for attempt_id in {run_id, *_read_attempt_ids(path)}:
                remove_path(_get_checkpoint_directory(path, attempt_id))
            # Earlier versions named the checkpoints like the record.
            for suffix in (".checkpoints", ".attempts", ".json"):
                remove_path(path.with_suffix(suffix))


def remove_superseded_records(output_directory: Path, finished_ids: Container[str | None]) -> None:
    """Delete the records of attempts at runs that have since finished under another filename."""
    for path in (output_directory / PENDING_DIRECTORY).glob("[!.]*.json"):
        if (run_id := _read_recorded_id(path)) and run_id in finished_ids:
            _remove_record(path, run_id)
    with suppress(OSError):
        (output_directory / PENDING_DIRECTORY).rmdir()  # if it is empty


def remove_stale_run_drafts(output_directory: Path) -> None:
    """Delete the drafts of runs, records and checkpoints that killed processes have left."""
    pending_directory = output_directory / PENDING_DIRECTORY
    for directory in (output_directory, pending_directory, *pending_directory.glob("*.checkpoints")):
        remove_stale_drafts(directory, _RUN_DRAFT_PATTERN)


@contextmanager
def acquire_run_lock(run: PlannedRun, blocking: bool) -> Iterator[bool]:
    """Yield whether this process holds the run's lock. The operating system releases it if the process dies.

    Raises:
        UserError: If the lock file cannot be created.
    """
    path, is_acquired = _get_path(run, "lock"), None
    had_holder = path.exists()
    with ExitStack() as stack:
        while is_acquired is None:
            # FileNotFoundError: another command has just removed the empty directory.
            with translate_write_errors(path), suppress(FileNotFoundError):
                path.parent.mkdir(parents=True, exist_ok=True)
                is_acquired = stack.enter_context(hold_lock_file(path, blocking))
        if is_acquired and had_holder:  # which may have been killed since this command began
            remove_stale_run_drafts(run.request.output_directory)
        yield is_acquired
