"""Lets several runs share one GPU: each has a thread, and one thread at a time holds the host lock.

torch's generator states and backend flags are process-wide, and a CUDA graph cannot be captured while other threads
launch device work. So a thread releases the lock only to wait for the device, or for work that needs no torch.
Outside a `Scheduler`, the functions of this module do nothing.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

_host_lock = threading.Lock()
_process_count = 1


@dataclass(eq=False)
class _Task:
    scheduler: "Scheduler"
    swap_state: Callable[[], None]
    reserved_bytes: float = 0
    paused_seconds: float = 0
    peak_task_count: int = 1


_current_task: ContextVar[_Task | None] = ContextVar("task", default=None)
"""Set only while the task holds the host lock."""


class Scheduler:
    """Runs tasks on the caller's threads, within `memory_budget` bytes of device memory."""

    def __init__(self, memory_budget: float) -> None:
        self.is_cancelled = False
        self._memory_budget = memory_budget / _process_count
        self._memory_released = threading.Condition(_host_lock)
        self._active_tasks: set[_Task] = set()
        self._shared_seconds = 0.0
        self._update_time = time.perf_counter()

    def run_task[T](self, function: Callable[[], T], swap_state: Callable[[], None]) -> T:
        """Call `function` under the host lock. `swap_state` is called after each acquire and before each release."""
        task = _Task(self, swap_state)
        with _host_lock:
            self._activate_task(task)
            swap_state()
            token = _current_task.set(task)
            try:
                raise_if_cancelled()
                return function()
            finally:
                _current_task.reset(token)
                self._deactivate_task(task)
                swap_state()

    def read_clock(self) -> float:
        """Return seconds that advance by the wall time divided by the numbers of active tasks and of processes."""
        now = time.perf_counter()
        self._shared_seconds += (now - self._update_time) / max(1, len(self._active_tasks)) / _process_count
        self._update_time = now
        return self._shared_seconds

    def wait_for_memory(self, task: _Task, byte_count: float) -> None:
        """Suspend `task` and its clock until `byte_count` bytes can be reserved, and reserve them."""

        def fits_budget() -> bool:
            reserved_bytes = sum(other.reserved_bytes for other in self._active_tasks)
            return not reserved_bytes or reserved_bytes + byte_count <= self._memory_budget

        self._deactivate_task(task)
        pause_time = self.read_clock()
        task.swap_state()
        self._memory_released.wait_for(fits_budget)
        task.swap_state()
        task.reserved_bytes = byte_count
        task.paused_seconds += self.read_clock() - pause_time
        self._activate_task(task)
        reserving_tasks = [other for other in self._active_tasks if other.reserved_bytes]
        for other in reserving_tasks:
            other.peak_task_count = max(other.peak_task_count, len(reserving_tasks))

    def _activate_task(self, task: _Task) -> None:
        self.read_clock()
        self._active_tasks.add(task)

    def _deactivate_task(self, task: _Task) -> None:
        self.read_clock()
        self._active_tasks.discard(task)
        self._memory_released.notify_all()


def set_process_count(process_count: int) -> None:
    """Declare how many processes share the device. Their schedulers divide its time and memory equally."""
    global _process_count
    _process_count = process_count


def is_overlapped() -> bool:
    """Return whether the caller is a scheduler's task, which may share the device with other runs."""
    return _current_task.get() is not None


def hold_host_lock() -> AbstractContextManager[Any]:
    """Hold the host lock within the block. A scheduler's task holds it already."""
    return nullcontext() if is_overlapped() else _host_lock


@contextmanager
def release_host_lock() -> Iterator[None]:
    """Release the host lock within the block, which must not launch device work or use torch's generators."""
    if (task := _current_task.get()) is None:
        yield
        return
    task.swap_state()
    token = _current_task.set(None)
    _host_lock.release()
    try:
        yield
    finally:
        _host_lock.acquire()
        _current_task.reset(token)
        task.swap_state()
    raise_if_cancelled()


def raise_if_cancelled() -> None:
    """Propagate a Ctrl-C to the current task, since Python raises `KeyboardInterrupt` only in the main thread."""
    if (task := _current_task.get()) and task.scheduler.is_cancelled:
        raise KeyboardInterrupt


def reserve_memory(byte_count: float) -> None:
    """Wait until `byte_count` fits the memory budget, or until no other run has a reservation."""
    if (task := _current_task.get()) and byte_count > task.reserved_bytes:
        task.scheduler.wait_for_memory(task, byte_count)
        raise_if_cancelled()


def read_clock() -> float:
    """Return the run's time in seconds. Concurrent runs divide the wall time, so their durations add up to it."""
    task = _current_task.get()
    return task.scheduler.read_clock() - task.paused_seconds if task else time.perf_counter()


def get_peak_overlap() -> int:
    """Return the maximum number of runs that have used the device concurrently, including the current one."""
    return _process_count * (task.peak_task_count if (task := _current_task.get()) else 1)
