"""A finished run is reused unless its result can have changed."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import rasterio
from PIL import Image

import rslossbench

from helpers import (
    make_separable_scene,
    read_losses,
    run_cli_process,
    write_dataset_file,
    write_distribution,
    write_separable_source,
)

ELM_OPTIONS = "--model elm --set model.pixels=100 --set model.hidden=20"


def test_run_is_cached_under_equivalent_option_spellings(run_json):
    [first] = run_json("--dataset tiny --loss ca")
    [second] = run_json("--dataset TINY --loss CA --model pixel --steps 40 --lr 1e-1 --set loss.weight=1 --encoder x")
    assert (first.pop("status"), second.pop("status")) == ("finished", "cached")
    assert first == second


def test_run_id_differs_for_each_changed_option(run_json):
    changes = ["", "--seed 1", "--steps 3", "--lr 0.2", "--crop 8", "--batch-size 3", "--labels shared"]
    changes += ["--precision float32", "--set loss.weight=2", "--set model.hidden=4", "--set dataset.seed=1"]
    ids = {run_json(f"--dataset tiny --loss ca --score val {change}")[0]["id"] for change in changes}
    assert len(ids) == len(changes)


def test_run_id_follows_data_content_but_not_its_location(run_json, tmp_path):
    def write_split(split, seed):
        scene = make_separable_scene(split, np.random.default_rng(seed))
        Image.fromarray(scene.images["rgb"]).save(root / f"{split}.png")
        Image.fromarray(scene.mask).save(root / f"{split}-mask.png")

    (root := tmp_path / "data" / "from-files").mkdir(parents=True)
    write_split("train", 0)
    write_split("test", 1)
    [first] = run_json("--dataset from-files")
    root = root.parent.rename(tmp_path / "moved") / "from-files"
    assert run_json("--dataset from-files --data-dir moved")[0]["status"] == "cached"
    write_split("test", 2)
    assert run_json("--dataset from-files --data-dir moved")[0]["id"] != first["id"]


def test_run_is_cached_after_renaming_dataset_file_and_adding_overviews(run_json):
    path = write_dataset_file(write_separable_source("a", range(5)))
    [first] = run_json(f"--dataset {path} {ELM_OPTIONS}")
    Path(path).rename("town.toml")
    with rasterio.open("a/img/0.tif", "r+") as file:
        file.build_overviews([2, 4])
    cached, added = run_json(f"--dataset town.toml {ELM_OPTIONS} --seed 0,1")
    assert (cached["status"], cached["path"], cached["config"]["dataset"]) == ("cached", first["path"], "town.toml")
    assert added["status"] == "finished"
    assert rslossbench.report().seeds.tolist() == [2]


def test_seeds_share_a_row_after_moving_loss_file(run_json):
    Path("a.py").write_text("from torch.nn.functional import cross_entropy as loss")
    run_json("--dataset tiny --steps 1 --loss a.py:loss")
    Path("a.py").rename("b.py")
    results = run_json("--dataset tiny --steps 1 --loss b.py:loss --seed 0,1")
    assert [result["status"] for result in results] == ["cached", "finished"]
    assert rslossbench.report().seeds.tolist() == [2]


def test_run_survives_upgrade_until_result_version_is_raised(run_json, tmp_path):
    def run_upgraded_package():
        command = [sys.executable, "-m", "rslossbench", "run", "--json", *options.split()]  # imports from tmp_path
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["status"]

    options = f"--dataset {write_dataset_file(write_separable_source('a', range(5)))} {ELM_OPTIONS}"
    run_json(options)
    package = shutil.copytree(Path(rslossbench.__file__).parent, tmp_path / "rslossbench")
    (tmp_path / "site/toy_plugin-1.0.dist-info/entry_points.txt").unlink()  # which would import torch
    with (package / "models/estimators/elm.py").open("a") as file:
        file.write("# a comment\nUNUSED = 1\n")
    assert run_upgraded_package() == "cached"
    with (package / "registry/result_versions.py").open("a") as file:
        file.write("COMPONENT_VERSIONS['model']['elm'] += 1\n")
    assert run_upgraded_package() == "finished"


def test_failed_record_is_removed_when_run_finishes_under_another_filename(run_json):
    Path("a.py").write_text("def loss(logits, labels): return logits.mean() * len(open('required').name)")
    run_json("--dataset tiny --steps 1 --loss a.py:loss", status=1)
    Path("required").touch()
    Path("a.py").rename("b.py")
    run_json("--dataset tiny --steps 1 --loss b.py:loss")
    assert rslossbench.report().status.tolist() == ["finished"]


def test_worker_imports_each_loss_with_its_own_sibling_module():
    for name, factor in (("a", 1), ("b", 100)):
        Path(name).mkdir()
        Path(name, "factor.py").write_text(f"FACTOR = {factor}")
        Path(name, "loss.py").write_text("from factor import FACTOR\ndef loss(x, y): return 0 * x.mean() + FACTOR")
    process = run_cli_process("run", "--json", "--dataset=tiny", "--steps=1", "--loss=a/loss.py:loss,b/loss.py:loss")
    assert [read_losses(result) for result in json.loads(process.stdout)] == [[1], [100]]


def test_bench_reads_sweep_whose_weights_file_changes_during_training(cli, tmp_path, monkeypatch):
    model = (
        "def model(bands, classes, weights):\n  open(weights, 'a').write('x')\n  return nn.Conv2d(bands, classes, 1)"
    )
    hook = "@rslossbench.hookimpl\ndef register_models(register): register('editing', model)"
    write_distribution(
        tmp_path / "site", "editing", "editing", f"import rslossbench\nfrom torch import nn\n{model}\n{hook}"
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    Path("w.pth").touch()
    Path("s.toml").write_text('seed = 0\nmethod = { model = "editing", weights = "w.pth", lr = [0.1, 0.2] }')
    [table] = json.loads(cli("bench s.toml --dataset tiny --steps 1 --json").stdout)["tables"]
    assert [len(row["runs"]) for row in table["rows"]] == [1]
