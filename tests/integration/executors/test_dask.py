"""Tests with a real scheduler and worker processes on 127.0.0.1."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from distributed import Status

from rslossbench.executors.dask import DaskExecutor
from rslossbench.executors.local import THREAD_VARIABLES
from rslossbench.runs.isolation import isolate_runs

from helpers import get_run_artifacts, start_cli_process, wait_until
from process_helpers import ESTIMATOR_OPTIONS, FitBarrier, get_statuses, install_process_plugin

LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture(autouse=True)
def _use_process_plugin():
    install_process_plugin()


@pytest.fixture
def fit_barrier(monkeypatch):
    return FitBarrier.install(monkeypatch)


@pytest.fixture
def cluster(tmp_path, fit_barrier):
    """Yield the scheduler's address and two worker processes, which have separate working directories."""
    scheduler_file, processes = tmp_path / "scheduler.json", []

    def start_process(role, directory, *options):
        Path(directory).mkdir()
        args = [sys.executable, "-m", "dask", role, *LOOPBACK_OPTIONS, "--scheduler-file", scheduler_file, *options]
        processes.append(subprocess.Popen(args, cwd=directory, stderr=subprocess.DEVNULL))

    try:
        start_process("scheduler", "scheduler", "--port", "0")
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        for index in range(2):
            start_process("worker", f"worker{index}", "--nthreads", "1", "--no-nanny")
        yield json.loads(scheduler_file.read_text())["address"], processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_dask_without_shared_file_system_survives_killed_worker(cluster, fit_barrier, run_json):
    address, workers = cluster
    grid = f"{ESTIMATOR_OPTIONS} --seed 0,1,2,3"
    # /proc/self/cwd is a different directory in each process.
    remote_grid = f"{grid} --executor dask --set executor.address={address} --out /proc/self/cwd/runs"
    with start_cli_process("run", "--json", "--score", "val", *remote_grid.split()) as process:
        try:
            wait_until(fit_barrier.get_blocked_pids)
            busy_worker = next(worker for worker in workers if worker.pid in fit_barrier.get_blocked_pids())
            busy_worker.kill()
            busy_worker.wait()
        finally:
            fit_barrier.release()
        results = json.loads(process.communicate()[0])
    assert get_statuses(results) == ["finished"] * 4
    assert not list(Path().glob("worker*/runs"))
    assert get_run_artifacts(run_json(remote_grid)) == get_run_artifacts(run_json(f"{grid} --out expected"))


def test_dask_run_that_kills_its_workers_fails_alone(run_json, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES", "0")
    monkeypatch.setenv("DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT", "100ms")  # expires during each restart
    with isolate_runs():  # as in the installed command, whose worker starts the cluster
        options = "--set model.fault=SIGKILL,ok --executor dask --jobs 1"
        crashed, finished = run_json(f"{ESTIMATOR_OPTIONS} {options}", status=1)
    assert "worker that executed the run died" in crashed["reason"]
    assert finished["status"] == "finished"


def test_dask_worker_honors_omp_num_threads_despite_nanny_defaults(request, monkeypatch):
    def get_thread_counts(job):
        import numpy  # noqa: F401
        from threadpoolctl import threadpool_info

        return {library["num_threads"] for library in threadpool_info()}, os.environ["MKL_NUM_THREADS"]

    for name in THREAD_VARIABLES:  # as Dask's nanny sets them
        monkeypatch.setenv(name, "1")
    address, _ = request.getfixturevalue("cluster")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with DaskExecutor(address) as executor:
        assert list(executor.map(get_thread_counts, [0])) == [({2}, "2")]


def test_dask_nanny_can_kill_local_worker():
    with DaskExecutor(jobs=1) as executor:
        [nanny] = executor._client.cluster.workers.values()
        nanny.status, process = Status.closing_gracefully, nanny.process.process  # this status prevents a restart
        executor._client.sync(process.kill)
        wait_until(lambda: process.exitcode == -signal.SIGKILL)
