"""An exception or a damaged file affects only its run."""

import errno
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import rslossbench

from helpers import get_run_artifacts
from process_helpers import get_statuses

REASON_BY_FAULT = {"raise": "a bug in the loss", "nan": "diverged", "memory": "ran out of memory", "exit": "exit"}


@pytest.mark.parametrize(
    ("options", "faults"),
    [
        ("", ["raise", "nan", "memory", "exit"]),
        ("--jobs 1", ["raise", "nan", "memory", "exit"]),
        ("--set loss.call=1", ["raise", "memory", "exit"]),
    ],
    ids=["training", "worker", "preflight"],
)
def test_failing_loss_is_recorded_and_grid_continues(options, faults, run_json):
    grid = f"--dataset tiny --steps 10 --loss ce,faulty,ca --set loss.how={','.join(faults)}"
    results = run_json(f"{grid} {options}", status=1)
    assert get_statuses(results) == ["finished", *["failed"] * len(faults), "finished"]
    for result, fault in zip(results[1:-1], faults, strict=True):
        assert REASON_BY_FAULT[fault] in result["reason"].lower()
    assert (rslossbench.report().status == "failed").sum() == len(faults)


def test_repeated_command_retries_only_failed_run(run_json):
    Path("loss.py").write_text(
        "import os, torch\n"
        "def loss(logits, labels):\n"
        "  scale = 1 if os.path.exists('fixed') else float('nan')\n"
        "  return scale * torch.nn.functional.cross_entropy(logits, labels)"
    )
    options = "--dataset tiny --steps 2 --loss loss.py:loss,ce"
    assert get_statuses(run_json(options, status=1)) == ["failed", "finished"]
    Path("fixed").touch()
    assert get_statuses(run_json(options)) == ["finished", "cached"]
    assert not Path("runs/unfinished").exists()


def test_preflight_checks_all_runs_before_training(cli):
    stderr = cli("run --dataset tiny --loss ce,faulty --set loss.how=raise --set loss.call=1", status=1).stderr
    assert stderr.index(": failed") < stderr.index("ce: started")


def test_full_disk_keeps_finished_runs_and_checkpoints(run_json, cli, monkeypatch):
    options = "--dataset tiny --steps 10 --checkpoint-seconds 0 --seed"
    expected = get_run_artifacts(run_json(f"{options} 0"))

    def fail_outside_pending_directory(descriptor):
        if "unfinished" not in Path(f"/proc/self/fd/{descriptor}").readlink().parts:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_outside_pending_directory)
        cached, failed = run_json(f"{options} 0,1", status=1)
    assert "No space left on device. Free disk space" in failed["reason"]
    assert get_run_artifacts([cached]) == expected
    assert len(list(Path("runs").iterdir())) == 2
    assert "Resuming from step 10" in cli(f"run {options} 0,1").stderr


def test_unreadable_run_directory_fails_only_its_run(run_json):
    [result] = run_json("--dataset tiny --steps 1")
    Path(result["path"], "metrics.json").write_text('{"format": 2}')
    unreadable, finished = run_json("--dataset tiny --steps 1 --seed 0,1", status=1)
    assert "Upgrade" in unreadable["reason"]
    assert finished["status"] == "finished"


class PicklePayload:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("model", ["pixel", "svm", "elm"])
def test_run_directory_neither_stores_nor_loads_pickles(model, run_json, cli):
    [result] = run_json(f"--dataset fields --modalities lidar --model {model}")
    directory = Path(result["path"])
    assert {file.suffix for file in directory.rglob("*.*")} <= {".json", ".csv", ".png", ".safetensors"}
    np.save("image.npy", np.ones((4, 4), np.float32))
    cli("predict", directory, "image.npy", "-o", "map.tif")
    (directory / "weights.safetensors").write_bytes(pickle.dumps(PicklePayload()))
    assert "is damaged" in cli("predict", directory, "image.npy", "-o", "other.tif", status=1).stderr
    assert not Path("unpickled").exists()


def test_loading_checkpoint_executes_no_code(cli):
    command = "run --dataset tiny --loss faulty --set loss.how=interrupt --checkpoint-seconds 0"
    cli(command, status=1)
    next(Path("runs").glob("unfinished/*/*.pt")).write_bytes(pickle.dumps(PicklePayload(), protocol=2))
    assert "Cannot use" in cli(command, status=1).stderr
    assert not Path("unpickled").exists()
