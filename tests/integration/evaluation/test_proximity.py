import numpy as np
import pytest
from scipy.spatial.distance import cdist

from helpers import read_raster
from scene_helpers import write_trento


def test_run_on_single_scene_reports_fraction_within_reach_and_accuracy_by_distance(run_json, cli):
    scene = write_trento()
    options = "--dataset trento --modalities lidar --model svm,nearest-label --set model.neighbourhood=1,5"
    options += " --set model.c=1 --set model.gamma=1"  # skips the SVM's grid search
    results = run_json(options)
    is_test = scene["train"] == 0
    distances = cdist(np.argwhere(is_test), np.argwhere(~is_test), "chebyshev").min(axis=1)
    assert [result["proximity"]["reach"] for result in results] == [0, 2, None]
    fractions = [result["proximity"]["within_reach"] for result in results]
    assert fractions == pytest.approx([0, (distances <= 2).mean(), 1])

    nearest_label_result = results[-1]
    cli("predict", nearest_label_result["path"], "data/trento/Italy_lidar.mat", "-o", "map.tif")
    is_correct = (read_raster("map.tif") + 1 == scene["all"])[is_test]
    for distance_bin in nearest_label_result["proximity"]["by_distance"]:
        is_in_bin = (distances >= distance_bin["from"]) & (distances <= (distance_bin["to"] or np.inf))
        assert distance_bin["pixels"] == is_in_bin.sum()
        assert distance_bin["oa"] == (pytest.approx(is_correct[is_in_bin].mean()) if is_in_bin.any() else None)
    stdout = cli(f"run {options}").stdout
    assert "split standard" in stdout
    assert f"{fractions[1]:.3f}" in stdout


def test_run_on_images_without_positions_reports_distance_as_unknown(run_json, cli):
    [result] = run_json("--dataset tiny --steps 5")
    proximity = result["proximity"]
    assert (proximity["reach"], proximity["within_reach"]) == (15, None)
    assert proximity["unknown"] == {"pixels": 4 * 40 * 48, "oa": result["metrics"]["oa"]}
    assert not any(distance_bin["pixels"] for distance_bin in proximity["by_distance"])
    output = " ".join(cli("run --dataset tiny --steps 5").stdout.split())
    assert "unknown for 100% of the test pixels" in output
    assert "No test pixel" not in output
