"""Runs that share a device. A CPU has no streams, but its runs alternate on the host lock in the same way."""

import gc
import json
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

from rslossbench._utils import scheduling
from rslossbench.training import device_cache
from rslossbench.training.device import DeviceConfig
from rslossbench.training.trainer import Trainer
from rslossbench.training.transfers import Download

from helpers import (
    get_run_artifacts,
    parametrize_devices,
    read_environment,
    read_losses,
    run_cli_process,
    start_cli_process,
    wait_until,
)
from process_helpers import get_statuses, install_process_plugin

# cascaded-attention has dropout, so each run's result depends on its random state.
GRID = "--dataset fields --model cascaded-attention --batch-size 8 --lr 0.003 --seed 0,1,2"
SHORT_RUN = "--dataset tiny --model cocnn --batch-size 4 --set dataset.rows=16 --set dataset.columns=20"


def get_overlap_counts(results):
    return [read_environment(result)["overlapped_cells"] for result in results]


@pytest.mark.parametrize("options", ["", "--jobs 1"], ids=["in process", "in a worker"])
def test_overlapped_runs_produce_same_weights(options, run_json, monkeypatch):
    wait = Download.wait

    def wait_for_slow_device(download):
        with scheduling.release_host_lock():
            time.sleep(0.01)
        return wait(download)

    monkeypatch.setattr(Download, "wait", wait_for_slow_device)
    random_state = torch.get_rng_state()
    overlapped = run_json(f"{GRID} --steps 22 --device cpu --set executor.streams=3 {options}")
    sequential = run_json(f"{GRID} --steps 22 --device cpu --out sequential")
    assert max(get_overlap_counts(overlapped)) > 1
    assert get_overlap_counts(sequential) == [1, 1, 1]
    assert get_run_artifacts(overlapped) == get_run_artifacts(sequential)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.gpu
def test_gpu_overlaps_runs_by_default_with_same_curves(run_json, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    options = f"{GRID} --loss ce,ca --steps 150 --device cuda"
    overlapped, sequential = run_json(options), run_json(f"{options} --set executor.streams=1 --out sequential")
    assert max(get_overlap_counts(overlapped)) > 1
    assert max(get_overlap_counts(sequential)) == 1
    for result, expected in zip(overlapped, sequential, strict=True):
        assert read_environment(result)["cuda_graph"]["scope"] == "step"
        assert read_losses(result) == pytest.approx(read_losses(expected), rel=1e-3)


@pytest.mark.parametrize(
    ("options", "expected"),
    [("--loss ce,spy,ca", [False, False, True]), ("--loss ce,ca --metric metric.py:Count", [True, True])],
)
def test_run_with_plugin_code_executes_last_on_main_thread(options, expected, run_json, monkeypatch):
    Path("metric.py").write_text("class Count:\n  def add(self, prediction, truth): ...\n  def value(self): return 1")
    train, on_main_thread = Trainer.train, []

    def record_thread(*arguments):
        on_main_thread.append(threading.current_thread() is threading.main_thread())
        return train(*arguments)

    monkeypatch.setattr(Trainer, "train", record_thread)
    run_json(f"{SHORT_RUN} --steps 12 {options} --device cpu --set executor.streams=4")
    assert on_main_thread == expected


@parametrize_devices
def test_overlapped_runs_share_upload_until_command_ends(device, run_json, monkeypatch):
    upload, uploads = device_cache._upload_pixels, []
    monkeypatch.setattr(DeviceConfig, "has_free_memory", lambda self, size: True)
    monkeypatch.setattr(device_cache, "_upload_pixels", lambda *arguments: uploads.append(1) or upload(*arguments))
    run_json(
        f"--dataset tiny --model cocnn --steps 12 --loss ce,ca --seed 0,1 --device {device} --set executor.streams=4"
    )
    assert len(uploads) == 12  # four scenes in each of three splits
    gc.collect()
    assert not device_cache._cache


def test_overlapped_run_out_of_memory_is_retried_exclusively(run_json, monkeypatch):
    train, reservations = Trainer.train, []

    def fail_first_attempt(*arguments):
        reservations.append(scheduling._current_task.get().reserved_bytes)
        if len(reservations) == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return train(*arguments)

    monkeypatch.setattr(Trainer, "train", fail_first_attempt)
    results = run_json(f"{SHORT_RUN} --steps 12 --seed 0,1,2 --device cpu --set executor.streams=3")
    assert get_statuses(results) == ["finished"] * 3
    assert (len(reservations), reservations.count(float("inf"))) == (4, 1)


@pytest.fixture
def process_plugin(cli):
    """Install the plugin that imports no torch, and cache the model's options, so that only workers import torch."""
    install_process_plugin()
    cli(f"run {SHORT_RUN} --steps 1 --out warmup")


@pytest.fixture
def crash_in_seed_1(tmp_path):
    """Make child processes crash when they create the directory of a run with seed 1."""
    (tmp_path / "site/sitecustomize.py").write_text(
        "import os\n"
        "def crash_before_saving(path, *arguments, make_directory=os.mkdir):\n"
        "    if 'seed1' in str(path) and str(path).endswith('.draft'):\n"
        "        os.kill(os.getpid(), 9)\n"
        "    make_directory(path, *arguments)\n"
        "os.mkdir = crash_before_saving\n"
    )


@pytest.mark.usefixtures("process_plugin", "crash_in_seed_1")
@pytest.mark.parametrize("is_command", [True, False], ids=["installed command", "jobs=1"])
def test_crash_among_overlapped_runs_fails_one_run(is_command, run_json):
    options = f"{SHORT_RUN} --steps 12 --seed 0,1,2 --device cpu --set executor.streams=3"
    if is_command:
        results = json.loads(run_cli_process("run", "--json", *options.split()).stdout)
    else:
        results = run_json(f"{options} --jobs 1", status=1)
    assert get_statuses(results) == ["finished", "failed", "finished"]
    assert "killed by signal 9" in results[1]["reason"]


@parametrize_devices
@pytest.mark.usefixtures("process_plugin")
def test_ctrl_c_stops_overlapped_runs(device):
    options = f"{SHORT_RUN} --steps 9000 --seed 0,1,2 --device {device} --set executor.streams=2"
    with start_cli_process("run", *options.split(), "--checkpoint-seconds", 0.5) as process:
        wait_until(lambda: len(list(Path("runs").glob("unfinished/*/*.pt"))) == 2)
        os.kill(process.pid, signal.SIGINT)
        assert process.wait(timeout=20) == 1
        assert "Traceback" not in process.stderr.read()
    assert not list(Path("runs").glob("*/config.json"))
