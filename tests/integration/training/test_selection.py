"""Checkpoint selection and early stopping."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from rslossbench.config import RunConfig
from rslossbench.methods.factory import build_network_method
from rslossbench.training.device import DeviceConfig
from rslossbench.training.trainer import Trainer
from rslossbench.training.transfers import Download
from rslossbench.training.validation import SelectionValidator

from helpers import make_training_data, parametrize_devices

TINY = "--dataset tiny --set dataset.rows=24 --set dataset.columns=24 --score val"
FIELDS = "--dataset fields --holdout half --score val"
SCORES = [0.2, 0.1, 0.5, 0.5, 0.4, 0.9, 0.3, 0.3]
"""With `--early-stopping 2`, the third is kept and the fifth stops training."""
SCRIPTED_OPTIONS = "--steps 24 --validation-interval 3 --schedule constant --batch-size 4"


@pytest.fixture(autouse=True)
def _use_deterministic_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.fixture
def executed_steps(monkeypatch):
    """Replace the validation score of step 3k with `SCORES[k - 1]`, and return the list of executed steps.

    Appending None to the list raises `KeyboardInterrupt` from the next step.
    """
    steps, original_step = [], Trainer.step

    def step(trainer, *batch):
        if None in steps:
            raise KeyboardInterrupt
        steps.append(trainer.scheduler.last_epoch + 1)
        return original_step(trainer, *batch)

    monkeypatch.setattr(Trainer, "step", step)
    monkeypatch.setattr(SelectionValidator, "compute_metrics", lambda *_: {"miou": SCORES[steps[-1] // 3 - 1]})
    return steps


def read_curve(result):
    return [row | {"seconds": 0} for row in csv.DictReader(Path(result["path"], "curves.csv").read_text().splitlines())]


def get_kept_and_stop_steps(result):
    return [(training["kept_step"], training["stop_step"]) for training in result["trainings"]]


def assert_equal_weights(result, expected, device):
    weights, expected_weights = (load_file(Path(run["path"], "weights.safetensors")) for run in (result, expected))
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0 if device == "cpu" else 1e-3)


@parametrize_devices
@pytest.mark.parametrize(
    ("options", "kept_step", "stop_step"),
    [
        ("--keep-checkpoint best", 18, 24),
        ("--early-stopping 2", 9, 15),
        ("--early-stopping 2 --keep-checkpoint last", 15, 15),
    ],
)
def test_selection_keeps_weights_of_run_that_ends_at_kept_step(
    device, options, kept_step, stop_step, executed_steps, run_json
):
    common_options = f"{TINY} --device {device} --precision float32"
    [result] = run_json(f"{common_options} {SCRIPTED_OPTIONS} {options}")
    assert executed_steps == list(range(1, stop_step + 1))
    assert get_kept_and_stop_steps(result) == [(kept_step, stop_step)]
    assert [row["step"] for row in read_curve(result) if row["kept"] == "1"] == [str(kept_step)]
    assert json.loads(Path(result["path"], "config.json").read_text())["trainings"] == result["trainings"]
    [expected] = run_json(f"{common_options} --steps {kept_step} --schedule constant")
    assert_equal_weights(result, expected, device)
    assert expected["trainings"] == []


def test_selection_on_slow_device_equals_synchronous_result(executed_steps, run_json, monkeypatch):
    options = f"{TINY} {SCRIPTED_OPTIONS} --early-stopping 2 --device cpu"
    [expected] = run_json(f"{options} --out synchronous")
    monkeypatch.setattr(DeviceConfig, "is_asynchronous", True)
    monkeypatch.setattr(Download, "is_ready", False)
    [result] = run_json(options)
    assert read_curve(result) == read_curve(expected)
    assert_equal_weights(result, expected, "cpu")


@parametrize_devices
@pytest.mark.parametrize(
    "options",
    [
        f"{TINY} --model unet --encoder test_resnet --crop 32",
        f"{FIELDS} --model profile-net",
        f"{TINY} --model frozen-vit --encoder test_vit --weights none --crop 16 --set model.depth=1 "
        "--set model.cached_crops=8",
    ],
    ids=["unet", "profile-net", "frozen-vit"],
)
def test_selection_restores_weights_of_each_network_type(device, options, executed_steps, run_json):
    # SGD, since AdamW turns a GPU's rounding errors in tiny gradients into full steps.
    options += f" --device {device} --precision float32 --sampling balanced --optimizer sgd --lr 0.01"
    [result] = run_json(f"{options} {SCRIPTED_OPTIONS} --early-stopping 2")
    [expected] = run_json(f"{options} --steps 9 --schedule constant --batch-size 4")
    assert_equal_weights(result, expected, device)


@parametrize_devices
@pytest.mark.parametrize(
    ("options", "training_names"),
    [
        (f"{TINY} --optimizer sgd --schedule cosine --warmup 0.5 --sampling balanced", [(None, None)]),
        (f"{TINY} --networks per-class --schedule polynomial --warmup 8", [("building", None), ("road", None)]),
        (f"{FIELDS} --model cascaded-attention --optimizer sgd", [(None, "hsi"), (None, "lidar"), (None, "fusion")]),
    ],
    ids=["sgd", "per-class", "stages"],
)
def test_selection_after_resume_equals_uninterrupted_run(
    device, options, training_names, executed_steps, cli, run_json, monkeypatch
):
    options = f"--steps 24 --validation-interval 3 --batch-size 4 --early-stopping 2 --precision float32 {options}"
    options += f" --device {device} --checkpoint-seconds 0"
    [expected] = run_json(f"{options} --out uninterrupted --checkpoint-seconds 100")
    expected_steps = executed_steps.copy()
    executed_steps.clear()
    original_step = Trainer.step

    def step_and_interrupt(trainer, *batch):
        loss = original_step(trainer, *batch)
        if len(executed_steps) in (4, 13, 19):  # during the warm-up, with the counter at 1, and in a later training
            executed_steps.append(None)
        return loss

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patches:
        patches.setattr(Trainer, "step", step_and_interrupt)
        patches.setattr("rslossbench.storage.directory.RunDirectory.write_weights", interrupt)  # after the last stop
        while len(executed_steps) < len(expected_steps):
            cli(f"run {options}", status=1)
            executed_steps[:] = filter(None, executed_steps)
    [result] = run_json(options)
    assert executed_steps == expected_steps
    assert get_kept_and_stop_steps(result) == [(9, 15)] * len(training_names)
    assert [(training["class_name"], training["stage"]) for training in result["trainings"]] == training_names
    assert_equal_weights(result, expected, device)
    if device == "cpu":
        assert read_curve(result) == read_curve(expected)


@parametrize_devices
@pytest.mark.parametrize(
    "options",
    [f"{TINY} --labels disjoint --model pixel --loss ca", f"{FIELDS} --model cocnn"],
    ids=["partial", "patches"],
)
def test_selection_score_of_small_split_equals_validation_miou(device, options, run_json):
    [result] = run_json(
        f"{options} --steps 8 --batch-size 4 --keep-checkpoint best --precision float32 --device {device}"
    )
    scores = [float(row["val_crops_miou"]) for row in read_curve(result)]
    assert len(set(scores)) > 1
    assert result["trainings"][0]["val_crops_miou"] == max(scores)
    assert max(scores) == pytest.approx(result["val_metrics"]["miou"], abs=0.005)


def test_selection_validator_on_large_split_estimates_iou_of_rare_class():
    mask = np.zeros((600, 600), np.uint8)
    mask[100:300, 100:400], mask[500:503, 500:504] = 1, 2
    prediction = mask.copy()
    prediction[100:150], prediction[500] = 0, 0
    data = make_training_data(prediction, mask)
    data = type(data)(data.classes, 0, data.train, val=data.train)
    method = build_network_method(
        RunConfig(model="pixel", loss="ce", crop=1, keep_checkpoint="best"), data.bands, 3, "cpu"
    )
    method.margin = 0
    method.predict_probabilities = lambda pixels: torch.eye(3)[pixels[..., 0].long()].movedim(-1, 1)
    validator = method.create_validator(data)
    assert validator.crop_count < mask.size / 100
    miou = validator.compute_metrics(validator.predict_crops())["miou"]
    assert miou == pytest.approx((3 / 4 + 2 / 3) / 2, abs=0.015)


def test_early_stop_appears_in_terminal_report_and_progress(executed_steps, cli, monkeypatch):
    updates = []
    monkeypatch.setattr(
        "rslossbench._utils.progress.StageReporter.update",
        lambda self, stage, *values: updates.append((stage, *values)),
    )
    output = cli(f"run {TINY} {SCRIPTED_OPTIONS} --early-stopping 2 --networks per-class --device cpu").stdout
    assert "9/15, 9/15" in output
    assert max(update[1:3] for update in updates if update[0] == "training" and update[1]) == (30, 48)
    cli("report runs --out report")
    assert "9/15, 9/15" in Path("report/index.html").read_text()


@pytest.mark.gpu
def test_selection_in_overlapped_runs_equals_separate_runs(run_json):
    options = f"{TINY} --steps 400 --early-stopping 2 --optimizer sgd --precision float32 --device cuda"
    results = run_json(f"{options} --seed 0,1,2,3")
    for seed, result in enumerate(results):
        [expected] = run_json(f"{options} --seed {seed} --cuda-graphs off --out separate")
        assert get_kept_and_stop_steps(result) == get_kept_and_stop_steps(expected)
        assert result["trainings"][0]["stop_step"] < 400
        assert_equal_weights(result, expected, "cuda")
