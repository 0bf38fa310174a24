"""The built-in components, the package template and the example packages, through the command line."""

import os
import re
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import rslossbench
from rslossbench.registry.registry import get_registry

from helpers import BUILT_IN_LOSSES

PLUGIN_GUIDE = Path(__file__).parents[3] / "docs/guide/plugins.md"


def test_documented_commands_add_new_plugin_to_leaderboard(cli, tmp_path, monkeypatch):
    """Run the guide's first four commands, on a smaller dataset and with a temporary installation directory."""
    code_block = re.search(r"```\n(.*?)```", PLUGIN_GUIDE.read_text(encoding="utf-8"), re.DOTALL)[1]
    new_args, install_args, run_args, report_args = (line.split("#")[0].split() for line in code_block.splitlines())
    name = new_args[-1]
    cli(*new_args[1:])

    site_directory = tmp_path / "installed"
    install_args.remove("-e")
    offline_args = ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--target", site_directory]
    subprocess.run([sys.executable, "-m", *install_args, *offline_args], check=True)
    monkeypatch.syspath_prepend(site_directory)
    monkeypatch.setenv("PYTHONPATH", str(site_directory), prepend=os.pathsep)
    get_registry.cache_clear()

    cli(*run_args[1:], "--dataset", "tiny")
    cli(*report_args[1:])
    assert rslossbench.report().set_index("loss").miou[name] > 0.9
    assert f"pixel · {name}" in Path("report/index.html").read_text(encoding="utf-8")

    process = subprocess.run([sys.executable, "-m", "pytest"], cwd=name, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout
    assert "2 passed" in process.stdout


@pytest.mark.parametrize("name", [*BUILT_IN_LOSSES, "svm", "elm", "cocnn", "cascaded-attention", "profile-net", "unet"])
def test_built_in_component_satisfies_contract(name, cli, monkeypatch):
    if name == "unet":  # at the default crop, emulated bfloat16 takes many seconds
        monkeypatch.setattr(get_registry().get("model", name).factory, "budget", {"crop": 32}, raising=False)
    assert "passed" in cli("plugins check", name).stdout


def test_example_plugins_run_in_grid_and_appear_in_report(cli):
    if not {"cldice", "random-forest", "tensorboard"} <= entry_points(group="rslossbench").names:
        pytest.skip("needs the packages in plugins/, which `make test` installs")
    cli("run --dataset tiny --model pixel,random-forest --loss ce+0.5*cldice --metric cldice --listener tensorboard")
    table = rslossbench.report(out="report")
    assert set(table.method) == {"pixel · ce+0.5*cldice", "random-forest"}
    assert table.metric_cldice.min() > 0.9
    assert ">cldice</button>" in Path("report/index.html").read_text(encoding="utf-8")
    assert len(list(Path("runs/tensorboard").glob("*/events.*"))) == 2
