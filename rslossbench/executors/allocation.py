"""Decides how many worker processes execute a grid sooner than the calling process does alone."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass

_MAX_CPU_WORKERS = 32
_SCALING_EXPONENT = 0.9  # n threads finish the parallel part of a job n ** 0.9 times sooner
_MAX_TIME_RATIO = 0.95  # the estimates are too rough to act on a smaller gain

_MAX_WORKERS_PER_GPU = 4
_MIN_JOBS_PER_GPU_WORKER = 3
_CORES_PER_GPU_WORKER = 2
_GPU_CONTEXT_BYTES = 2**30


@dataclass(frozen=True)
class JobCost:
    """A rough estimate of the resources of a job. It depends only on the job, so that the allocation is reproducible.

    Attributes:
        serial_seconds: The CPU time that more threads do not shorten.
        parallel_seconds: The remaining CPU time, on one thread.
        startup_seconds: The time until a new worker can begin the job.
        memory_bytes: The peak memory, without the libraries and the decoded scenes.
        cache_key: Equal for jobs that fill the same entries of the disk cache, or empty if the job fills none.
    """

    serial_seconds: float
    parallel_seconds: float
    startup_seconds: float
    memory_bytes: int
    cache_key: str = ""

    def estimate_seconds(self, thread_count: int) -> float:
        """Return the duration on `thread_count` threads."""
        return float(self.serial_seconds + self.parallel_seconds / thread_count**_SCALING_EXPONENT)


def allocate_cpu_workers(
    costs: Mapping[int, JobCost], core_count: int, max_worker_count: int, started_worker_count: int = 0
) -> tuple[int, list[int]]:
    """Return the worker count with the shortest simulated schedule, and the indices of the jobs for the workers.

    The workers divide the cores equally. The remaining jobs execute afterwards on all cores: those that would outlast
    the others, and those of an incomplete last round.

    Args:
        costs: The cost of each job, by index.
        core_count: The number of usable cores.
        max_worker_count: The number of workers that fit in memory.
        started_worker_count: The size of the existing pool, which needs no startup time.

    Returns:
        (0, []) if executing every job on all cores is about as fast.
    """
    exclusive_seconds = {index: cost.estimate_seconds(core_count) for index, cost in costs.items()}
    longest_first = sorted(costs, key=lambda index: (exclusive_seconds[index], index), reverse=True)
    best_seconds = _MAX_TIME_RATIO * sum(exclusive_seconds.values())
    best_allocation: tuple[int, list[int]] = 0, []
    for worker_count in range(2, min(core_count, len(costs), max_worker_count, _MAX_CPU_WORKERS) + 1):
        durations = {index: cost.estimate_seconds(core_count // worker_count) for index, cost in costs.items()}
        seconds = 0 if worker_count == started_worker_count else max(cost.startup_seconds for cost in costs.values())
        for longest_index in longest_first[: min(worker_count, len(costs) - worker_count + 1)]:
            if (total_seconds := seconds + _simulate_makespan(durations, worker_count)) < best_seconds:
                best_seconds, best_allocation = total_seconds, (worker_count, list(durations))
            del durations[longest_index]
            seconds += exclusive_seconds[longest_index]
    return best_allocation


def _simulate_makespan(durations: Mapping[int, float], worker_count: int) -> float:
    """Return the time at which the last job ends, if each job in turn goes to the first idle worker."""
    end_times = [0.0] * worker_count
    for seconds in durations.values():
        heapq.heapreplace(end_times, end_times[0] + seconds)
    return max(end_times)


def count_gpu_workers(job_count: int, core_count: int, max_worker_count: int, started_worker_count: int = 0) -> int:
    """Return the number of workers that share one GPU, or 0 if the calling process is about as fast.

    The Python code of a small run takes longer than its kernels, and the runs of one process share an interpreter lock.
    """
    worker_count = min(_MAX_WORKERS_PER_GPU, core_count // _CORES_PER_GPU_WORKER, max_worker_count)
    min_job_count = 2 if worker_count == started_worker_count else _MIN_JOBS_PER_GPU_WORKER * _MAX_WORKERS_PER_GPU
    return worker_count if worker_count > 1 and job_count >= min_job_count else 0


def count_fitting_gpu_workers(free_bytes: int, job_bytes: int) -> int:
    """Return how many workers with two jobs each fit in `free_bytes` of device memory."""
    return free_bytes // (_GPU_CONTEXT_BYTES + 2 * job_bytes)
