import json
from pathlib import Path

import numpy as np
import pytest

import rslossbench

from augmentation_helpers import FULL_CHAIN
from helpers import read_losses, read_raster, write_distribution, write_raster

OPTIONS = "--dataset tiny --labels disjoint --loss ca --steps 2 --score val --device cpu"
NOISE_SOURCE = """
import torch

def add_noise(images, target, band_std, sigma=0.5):
    return images + sigma * band_std * torch.randn_like(images), target
"""
EXECUTOR_SOURCE = """
import contextlib, os, pickle, types
import rslossbench

def map_cells(function, cells):
    [cell] = pickle.loads(pickle.dumps(list(cells)))
    os.chdir("site")
    yield function(cell)

@rslossbench.hookimpl
def register_executors(register):
    register("moving", lambda: contextlib.nullcontext(types.SimpleNamespace(map=map_cells)))
"""
PLUGIN_HOOK = """
import rslossbench

@rslossbench.hookimpl
def register_augmentations(register):
    register("noise", add_noise, summary="Gaussian noise")
"""


def test_worker_in_another_directory_finds_augmentation_file(tmp_path, run_json):
    write_distribution(tmp_path / "site", "moving-executor", "moving_executor", EXECUTOR_SOURCE)
    Path("a.py").write_text(NOISE_SOURCE)
    [result] = run_json(f"{OPTIONS} --augment a.py:add_noise --executor moving")
    assert result["status"] == "finished"


def test_run_crosses_augmentations_and_their_options(run_json):
    Path("a.py").write_text(NOISE_SOURCE)
    augment = "none,flips,flips+scale,scale+flips,a.py:add_noise"
    results = run_json(f"{OPTIONS} --augment {augment} --set augment.scale.minimum=0.5,0.65 --set augment.sigma=1")
    assert [(result["config"]["augment"], result["config"]["options"].get("augment")) for result in results] == [
        ("none", None),
        ("flips", None),
        ("flips+scale", {"scale.minimum": 0.5, "scale.maximum": 1.55}),
        ("flips+scale", {"scale.minimum": 0.65, "scale.maximum": 1.55}),
        ("a.py:add_noise", {"sigma": 1}),
    ]
    assert len({result["id"] for result in results}) == len({read_losses(result)[0] for result in results}) == 5


def test_run_id_follows_code_and_stored_run_needs_no_file(run_json, cli):
    def get_id(path, source):
        Path(path).write_text(source)
        [result] = run_json(f"{OPTIONS} --augment color+{path}:add_noise --set augment.sigma=1")
        Path(path).unlink()
        return result["id"]

    first_id = get_id("a.py", NOISE_SOURCE)
    assert get_id("b.py", f"# a comment{NOISE_SOURCE}") == first_id
    assert get_id("a.py", NOISE_SOURCE.replace("+", "-")) != first_id
    write_raster("image.tif", np.random.default_rng(0).integers(255, size=(20, 24, 3), dtype=np.uint8))
    cli("predict", next(Path("runs").glob(f"*{first_id}*")), "image.tif", "-o", "map.tif")
    assert read_raster("map.tif").size == 20 * 24


def test_registered_augmentation_is_listed_and_runs_from_python(tmp_path, cli):
    write_distribution(tmp_path / "site", "noise-plugin", "noise_plugin", NOISE_SOURCE + PLUGIN_HOOK)
    assert "Gaussian noise [noise-plugin]" in cli("list augmentations").stdout
    assert "augment.sigma" in cli("list augmentations noise").stdout
    table = rslossbench.run(dataset="tiny", steps=1, augment="noise+flips", set={"augment.sigma": [1, 2]}, score="val")
    assert table["augment"].tolist() == ["flips+noise"] * 2
    assert table["augment.noise.sigma"].tolist() == [1, 2]


def test_suite_resolves_augmentation_file_relative_to_itself(cli):
    Path("suite").mkdir()
    Path("suite/a.py").write_text(NOISE_SOURCE)
    suite = 'dataset = "tiny"\nsteps = 1\nseed = 0\n[[method]]\naugment = "flips+a.py:add_noise"\n'
    Path("suite/s.toml").write_text(suite)
    cli("bench suite/s.toml --score val")
    [config_path] = Path("runs").glob("*/config.json")
    assert json.loads(config_path.read_text())["config"]["augment"] == "flips+suite/a.py:add_noise"


@pytest.mark.parametrize("options", [f"--model cocnn --augment {FULL_CHAIN}", "--model pixel --crop 1 --augment color"])
def test_patch_network_trains_with_augmentations(options, run_json):
    [result] = run_json(f"--dataset fields --steps 1 --batch-size 4 {options}")
    assert np.isfinite(read_losses(result)).all()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--model pixel --crop 1 --augment scale", "needs a --crop above 1"),
        ("--model profile-net --augment color", "trains on precomputed features"),
    ],
)
def test_inapplicable_augmentation_is_skipped_with_reason(options, reason, cli):
    assert reason in cli(f"run --dataset fields {options}", status=1).stderr
