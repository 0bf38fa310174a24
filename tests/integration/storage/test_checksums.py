"""Damaged files in a run directory."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from rslossbench.storage.directory import RunDirectory

from damage_helpers import DAMAGE_FUNCTIONS
from helpers import get_run_artifacts, make_separable_scene

OPTIONS = "--dataset tiny --model nearest-mean"
STORED_RUNS = Path(__file__).parents[2] / "storage" / "format-1"


@pytest.mark.parametrize(
    ("name", "damage", "is_retrained"),
    [
        ("weights.safetensors", "zeroed", True),
        ("weights.safetensors", "missing", True),
        ("config.json", "truncated", True),
        ("environment.json", "bit flipped", True),
        ("metrics.json", "bit flipped", False),
        ("metrics.json", "emptied", False),
        ("scenes-test.json", "bit flipped", False),
        ("pictures/val-1.png", "truncated", False),
    ],
)
def test_damaged_run_is_rebuilt_and_loses_no_file(name, damage, is_retrained, cli, run_json):
    [result] = run_json(OPTIONS)
    expected, directory = get_run_artifacts([result]), Path(result["path"])
    fit_seconds = json.loads((directory / "metrics.json").read_text())["seconds"]["fit"]
    (directory / "pictures/test-1-annotated.png").write_text("the user's file")
    DAMAGE_FUNCTIONS[damage](directory / name)
    damaged_content = None if damage == "missing" else (directory / name).read_bytes()

    stderr = cli(f"run {OPTIONS}").stderr
    assert f"{name} is damaged" in stderr
    assert ("trained again" in stderr) == is_retrained == (directory / "damaged/1/config.json").exists()
    [rebuilt] = run_json(OPTIONS)
    assert (rebuilt["status"], get_run_artifacts([rebuilt])) == ("cached", expected)
    assert is_retrained or json.loads((directory / "metrics.json").read_text())["seconds"]["fit"] == fit_seconds
    assert (directory / "pictures/test-1-annotated.png").read_text() == "the user's file"
    assert damaged_content is None or (directory / "damaged/1" / name).read_bytes() == damaged_content
    assert list(Path("runs").iterdir()) == [directory]


def test_predict_rejects_weights_with_damage_of_same_size(cli, run_json):
    directory = Path(run_json(OPTIONS)[0]["path"])
    weights_path = directory / "weights.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-4] + b"1234")
    np.save("image.npy", np.ones((8, 8, 3), np.uint8))
    assert "weights.safetensors is damaged" in cli("predict", directory, "image.npy", "-o", "map.tif", status=1).stderr


def test_valid_edited_json_is_used_with_warning(cli, run_json, caplog):
    directory = Path(run_json(OPTIONS)[0]["path"])
    config = json.loads((directory / "config.json").read_text())
    config["config"]["dataset"] = "private"
    (directory / "config.json").write_text(json.dumps(config | {"note": "edited"}))
    [result] = run_json(OPTIONS)
    assert result["status"] == "cached"
    assert any(warning.startswith("config.json of the run") for warning in result["warnings"])
    np.save("image.npy", make_separable_scene("", np.random.default_rng(0)).images["rgb"])
    cli("predict", directory, "image.npy", "-o", "map.tif")
    assert "config.json was changed" in caplog.text
    DAMAGE_FUNCTIONS["bit flipped"](directory / "scenes-test.json")
    cli("report")
    assert "of the run" in Path("report/leaderboard.md").read_text().partition("scenes-test.json")[2]


@pytest.mark.parametrize(("text", "damaged_text"), [('"seed": 0', '"seed": 1'), ('"mean"', '"mecn"'), ("road", "roae")])
def test_config_with_changed_setting_is_rebuilt(text, damaged_text, run_json):
    path = Path(run_json(OPTIONS)[0]["path"], "config.json")
    expected = path.read_text()
    path.write_text(expected.replace(text, damaged_text))
    assert run_json(OPTIONS)[0]["status"] == "finished"
    assert path.read_text().partition('"checksums"')[0] == expected.partition('"checksums"')[0]


def test_install_files_from_worker_repairs_scores_or_replaces_damaged_run(run_json):
    directory = RunDirectory(Path(run_json(OPTIONS)[0]["path"]))
    files = directory.read_files()
    for name in ("scenes-test.json", "weights.safetensors"):
        DAMAGE_FUNCTIONS["emptied"](directory.path / name)
        directory.install_files(files)
        assert directory.read_files() == files


def test_run_without_checksums_is_checked_structurally():
    directory = RunDirectory(Path(shutil.copytree(STORED_RUNS / "elm", "run")))
    assert directory.is_trained()
    assert directory.find_scoring_damage("test") is None
    for name in ("scenes-test.json", "weights.safetensors"):
        DAMAGE_FUNCTIONS["truncated"](directory.path / name)
    assert "scenes-test.json is damaged" in str(directory.find_scoring_damage("test"))
    assert not directory.is_trained()
