"""A job for the local executor that reports where it executes. A worker imports this module quickly."""

import multiprocessing
import os
import signal
from dataclasses import dataclass
from types import SimpleNamespace

from rslossbench.executors.allocation import JobCost

SERIAL_COST = JobCost(100, 0, 1, 0)


@dataclass(frozen=True)
class StubJob:
    """`fault` applies only in a worker."""

    cost: JobCost | None = SERIAL_COST
    fault: str = "none"
    can_overlap: bool = False

    def estimate_cost(self):
        return self.cost

    def __call__(self):
        fault = self.fault if multiprocessing.parent_process() else "none"
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        thread_count = os.getenv("OMP_NUM_THREADS")
        return SimpleNamespace(pid=os.getpid(), thread_count=thread_count, is_out_of_memory=fault == "memory")
