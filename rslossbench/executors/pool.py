"""Worker processes that take jobs from one queue."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

from rslossbench._utils.resources import get_resident_bytes
from rslossbench._utils.scheduling import set_process_count
from rslossbench.errors import UserError
from rslossbench.executors.worker import Worker, receive_value

type JobFunction = Callable[[Any], Any]
type _Message = tuple[str, int, Any]
"""The type of a worker's message, the index of its job, and a value."""

message_sender: ContextVar[Callable[[Any], None] | None] = ContextVar("message_sender", default=None)
"""Within a job in a worker of a `WorkerPool`, the function that passes a value to the job's `handle_message`."""


def call_without_exit(function: JobFunction, job: Any) -> Any:
    """Return `function(job)`, or a `UserError` if it raises `SystemExit`."""
    try:
        return function(job)
    except SystemExit as error:
        return UserError(f"The run called sys.exit({error.code!r}).")


@dataclass(frozen=True)
class Workload:
    """The jobs of one call of `WorkerPool.execute`.

    Attributes:
        function: Called with each job.
        jobs: The jobs, by index. A job may have the methods `iter_setup_calls` and `handle_message`.
        on_start: Receives the index of each job that a worker takes.
        overlapped_indices: The jobs that a worker executes concurrently, on the streams of `device`.
        stream_count: The maximum number of concurrent jobs in one worker.
        device: The value of `--device`.
        process_count: The number of workers that share a device.
        is_best_effort: Whether a worker stops at its first exception or crash, and leaves its jobs without a result.
    """

    function: JobFunction
    jobs: Mapping[int, Any]
    on_start: Callable[[int], None]
    overlapped_indices: Sequence[int]
    stream_count: int
    device: str
    process_count: int
    is_best_effort: bool


class WorkerPool:
    """One worker for each of `environments`. A worker starts with its first job, and runs until `kill`."""

    def __init__(self, environments: Sequence[Mapping[str, str]]) -> None:
        self.environments = environments
        self._workers = [Worker(environment) for environment in environments]

    def execute(self, workload: Workload) -> Iterator[tuple[int, Any]]:
        """Yield the index of each job as it ends, with its result or exception."""
        results: SimpleQueue[tuple[int, Any] | None] = SimpleQueue()
        queues = deque(workload.overlapped_indices), deque(sorted(workload.jobs.keys() - workload.overlapped_indices))
        try:
            for worker in self._workers:
                Thread(target=_Dispatcher(worker, workload, results).drain, args=queues).start()
            for _ in self._workers:
                yield from iter(results.get, None)
        finally:
            for queue in queues:
                queue.clear()

    def get_resident_bytes(self) -> int:
        """Return the total resident set size of the workers."""
        return sum(get_resident_bytes(pid) for worker in self._workers if (pid := worker.pid))

    def kill(self) -> None:
        """Kill the workers."""
        for worker in self._workers:
            worker.kill()


@dataclass
class _Dispatcher:
    """Passes jobs to one worker, from one thread of the parent."""

    worker: Worker
    workload: Workload
    results: SimpleQueue[tuple[int, Any] | None]
    active_indices: set[int] = field(default_factory=set)

    def drain(self, overlapped_queue: deque[int], exclusive_queue: deque[int]) -> None:
        """Execute jobs until both queues are empty, and then put None into `results`."""
        with suppress(BaseException):  # only a best-effort workload raises
            while (index := _pop_index(overlapped_queue)) is not None:
                self.active_indices.add(index)
                self._execute_overlapped(index, overlapped_queue)
                # After a crash, the unfinished jobs are repeated one at a time to identify the cause.
                for index in sorted(self.active_indices):
                    self._execute_exclusively(index)
            while (index := _pop_index(exclusive_queue)) is not None:
                self._execute_exclusively(index)
        self.results.put(None)

    def _execute_exclusively(self, index: int) -> None:
        workload = self.workload
        try:
            workload.on_start(index)
            self._prepare_worker(index)
            call = partial(_call_job, workload.function, *self._get_job_arguments(index))
            result = self.worker.call(call, self._handle_message)
        except BaseException as error:
            if workload.is_best_effort:
                raise
            result = error
        self._handle_message(("result", index, result))

    def _execute_overlapped(self, first_index: int, queue: deque[int]) -> None:
        workload = self.workload
        reserved_indices = deque([first_index])

        def handle_message(message: _Message) -> None:
            if message[0] != "request":
                self._handle_message(message)
            elif (index := _pop_index(reserved_indices or queue)) is None:
                self.worker.send_value(None)
            else:
                self.active_indices.add(index)
                workload.on_start(index)
                self.worker.send_value(self._get_job_arguments(index))

        try:
            self._prepare_worker(first_index)
            call = partial(_serve_overlapped, workload.function, workload.device, workload.stream_count)
            self.worker.call(call, handle_message)
        except BaseException:
            self.worker.reset()  # it may still be waiting for a job
            if workload.is_best_effort:
                raise

    def _get_job_arguments(self, index: int) -> tuple[int, Any, bool]:
        job = self.workload.jobs[index]
        return index, job, hasattr(job, "handle_message")

    def _prepare_worker(self, index: int) -> None:
        """Execute the setup calls of a job, apart from those whose key the worker's process has received."""
        self.worker.call(partial(set_process_count, self.workload.process_count))
        for key, call in getattr(self.workload.jobs[index], "iter_setup_calls", tuple)():
            self.worker.call_once(key, call)

    def _handle_message(self, message: _Message) -> None:
        message_type, index, value = message
        if message_type == "result":
            self.active_indices.discard(index)
            self.results.put((index, value))
        else:
            self.workload.jobs[index].handle_message(value)


def _pop_index(queue: deque[int]) -> int | None:
    with suppress(IndexError):
        return queue.popleft()
    return None


def _call_job(function: JobFunction, index: int, job: Any, has_handler: bool, send: Callable[[_Message], None]) -> Any:
    message_sender.set((lambda value: send(("message", index, value))) if has_handler else None)
    return call_without_exit(function, job)


def _serve_overlapped(function: JobFunction, device: str, stream_count: int, send: Callable[[_Message], None]) -> None:
    """Request a job for each idle stream, until the parent has none. Each result is sent as soon as it is known."""
    from rslossbench.training.streams import StreamPool

    with StreamPool(device, stream_count) as pool:
        indices: dict[Future[Any], int] = {}
        has_more_jobs = True
        while has_more_jobs or indices:
            if has_more_jobs and len(indices) < stream_count:
                send(("request", -1, None))
                if has_more_jobs := (item := receive_value()) is not None:
                    indices[pool.submit(_call_job, function, *item, send)] = item[0]
                continue
            for future in wait(indices, return_when="FIRST_COMPLETED").done:
                send(("result", indices.pop(future), future.exception() or future.result()))
