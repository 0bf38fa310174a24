"""The workers that the local executor starts without `--jobs`."""

import os
import re

import psutil
import pytest
import torch
from stub_job import SERIAL_COST, StubJob

import rslossbench
from rslossbench.executors import local
from rslossbench.executors.allocation import JobCost
from rslossbench.executors.local import LocalExecutor
from rslossbench.executors.pool import WorkerPool
from rslossbench.runs import job_cost
from rslossbench.runs.executor_session import reuse_workers
from rslossbench.runs.jobs import Job
from rslossbench.runs.planner import Planner
from rslossbench.runs.request import GridRequest

from helpers import get_run_artifacts, read_environment
from process_helpers import install_process_plugin

GRID = "--dataset tiny --model stub --seed 0,1"


@pytest.fixture(autouse=True)
def _simulate_machine(monkeypatch):
    monkeypatch.setattr(local, "count_usable_cores", lambda: 4)
    monkeypatch.setattr(local, "get_available_memory", lambda: 2**40)


@pytest.fixture
def workloads(monkeypatch):
    """Record each workload with its worker count. No worker starts, so the jobs fall back to the test's process."""
    records = []
    monkeypatch.setattr(
        WorkerPool, "execute", lambda pool, workload: records.append((len(pool.environments), workload)) or iter(())
    )
    return records


def execute_jobs(jobs, device="cpu", **options):
    with LocalExecutor(device, **options) as executor:
        return list(executor.map(StubJob.__call__, jobs))


def test_executor_divides_cores_and_keeps_long_job_in_process():
    costs = [JobCost(0, 2000, 1, 0), JobCost(200, 50, 1, 0), JobCost(200, 50, 1, 0), None]
    results = execute_jobs(list(map(StubJob, costs)))
    assert [result.pid == os.getpid() for result in results] == [True, False, False, True]
    assert [result.thread_count for result in results[1:3]] == ["2", "2"]
    assert not any(psutil.pid_exists(result.pid) for result in results[1:3])


@pytest.mark.parametrize("fault", ["crash", "memory"])
def test_executor_after_worker_fault_repeats_job_in_process(fault):
    results = execute_jobs([StubJob(fault=fault), StubJob()])
    assert results[0].pid == os.getpid()


def test_executor_fills_cache_before_workers_start(workloads):
    started_indices = []
    jobs = [StubJob(JobCost(100, 0, 1, 0, cache_key)) for cache_key in ("", "a", "a", "b", "b")]
    with LocalExecutor("cpu") as executor:
        list(executor.map_unordered(StubJob.__call__, jobs, started_indices.append))
    assert started_indices[:2] == [1, 3]
    assert list(workloads[0][1].jobs) == [0, 2, 4]


@pytest.mark.parametrize(("job_bytes", "expected"), [(2**30, [4]), (2**38, [2]), (2**39, [])])
def test_executor_limits_workers_by_memory(job_bytes, expected, workloads):
    execute_jobs([StubJob(JobCost(100, 0, 1, job_bytes))] * 4)
    assert [worker_count for worker_count, _ in workloads] == expected


def test_executor_with_streams_option_starts_no_worker(workloads):
    execute_jobs([StubJob()] * 4, streams=1)
    assert not workloads


@pytest.mark.parametrize(("job_count", "free_bytes", "expected"), [(24, 2**36, [2]), (4, 2**36, []), (24, 2**32, [])])
def test_executor_shares_gpu_only_for_large_grid(job_count, free_bytes, expected, workloads, monkeypatch):
    monkeypatch.setattr(local, "_get_gpu_ids", lambda device: ["0"])
    monkeypatch.setattr(local, "_get_free_gpu_bytes", lambda device: free_bytes)
    execute_jobs([StubJob(JobCost(1, 0, 1, 2**30), can_overlap=True)] * job_count)
    assert [worker_count for worker_count, _ in workloads] == expected
    assert all(len(workload.overlapped_indices) == job_count for _, workload in workloads)


