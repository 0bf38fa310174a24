"""Regression tests for stored runs. Never regenerate format-1/: later code must keep reading it.

Commit c75ab34 trained the runs on synthetic data, except release-0.1.0/, which is older. It also wrote expected.npz
(its predictions for image.tif, or for hsi.tif and lidar.tif) and leaderboard.csv (its report on all the runs).
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio

import rslossbench
from rslossbench.storage.record import RunRecord

FIXTURE_DIRECTORY = Path(__file__).parent / "format-1"
NETWORK_RUNS = [
    "cascaded-attention",
    "light-unet",
    "linknet",
    "per-class",
    "profile-net",
    "release-0.1.0",
    "unet",
    "unet-unpadded",
]
CLASSIFIER_RUNS = ["elm", "elm-seed1", "nearest-label", "svm", "svm-seed1"]
FLOAT32_TOLERANCE = 1e-4
# release-0.1.0 has precision="auto", which selects bfloat16 on a CPU that supports it.
BFLOAT16_TOLERANCE = 1e-2
# The classifiers write no probabilities, so their near-ties cannot be identified.
MAX_CHANGED_PIXEL_COUNT = 2


def read_raster(path):
    with rasterio.open(path) as raster:
        return raster.read()


def load_expected_array(run_name, kind):
    with np.load(FIXTURE_DIRECTORY / "expected.npz") as arrays:
        return arrays[f"{run_name}.{kind}"]


def predict_map(run_name, output_directory, probabilities=None, **options):
    run_directory = FIXTURE_DIRECTORY / run_name
    modalities = json.loads((run_directory / "config.json").read_text())["config"]["modalities"]
    images = FIXTURE_DIRECTORY / "image.tif"
    if len(modalities) > 1:
        images = {modality: FIXTURE_DIRECTORY / f"{modality}.tif" for modality in modalities}
    map_path = output_directory / "map.tif"
    rslossbench.predict(
        run_directory, images, map_path, probabilities=probabilities, device="cpu", progress=False, **options
    )
    return read_raster(map_path)[0]


@pytest.mark.parametrize("run_name", NETWORK_RUNS)
def test_predict_stored_network_matches_recorded_map_and_probabilities(run_name, tmp_path):
    tolerance = BFLOAT16_TOLERANCE if run_name == "release-0.1.0" else FLOAT32_TOLERANCE
    expected_probabilities = load_expected_array(run_name, "probabilities")

    class_map = predict_map(run_name, tmp_path, probabilities=tmp_path / "probabilities.tif")

    probabilities = read_raster(tmp_path / "probabilities.tif")
    np.testing.assert_allclose(probabilities, expected_probabilities, rtol=0, atol=tolerance, strict=True)
    second_highest, highest = np.sort(expected_probabilities, axis=0)[-2:]
    is_near_tie = highest - second_highest <= 2 * tolerance  # False for nodata pixels, which are NaN
    assert is_near_tie.mean() < 0.5
    expected_map = load_expected_array(run_name, "map")
    np.testing.assert_array_equal(class_map[~is_near_tie], expected_map[~is_near_tie], strict=True)


def test_predict_release_0_1_0_run_matches_literal_probabilities(cli):
    """These values were recorded before commit c75ab34, so they are independent of expected.npz."""
    np.save("image.npy", (np.arange(48).reshape(4, 4, 3) * 5).astype(np.uint8))

    cli("predict", FIXTURE_DIRECTORY / "release-0.1.0", "image.npy", "-o", "map.tif", "--probabilities", "p.tif")

    probabilities = read_raster("p.tif")
    assert probabilities[:, 0, 0] == pytest.approx([0.284, 0.322, 0.394], abs=0.005)
    assert probabilities[:, 3, 0] == pytest.approx([0.253, 0.343, 0.404], abs=0.01)


@pytest.mark.parametrize("run_name", CLASSIFIER_RUNS)
def test_predict_stored_classifier_matches_recorded_map(run_name, tmp_path):
    expected_map = load_expected_array(run_name, "map")

    class_map = predict_map(run_name, tmp_path)

    assert class_map.shape == expected_map.shape
    assert np.count_nonzero(class_map != expected_map) <= MAX_CHANGED_PIXEL_COUNT


def test_report_stored_runs_matches_recorded_leaderboard(tmp_path):
    expected = pd.read_csv(FIXTURE_DIRECTORY / "leaderboard.csv")

    rslossbench.report([FIXTURE_DIRECTORY / name for name in sorted(NETWORK_RUNS + CLASSIFIER_RUNS)], tmp_path)

    actual = pd.read_csv(tmp_path / "leaderboard.csv")
    # An option that was added later has a column, and a flag in the command.
    assert [column for column in actual.columns if column in expected.columns] == list(expected.columns)
    for actual_command, expected_command in zip(actual.command, expected.command, strict=True):
        assert set(expected_command.split(" --")) <= set(actual_command.split(" --"))
    # These runs did not measure the distance to other images, so their recorded 0 is unknown.
    expected.loc[expected.dataset != expected.dataset[0], "within_reach"] = np.nan
    expected["rank"] = expected["rank"].astype(float)
    # The confusion matrices of these two runs show a map without background.
    expected.loc[expected.model == "unet-unpadded", ["rank", "standing"]] = np.nan, "collapsed"
    compared_columns = expected.columns.drop(["board", "reason", "command"])  # the first two may be reworded
    pd.testing.assert_frame_equal(actual[compared_columns], expected[compared_columns], rtol=1e-6)


@pytest.mark.parametrize("run_name", NETWORK_RUNS + CLASSIFIER_RUNS)
def test_stored_run_without_f1_derives_it_from_scene_counts(run_name):
    scores = RunRecord(FIXTURE_DIRECTORY / run_name).get_scores("test")
    assert scores.f1 == pytest.approx({name: iou and 2 * iou / (1 + iou) for name, iou in scores.iou.items()})
    if run_name != "per-class" and scores.exact_share == 1:
        confusion = np.array(scores.confusion)[:, :-1]
        expected = confusion.diagonal() / confusion.sum(axis=0).clip(1)
        assert [value or 0 for value in scores.precision.values()] == pytest.approx(expected)
        assert scores.recall == pytest.approx(scores.accuracy)


@pytest.mark.parametrize("run_name", ["release-0.1.0", "svm"])
def test_predict_stored_run_with_guided_smoothing_filters_its_probabilities(run_name, tmp_path):
    plain_map = predict_map(run_name, tmp_path)
    smoothed_map = predict_map(run_name, tmp_path, tmp_path / "p.tif", smoothing="guided:3")
    is_valid, probabilities = plain_map != 255, read_raster(tmp_path / "p.tif")
    assert np.array_equal(smoothed_map != 255, is_valid)
    assert np.array_equal(probabilities.argmax(axis=0)[is_valid], smoothed_map[is_valid])
    assert 0.5 < (smoothed_map == plain_map)[is_valid].mean() < 1
