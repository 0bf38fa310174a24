import csv
import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from rslossbench.training.trainer import Trainer

from damage_helpers import DAMAGE_FUNCTIONS, limit_file_size
from fork_helpers import fork_cli_process
from helpers import get_run_artifacts, start_cli_process, wait_until, write_dataset_file, write_separable_source

FILE_LOSS_COMMAND = "run --dataset tiny --steps 9 --score val --loss loss.py:Loss --checkpoint-seconds 0"
GROWING_LOSS = """
import torch

class Loss(torch.nn.Module):
    def forward(self, logits, target):
        self.added_during_training = torch.nn.Linear(1, 1)
        return logits.square().mean()
"""
DELAYED_LOSS = """
import os, time, torch

class Loss(torch.nn.Module):
    def forward(self, logits, target):
        time.sleep(float(os.environ.get("LOSS_DELAY_SECONDS", 0)))
        return torch.nn.functional.cross_entropy(logits, target.labels)
"""
SMALL_SCENES = "--dataset tiny --set dataset.rows=24 --set dataset.columns=24"
SIGNAL_RETRY_SECONDS = 1.5  # Python drops a KeyboardInterrupt that is raised in a destructor


@pytest.fixture
def interrupt_after(monkeypatch):
    """Return a function that schedules a Ctrl-C after `step_count` steps, or none, and returns the executed steps."""
    original_step = Trainer.step

    def schedule_interrupt(step_count):
        executed_steps = []

        def step(trainer, *batch):
            if len(executed_steps) == step_count:
                raise KeyboardInterrupt
            executed_steps.append(trainer.scheduler.last_epoch)
            return original_step(trainer, *batch)

        monkeypatch.setattr(Trainer, "step", step)
        return executed_steps

    return schedule_interrupt


def read_curve(result):
    """Return the rows of curves.csv, without their times."""
    return [row | {"seconds": 0} for row in csv.DictReader(Path(result["path"], "curves.csv").read_text().splitlines())]


def get_checkpoint_mtimes():
    with suppress(FileNotFoundError):
        return {path.stat().st_mtime_ns for path in Path("runs").glob("unfinished/*/*.pt")}
    return set()


def wait_for_checkpoint_or_exit(process):
    previous_mtimes = get_checkpoint_mtimes()
    wait_until(lambda: get_checkpoint_mtimes() - previous_mtimes or not process.is_alive())


