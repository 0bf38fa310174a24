import json
import sys

import pytest

import rslossbench
from rslossbench.registry.registry import get_registry

from helpers import run_cli_process, write_distribution

LOSS_TEMPLATE = """
from __future__ import annotations
from typing import TYPE_CHECKING
import torch, rslossbench
if TYPE_CHECKING:
    from somewhere import Unimportable

class Scaled(torch.nn.Module):
    "Cross-entropy, [bold]scaled[/bold]."
    def __init__(self, scale: float = 1.0, extra: Unimportable = None):
        super().__init__()
    def forward(self, logits, target):
        return {factor} * torch.nn.functional.cross_entropy(logits, target.labels)

@rslossbench.hookimpl
def register_losses(register):
    register("{name}", Scaled)
"""


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    def install_plugin(name, source):
        monkeypatch.delitem(sys.modules, name, raising=False)
        write_distribution(tmp_path / "site", name, name, source)
        monkeypatch.syspath_prepend(tmp_path / "site")
        get_registry.cache_clear()

    return install_plugin


def test_plugin_loss_is_listed_and_validates_options(install_plugin, cli):
    install_plugin("scaling", LOSS_TEMPLATE.format(name="scaled", factor=1))
    assert "Cross-entropy, [bold]scaled[/bold]. [scaling]" in cli("list losses").stdout
    assert "scaling 1.0\n  losses: scaled" in cli("plugins").stdout
    assert "cannot be 'big'" in cli("run --dataset tiny --loss scaled --set loss.scale=big", status=1).stderr


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import missing_library", "ModuleNotFoundError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("import rslossbench\n@rslossbench.hookimpl\ndef register_losses(register): 1 / 0", "ZeroDivisionError"),
        ("import rslossbench\n@rslossbench.hookimpl\ndef register_loss(register): pass", "unknown hook"),
        (LOSS_TEMPLATE.format(name="CA", factor=1), "already taken by rslossbench"),
        (LOSS_TEMPLATE.format(name="a,b", factor=1), "only letters"),
    ],
)
def test_broken_plugin_is_reported_and_others_load(install_plugin, cli, source, message):
    install_plugin("broken", source)
    assert message in cli("plugins").stdout.partition("broken 1.0")[2]
    assert "broken" in cli("list").stderr
    assert type(rslossbench.get_loss("ca")).__name__ == "ClassAsymmetric"


@pytest.mark.slow
def test_edited_plugin_gets_new_run_id(install_plugin):
    def run_plugin(factor):
        install_plugin("scaling", LOSS_TEMPLATE.format(name="scaled", factor=factor))
        process = run_cli_process("run", "--dataset", "tiny", "--loss", "scaled", "--steps", "2", "--json")
        return json.loads(process.stdout)[0]

    first, edited = run_plugin(1), run_plugin(100)
    assert (first["status"], edited["status"]) == ("finished", "finished")
    assert first["id"] != edited["id"]


def test_unknown_name_error_suggests_closest():
    with pytest.raises(rslossbench.UserError, match=r"Unknown loss 'margnal'\. Did you mean 'marginal'\?"):
        rslossbench.get_loss("margnal")
    with pytest.raises(rslossbench.UserError, match="Did you mean 'weight'"):
        rslossbench.get_loss("ca", wieght=2)
