"""Training and prediction of the networks that classify the center of a patch."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import rslossbench
from rslossbench.data.scenes import Imagery
from rslossbench.inference.loading import load_method
from rslossbench.storage.record import RunRecord

from helpers import BUILT_IN_LOSSES, read_raster
from scene_helpers import write_mat, write_trento

MODELS = ["cocnn", "cascaded-attention", "profile-net", "texture-net"]
BAND_COUNT = 48  # more than `components` of cocnn (20) and profile-net (40), so that the projection reduces


def read_weights(result):
    return load_file(Path(result["path"], "weights.safetensors"))


@pytest.mark.parametrize("model", MODELS)
def test_patch_network_fuses_modalities_and_predict_reproduces_score(model, run_json, cli):
    scene = write_trento(bands=BAND_COUNT)
    [result] = run_json(f"--dataset trento --model {model} --steps 60 --batch-size 32 --modalities hsi+lidar")
    assert result["metrics"]["oa"] > 0.85
    cli("predict", result["path"], "hsi=data/trento/Italy_hsi.mat", "lidar=data/trento/Italy_lidar.mat", "-o", "m.tif")
    is_correct = read_raster("m.tif") + 1 == scene["all"]
    assert is_correct[scene["train"] == 0].mean() == pytest.approx(result["metrics"]["oa"], abs=0.002)


@pytest.mark.parametrize("modalities", ["hsi", "lidar", "hsi+lidar"])
@pytest.mark.parametrize("model_options", [*MODELS, "cascaded-attention --crop 13", "profile-net --crop 1"])
def test_scene_prediction_matches_patch_by_patch_prediction(model_options, modalities, run_json, monkeypatch):
    monkeypatch.setattr("rslossbench.methods.network._SCANNED_TILE", 8)
    scene = write_trento(shape=(17, 24), bands=12)
    training_options = "--steps 5 --batch-size 8 --precision float32"
    [result] = run_json(f"--dataset trento --modalities {modalities} {training_options} --model {model_options}")
    run = RunRecord.open(Path(result["path"]))
    method, crop = load_method(run, "cpu").method, run.metadata.config.crop
    rasters = {name: np.atleast_3d(scene[name])[:9, :21] for name in run.metadata.bands}
    imagery = Imagery(rasters, [np.arange(9 * 21).reshape(9, 21) != 30])

    scores = np.concatenate([chunk.scores for chunk in method.predict_chunks([(imagery, lambda *_: True)])], axis=1)
    patches = [
        imagery.read_window(row - crop // 2, column - crop // 2, crop, crop) for row, column in np.ndindex(9, 21)
    ]
    with torch.no_grad():
        expected = method.network(torch.from_numpy(np.stack(patches))).flatten(1).softmax(dim=1).T.reshape(6, 9, 21)
    np.testing.assert_allclose(scores / scores.sum(axis=0), expected, atol=1e-4)
    assert expected.std(dim=(1, 2)).max() > 1e-3
    assert result["proximity"]["reach"] == crop // 2


@pytest.mark.parametrize("model", MODELS)
def test_patch_network_trains_with_every_loss(model):
    write_trento(shape=(17, 24), bands=4)
    table = rslossbench.run(dataset="trento", model=model, loss=BUILT_IN_LOSSES, steps=2, batch_size=8, progress=False)
    assert set(table.status) == {"finished"}
    assert len({Path(path, "weights.safetensors").read_bytes() for path in table.path}) > len(BUILT_IN_LOSSES) / 2


@pytest.mark.parametrize("model", MODELS)
def test_patch_network_learns_from_partial_labels_on_multiple_images(model, run_json):
    options = "--dataset tiny --set dataset.rows=24 --set dataset.columns=24 --labels disjoint"
    [result] = run_json(f"{options} --model {model} --steps 60 --batch-size 32")
    assert result["config"]["loss"] == "infill"
    assert min(result["metrics"]["iou"][name] for name in ("building", "road")) > 0.4


@pytest.mark.parametrize("model", ["cocnn", "profile-net", "texture-net"])
def test_standardization_and_projection_depend_only_on_training_pixels(model, run_json):
    scene = write_trento(shape=(17, 24), bands=BAND_COUNT)

    def fit_transforms():
        weights = read_weights(run_json(f"--dataset trento --model {model} --steps 1")[0])
        return np.concatenate([weights[name].ravel() for name in ("mean", "std", "network.projection.axes")])

    expected = fit_transforms()
    flipped = scene["hsi"][::-1]
    write_mat("data/trento/Italy_hsi.mat", "data", np.where(scene["train"][..., None], scene["hsi"], flipped))
    assert np.array_equal(fit_transforms(), expected)
    write_mat("data/trento/Italy_hsi.mat", "data", flipped)
    assert not np.array_equal(fit_transforms(), expected)


def test_cascaded_attention_trains_branches_separately_and_then_jointly(run_json):
    write_trento(shape=(17, 24), bands=4)
    [result] = run_json("--dataset trento --model cascaded-attention --steps 2 --lr 0.001 --schedule constant")
    curve = csv.DictReader(Path(result["path"], "curves.csv").read_text().splitlines())
    assert [(row["stage"], float(row["lr"])) for row in curve] == [("hsi", 1e-4), ("lidar", 1e-3), ("fusion", 1e-3)]


def test_cocnn_trains_auxiliary_heads(run_json):
    write_trento(shape=(17, 24), bands=4)
    results = run_json("--dataset trento --model cocnn --steps 3 --lr 1e-12,0.01 --weight-decay 0")
    initial, trained = (read_weights(result)["network.side_heads.1.weight"] for result in results)
    assert abs(trained - initial).max() > 1e-3
