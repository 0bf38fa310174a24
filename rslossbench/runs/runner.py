"""Executes a grid: checks every run, and then passes the unfinished runs to an executor."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from rslossbench.config import RunConfig
from rslossbench.errors import UserError, format_error
from rslossbench.executors.local import LocalExecutor
from rslossbench.executors.worker import worker_exit_stack
from rslossbench.runs.execution import RunExecution
from rslossbench.runs.executor_session import create_executor, get_command_id, reuse_workers, start_executor
from rslossbench.runs.isolation import RunJournal, call_with_restarts, get_isolation_worker, validate_main_guard
from rslossbench.runs.jobs import Job, JobResult, execute_job, format_failure
from rslossbench.runs.naming import get_listener_names, get_progress_names
from rslossbench.runs.pending import (
    remove_pending_files,
    remove_stale_run_drafts,
    remove_superseded_records,
    write_pending_record,
)
from rslossbench.runs.planner import PlannedRun, Planner, validate_settings_are_used
from rslossbench.runs.preflight import Preflight
from rslossbench.runs.progress import GridProgress
from rslossbench.runs.pruning import Pruner
from rslossbench.runs.request import GridRequest
from rslossbench.runs.sweeps import add_sweep_summaries
from rslossbench.runs.training_options import validate_options_are_used
from rslossbench.storage.layout import DAMAGED_DIRECTORY
from rslossbench.storage.reader import RunDirectoryError
from rslossbench.storage.schema import RunResult

type _GridFunction[T] = Callable[[Sequence[PlannedRun], GridProgress, RunJournal], T]


def run_grid(request: GridRequest, show_progress: bool = True) -> list[RunResult]:
    """Plan and execute the runs of `request`.

    Args:
        request: The options of the grid.
        show_progress: Whether to print progress to standard error.

    Returns:
        One result per run.

    Raises:
        UserError: If an option or the data is invalid, or if every run is skipped.
    """
    with GridProgress(show_progress) as progress:
        runs = Planner(progress.update_stage).plan_runs(request)
        validate_settings_are_used(request.settings, runs)
        validate_options_are_used(request.explicit_options, [run.config for run in runs])
        return add_sweep_summaries(execute_runs(runs, progress), runs)


def execute_runs(
    runs: Sequence[PlannedRun], progress: GridProgress, pruners: Sequence[Pruner | None] = ()
) -> list[RunResult]:
    """Check all runs, and then execute the unfinished ones. A run that fails does not stop the others.

    Args:
        runs: Runs whose requests have the same executor and output directory.
        progress: Receives the progress of the runs.
        pruners: If the runs are tuning trials, the pruning rule of each. All of them may then be skipped.

    Returns:
        One result per run, in the order of `runs`.

    Raises:
        UserError: If the preflight check finds an invalid option, every run is skipped, or the executor cannot start.
    """
    return _dispatch(partial(_execute_runs, pruners=pruners), runs, progress)


def resolve_completed_runs(executions: Sequence[RunExecution]) -> list[RunResult | None]:
    """Check runs without executing them.

    Args:
        executions: At least one run. They share one `GridProgress`.

    Returns:
        For each run, its result if it is cached, skipped or failed, or None if it is ready to execute.

    Raises:
        UserError: If the preflight check finds an invalid option, or every run is skipped.
    """
    return _dispatch(_resolve_runs, [execution.run for execution in executions], executions[0].progress)


def _dispatch[T](function: _GridFunction[T], runs: Sequence[PlannedRun], progress: GridProgress) -> T:
    """Call `function` in the isolation worker if there is one and a run needs it, or else in this process."""
    validate_main_guard()
    worker = get_isolation_worker()
    # A list, so that every run id is computed now: the files that it hashes may be edited during training.
    pending_runs = [run for run in runs if worker and _needs_execution(RunExecution(run, progress))]
    if worker is None or not pending_runs:
        return function(runs, progress, RunJournal())
    progress.close()  # the worker draws on the same terminal
    run_options = [(run.config, run.request) for run in runs]
    return call_with_restarts(worker, partial(_call_in_worker, function, run_options, progress.is_enabled))


def _needs_execution(execution: RunExecution) -> bool:
    try:
        return not (execution.run.data.skip_reason or execution.is_finished())
    except RunDirectoryError:
        return False


def _call_in_worker[T](
    function: _GridFunction[T],
    run_options: list[tuple[RunConfig, GridRequest]],
    show_progress: bool,
    journal: RunJournal,
) -> T:
    planner, progress = _get_worker_state(show_progress)
    with progress:
        return function([planner.restore_run(config, request) for config, request in run_options], progress, journal)


@cache  # a suite calls the worker several times, and each later call reuses the decoded data and workers
def _get_worker_state(show_progress: bool) -> tuple[Planner, GridProgress]:
    worker_exit_stack.enter_context(reuse_workers())
    progress = GridProgress(show_progress)
    return Planner(progress.update_stage), progress


def _resolve_runs(
    runs: Sequence[PlannedRun], progress: GridProgress, journal: RunJournal, are_trials: bool = False
) -> list[RunResult | None]:
    preflight = Preflight(journal)
    results = [_resolve_run(index, RunExecution(run, progress), preflight, journal) for index, run in enumerate(runs)]
    skip_reasons = [str(result.reason) for result in results if result and result.status == "skipped"]
    if len(skip_reasons) == len(runs) and not are_trials:
        raise UserError("\n".join(dict.fromkeys(skip_reasons)))
    return results


def _resolve_run(index: int, execution: RunExecution, preflight: Preflight, journal: RunJournal) -> RunResult | None:
    if skip_reason := execution.run.data.skip_reason:
        return execution.make_error_result("skipped", skip_reason)
    if index in journal.results:
        return journal.results[index]
    if index in journal.crash_reasons:
        return execution.make_error_result("failed", journal.crash_reasons[index])
    try:
        if execution.is_finished():
            # A worker may have finished an overlapped run and crashed before it reported the result.
            return execution.read_result("finished" if index in journal.is_active else "cached")
    except RunDirectoryError as error:
        return execution.make_error_result("failed", str(error))
    failure = preflight.check_run(execution.run, index)
    return execution.make_error_result(failure.status, failure.reason) if failure else None


def _execute_runs(
    runs: Sequence[PlannedRun], progress: GridProgress, journal: RunJournal, pruners: Sequence[Pruner | None]
) -> list[RunResult]:
    progress.start_grid(get_progress_names(runs))
    results: dict[int, RunResult] = {}
    pruners_by_index = {index: pruner for index, pruner in enumerate(pruners) if pruner}

    def record_result(index: int, result: RunResult) -> None:
        results[index] = result
        if result.status == "pruned":
            pruners_by_index[index].write_reason(runs[index], str(result.reason))
            remove_pending_files(runs[index])
        elif result.reason:
            _write_pending_records([runs[index]], result.status, result.reason, progress)
        else:
            remove_pending_files(runs[index])
        journal.report_result(index, result)
        progress.end_run(index, result)

    remove_stale_run_drafts(runs[0].request.output_directory)
    resolved_results = _resolve_runs(runs, progress, journal, are_trials=bool(pruners))
    for index, pruner in pruners_by_index.items():
        if reason := pruner.read_reason(runs[index]):
            resolved_results[index] = RunExecution(runs[index], progress).make_error_result("pruned", reason)
    command_id, run_names = get_command_id(), get_listener_names(runs)
    jobs = [
        Job(
            RunExecution(run, progress, progress.labels[index], run_names[index]),
            index,
            journal,
            command_id,
            pruner=pruners_by_index.get(index),
        )
        for index, run in enumerate(runs)
        if resolved_results[index] is None
    ]
    if jobs:
        request = jobs[0].execution.run.request
        _validate_output_directory(request.output_directory)
        executor = create_executor(request)
        _announce_runs([job.execution for job in jobs], progress)
    for index, result in enumerate(resolved_results):
        if result:
            record_result(index, result)
    if jobs:
        with start_executor(executor) as started_executor:
            for partition in _partition_by_training(jobs):
                for index, result in _execute_jobs(started_executor, partition):
                    record_result(index, result)
    remove_superseded_records(runs[0].request.output_directory, {result.id for result in results.values()})
    return [results[index] for index in range(len(runs))]


def _validate_output_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise UserError(f"Cannot write runs to {directory} ({error.strerror}). Choose another --out.") from error


def _announce_runs(executions: Sequence[RunExecution], progress: GridProgress) -> None:
    """Print the warnings about the runs' data, weights and damaged files, and write their pending records."""
    views = {execution.run.data for execution in executions}
    warnings = {warning for view in views for warning in view.warnings}
    warnings |= {warning for execution in executions for warning in execution.run.initial_weights.warnings}
    for warning in sorted(warnings):
        progress.log_message(warning)
    for name in sorted({execution.run.config.dataset for execution in executions if not execution.splits}):
        progress.log_message(
            f"{name} has no validation split, so nothing is scored. For a single scene, --holdout regions creates one."
        )
    for execution in executions:
        _log_damage(execution)
    reason = "The run is waiting or running, or its command was stopped."
    _write_pending_records([execution.run for execution in executions], "unfinished", reason, progress)


