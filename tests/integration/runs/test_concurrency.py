"""Commands that write to the same output directory."""

import json
from pathlib import Path

import pytest

from rslossbench.runs.pending import acquire_run_lock, get_checkpoint_directory
from rslossbench.runs.planner import Planner
from rslossbench.runs.request import GridRequest

from helpers import get_run_artifacts, start_cli_process, wait_until
from process_helpers import ESTIMATOR_OPTIONS, FitBarrier, get_statuses, install_process_plugin


@pytest.fixture(autouse=True)
def _use_process_plugin():
    install_process_plugin()


def plan_run(**options):
    [run] = Planner(lambda *_: None).plan_runs(GridRequest.parse(dataset="tiny", **options))
    return run


def test_concurrent_commands_execute_each_run_once(run_json, monkeypatch):
    fit_barrier = FitBarrier.install(monkeypatch)
    options = f"{ESTIMATOR_OPTIONS} --seed 0,1,2,3,4,5"
    processes = [start_cli_process("run", "--json", *options.split()) for _ in range(2)]
    try:
        wait_until(lambda: len(fit_barrier.get_blocked_pids()) == 2)
    finally:
        fit_barrier.release()
    first_results, second_results = (json.loads(process.communicate()[0]) for process in processes)
    assert "finished" in get_statuses(first_results)
    assert "finished" in get_statuses(second_results)
    for statuses in zip(get_statuses(first_results), get_statuses(second_results), strict=True):
        assert set(statuses) == {"finished", "cached"}
    assert get_run_artifacts(first_results) == get_run_artifacts(run_json(f"{options} --out expected"))
    assert len(list(Path("runs").iterdir())) == 6


def test_command_executes_locked_run_last_after_release():
    with acquire_run_lock(plan_run(model="stub"), blocking=False):
        process = start_cli_process("run", "--json", *ESTIMATOR_OPTIONS.split(), "--seed", "0,1")
        next(line for line in process.stderr if "waiting for another command" in line)
        wait_until(lambda: list(Path("runs").glob("*seed1*")))
        assert not list(Path("runs").glob("*seed0*"))
    assert get_statuses(json.loads(process.communicate()[0])) == ["finished", "finished"]


def test_cached_run_keeps_checkpoints_of_lock_holder(run_json):
    run_json("--dataset tiny --steps 2")
    run = plan_run(steps=2)
    with acquire_run_lock(run, blocking=False):
        get_checkpoint_directory(run).mkdir()
        assert get_statuses(run_json("--dataset tiny --steps 2")) == ["cached"]
        assert get_checkpoint_directory(run).exists()
    run_json("--dataset tiny --steps 2")
    assert not Path("runs/unfinished").exists()
