"""The default executor, which uses the CPU or the GPUs of this machine."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import as_completed
from contextlib import AbstractContextManager, ExitStack
from typing import Annotated, Any

from pydantic import Field

from rslossbench._utils.resources import count_usable_cores, get_available_memory, get_resident_bytes
from rslossbench.executors.allocation import (
    JobCost,
    allocate_cpu_workers,
    count_fitting_gpu_workers,
    count_gpu_workers,
)
from rslossbench.executors.pool import JobFunction, WorkerPool, Workload, call_without_exit
from rslossbench.limits import MAX_JOBS

JobCount = Annotated[int, Field(ge=1, le=MAX_JOBS)]
type _Results = Iterator[tuple[int, Any]]
type _StartCallback = Callable[[int], None]

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

_DEFAULT_STREAM_COUNT = 8
_SHARED_GPU_STREAM_COUNT = 4
_MEMORY_FRACTION = 0.8


class LocalExecutor(AbstractContextManager["LocalExecutor"]):
    """Execute runs on this machine, in as many processes as is fastest.

    By default, worker processes divide the cores, or share the GPU, if the grid is large enough to repay their startup.
    With several GPUs, each has one worker. `jobs` sets the number of workers, which are assigned to the GPUs in turn.
    `streams` sets the number of concurrent runs in each process. With either, no worker is added automatically.
    """

    def __init__(
        self, device: str, jobs: JobCount | None = None, streams: Annotated[int, Field(ge=1, le=16)] | None = None
    ) -> None:
        self._device, self._jobs, self._streams = device, jobs, streams
        self._pool = WorkerPool([])
        self._stream_pools = ExitStack()

    def map(self, function: JobFunction, cells: Iterable[Any]) -> Iterator[Any]:
        """Yield `function(job)` for each job of `cells`, in order, or its exception if it failed in a worker."""
        jobs = list(cells)
        results: dict[int, Any] = {}
        unordered_results = self.map_unordered(function, jobs, lambda index: None)
        for index in range(len(jobs)):
            while index not in results:
                results.update([next(unordered_results)])
            yield results.pop(index)
        list(unordered_results)  # runs its cleanup code

    def map_unordered(self, function: JobFunction, cells: Sequence[Any], on_start: _StartCallback) -> _Results:
        """Like `map`, but yield each job's index and result as it ends. `on_start` receives the index as it starts.

        Only jobs whose `can_overlap` attribute is true share a process and a device with other jobs. Only jobs whose
        `estimate_cost()` returns a `JobCost` go to automatic workers.
        """
        jobs = dict(enumerate(cells))
        gpu_ids = _get_gpu_ids(self._device)
        has_gpu = bool(gpu_ids) or self._device.lower().startswith("cuda:")
        stream_count = self._streams or (_DEFAULT_STREAM_COUNT if has_gpu and not self._jobs else 1)
        if worker_count := self._jobs or (len(gpu_ids) if len(gpu_ids) > 1 else 0):
            environments = [
                _get_gpu_environment(gpu_ids[index % len(gpu_ids)], worker_count) if gpu_ids else get_cpu_environment()
                for index in range(worker_count)
            ]
            yield from self._execute_in_workers(function, jobs, on_start, environments, stream_count)
            return
        allows_workers = not self._streams and len(jobs) > 1 and not _uses_mps(self._device)
        if allows_workers and (core_count := count_usable_cores()) > 1:
            execute = self._share_gpu if has_gpu else self._divide_cores
            for index, result in execute(function, dict(jobs), on_start, core_count):
                del jobs[index]
                yield index, result
        yield from self._execute_in_process(function, jobs, on_start, stream_count)

    def _divide_cores(
        self, function: JobFunction, jobs: Mapping[int, Any], on_start: _StartCallback, core_count: int
    ) -> _Results:
        """Execute those of `jobs` that gain from CPU workers."""
        costs = _estimate_costs(jobs)
        # The first job with each key fills the cache on all cores. Concurrent jobs would each compute its entries.
        first_indices = {cost.cache_key: index for index, cost in reversed(costs.items()) if cost.cache_key}
        first_jobs = {index: jobs[index] for index in sorted(first_indices.values())}
        costs = {index: cost for index, cost in costs.items() if index not in first_jobs}
        if len(costs) < 2:
            return
        max_worker_count = self._count_fitting_workers(max(cost.memory_bytes for cost in costs.values()))
        worker_count, indices = allocate_cpu_workers(costs, core_count, max_worker_count, len(self._pool.environments))
        if worker_count:
            yield from self._execute_in_process(function, first_jobs, on_start, stream_count=1)
            worker_jobs = {index: jobs[index] for index in indices}
            yield from self._execute_in_automatic_workers(function, worker_jobs, on_start, worker_count, core_count, 1)

    def _share_gpu(
        self, function: JobFunction, jobs: Mapping[int, Any], on_start: _StartCallback, core_count: int
    ) -> _Results:
        """Execute those of `jobs` that gain from several workers on one GPU."""
        started_count = len(self._pool.environments)
        jobs = {index: jobs[index] for index in _get_overlapped_indices(jobs)}
        if not count_gpu_workers(len(jobs), core_count, started_count or MAX_JOBS, started_count):
            return
        costs = _estimate_costs(jobs)
        job_bytes = max((cost.memory_bytes for cost in costs.values()), default=0)
        fitting_count = count_fitting_gpu_workers(_get_free_gpu_bytes(self._device), job_bytes)
        max_worker_count = min(fitting_count, self._count_fitting_workers(0))
        if worker_count := count_gpu_workers(len(costs), core_count, max_worker_count, started_count):
            worker_jobs = {index: jobs[index] for index in costs}
            yield from self._execute_in_automatic_workers(
                function, worker_jobs, on_start, worker_count, core_count, _SHARED_GPU_STREAM_COUNT
            )

    def _count_fitting_workers(self, job_bytes: int) -> int:
        """Return how many workers fit in host memory. Each holds the same libraries and scenes as this process."""
        process_bytes = get_resident_bytes()
        usable_bytes = _MEMORY_FRACTION * get_available_memory() + self._pool.get_resident_bytes()
        return int(usable_bytes // (process_bytes + job_bytes))

    def _execute_in_automatic_workers(
        self,
        function: JobFunction,
        jobs: Mapping[int, Any],
        on_start: _StartCallback,
        worker_count: int,
        core_count: int,
        stream_count: int,
    ) -> _Results:
        """Yield results, but none for the jobs that a worker fails on. The caller executes those in this process."""
        environments = [dict.fromkeys(THREAD_VARIABLES, str(core_count // worker_count))] * worker_count
        result_count = 0
        for index, result in self._execute_in_workers(function, jobs, on_start, environments, stream_count, True):
            if not (isinstance(result, BaseException) or getattr(result, "is_out_of_memory", False)):
                result_count += 1
                yield index, result
        if result_count < len(jobs):
            self._replace_pool([])  # releases the workers' memory

    def _execute_in_workers(
        self,
        function: JobFunction,
        jobs: Mapping[int, Any],
        on_start: _StartCallback,
        environments: Sequence[Mapping[str, str]],
        stream_count: int,
        is_best_effort: bool = False,
    ) -> _Results:
        if environments != self._pool.environments:
            self._replace_pool(environments)
        overlapped_indices = _get_overlapped_indices(jobs)
        stream_count = min(stream_count, math.ceil(len(overlapped_indices) / len(environments)))
        device_count = len({environment.get("CUDA_VISIBLE_DEVICES") for environment in environments})
        process_count = math.ceil(min(len(environments), len(jobs)) / device_count)
        overlapped_indices = overlapped_indices if stream_count > 1 else []
        return self._pool.execute(
            Workload(
                function, jobs, on_start, overlapped_indices, stream_count, self._device, process_count, is_best_effort
            )
        )

    def _execute_in_process(
        self, function: JobFunction, jobs: Mapping[int, Any], on_start: _StartCallback, stream_count: int
    ) -> _Results:
        def execute_job(index: int) -> tuple[int, Any]:
            on_start(index)
            return index, call_without_exit(function, jobs[index])

        overlapped_indices = _get_overlapped_indices(jobs)
        if stream_count == 1 or len(overlapped_indices) == 1:
            overlapped_indices = []
        if overlapped_indices:
            from rslossbench.training.streams import StreamPool

            with self._stream_pools:  # `close` exits it if the caller is interrupted between two results
                pool = self._stream_pools.enter_context(StreamPool(self._device, stream_count))
                for future in as_completed([pool.submit(execute_job, index) for index in overlapped_indices]):
                    yield future.result()
        yield from map(execute_job, sorted(jobs.keys() - overlapped_indices))

    def _replace_pool(self, environments: Sequence[Mapping[str, str]]) -> None:
        self._pool.kill()
        self._pool = WorkerPool(environments)

    def close(self) -> None:
        """Cancel the running jobs, and kill the workers."""
        self._stream_pools.close()
        self._replace_pool([])

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _get_overlapped_indices(jobs: Mapping[int, Any]) -> list[int]:
    return [index for index, job in jobs.items() if getattr(job, "can_overlap", False)]


def _estimate_costs(jobs: Mapping[int, Any]) -> dict[int, JobCost]:
    """Return the costs of the jobs that may go to automatic workers."""
    return {
        index: cost for index, job in jobs.items() if hasattr(job, "estimate_cost") and (cost := job.estimate_cost())
    }


def _uses_mps(device: str) -> bool:
    """Return whether networks train on Apple's GPU, to which the cost estimates for a CPU do not apply."""
    torch = sys.modules.get("torch")
    return bool(device.lower() in ("auto", "mps") and torch and torch.backends.mps.is_available())