def _log_damage(execution: RunExecution) -> None:
    directory = execution.directory
    if not directory.path.exists():
        return
    if error := directory.find_training_damage():
        action = "The run is trained again"
    else:
        error = next(filter(None, map(directory.find_scoring_damage, [*execution.splits, "train"])), None)
        action = "The run is scored again"
    if error:
        execution.progress.log_message(
            f"{error.description} {action}, and the files that it replaces are moved to {DAMAGED_DIRECTORY}/."
        )


def _write_pending_records(runs: Sequence[PlannedRun], status: str, reason: str, progress: GridProgress) -> None:
    """Write a record for each run. The first error is logged, and does not stop the grid, which needs no record."""
    try:
        for run in runs:
            write_pending_record(run, status, reason)
    except UserError as error:
        progress.log_message(str(error))


def _partition_by_training(jobs: Sequence[Job]) -> tuple[list[Job], list[Job]]:
    """Return the jobs that train, and those that differ from one of them only in `--smoothing` and copy its weights."""
    jobs_by_training: dict[str, list[Job]] = {}
    for job in jobs:
        jobs_by_training.setdefault(job.execution.run.config.model_dump_json(exclude={"smoothing"}), []).append(job)
    groups = jobs_by_training.values()
    return [group[0] for group in groups], [job for group in groups for job in group[1:]]


