import re
from pathlib import Path

import pytest

import rslossbench
from rslossbench.contracts.checks import run_checks, select_components
from rslossbench.registry.registry import get_registry

LOSS_TEMPLATE = """
import torch
from torch.nn import functional as F

class CustomLoss(torch.nn.Module):
    def forward(self, logits, target):
        nll = F.cross_entropy(logits.float(), target.labels, reduction="none")
        return {}
"""


def test_check_accepts_valid_loss(cli):
    Path("custom.py").write_text(LOSS_TEMPLATE.format("nll.sum() / target.labelled.sum().clamp(min=1)"))
    output = cli("plugins check custom.py:CustomLoss").stdout
    assert "passed" in output
    assert "FAILED" not in output


@pytest.mark.parametrize(
    ("expression", "check_name"),
    [
        ("nll", "shape"),
        ("-(logits.float().softmax(1).log() * target.mask).mean()", "finite gradients"),
        ("(logits.float().square() * target.labelled.any()).mean()", "ignored pixels"),
        ("nll.sum() / target.labelled.sum()", "all ignored batch"),
        ("nll.to(logits.dtype).sum() / target.labelled.sum().clamp(min=1)", "half precision"),
    ],
)
def test_check_reports_only_violated_requirement(expression, check_name, cli):
    Path("custom.py").write_text(LOSS_TEMPLATE.format(expression))
    output = cli("plugins check custom.py:CustomLoss", status=1).stdout
    assert re.findall(r"FAILED .*?, (.*?):", output) == [check_name]
    with pytest.raises(AssertionError, match=check_name):
        rslossbench.check("custom.py:CustomLoss")


def test_select_components_expands_package_name():
    components = select_components(["toy-plugin"])
    assert {component.package_info.package for component in components} == {"toy-plugin"}
    assert {component.name for component in components} >= {"swapping", "pixel", "tiny"}


def test_check_reports_invalid_model_and_missing_option(cli):
    output = cli("plugins check strided faulty nearest-mean", status=1).stdout
    assert re.search(r"FAILED model 'strided' of toy-plugin, shape: The network .*downsampl", output)
    assert re.search(r"FAILED loss 'faulty' .*--set loss\.how", output)
    assert "passed model 'nearest-mean'" in output


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def make(bands, classes):\n    return torch.nn.Conv2d(bands, 3, 1)", "model 'custom.py:make' .*, shape"),
        ("def make():\n    return toy_plugin.tiny(None, seed=None)", "dataset 'custom.py:make' .*, deterministic"),
        ("def make(root):\n    return toy_plugin.from_files(root)", "dataset 'custom.py:make' .*, readable"),
    ],
)
def test_check_reports_invalid_model_or_dataset_file(source, expected, cli):
    Path("custom.py").write_text(f"import torch, toy_plugin\n{source}")
    assert re.search(f"FAILED {expected}", cli("plugins check custom.py:make", status=1).stdout)


def test_check_reads_dataset_only_if_it_is_named(cli):
    assert "readable" in cli("plugins check tiny").stdout
    assert run_checks(get_registry().get("dataset", "from-files"), {}, ["toy-plugin"]) == {"imports": None}
