"""The executor for Dask clusters."""

import os
import signal
import sys
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cache, partial
from typing import Any, Self

from rslossbench.errors import UserError, require_extra
from rslossbench.executors.local import THREAD_VARIABLES, JobCount, get_cpu_environment
from rslossbench.executors.pool import JobFunction

_CONNECTION_TIMEOUT_SECONDS = 10
_DEFAULT_WORKER_COUNT = 2


class DaskExecutor(AbstractContextManager["DaskExecutor"]):
    """Execute runs on the Dask scheduler at `address`, or else on a local cluster of `jobs` workers.

    Workers need the same packages and data as the command, but no shared file system. Give each worker one thread and
    one GPU. The run of a lost worker is reassigned to another worker.
    """

    def __init__(self, address: str | None = None, jobs: JobCount | None = None) -> None:
        require_extra("distributed", "dask")
        if address and jobs:
            raise UserError(
                f"--jobs {jobs} sets the size of a local cluster, but the scheduler at executor.address={address} "
                "has its own workers. Omit one of the two options."
            )
        self._address = address
        self._worker_count = jobs or _DEFAULT_WORKER_COUNT
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        from distributed import Client

        with ExitStack() as stack:
            cluster = self._address or self._start_local_cluster(stack)
            client = Client(cluster, timeout=_CONNECTION_TIMEOUT_SECONDS, set_as_default=False)
            self._client = stack.enter_context(client)
            self._exit_stack = stack.pop_all()
        return self

    def _start_local_cluster(self, stack: ExitStack) -> Any:
        import dask.config
        from distributed import LocalCluster

        stack.callback(_restore_environment, dict(os.environ))  # Dask sets its workers' variables in this process
        settings = {
            "distributed.nanny.pre-spawn-environ": get_cpu_environment(),
            # Unlike Dask's default, spawn, loky does not import __main__, so the user's script needs no guard.
            "distributed.worker.multiprocessing-method": _register_loky(),
            # Dask removes a worker that is restarting this long after any crash, and without workers `map` would hang.
            "distributed.deploy.lost-worker-timeout": "365d",
        }
        stack.enter_context(dask.config.set(settings))
        cluster = LocalCluster(
            n_workers=self._worker_count,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            memory_limit=0,  # Dask would pause or kill a worker for memory that it cannot spill
        )
        return stack.enter_context(cluster)

    def map(self, function: JobFunction, cells: Iterable[Any]) -> Iterator[Any]:
        """Yield `function(job)`, or its exception, for each job of `cells`, in order."""
        from distributed import KilledWorker

        if self._address:
            function = partial(_call_with_thread_count, _read_thread_count("OMP_NUM_THREADS"), function)

        def submit_job(job: Any) -> Any:
            return self._client.submit(function, job, key=f"rslossbench-{uuid.uuid4().hex}")

        submissions = deque((job, submit_job(job)) for job in cells)
        while submissions:
            job, future = submissions.popleft()  # dropping the future frees its result on the cluster
            # Dask attributes a worker's death to every task that was queued there, so such a job is retried once.
            if isinstance(future.exception(), KilledWorker):
                future = submit_job(job)
            error = future.exception()
            if isinstance(error, KilledWorker):
                error = UserError(
                    "Every Dask worker that executed the run died, from a crash or a lack of memory. See their logs."
                )
            yield error or future.result()

    def __exit__(self, *exc_info: object) -> None:
        self._exit_stack.close()


def _register_loky() -> str:
    """Return the name of loky's start method. Add `kill`, which Dask calls on a worker that is slow to exit."""
    from loky.backend.process import LokyProcess  # importing loky registers the start method

    def kill_process(process: Any) -> None:
        with suppress(ProcessLookupError):
            if process.is_alive():
                os.kill(process.pid, signal.SIGKILL)

    if os.name == "posix":  # elsewhere, loky inherits a working method from multiprocessing
        LokyProcess.kill = kill_process
    return "loky"


def _call_with_thread_count(command_thread_count: int, function: JobFunction, job: Any) -> Any:
    """Call `function` with the worker's thread count if it is above Dask's default of 1, or else the command's."""
    worker_thread_count = _get_initial_thread_count()
    thread_count = worker_thread_count if worker_thread_count > 1 else command_thread_count or worker_thread_count
    if thread_count:
        from threadpoolctl import threadpool_limits

        # Dask sets the variables of MKL and OpenBLAS to 1, and they take precedence over OMP_NUM_THREADS.
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(thread_count)))
        threadpool_limits(thread_count)  # for the libraries that have already read the variables
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(thread_count)
    return function(job)


@cache
def _get_initial_thread_count() -> int:
    """Return the largest thread count in the environment that this worker started with, or 0 if there is none."""
    return max(map(_read_thread_count, THREAD_VARIABLES))


def _read_thread_count(variable: str) -> int:
    text = os.environ.get(variable, "").partition(",")[0].strip()  # OpenMP takes one count per nesting level
    return int(text) if text.isdecimal() else 0


def _restore_environment(environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