def _execute_jobs(executor: Any, jobs: Sequence[Job]) -> Iterator[tuple[int, RunResult]]:
    """Yield each run's index and result. Locked runs come last, so that concurrent commands divide the work."""
    for blocking in (False, True):
        locked_jobs = []
        for job, job_result in _iter_job_results(executor, [replace(job, blocking=blocking) for job in jobs]):
            if result := _handle_job_result(job.execution, job_result):
                yield job.index, result
            else:
                locked_jobs.append(job)
        jobs = locked_jobs


def _iter_job_results(executor: Any, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobResult | BaseException]]:
    """Yield each job with its result. Once the executor raises or is exhausted, the other jobs get an error."""
    remaining_jobs = dict(enumerate(jobs))

    def report_start(position: int) -> None:
        jobs[position].execution.progress.start_run(jobs[position].index, is_locked=jobs[position].blocking)

    def map_in_order() -> Iterator[tuple[int, Any]]:
        report_start(0)
        for position, result in enumerate(islice(executor.map(execute_job, jobs), len(jobs))):
            yield position, result
            if position + 1 < len(jobs):
                report_start(position + 1)

    if not jobs:
        return
    try:
        is_local = isinstance(executor, LocalExecutor)
        for position, result in executor.map_unordered(execute_job, jobs, report_start) if is_local else map_in_order():
            yield remaining_jobs.pop(position), result
        cause = "map() returned too few results"
    except Exception as error:
        cause = format_error(error)
    for job in remaining_jobs.values():
        yield job, UserError(f"The executor stopped: {cause}")


def _handle_job_result(execution: RunExecution, job_result: JobResult | BaseException) -> RunResult | None:
    """Store the files that a job returned, and return its result, or None if another command has locked the run."""
    try:
        if isinstance(job_result, BaseException):
            if not execution.is_finished():
                raise job_result
            return execution.read_result("finished")
        if job_result.files:
            execution.directory.install_files(job_result.files)
        result = job_result.result
        return replace(result, path=str(execution.directory.path)) if result and result.path else result
    except (Exception, SystemExit) as error:
        return execution.make_error_result("failed", format_failure(error))
