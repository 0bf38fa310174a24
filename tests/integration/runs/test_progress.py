import re
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest

import rslossbench
from rslossbench._utils import progress
from rslossbench.runs import progress as grid_progress


@pytest.fixture(autouse=True)
def _advance_clock_one_second_per_call(monkeypatch):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=count().__next__))


def test_redirected_progress_logs_step_loss_and_remaining_time(cli):
    result = cli("run --dataset tiny --steps 50 --device cpu --json")
    lines = re.findall(r"^\[1/1\] tiny pixel ce: training: step (\d+)/50, loss [\d.e-]+, (.*)$", result.stderr, re.M)
    assert lines == [("15", "0:00:35 remaining"), ("30", "0:00:20 remaining"), ("45", "0:00:05 remaining")]
    assert "remaining" not in result.stdout


@pytest.mark.parametrize(
    ("options", "total_steps"),
    [("--dataset tiny --networks per-class", 40), ("--dataset fields --model cascaded-attention", 60)],
)
def test_progress_counts_steps_across_networks_and_stages(options, total_steps, cli):
    stderr = cli(f"run {options} --steps 20 --batch-size 4 --device cpu").stderr
    assert re.findall(r"step (\d+)/(\d+)", stderr)[:2] == [("15", str(total_steps)), ("30", str(total_steps))]


def test_worker_progress_is_printed_by_command(capsys, monkeypatch):
    monkeypatch.setattr(grid_progress, "_FORWARD_INTERVAL_SECONDS", 0)
    worker_progress = grid_progress.WorkerProgress(partial(grid_progress.GridProgress().handle_message, "run: "))
    reporter = worker_progress.create_reporter("run: ")
    for step in range(21):
        reporter.update("training", step, 20, 0.5)
    worker_progress.log_message("a warning")
    assert capsys.readouterr().err == "run: training: step 15/20, loss 0.5, 0:00:05 remaining\na warning\n"


def test_run_with_progress_disabled_prints_nothing(capsys):
    assert rslossbench.run(dataset="tiny", steps=50, progress=False).status.tolist() == ["finished"]
    assert capsys.readouterr().err == ""
