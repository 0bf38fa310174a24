"""Crash isolation, signals and output of the installed command, whose runs execute in a worker process."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import rslossbench
from rslossbench.executors.worker import Worker
from rslossbench.runs.isolation import isolate_runs

from helpers import run_cli_process, start_cli_process, wait_until
from process_helpers import ESTIMATOR_OPTIONS, get_statuses, install_process_plugin

REASON_BY_FAULT = {
    "raise": "a bug in the model",
    "memory": "ran out of memory",
    "SIGSEGV": "Segmentation fault",
    "exit": "exit",
    "SIGKILL": "ran out of memory",
}


@pytest.fixture(autouse=True)
def _use_process_plugin():
    install_process_plugin()


@pytest.fixture
def worker_starts(monkeypatch):
    """Return a list that gains an element whenever a worker process starts."""
    start, starts = Worker._start, []
    monkeypatch.setattr(Worker, "_start", lambda worker: starts.append(worker) or start(worker))
    return starts


@pytest.mark.parametrize("options", ["", "--jobs 2", "--set model.stage=preflight"])
def test_command_records_each_failure_and_continues(options):
    faults = ",".join(["ok-first", *REASON_BY_FAULT, "ok-last"])
    process = run_cli_process(*f"run --json {ESTIMATOR_OPTIONS} --set model.fault={faults} {options}".split())
    results = json.loads(process.stdout)
    assert process.returncode == 1
    assert get_statuses(results) == ["finished", *["failed"] * len(REASON_BY_FAULT), "finished"]
    for result, expected_reason in zip(results[1:-1], REASON_BY_FAULT.values(), strict=True):
        assert expected_reason.lower() in result["reason"].lower()
    assert (rslossbench.report().status == "failed").sum() == len(REASON_BY_FAULT)


@pytest.mark.parametrize("options", ["", "--set loss.call=1"], ids=["training", "preflight"])
def test_command_with_crashing_loss_records_signal_and_continues(options):
    grid = "--dataset tiny --steps 4 --score val --loss ce,faulty,ca --set loss.how=SIGSEGV,SIGKILL"
    process = run_cli_process(*f"run --json {grid} {options}".split())
    results = json.loads(process.stdout)
    assert process.returncode == 1
    assert get_statuses(results) == ["finished", "failed", "failed", "finished"]
    assert REASON_BY_FAULT["SIGSEGV"] in results[1]["reason"]
    assert REASON_BY_FAULT["SIGKILL"] in results[2]["reason"]
    has_crashed_in_preflight = process.stderr.index("Segmentation fault") < process.stderr.index("ce: started")
    assert has_crashed_in_preflight == bool(options)
    assert (rslossbench.report().status == "failed").sum() == 2


def test_dry_run_survives_crash_in_preflight(cli):
    Path("suite.toml").write_text(
        'dataset = "tiny"\nseed = 0\n[[method]]\nmodel = "stub"\nname = "valid"\n[[method]]\nmodel = "stub"\n'
        'name = "crashing"\nset = { model.fault = "SIGKILL", model.stage = "preflight" }'
    )
    with isolate_runs():
        estimates = json.loads(cli("bench suite.toml --dry-run --json").stdout)
    assert get_statuses(estimates) == ["waiting", "failed"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--set model.fault=ok,invalid --set model.stage=fit,preflight", "Error: an invalid option\n"),
        ("--set dataset.load_fault=SIGKILL", "The command stopped. The worker process was killed by signal 9"),
    ],
    ids=["user error in preflight", "crash outside a run"],
)
def test_error_in_worker_stops_grid_before_training(options, expected_message, cli):
    with isolate_runs():
        assert expected_message in cli(f"run {ESTIMATOR_OPTIONS} {options}", status=1).stderr
    assert not list(Path("runs").glob("*/config.json"))


def test_grids_share_one_worker_and_cached_grid_starts_none(run_json, worker_starts):
    with isolate_runs():
        run_json(f"{ESTIMATOR_OPTIONS} --seed 0")
        assert get_statuses(run_json(f"{ESTIMATOR_OPTIONS} --seed 0,1")) == ["cached", "finished"]
    with isolate_runs():
        assert get_statuses(run_json(f"{ESTIMATOR_OPTIONS} --seed 0,1")) == ["cached", "cached"]
    assert len(worker_starts) == 1


def test_worker_draws_bars_on_terminal_and_command_imports_no_torch(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    master_fd, terminal_fd = pty.openpty()
    args = [sys.executable, "-X", "importtime", "-m", "rslossbench", "run", "--dataset", "tiny", "--json"]
    with subprocess.Popen(args, stdout=subprocess.PIPE, stderr=terminal_fd) as process:
        os.close(terminal_fd)
        output = b""
        with open(master_fd, "rb", buffering=0) as terminal, suppress(OSError):  # noqa: PTH123
            while chunk := terminal.read(4096):
                output += chunk
        assert get_statuses(json.load(process.stdout)) == ["finished"]
    text = output.decode()
    imported_modules = {line.rpartition("|")[2].strip() for line in text.splitlines()}  # the worker ignores -X
    assert "click" in imported_modules
    assert "torch" not in imported_modules
    assert "[1/1] tiny pixel ce: training" in text
    assert "━" in text
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l")  # the cursor is visible again


@pytest.mark.parametrize("send_signal", [os.kill, os.killpg], ids=["process", "process group"])
def test_ctrl_c_lets_worker_clean_up(send_signal):
    options = f"{ESTIMATOR_OPTIONS} --set model.fit_seconds=600 --listener cleanup-recorder"
    with start_cli_process("run", *options.split(), process_group=0) as process:
        wait_until(Path("started").exists)
        send_signal(process.pid, signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=20)[1]
    assert process.returncode == 1
    assert Path("cleaned").exists()