def _get_free_gpu_bytes(device: str) -> int:
    import torch

    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device.lower() if ":" in device else None)[0]


def _get_gpu_ids(device: str) -> list[str]:
    """Return the GPUs to assign to workers, as values for CUDA_VISIBLE_DEVICES."""
    # The preflight check of a network imports torch. Without a network, no run needs a GPU.
    if device.lower() not in ("auto", "cuda") or not (torch := sys.modules.get("torch")):
        return []
    gpu_count = torch.cuda.device_count()
    if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return visible_devices.split(",")[:gpu_count]
    return [str(index) for index in range(gpu_count)]


def _get_gpu_environment(gpu_id: str, worker_count: int) -> dict[str, str]:
    import torch

    thread_count = max(1, torch.get_num_threads() // worker_count)
    return {"OMP_NUM_THREADS": os.getenv("OMP_NUM_THREADS") or str(thread_count), "CUDA_VISIBLE_DEVICES": gpu_id}


def get_cpu_environment() -> dict[str, str]:
    """Return the environment variables with which a CPU worker computes the same results as this process."""
    # Reductions depend on the thread count, so workers oversubscribe the cores. Idle threads must sleep, not spin.
    environment = {"OMP_WAIT_POLICY": "passive", "OPENBLAS_THREAD_TIMEOUT": "4"}
    if torch := sys.modules.get("torch"):  # otherwise the thread count is the default, which workers inherit
        environment |= dict.fromkeys(THREAD_VARIABLES, str(torch.get_num_threads()))
    return environment
