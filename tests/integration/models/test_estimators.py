import pytest

from helpers import read_raster
from scene_helpers import write_trento

parametrize_estimators = pytest.mark.parametrize("model_options", ["svm", "elm --set model.hidden=50"])


@parametrize_estimators
def test_estimator_learns_from_full_and_partial_labels_on_multiple_images(model_options, run_json):
    results = run_json(f"--dataset tiny --labels full,shared,disjoint --model {model_options} --set model.pixels=200")
    assert len(results) == 3
    for result in results:
        assert result["metrics"]["miou"] > 0.97
        assert result["config"]["options"]["model"]["pixels"] == 200


@parametrize_estimators
def test_estimator_fuses_modalities_and_predict_reproduces_score(model_options, run_json, cli):
    scene = write_trento(shape=(24, 32))
    hsi, lidar, fused = run_json(f"--dataset trento --model {model_options} --modalities hsi,lidar,hsi+lidar")
    assert max(hsi["metrics"]["oa"], lidar["metrics"]["oa"]) < 0.7 < 0.95 < fused["metrics"]["oa"]
    cli("predict", lidar["path"], "data/trento/Italy_lidar.mat", "-o", "m.tif")
    assert (read_raster("m.tif") + 1 == scene["all"])[scene["train"] == 0].mean() == lidar["metrics"]["oa"]
