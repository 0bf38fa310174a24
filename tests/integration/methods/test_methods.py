"""Each type of method and dataset, from the command line to the score."""

import pytest
import torch
from safetensors.torch import load_file

import rslossbench

import toy_plugin


@pytest.mark.parametrize("options", ["pixel", "unpadded", "patch --crop 3 --batch-size 64", "nearest-mean"])
def test_method_converges_and_scores_each_pixel_once(options, run_json):
    [result] = run_json(f"--dataset tiny --steps 80 --set dataset.rows=37 --set dataset.columns=21 --model {options}")
    assert result["metrics"]["miou"] > 0.97
    assert result["metrics"]["pixels"] == 4 * 37 * 21


def test_network_predicts_scene_smaller_than_crop(run_json):
    [result] = run_json("--dataset tiny --crop 48 --set dataset.rows=21 --set dataset.columns=37")
    assert (result["metrics"]["pixels"], result["metrics"]["miou"]) == (4 * 21 * 37, 1)


@pytest.mark.parametrize("model", ["pixel", "nearest-mean"])
def test_method_with_sparse_labels_uses_both_modalities(model, run_json):
    hsi, lidar, both = run_json(f"--dataset fields --model {model} --modalities hsi,lidar,lidar+hsi,hsi+lidar")
    assert both["config"]["modalities"] == ["hsi", "lidar"]
    assert both["metrics"]["oa"] > 0.97
    assert max(hsi["metrics"]["oa"], lidar["metrics"]["oa"]) < 0.75
    assert both["val_metrics"] is None


def test_network_with_downsampled_output_is_rejected(cli):
    assert "by downsampling" in cli("run --dataset tiny --model strided", status=1).stderr


def test_marginal_outperforms_ce_on_partial_labels(run_json):
    results = run_json("--dataset tiny --labels shared,disjoint --loss ce,marginal --steps 80 --crop 32")
    for ce, marginal in (results[:2], results[2:]):
        assert ce["metrics"]["miou"] < 0.9 < marginal["metrics"]["miou"]


def test_fit_with_same_seed_gives_same_weights(run_json):
    options = "--dataset tiny --model unet --encoder test_resnet --crop 32 --steps 3 --score val --device cpu --out"
    results = [*run_json(f"{options} a --seed 0,1"), *run_json(f"{options} b --seed 0")]
    expected, other_seed, same_seed = (load_file(f"{result['path']}/weights.safetensors") for result in results)
    assert all(torch.equal(same_seed[name], expected[name]) for name in expected)
    encoder_weight_name = "network.encoder.model.conv1.0.weight"
    assert not torch.equal(other_seed[encoder_weight_name], expected[encoder_weight_name])
    assert results[0]["val_metrics"] == results[2]["val_metrics"]


def test_fit_gives_every_loss_same_crops_weights_and_dropout(run_json):
    def record_loss_inputs(draw_count):
        run_json(f"--dataset tiny --loss spy --steps 3 --set loss.draws={draw_count}")
        return toy_plugin.SEEN[-3:]

    torch.testing.assert_close(record_loss_inputs(0), record_loss_inputs(100), rtol=0, atol=0)


def test_run_preserves_global_rng_state():
    expected = torch.get_rng_state()
    with torch.no_grad():
        rslossbench.run(dataset="tiny", steps=2)
    assert torch.equal(torch.get_rng_state(), expected)