@pytest.mark.parametrize(
    ("options", "total_steps"),
    [
        (f"{SMALL_SCENES} --labels disjoint --loss ca+infill", 14),
        (f"{SMALL_SCENES} --augment flips+scale+rotation+color+cutmix", 14),
        (f"{SMALL_SCENES} --networks per-class", 28),
        (f"{SMALL_SCENES} --precision float16", 14),
        (f"{SMALL_SCENES} --model unet --encoder test_resnet --crop 32", 14),
        (f"{SMALL_SCENES} --model light-unet --encoder test_resnet --encoder-lr 0.001", 14),
        ("--dataset fields --model cascaded-attention", 42),
        ("--dataset fields --model profile-net", 14),
    ],
    ids=["infill", "augmentations", "per-class", "float16", "unet", "encoder-lr", "cascaded-attention", "profile-net"],
)
def test_resume_executes_each_step_once_with_same_weights(options, total_steps, interrupt_after, cli, run_json):
    options += " --steps 14 --batch-size 4 --device cpu"
    expected = run_json(f"{options} --out uninterrupted")
    step_counts = (4, total_steps // 2)  # the second checkpoint has a curve point, or is in a later training
    for step_count in step_counts:
        interrupt_after(step_count)
        cli(f"run {options} --checkpoint-seconds 0", status=1)
    executed_steps = interrupt_after(None)
    resumed = run_json(options)
    assert len(executed_steps) == total_steps - sum(step_counts)
    assert get_run_artifacts(resumed) == get_run_artifacts(expected)
    assert read_curve(resumed[0]) == read_curve(expected[0])
    assert [path.name for path in Path("runs").iterdir()] == [Path(resumed[0]["path"]).name]


@pytest.mark.parametrize("is_corrupt", [True, False], ids=["corrupt checkpoint", "modified loss"])
def test_resume_ignores_corrupt_or_outdated_checkpoint(is_corrupt, interrupt_after, cli):
    Path("loss.py").write_text("from torch.nn import CrossEntropyLoss as Loss")
    interrupt_after(5)
    cli(FILE_LOSS_COMMAND, status=1)
    [checkpoint_path] = Path("runs").glob("unfinished/*/*.pt")
    path = checkpoint_path if is_corrupt else Path("loss.py")
    path.write_bytes(path.read_bytes()[:999] + b"\nVERSION = 2")
    executed_steps = interrupt_after(None)
    assert ("restarts from step 0" in cli(FILE_LOSS_COMMAND).stderr) == is_corrupt
    assert len(executed_steps) == 9


def test_resume_with_damaged_checkpoint_restarts_with_same_weights(interrupt_after, cli, run_json):
    options = f"{SMALL_SCENES} --steps 4 --score val --device cpu"
    expected = get_run_artifacts(run_json(options))
    for damage in ("emptied", "zeroed", "bit flipped"):
        shutil.rmtree("runs")
        interrupt_after(2)
        cli(f"run {options} --checkpoint-seconds 0", status=1)
        DAMAGE_FUNCTIONS[damage](*Path("runs").glob("unfinished/*.checkpoints/1.pt"))
        interrupt_after(None)
        assert "is damaged" in cli(f"run {options}").stderr
        assert get_run_artifacts(run_json(options)) == expected


def test_resume_after_renaming_dataset_file_or_reverting_edit_uses_checkpoint(interrupt_after, cli):
    command = "run --model pixel --steps 4 --crop 16 --score val --checkpoint-seconds 0 --dataset"
    path = Path(write_dataset_file(write_separable_source("a", [0], "train")))
    original_text = path.read_text()
    for text in (original_text, original_text.replace("road", "street")):
        path.write_text(text)
        interrupt_after(2)
        cli(command, path, status=1)
    path.write_text(original_text)
    interrupt_after(1)
    assert "Resuming from step 2" in cli(command, path, status=1).stderr
    interrupt_after(None)
    assert "Resuming from step 3" in cli(command, path.rename("town.toml")).stderr
    assert not Path("runs/unfinished").exists()


def test_failed_checkpoint_and_weights_writes_leave_no_partial_file(cli):
    with limit_file_size(4000):
        result = cli("run --dataset tiny --set model.hidden=256 --steps 2 --checkpoint-seconds 0", status=1)
    assert "1.pt (OSError: [Errno 27] File too large). Training continues." in result.stderr
    assert "weights.safetensors: File too large" in result.output
    assert [path.suffix for path in Path("runs").rglob("*") if path.is_file()] == [".json"]


def test_resume_with_mismatched_checkpoint_fails_only_once(interrupt_after, cli):
    Path("loss.py").write_text(GROWING_LOSS)
    interrupt_after(5)
    cli(FILE_LOSS_COMMAND, status=1)
    interrupt_after(None)
    assert "checkpoint does not match" in cli(FILE_LOSS_COMMAND, status=1).stderr
    cli(FILE_LOSS_COMMAND)


def test_resume_after_twenty_kills_at_random_times_gives_same_weights(run_json):
    options = f"{SMALL_SCENES} --labels disjoint --steps 100 --device cpu --seed 0,1,2,3,4"
    run_json(f"{SMALL_SCENES} --steps 2 --device cpu --out warmup")  # so that imports are not timed
    start_time = time.thread_time()
    expected = run_json(f"{options} --out uninterrupted")
    max_delay = (time.thread_time() - start_time) / 40  # so that the grid usually needs all 20 kills
    arguments, log_path = ["run", *options.split(), "--checkpoint-seconds", "0.01"], Path("command.log").absolute()
    signals = [signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM]
    rng, kill_count, resume_count, completion_count = np.random.default_rng(0), 0, 0, 0
    while kill_count < 20:
        with fork_cli_process(arguments, log_path) as process:
            wait_until(lambda: "started\n" in log_path.read_text() or not process.is_alive())
            if kill_count % 4:  # the other signals arrive while the run is initializing
                wait_for_checkpoint_or_exit(process)
            time.sleep(rng.uniform(0, max_delay))
            assert process.exitcode in (None, 0), log_path.read_text()
            while process.is_alive():
                os.kill(process.pid, signals[kill_count % 4])
                process.join(SIGNAL_RETRY_SECONDS)
        resume_count += "Resuming" in log_path.read_text()
        if process.exitcode:
            kill_count += 1
            continue
        # Under CPU load the grid can finish before the signal. Verify it, and send the remaining signals to a new one.
        results = run_json(options)
        assert {result["status"] for result in results} == {"cached"}
        assert get_run_artifacts(results) == get_run_artifacts(expected)
        shutil.rmtree("runs")
        completion_count += 1
        assert completion_count < 10, f"the command seems to ignore {signals[kill_count % 4].name}"
    assert resume_count >= 5
    assert get_run_artifacts(run_json(options)) == get_run_artifacts(expected)
    assert len(list(Path("runs").iterdir())) == 5


@pytest.mark.parametrize("send_signal", [os.kill, os.killpg], ids=["process", "process group"])
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM], ids=lambda value: value.name)
def test_resume_after_signal_to_installed_command_gives_same_weights(signal_number, send_signal, run_json, cli):
    """Unlike `fork_cli_process`, the installed command trains in a child process, which must stop with it."""
    Path("loss.py").write_text(DELAYED_LOSS)
    options = f"{SMALL_SCENES} --loss loss.py:Loss --steps 60 --score val --device cpu"
    environment = os.environ | {"LOSS_DELAY_SECONDS": "0.1"}  # so that the signal arrives before the last step
    with start_cli_process(
        "run", *options.split(), "--checkpoint-seconds", 0, process_group=0, env=environment
    ) as process:
        wait_until(get_checkpoint_mtimes)
        while process.poll() is None:
            send_signal(process.pid, signal_number)
            with suppress(subprocess.TimeoutExpired):
                process.wait(SIGNAL_RETRY_SECONDS)
        process.communicate()  # returns when the child process has exited too
    assert process.returncode != 0
    assert "Resuming" in cli(f"run {options}").stderr
    assert get_run_artifacts(run_json(options)) == get_run_artifacts(run_json(f"{options} --out uninterrupted"))
    assert len(list(Path("runs").iterdir())) == 1
