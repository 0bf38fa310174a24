"""Detects the end of Slurm jobs through `squeue` or else `sacct`, which needs Slurm's optional accounting."""

import logging
import os
import re
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress

UNKNOWN_STATE = "UNKNOWN"
"""The end state of a job that has no new output, if no query has ever succeeded."""

_UNKNOWN_STATE_TIMEOUT_SECONDS = 60  # an active job prints its progress every 15 seconds
_MIN_QUERY_INTERVAL_SECONDS = 2.0
_MAX_QUERY_INTERVAL_SECONDS = 30.0  # Slurm lists an ended job for MinJobAge, 300 seconds by default
_QUERY_TIMEOUT_SECONDS = 60
# A job that is being requeued can have an end state briefly, and a network file system shows its result file late.
_CONFIRMATION_SECONDS = 15.0
_END_STATES = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
)
_UNKNOWN_JOB_MESSAGE = "Invalid job id specified"
# The id, the state without a suffix such as "by 1000", and the reason. Job steps, such as 12.batch, do not match.
_ROW_PATTERN = re.compile(r"^ *(\d+(?:_\d+)?)(?:_\[[^]]*\])?(?=[|\s]|$)(?:\|(\w+)[^|\n]*\|?(.*))?", re.MULTILINE)

_logger = logging.getLogger("rslossbench")


class SlurmQueue:
    """The states of submitted jobs. One query covers all of them, at increasing intervals.

    Args:
        job_ids: Ids such as "12", or "12_3" for a task of a job array.
        clusters: The value of sbatch's --clusters option, if it was given.

    Attributes:
        activity_time: The `time.monotonic` at which the caller last saw output of a job.
    """

    def __init__(self, job_ids: Iterable[str], clusters: str | None = None) -> None:
        self._job_ids = list(job_ids)
        self._cluster_options = [f"--clusters={clusters}"] if clusters else []
        self._end_times: dict[str, float] = {}
        self._end_states: dict[str, str] = {}
        self.activity_time = self._start_time = self._query_time = self._next_query_time = time.monotonic()
        self._has_answered = False
        self._logged_warnings: set[str] = set()

    def get_end_state(self, job_id: str) -> str | None:
        """Return how a job ended, or None if it is active or the controller has not confirmed its end."""
        if time.monotonic() >= self._next_query_time:
            self._update_states()
        if not self._has_answered and time.monotonic() - self.activity_time > _UNKNOWN_STATE_TIMEOUT_SECONDS:
            return UNKNOWN_STATE
        if job_id in self._end_times and self._query_time - self._end_times[job_id] >= _CONFIRMATION_SECONDS:
            return self._end_states.get(job_id, "squeue no longer lists it")
        return None

    def _update_states(self) -> None:
        states = self._query_states()
        now = time.monotonic()
        interval = max((now - self._start_time) / 10, _MIN_QUERY_INTERVAL_SECONDS)
        self._next_query_time = now + min(interval, _MAX_QUERY_INTERVAL_SECONDS)
        if states is None:
            return
        self._query_time, self._has_answered = now, True
        for job_id in self._job_ids:
            state, reason = states.get(job_id) or states.get(job_id.partition("_")[0]) or ("", "")
            if state and state not in _END_STATES:
                self._end_times.pop(job_id, None)
                self._end_states.pop(job_id, None)
                if "held" in reason.lower():
                    self._warn_once(f"A Slurm job is held ({reason}). Use `scontrol release` or `scancel` on it.")
                continue
            self._end_times.setdefault(job_id, now)
            if state:
                self._end_states[job_id] = state if reason in ("", "None") else f"{state}, {reason}"

    def _query_states(self) -> dict[str, tuple[str, str]] | None:
        """Return the state and reason of each job that Slurm lists, or None if the query fails."""
        array_ids = ",".join(dict.fromkeys(job_id.partition("_")[0] for job_id in self._job_ids))
        options = ["-j", array_ids, *self._cluster_options]
        try:
            squeue_options = ["--noheader", "--all", "--array", "--states=all", "--format=%i|%T|%r"]
            return _parse_states(_run_query("squeue", *squeue_options, *options))
        except (OSError, subprocess.TimeoutExpired) as error:
            with suppress(OSError, subprocess.TimeoutExpired):
                states = _parse_states(_run_query("sacct", "-o", "JobID,State", "--parsable2", *options))
                if states:  # unlike the controller, the accounting database may list a job late
                    return {key.partition("_")[0]: ("PENDING", "") for key in self._job_ids} | states
            self._warn_once(f"squeue failed, and will be retried: {error}")
            return None

    def _warn_once(self, message: str) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            _logger.warning(message)


def _run_query(*command: str) -> str:
    """Return the output of a Slurm command, or raise `OSError` or `TimeoutExpired`."""
    # Variables such as SQUEUE_PARTITION would hide active jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    process = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=_QUERY_TIMEOUT_SECONDS)
    if process.returncode and _UNKNOWN_JOB_MESSAGE not in process.stderr:
        raise OSError(process.stderr.strip() or f"exit status {process.returncode}")
    return process.stdout


def _parse_states(output: str) -> dict[str, tuple[str, str]]:
    """Return the state and reason by job id. A row such as 12_[3-9] has the array's id, for tasks without a row."""
    rows = _ROW_PATTERN.findall(output)
    # A site's wrapper may ignore --format. A job that it lists is then taken to be active.
    return {job_id: (state or "RUNNING", reason.strip()) for job_id, state, reason in rows}