def test_executor_after_exception_in_overlapped_worker_repeats_job_in_process(monkeypatch):
    monkeypatch.setattr(WorkerPool, "execute", lambda pool, workload: iter([(0, ImportError())]))
    assert [result.pid for result in execute_jobs([StubJob()] * 4)] == [os.getpid()] * 4


@pytest.mark.parametrize(("device", "expected_count"), [("auto", 0), ("mps", 0), ("cpu", 1)])
def test_executor_with_mps_device_starts_no_worker(device, expected_count, workloads, monkeypatch):
    monkeypatch.setattr(local, "_get_gpu_ids", lambda device: [])
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    execute_jobs([StubJob()] * 4, device)
    assert len(workloads) == expected_count


def test_smoothing_grid_dispatches_one_training_per_seed_first(workloads, run_json, monkeypatch):
    monkeypatch.setattr(Job, "estimate_cost", lambda job: SERIAL_COST)
    run_json("--dataset tiny --model nearest-mean --seed 0,1 --smoothing none,gaussian:1")
    configs = [[job.execution.run.config for job in workload.jobs.values()] for _, workload in workloads]
    assert [[(config.smoothing, config.seed) for config in partition] for partition in configs] == [
        [("none", 0), ("none", 1)],
        [("gaussian:1", 0), ("gaussian:1", 1)],
    ]


def test_grids_reuse_workers_and_match_sequential_runs(cli, run_json, monkeypatch):
    install_process_plugin()
    monkeypatch.setattr(Job, "estimate_cost", lambda job: SERIAL_COST)
    expected = run_json(f"{GRID} --set executor.streams=1 --out expected")
    children = set(psutil.Process().children())
    with reuse_workers():
        results = run_json(GRID)
        workers = set(psutil.Process().children()) - children
        stderr = cli(f"run {GRID} --out second").stderr
        assert set(psutil.Process().children()) - children == workers
    assert sum(not worker.is_running() for worker in workers) == 2
    assert get_run_artifacts(results) == get_run_artifacts(expected)
    assert [read_environment(result)["overlapped_cells"] for result in (*results, *expected)] == [2, 2, 1, 1]
    assert len(re.findall(r"seed=[01]: (?:started|finished)", stderr)) == 4


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [({"loss": "ce"}, 1), ({"loss": lambda logits, target: logits.mean()}, 0), ({"listener": "pause-once"}, 0)],
    ids=["named loss", "object", "listener"],
)
def test_run_with_caller_state_stays_in_process(options, expected_count, workloads, monkeypatch):
    install_process_plugin()
    monkeypatch.setattr(job_cost, "_NETWORK_SETUP_SECONDS", 100)
    results = rslossbench.run(dataset="tiny", steps=2, seed=[0, 1], device="cpu", **options)
    assert results.status.tolist() == ["finished"] * 2
    assert len(workloads) == expected_count


def test_tiny_grid_stays_in_process(workloads, run_json):
    run_json("--dataset tiny --steps 5 --seed 0,1,2,3 --device cpu")
    assert not workloads


def test_estimate_run_cost_grows_with_steps_and_batch_size():
    request = GridRequest.parse(dataset="tiny", model="cocnn", steps=[1000, 2000], batch_size=[64, 1024])
    runs = Planner(lambda *arguments: None).plan_runs(request)
    costs = {(run.config.steps, run.config.batch_size): job_cost.estimate_run_cost(run) for run in runs}
    assert costs[2000, 64].estimate_seconds(1) == pytest.approx(2 * costs[1000, 64].estimate_seconds(1), rel=0.05)
    assert costs[1000, 64].estimate_seconds(8) == pytest.approx(costs[1000, 64].estimate_seconds(1), rel=0.05)
    assert costs[1000, 1024].estimate_seconds(8) < costs[1000, 1024].estimate_seconds(1) / 3
    assert costs[1000, 1024].memory_bytes > costs[1000, 64].memory_bytes == costs[2000, 64].memory_bytes
