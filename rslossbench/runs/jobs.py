"""The jobs that an executor receives: callables that execute one run, in this process or in another."""

import gc
import logging
import math
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from shutil import rmtree
from typing import Any, Self

from rslossbench._utils.filesystem import get_cache_directory, translate_write_errors
from rslossbench._utils.scheduling import hold_host_lock, is_overlapped, reserve_memory
from rslossbench.config import AUTO_COMPILE_STEPS, RunConfig
from rslossbench.data.cache import add_received_entry
from rslossbench.data.resolve import is_dataset_file
from rslossbench.errors import UserError, format_error
from rslossbench.executors.allocation import JobCost
from rslossbench.executors.pool import message_sender
from rslossbench.registry.registry import get_registry
from rslossbench.runs.events import EventDispatcher
from rslossbench.runs.execution import RunExecution
from rslossbench.runs.isolation import RunJournal
from rslossbench.runs.job_cost import estimate_run_cost
from rslossbench.runs.pending import acquire_run_lock, get_pending_record_path, remove_pending_files
from rslossbench.runs.planner import PlannedRun, Planner
from rslossbench.runs.progress import GridProgress, WorkerProgress
from rslossbench.runs.pruning import Pruner, PruningDispatcher, TrialPrunedError
from rslossbench.runs.request import GridRequest
from rslossbench.storage.schema import RunResult

_logger = logging.getLogger("rslossbench")

_OUT_OF_MEMORY_PREFIX = "The run ran out of memory"


@dataclass(frozen=True)
class JobResult:
    """The return value of a job.

    Attributes:
        result: None if another command has locked the run.
        files: The contents of the run directory, from a worker that cannot write to the output directory.
    """

    result: RunResult | None
    files: Mapping[str, bytes] | None = None

    @property
    def is_out_of_memory(self) -> bool:
        """Whether the run failed for lack of memory, and so may succeed without concurrent runs."""
        return self.result is not None and (self.result.reason or "").startswith(_OUT_OF_MEMORY_PREFIX)


@dataclass(frozen=True)
class Job:
    """Executes one run in this process. A pickled `Job` is unpickled as a `SerializedJob`.

    Attributes:
        execution: The run.
        index: The index of the run in `journal`.
        journal: Attributes a crash of this process to the run.
        command_id: Identifies the command, so that a long-lived worker reloads the data for a new one.
        blocking: Whether to wait for another command that has locked the run.
        pruner: The rule that may stop the run early, if it is a tuning trial.
    """

    execution: RunExecution
    index: int
    journal: RunJournal
    command_id: str
    blocking: bool = False
    pruner: Pruner | None = None

    @property
    def can_overlap(self) -> bool:
        """Whether the job may run concurrently with others. Plugins and `torch.compile` need not be thread-safe."""
        run = self.execution.run
        if self.blocking or not run.config.is_network or not self.journal.allows_overlap:
            return False
        return not (_may_compile(run) or _uses_plugins(run))

    def estimate_cost(self) -> JobCost | None:
        """Return the cost of the job, or None if it must stay in this process unless the user asks for workers."""
        run = self.execution.run
        # Objects and event hooks may keep state that the caller reads, and a plugin's estimator has an unknown cost.
        if self.blocking or run.request.objects or _has_event_hooks(run):
            return None
        if all(member.config.is_network or member.components["model"].is_built_in for member in run.members or [run]):
            # A plugin's network need not support the forward pass on the CPU that measures it.
            with suppress(Exception), hold_host_lock(), self.journal.track_run(self.index):
                return estimate_run_cost(run)
        return None

    def iter_setup_calls(self) -> Iterator[tuple[Hashable, Callable[[], None]]]:
        """Yield keyed calls that copy the decoded scenes into a local worker, which is faster than decoding them."""
        if cache := self.execution.run.data.loaded.shared_cache:
            for key, arrays in cache.get_memory_entries().items():
                yield key, partial(add_received_entry, key, arrays)

    def handle_message(self, message: Any) -> None:
        """Display the progress that a local worker reports."""
        self.execution.progress.handle_message(self.execution.label, message)

    def __reduce__(self) -> tuple[Any, ...]:
        return SerializedJob, tuple(vars(SerializedJob.from_job(self)).values())

    def __call__(self) -> JobResult:
        """Execute the run."""
        with hold_host_lock(), self.journal.track_run(self.index):
            return JobResult(_execute_with_lock(self.execution, self.blocking, self.pruner))


def _may_compile(run: PlannedRun) -> bool:
    mode = run.request.command.compile
    step_count = max(member.config.steps for member in run.members or [run])
    return mode == "on" or (mode == "auto" and step_count >= AUTO_COMPILE_STEPS)


def _uses_plugins(run: PlannedRun) -> bool:
    if run.members:
        return any(map(_uses_plugins, run.members))
    if run.request.get_components("metric") or _has_event_hooks(run):
        return True
    return not all(component.is_built_in for key, component in run.components.items() if key != "dataset")


def _has_event_hooks(run: PlannedRun) -> bool:
    return bool(run.request.get_components("listener")) or any(plugin.events for plugin in get_registry().plugins)


