"""The executor for Slurm clusters."""

import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from rslossbench.errors import UserError, require_extra
from rslossbench.executors.local import JobCount, LocalExecutor
from rslossbench.executors.pool import JobFunction
from rslossbench.executors.slurm_queue import UNKNOWN_STATE, SlurmQueue

_MAX_ARRAY_SIZE = 1000  # Slurm's default MaxArraySize is 1001
_MAX_TIMEOUT_COUNT = 100
_POLL_INTERVAL_SECONDS = 1.0
_SIGNAL_DELAY_SECONDS = 20  # between the signal that requeues a job and its time limit

_PositiveInt = Annotated[int, Field(ge=1)]


class SlurmExecutor(AbstractContextManager["SlurmExecutor"]):
    """Submit runs as Slurm job arrays through submitit, with at most `jobs` concurrent runs per array.

    The nodes need access to the command's working directory and packages. A run that is preempted, or that exceeds
    `minutes`, is requeued and resumes. `sbatch` takes additional options, such as {"qos": "long"}. Logs are written to
    slurm/ in the output directory.
    """

    def __init__(
        self,
        out: Path,
        partition: str | None = None,
        account: str | None = None,
        minutes: _PositiveInt = 240,
        gpus: Annotated[int, Field(ge=0, le=1)] = 1,
        cpus: _PositiveInt = 4,
        memory_gb: _PositiveInt | None = None,
        jobs: JobCount = 64,
        sbatch: dict[str, str] | None = None,
    ) -> None:
        require_extra("submitit", "slurm")
        if not shutil.which("sbatch"):
            raise UserError("--executor slurm needs sbatch, which is not on the PATH. Run the command on a login node.")
        sbatch_options = sbatch or {}
        self._clusters = sbatch_options.get("clusters") or sbatch_options.get("cluster") or os.getenv("SBATCH_CLUSTERS")
        self._log_directory = out / "slurm"
        parameters = {
            "job_name": "rslossbench",
            "partition": partition,
            "account": account,
            "time": minutes,
            "gres": "gpu:1" if gpus else None,
            "cpus_per_task": cpus,
            "mem": f"{memory_gb}G" if memory_gb else None,
            "array_parallelism": jobs,
            "signal_delay_s": _SIGNAL_DELAY_SECONDS,
            "additional_parameters": sbatch,
        }
        self._parameters = {name: value for name, value in parameters.items() if value is not None}

    def map(self, function: JobFunction, cells: Iterable[Any]) -> Iterator[Any]:
        """Yield `function(job)`, or its exception, for each job of `cells`, in order."""
        import submitit

        executor = submitit.SlurmExecutor(self._log_directory, max_num_timeout=_MAX_TIMEOUT_COUNT)
        executor.update_parameters(**self._parameters)
        slurm_jobs = []
        for jobs in batched(cells, _MAX_ARRAY_SIZE):
            slurm_jobs += executor.map_array(_RequeueableFunction(function), jobs)
        queue = SlurmQueue((slurm_job.job_id for slurm_job in slurm_jobs), self._clusters)
        for slurm_job in slurm_jobs:
            yield _wait_for_result(slurm_job, queue)

    def __exit__(self, *exc_info: object) -> None:
        """Leave the Slurm jobs running. If this command was stopped, the next one reuses their runs."""


def _wait_for_result(slurm_job: Any, queue: SlurmQueue) -> Any:
    """Return the result of a submitit job, or a `UserError` if the job ends without one."""
    from submitit.core.utils import FailedJobError

    paths, end_state, log_size = slurm_job.paths, None, 0
    while not (has_result := _exists_uncached(paths.result_pickle)) and not end_state:
        time.sleep(_POLL_INTERVAL_SECONDS)
        if (new_log_size := _get_file_size(paths.stderr)) != log_size:
            log_size, queue.activity_time = new_log_size, time.monotonic()
        end_state = queue.get_end_state(slurm_job.job_id)
    if has_result:
        with suppress(FailedJobError):  # the job's log has the exception
            return slurm_job.result()
    message = f"Slurm job {slurm_job.job_id} ended without a result ({end_state or 'FAILED'})."
    if end_state == UNKNOWN_STATE:
        message = (
            f"Slurm job {slurm_job.job_id} has no result and no new output, and neither squeue nor sacct gives its "
            "state. If it is still active, repeat the command after it has ended."
        )
    with suppress(OSError):  # a job that never started has no log
        if log_lines := paths.stderr.read_text(errors="replace").strip().splitlines():
            message += f" The log {paths.stderr} ends with: {' '.join(log_lines[-2:])}"
    return UserError(message)


def _get_file_size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def _exists_uncached(path: Path) -> bool:
    with suppress(OSError):  # NFS caches the absence of a file until its directory is opened or modified
        os.scandir(path.parent).close()
    return path.exists()


@dataclass(frozen=True)
class _RequeueableFunction:
    function: JobFunction

    def __call__(self, job: Any) -> Any:
        # A worker process turns a crash into a result that names its cause.
        with LocalExecutor("auto", jobs=1) as executor:
            return next(executor.map(self.function, [job]))

    def checkpoint(self, job: Any) -> Any:
        """Return the call that submitit requeues. It is unchanged, since a run loads its last checkpoint itself."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, job)
