"""Training with losses that define `prepare`."""

import json
from pathlib import Path

import pytest

from toy_plugin import STATES


def test_infill_is_default_on_partial_labels_and_deterministic(run_json):
    [first], [second] = (run_json(f"--dataset tiny --labels disjoint --out {directory}") for directory in ("a", "b"))
    assert first["config"]["loss"] == "infill"
    assert first["metrics"] == second["metrics"]
    assert first["metrics"]["miou"] > 0.95


@pytest.mark.parametrize(("model", "crop"), [("unpadded", 16), ("patch", 3)])
def test_infill_trains_network_with_output_smaller_than_input(model, crop, run_json):
    [result] = run_json(f"--dataset tiny --labels disjoint --model {model} --crop {crop} --steps 6")
    assert result["status"] == "finished"


@pytest.mark.parametrize(("loss", "labels"), [("swapping", "full"), ("0.5*swapping+marginal", "shared")])
def test_trainer_uses_batch_that_prepare_returns(loss, labels, run_json):
    STATES.clear()
    [result] = run_json(f"--dataset tiny --loss {loss} --labels {labels}")
    assert [(step, 40, labels == "full") for step in range(40)] == STATES
    assert result["metrics"]["miou"] < 0.1
    assert json.loads(Path(result["path"], "config.json").read_text())["config"]["loss"] == loss