@dataclass(frozen=True)
class SerializedJob:
    """A job in a worker process. It contains no dataset: the worker reads the data itself.

    Attributes:
        files: The contents of the run directory, if it exists and only needs scoring.
    """

    config: RunConfig
    request: GridRequest
    run_id: str
    blocking: bool
    command_id: str
    working_directory: Path
    files: Mapping[str, bytes] | None
    label: str
    name: str
    show_progress: bool
    pruner: Pruner | None

    @classmethod
    def from_job(cls, job: Job) -> Self:
        """Extract the picklable state of `job`."""
        run = job.execution.run
        return cls(
            config=run.config,
            request=replace(run.request, output_directory=run.request.output_directory.absolute()),
            run_id=run.id,
            blocking=job.blocking,
            command_id=job.command_id,
            working_directory=Path.cwd(),
            files=run.directory.read_files() if run.directory.is_trained() else None,
            label=job.execution.label,
            name=job.execution.name,
            show_progress=job.execution.progress.is_enabled,
            pruner=job.pruner,
        )

    def __call__(self) -> JobResult:
        """Execute the run.

        Raises:
            UserError: If the worker's code or data differs from the command's.
        """
        with hold_host_lock():
            run = self._restore_run()
            send = message_sender.get() if self.show_progress else None
            progress = WorkerProgress(send) if send else GridProgress(self.show_progress, show_bars=False)
            execution = RunExecution(run, progress, self.label, self.name)
            # The command writes the pending record first, so only a worker on another file system lacks it.
            if get_pending_record_path(run).exists() or run.directory.path.exists():
                return JobResult(_execute_with_lock(execution, self.blocking, self.pruner))
            request = replace(self.request, output_directory=get_cache_directory() / "runs")
            return self._execute_in_cache(replace(execution, run=replace(run, request=request)))

    def _restore_run(self) -> PlannedRun:
        config, metric_names = self.config, self.request.auxiliary_names.get("metric", ())
        component_names = (config.loss or "", config.augment, config.model, config.dataset, *metric_names)
        has_own_code = self.request.objects or any(":" in name for name in component_names)
        if has_own_code or is_dataset_file(config.dataset) or self.request.command.data_dir:
            with suppress(OSError):
                os.chdir(self.working_directory)  # these paths may be relative
        run = _get_planner(self.command_id).restore_run(self.config, self.request)
        if run.data.skip_reason:
            raise UserError(run.data.skip_reason)
        if run.id != self.run_id:
            raise UserError(
                f"A worker computed the run id {run.id} instead of {self.run_id}. "
                "Give the workers the same code and data as the command."
            )
        return run

    def _execute_in_cache(self, execution: RunExecution) -> JobResult:
        """Execute a run whose output directory is in the worker's cache, and move its files into the result."""
        directory = execution.directory
        with translate_write_errors(execution.run.request.output_directory):
            execution.run.request.output_directory.mkdir(parents=True, exist_ok=True)
        if self.files:
            directory.install_files(self.files)
        result = _execute_with_lock(execution, blocking=True, pruner=self.pruner)
        files = directory.read_files() if directory.path.exists() else None
        if files or (result and result.status == "pruned"):
            rmtree(directory.path, ignore_errors=True)
            remove_pending_files(execution.run)
        return JobResult(result, files)


@lru_cache(maxsize=1)
def _get_planner(command_id: str) -> Planner:
    """Return the planner whose data the jobs of one command share."""
    get_registry().clear_import_path_cache()
    return Planner(lambda stage, completed, total: None)


def execute_job(job: Job | SerializedJob) -> JobResult:
    """Call `job`. This is the `function` argument of an executor's `map`."""
    return job()


def _execute_with_lock(execution: RunExecution, blocking: bool, pruner: Pruner | None) -> RunResult | None:
    """Return the result of the run, or None if another command has locked it and `blocking` is false."""
    events = None
    try:
        with acquire_run_lock(execution.run, blocking) as is_acquired:
            if not is_acquired:
                return None
            if execution.is_finished():  # by another command, since this one began
                return execution.read_result("cached")
            arguments = execution.run, execution.name, execution.progress.log_message
            events = PruningDispatcher(*arguments, pruner) if pruner else EventDispatcher(*arguments)
            events.send("run_started")
            _execute_with_memory_retry(execution, events)
            result = execution.read_result("finished")
    except TrialPrunedError as error:
        result = execution.make_error_result("pruned", str(error))
    except Exception as error:
        result = execution.make_error_result("failed", format_failure(error))
    if result.reason:
        _free_memory()
    if events:
        events.send("run_ended", result=result.as_json())
    return result


def _execute_with_memory_retry(execution: RunExecution, events: EventDispatcher) -> None:
    """Execute the run. If it runs out of memory while overlapped, retry it with exclusive use of the device."""
    try:
        execution.execute(events)
        return
    except Exception as error:
        if not (is_overlapped() and _is_out_of_memory(error)):
            raise
    # Outside the except block, whose traceback references the tensors of the failed attempt.
    _free_memory()
    reserve_memory(math.inf)
    _free_memory()
    execution.execute(events)


def _is_out_of_memory(error: BaseException) -> bool:
    cause = format_error(error)
    return isinstance(error, MemoryError) or "out of memory" in cause or "can't allocate memory" in cause


def format_failure(error: BaseException) -> str:
    """Return the `reason` of a run that raised `error`. Log the traceback if `error` indicates a bug."""
    cause = format_error(error)
    if _is_out_of_memory(error):
        return f"{_OUT_OF_MEMORY_PREFIX} ({cause}). Lower --batch-size or --crop; neither is reduced automatically."
    if not isinstance(error, UserError | OSError):
        _logger.error("A run failed", exc_info=error)
    return cause


def _free_memory() -> None:
    """Free the tensors of a failed run, which reference cycles through its traceback keep alive."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
