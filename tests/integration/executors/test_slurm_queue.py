"""Tests with mock Slurm commands. No job is executed."""

import pickle
import shutil
from pathlib import Path

import pytest

from rslossbench.executors.slurm import SlurmExecutor

CONTROLLER_ERROR = "echo 'slurm_load_jobs error: Unable to contact slurm controller' >&2; exit 1"
UNKNOWN_JOB_ERROR = "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1"


def map_with_replies(monkeypatch, *replies, program="squeue"):
    """Submit two jobs. Each call of `program` executes the next shell command of `replies`, or else the last."""
    for name in ("slurm._POLL_INTERVAL", "slurm_queue._MAX_QUERY_INTERVAL"):
        monkeypatch.setattr(f"rslossbench.executors.{name}_SECONDS", 0)
    # An end is confirmed by the second query that reports it.
    monkeypatch.setattr("rslossbench.executors.slurm_queue._CONFIRMATION_SECONDS", 1e-6)
    cases = "".join(f"{index}) {reply};;\n" for index, reply in enumerate(replies, start=1))
    scripts = {
        "sbatch": "echo Submitted batch job 7",
        "srun": "",
        program: f"read count < calls; echo $((count + 1)) > calls\ncase $count in\n{cases}*) {replies[-1]};;\nesac",
    }
    Path("calls").write_text("1\n")
    Path("cp").symlink_to(shutil.which("cp"))
    for name, script in scripts.items():
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    return list(SlurmExecutor(Path("runs")).map(abs, [1, 2]))


@pytest.mark.parametrize("last_reply", ["true", UNKNOWN_JOB_ERROR])
def test_slurm_job_that_dies_fails_with_state_and_log(monkeypatch, last_reply):
    reply = "echo '7_0|OUT_OF_MEMORY|None'; echo 'oom-kill event' > runs/slurm/7_0_0_log.err"
    killed, purged = map(str, map_with_replies(monkeypatch, reply, last_reply))
    assert "7_0 ended without a result (OUT_OF_MEMORY)" in killed
    assert killed.endswith("oom-kill event")
    assert purged == "Slurm job 7_1 ended without a result (squeue no longer lists it)."


def test_slurm_controller_error_or_requeue_is_not_an_end(monkeypatch):
    Path("result").write_bytes(pickle.dumps(("success", 5)))
    results = map_with_replies(
        monkeypatch,
        *[CONTROLLER_ERROR] * 3,
        "echo '7_0|PREEMPTED|None'",
        *["echo '7_[0-1%64]|PENDING|Priority'"] * 3,
        *["echo '  7_0 debug rslossbe user R 0:01 1 node'"] * 3,
        "cp result runs/slurm/7_0_0_result.pkl; cp result runs/slurm/7_1_0_result.pkl",
    )
    assert results == [5, 5]


def test_slurm_without_squeue_uses_sacct(monkeypatch):
    Path("result").write_bytes(pickle.dumps(("success", 5)))
    canceled, finished = map_with_replies(
        monkeypatch,
        *["echo 'JobID|State'; echo '7_0|CANCELLED by 1000'; echo '7_0.batch|FAILED'"] * 5,
        "cp result runs/slurm/7_1_0_result.pkl",
        program="sacct",
    )
    assert (str(canceled), finished) == ("Slurm job 7_0 ended without a result (CANCELLED).", 5)


def test_slurm_without_any_state_returns_results_and_times_out(monkeypatch):
    monkeypatch.setattr("rslossbench.executors.slurm_queue._UNKNOWN_STATE_TIMEOUT_SECONDS", 0.1)
    Path("result").write_bytes(pickle.dumps(("success", 5)))
    finished, lost = map_with_replies(monkeypatch, "cp result runs/slurm/7_0_0_result.pkl; exit 1")
    assert finished == 5
    assert "neither squeue nor sacct gives its state" in str(lost)
