"""Losses and metrics that are not in a package."""

import json
from pathlib import Path

import pytest
import torch
from segmentation_models_pytorch.losses import DiceLoss
from torch.nn import functional as F

import rslossbench

LOSS_SOURCE = """
import torch
from tools_of_mine import FACTOR

class WithSets(torch.nn.Module):
    def __init__(self, scale: float = 1.0):
        super().__init__()
    def forward(self, logits, target):
        return FACTOR * torch.nn.functional.cross_entropy(logits, target.labels)

def smooth(logits, labels, weight: float = 0.1):
    "Compares neighboring pixels, and has no ignore_index."
    errors = logits.softmax(1) - torch.nn.functional.one_hot(labels, logits.shape[1]).movedim(-1, 1)
    return errors.square().mean() + weight * errors.diff(dim=2).square().mean()

class Broken(torch.nn.Module):
    def forward(self, logits, target):
        return target.lables
"""


@pytest.fixture(autouse=True)
def _write_loss_files():
    Path("My Losses").mkdir()
    for directory in (".", "My Losses"):
        Path(directory, "mine.py").write_text(LOSS_SOURCE)
        Path(directory, "tools_of_mine.py").write_text("FACTOR = 1")


@pytest.mark.parametrize(
    "name",
    [
        "My Losses/mine.py:WithSets",
        "mine:WithSets",
        "mine.py:smooth",
        "ce+0.5*mine.py:smooth",
        "torch.nn:CrossEntropyLoss",
        "torch.nn:BCEWithLogitsLoss",
        "torch.nn.functional:cross_entropy",
        "segmentation_models_pytorch.losses:DiceLoss",
        "segmentation_models_pytorch.losses:FocalLoss",
    ],
)
def test_import_path_loss_trains_on_sparse_labels(name, run_json):
    [result] = run_json("--dataset fields --steps 60 --loss", name)
    assert result["metrics"]["oa"] > 0.9


def test_standard_loss_receives_only_labelled_pixels():
    torch.manual_seed(0)
    logits, labels = torch.randn(2, 3, 8, 8), torch.randint(3, (2, 8, 8))
    labels[:, :3] = -100
    for name, reference in (
        ("segmentation_models_pytorch.losses:DiceLoss", DiceLoss("multiclass", ignore_index=-100)),
        ("torch.nn.functional:cross_entropy", F.cross_entropy),
    ):
        torch.testing.assert_close(rslossbench.get_loss(name)(logits, labels), reference(logits, labels))
        rslossbench.check(name)


def test_spatial_loss_receives_whole_images():
    logits, labels = torch.zeros(1, 2, 4, 4), (torch.arange(16).view(1, 4, 4) % 2)
    labels[:, :, 3] = -100
    loss = rslossbench.get_loss("mine.py:smooth", weight=100)
    assert loss(logits, labels).item() == pytest.approx(0.25 * 3 / 4)


@pytest.mark.parametrize("name", ["mine.py:WithSets", "mine:WithSets"])
@pytest.mark.parametrize("file", ["mine.py", "tools_of_mine.py"])
def test_edited_loss_retrains_within_one_process(name, file):
    def run_loss():
        [row] = rslossbench.run(dataset="tiny", loss=name, steps=1, progress=False).itertuples()
        return row.status, float(Path(row.path, "curves.csv").read_text().splitlines()[1].split(",")[3])

    (_, before), repeated = run_loss(), run_loss()
    Path(file).write_text(Path(file).read_text() + "\nFACTOR = 100\n")
    assert (repeated, run_loss()) == (("cached", before), ("finished", pytest.approx(100 * before)))
    assert rslossbench.report().code.nunique() == 2


def test_import_path_loss_takes_options_from_cli_and_suite(run_json, cli):
    results = run_json("--dataset tiny --steps 1 --loss mine.py:smooth --set loss.weight=0.1,2")
    assert [result["config"]["options"]["loss"] for result in results] == [{"weight": 0.1}, {"weight": 2}]
    Path("mine.py").unlink()
    text = 'dataset = "tiny"\nseed = 0\nsteps = 1\nmethod = { loss = "mine.py:WithSets", set = { loss.scale = 3 } }'
    Path("My Losses/s.toml").write_text(text)
    assert json.loads(cli("bench --json", "My Losses/s.toml").stdout)["tables"][0]["settings"]["loss.scale"] == 3


def test_predict_and_report_do_not_execute_loss_file(run_json, cli):
    [result] = run_json("--dataset tiny --steps 1 --loss mine.py:WithSets")
    Path("mine.py").write_text("open('ran', 'w')")
    cli("predict", result["path"], f"{result['path']}/pictures/val-1.png", "-o", "map.tif")
    cli("report")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine.py", "as in mine.py:MyName"),
        ("mine.py:Withsets", "Did you mean 'WithSets'"),
        ("nowhere.py:X", "no file nowhere.py"),
        ("nowhere:X", "No module named 'nowhere'"),
        ("mine.py:FACTOR", "a class or a function"),
        ("mine.py:Broken", "no attribute 'lables'"),
        ("torch.nn:NLLLoss", "takes probabilities"),
        ("unfinished.py:X", "SyntaxError"),
        ("script.py:X", 'under `if __name__ == "__main__":`'),
        ("my_models/net.py:X", "name it as my_models.net:X"),
    ],
)
def test_run_rejects_invalid_import_path(name, message, cli):
    Path("unfinished.py").write_text("class X(")
    Path("script.py").write_text("import argparse\nargparse.ArgumentParser().parse_args(['--unknown'])")
    Path("my_models").mkdir()
    Path("my_models/net.py").write_text("import my_models.blocks")
    assert message in cli(f"run --dataset tiny --loss {name}", status=1).stderr


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_adapter_does_not_broadcast_indices_as_one_hot(batch_size):
    logits, labels = torch.ones(batch_size, 3, 4, 4), torch.full((batch_size, 4, 4), 2)
    assert rslossbench.get_loss("torch.nn:L1Loss")(logits, labels).item() == pytest.approx(2 / 3)


def test_loss_with_assertion_and_lazy_import_trains(run_json):
    lines = ["assert hasattr(labels, 'shape')", "from late import F", "return F.cross_entropy(logits, labels)"]
    Path("My Losses/careful.py").write_text("\n  ".join(["def loss(logits, labels):", *lines]))
    Path("My Losses/late.py").write_text("from torch.nn import functional as F")
    assert run_json("--dataset tiny --loss", "My Losses/careful.py:loss")[0]["metrics"]["miou"] > 0.9


def test_list_option_becomes_tensor(run_json):
    options = "--dataset tiny --steps 5 --loss ce,torch.nn:CrossEntropyLoss --precision float32"
    actual, expected = run_json(f"{options} --set loss.weight=[1,9,1] --set loss.class_weights=[1,9,1]")
    assert actual["metrics"]["oa"] == pytest.approx(expected["metrics"]["oa"], abs=1e-3)


def test_failure_after_edit_is_reported_beside_earlier_row(cli):
    cli("run --dataset tiny --steps 1 --loss mine.py:WithSets")
    Path("tools_of_mine.py").write_text("FACTOR = float('nan')")
    cli("run --dataset tiny --steps 1 --loss mine.py:WithSets", status=1)
    assert rslossbench.report().status.tolist() == ["finished", "failed"]
