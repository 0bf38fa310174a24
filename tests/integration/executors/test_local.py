import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rslossbench.executors.local import LocalExecutor

from helpers import get_run_artifacts, start_cli_process, wait_until
from process_helpers import ESTIMATOR_OPTIONS, install_process_plugin

GRID = "--dataset tiny --model pixel,cocnn --steps 12 --seed 0,1 --device cpu"


@pytest.fixture(autouse=True)
def _use_process_plugin():
    install_process_plugin()


@pytest.mark.parametrize("executor", ["local", "dask"])
def test_workers_produce_same_runs_as_calling_process(executor, run_json):
    expected = get_run_artifacts(run_json(f"{GRID} --out expected"))
    environment = dict(os.environ)
    assert get_run_artifacts(run_json(f"{GRID} --executor {executor} --jobs 2")) == expected
    assert dict(os.environ) == environment


def test_local_executor_starts_one_worker_per_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    with LocalExecutor("auto") as executor:
        assert set(executor.map(os.getenv, ["CUDA_VISIBLE_DEVICES"] * 2)) == {"3", "5"}


def test_job_without_message_handler_has_no_message_sender():
    def has_message_sender(job):  # Slurm's jobs are unpickled before they reach the local executor
        from rslossbench.executors.pool import message_sender

        return message_sender.get() is not None

    with LocalExecutor("cpu", jobs=1) as executor:
        assert list(executor.map(has_message_sender, ["job"])) == [False]


def test_script_without_main_guard_can_use_workers():
    Path("script.py").write_text(
        "import rslossbench\nprint(*rslossbench.run(dataset='tiny', model='stub', seed=[0, 1], jobs=2).status)"
    )
    assert subprocess.check_output([sys.executable, "script.py"], text=True) == "finished finished\n"


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_workers_exit_with_command(signal_number):
    options = f"{ESTIMATOR_OPTIONS} --set model.fit_seconds=600 --seed 0,1,2 --jobs 2"
    with start_cli_process("run", *options.split()) as process:
        wait_until(lambda: len(list(Path("runs").glob("unfinished/*.lock"))) == 2)
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal_number)
        wait_until(lambda: not any(map(is_running, descendants)), timeout=30)
