"""Crash isolation for the installed command, which checks and executes its runs in a worker process.

The worker reports to the command which runs are active and how they ended. After a crash, the command passes this
`RunJournal` to a new worker. If one run was active, that run fails. If several were, the new worker executes one run at
a time, so that a second crash identifies the run.

The command plans the grid itself, so that a cached grid needs no worker. Both processes therefore open the dataset, and
both import torch if the dataset or a plugin imports it at module level.
"""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from rslossbench.errors import UserError
from rslossbench.executors.worker import Worker, WorkerCrashError
from rslossbench.registry.module_loading import MAIN_GUARD_HINT, is_importing_file

if TYPE_CHECKING:
    from rslossbench.storage.schema import RunResult

type _Event = tuple[int, bool | RunResult]
"""A run's index, with either its result or whether it is active."""

_current_worker: ContextVar[Worker | None] = ContextVar("worker", default=None)


@contextmanager
def isolate_runs() -> Iterator[None]:
    """Check and execute runs in a worker process within the block. The process starts only if a run needs it."""
    worker = Worker(is_interruptible=True)
    token = _current_worker.set(worker)
    try:
        yield
    finally:
        stop_isolation_worker()
        _current_worker.reset(token)


def stop_isolation_worker() -> None:
    """End the worker after the command's last run, so that it releases the GPU for work in this process."""
    if worker := get_isolation_worker():
        _current_worker.set(None)
        worker.shutdown()


def get_isolation_worker() -> Worker | None:
    """Return the worker of the enclosing `isolate_runs` block, if there is one."""
    return _current_worker.get()


def validate_main_guard() -> None:
    """Raise `UserError` if a script is being imported again. Its runs could wait for its own locks."""
    # multiprocessing sets this attribute while a child process imports __main__, and has no public equivalent.
    if getattr(multiprocessing.current_process(), "_inheriting", False) or is_importing_file():
        raise UserError(
            f"A script starts runs while it is imported, by a child process or as FILE.py:NAME. {MAIN_GUARD_HINT}"
        )


@dataclass
class RunJournal:
    """What crashed workers did with a sequence of runs, by run index. It is empty until a worker crashes.

    Attributes:
        results: The results of the runs that ended.
        crash_reasons: The cause of each crash that was attributed to a run.
        is_active: For each run whose check or execution has begun, whether it is in progress.
        allows_overlap: False after a crash that could not be attributed to one run.
        send: In a worker, the function that sends an event to the command.
    """

    results: dict[int, "RunResult"] = field(default_factory=dict)
    crash_reasons: dict[int, str] = field(default_factory=dict)
    is_active: dict[int, bool] = field(default_factory=dict)
    allows_overlap: bool = True
    send: Callable[[_Event], None] | None = None

    @contextmanager
    def track_run(self, index: int) -> Iterator[None]:
        """Attribute a crash within the block to the run at `index`."""
        self._send_event((index, True))
        try:
            yield
        finally:
            self._send_event((index, False))

    def report_result(self, index: int, result: "RunResult") -> None:
        """Send a result to the command, so that a later crash does not lose it."""
        self._send_event((index, result))

    def _send_event(self, event: _Event) -> None:
        if self.send:
            self.send(event)

    def record_event(self, event: _Event) -> None:
        """Apply an event that a worker sent."""
        index, value = event
        if isinstance(value, bool):
            self.is_active[index] = value
        else:
            self.results[index] = value

    def record_crash(self, error: WorkerCrashError) -> None:
        """Attribute a crash to the active run, or disable overlapping if several were active.

        Raises:
            UserError: If no run was active, since a new worker would crash in the same way.
        """
        active_indices = [index for index, is_active in self.is_active.items() if is_active]
        if len(active_indices) == 1:
            self.crash_reasons[active_indices[0]] = str(error)
        elif active_indices and self.allows_overlap:
            self.allows_overlap = False
        else:
            raise UserError(f"The command stopped. {error}") from error
        self.is_active = dict.fromkeys(self.is_active, False)


def call_with_restarts[T](worker: Worker, function: Callable[[RunJournal], T]) -> T:
    """Call `function` in `worker`, and again with the updated journal after each crash."""
    journal = RunJournal()
    while True:
        try:
            result: T = worker.call(partial(_call_with_journal, function, journal), journal.record_event)
            return result
        except WorkerCrashError as error:
            journal.record_crash(error)


def _call_with_journal[T](
    function: Callable[[RunJournal], T], journal: RunJournal, send: Callable[[_Event], None]
) -> T:
    return function(replace(journal, send=send))
