import csv
import json
from pathlib import Path

import numpy as np
import pytest

import rslossbench
from rslossbench.methods.network import NetworkMethod
from rslossbench.methods.smoothing_filters import apply_gaussian_filter, apply_guided_filter

from dataset_helpers import write_houston_tables
from helpers import (
    FAST_RUN_OPTIONS,
    FULL_LABELS,
    get_run_artifacts,
    make_georeference,
    parametrize_devices,
    read_losses,
    read_raster,
    write_dataset_file,
    write_raster,
)

SHAPE = (140, 44)  # two strips of the filter


def write_noisy_dataset():
    """Write large fields whose pixels are too noisy to classify alone, with a nodata corner in each image."""
    sources = []
    for index, split in enumerate(["train", "val", "test"]):
        mask = np.broadcast_to(np.arange(SHAPE[0], dtype=np.uint8)[:, None] // 24 % 3, SHAPE)
        image = (np.eye(3)[mask] + np.random.default_rng(index).normal(3, 0.6, (*SHAPE, 3))).astype(np.float32)
        image[:9, :9] = np.nan
        write_raster(f"{split}.tif", image, **make_georeference(1000 * index))
        write_raster(f"{split}-mask.png", mask.copy())
        sources.append(
            {
                "name": split,
                "split": split,
                "images": f"{split}.tif",
                "masks": f"{split}-mask.png",
                "labels": FULL_LABELS,
            }
        )
    return write_dataset_file(*sources)


@parametrize_devices
@pytest.mark.parametrize(
    "options", [FAST_RUN_OPTIONS, f"{FAST_RUN_OPTIONS} --networks per-class", "--model nearest-mean"]
)
def test_run_with_smoothing_scores_map_that_predict_writes(cli, run_json, options, device):
    options += f" --device {device} --dataset {write_noisy_dataset()}"
    plain, smoothed = run_json(f"{options} --smoothing none,Gaussian:03")
    assert smoothed["config"]["smoothing"] == "gaussian:3"
    assert smoothed["proximity"]["reach"] == plain["proximity"]["reach"] + 3
    assert plain["metrics"]["oa"] < 0.85 < 0.9 < smoothed["metrics"]["oa"]
    for result, other in ((plain, smoothed), (smoothed, plain)):
        cli("predict -o own.tif --overwrite", result["path"], "test.tif")
        cli("predict -o override.tif --overwrite --smoothing", result["config"]["smoothing"], other["path"], "test.tif")
        class_map = read_raster("own.tif")
        assert np.array_equal(read_raster("override.tif"), class_map)
        is_correct = class_map == read_raster("test-mask.png")
        assert is_correct[class_map != 255].mean() == pytest.approx(result["metrics"]["oa"])
        assert (class_map == 255).sum() == 81


@pytest.mark.parametrize("smoothing", ["gaussian:5", "guided:5"])
def test_predict_of_averaged_runs_on_mosaic_with_tta_matches_filter_of_entire_scene(run_json, smoothing):
    results = run_json(f"{FAST_RUN_OPTIONS} --seed 0,1 --dataset", write_noisy_dataset())
    image = read_raster("test.tif").transpose(1, 2, 0)
    write_raster("tiles/top.tif", image[:70], **make_georeference())
    write_raster("tiles/bottom.tif", image[70:], **make_georeference(top=70))
    paths, expected = [result["path"] for result in results], []
    [statistics] = json.loads(Path(paths[0], "config.json").read_text())["inputs"]["value_ranges"].popitem()[1]
    guide = ((image - statistics["mean"]) / statistics["std"]).transpose(2, 0, 1).astype(np.float32)
    for path in paths:
        rslossbench.predict(path, "test.tif", "map.tif", probabilities="p.tif", tta=True, overwrite=True)
        arguments = read_raster("p.tif"), ~np.isnan(image[..., 0]), 5
        scores = apply_guided_filter(*arguments, guide) if "guided" in smoothing else apply_gaussian_filter(*arguments)
        expected.append(scores / np.where(arguments[1], scores.sum(axis=0), np.nan))
    rslossbench.predict(paths, "tiles", "mosaic.tif", probabilities="mosaic-p.tif", tta=True, smoothing=smoothing)
    np.testing.assert_allclose(read_raster("mosaic-p.tif"), np.mean(expected, axis=0), atol=1e-4)


def test_runs_that_differ_in_smoothing_train_once_and_match_separate_training(run_json, monkeypatch):
    options = f"{FAST_RUN_OPTIONS} --dataset {write_noisy_dataset()} --smoothing"
    [expected] = run_json(f"{options} guided:2 --out separate")
    run_json(f"{options} gaussian:1")
    monkeypatch.delattr(NetworkMethod, "fit")
    actual, _ = run_json(f"{options} guided:2,none")
    assert actual | {"path": None, "seconds": None} == expected | {"path": None, "seconds": None}
    assert get_run_artifacts([actual]) == get_run_artifacts([expected])
    assert read_losses(actual) == read_losses(expected)
    assert run_json(f"{options} guided:2")[0]["status"] == "cached"
    assert run_json(f"{options} guided:2 --seed 1", status=1)[0]["status"] == "failed"


def test_report_has_row_for_each_filter_with_radius_selected_on_validation(cli):
    output = cli(
        "run --model nearest-mean --smoothing none,gaussian:3,gaussian:64 --dataset", write_noisy_dataset()
    ).stdout
    assert "OA     AA" in output
    cli("report runs --out report")
    rows = list(csv.DictReader(Path("report/leaderboard.csv").read_text().splitlines()))
    assert [row["method"] for row in rows] == ["nearest-mean · gaussian:3", "nearest-mean"]
    assert "--smoothing gaussian:3" in Path("report/index.html").read_text()


def test_suite_with_smoothing_sweep_tests_only_validation_winner(cli):
    method = '[[method]]\nname = "mean"\nmodel = "nearest-mean"\nsmoothing = ["none", "gaussian:3"]'
    Path("suite.toml").write_text(f'dataset = "{write_noisy_dataset()}"\nseed = 0\n{method}')
    assert "gaussian:3" in cli("bench suite.toml").stdout
    [path] = Path("runs").glob("*/scenes-test.json")
    assert "gaussian-3" in path.parent.name


def test_run_and_predict_warn_when_smoothing_removes_class(cli, run_json):
    mask = np.zeros((64, 40), np.uint8)
    mask[:, :15], mask[:, 30] = 1, 2
    sources = []
    for index, split in enumerate(["train", "test"]):
        image = np.eye(3)[mask] * 200 + np.random.default_rng(index).integers(9, size=(64, 40, 3))
        write_raster(f"{split}.tif", image.astype(np.uint8), **make_georeference(1000 * index))
        write_raster(f"{split}.png", mask)
        sources.append(
            {"name": split, "split": split, "images": f"{split}.tif", "masks": f"{split}.png", "labels": FULL_LABELS}
        )
    gaussian, guided = run_json(
        "--model nearest-mean --smoothing gaussian:4,guided:4 --dataset", write_dataset_file(*sources)
    )
    assert any("nearest-mean predicts as 'road'." in warning for warning in gaussian["warnings"])
    assert not any("smoothing" in warning for warning in guided["warnings"])
    assert (gaussian["metrics"]["iou"]["road"], guided["metrics"]["iou"]["road"]) == (0, 1)
    assert "nearest-mean predicts as 'road'." in cli("predict -o map.tif", gaussian["path"], "test.tif").stderr


@pytest.mark.parametrize("value", ["guided", "guided:0", "gaussian:65", "gaussian:1.5", "median:3", "none:2"])
def test_run_with_invalid_smoothing_names_syntax(cli, value):
    assert f"from 1 to 64, such as guided:4, not {value!r}" in cli("run --smoothing", value, status=1).stderr


def test_run_with_smoothing_on_isolated_pixels_is_skipped(run_json):
    write_houston_tables("data/houston2013-pixels")
    plain, smoothed = run_json("--dataset houston2013-pixels --model elm --smoothing none,gaussian:1")
    assert (plain["status"], smoothed["status"]) == ("finished", "skipped")
    assert "without their surroundings" in smoothed["reason"]
