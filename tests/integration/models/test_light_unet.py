from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from rslossbench.models.segmentation.light_unet import LightUnet
from rslossbench.runs.planner import Planner
from rslossbench.runs.request import GridRequest
from rslossbench.suites.planning import plan_rows
from rslossbench.suites.suite import Suite

from encoder_helpers import register_small_encoders
from helpers import read_raster

ONE_STEP_OPTIONS = "--dataset tiny --score val --steps 1 --batch-size 2"


def test_fast_preset_learns_and_predicts_image_of_any_size(run_json, cli):
    options = "--encoder test_resnet --steps 60 --batch-size 8 --crop 64 --lr 0.01"
    [result] = run_json(f"--dataset toytown-full --preset fast {options}")
    assert (result["config"]["model"], result["config"]["loss"]) == ("light-unet", "infill")
    assert result["metrics"]["miou"] > 0.5
    np.save("image.npy", np.full((37, 701, 3), 100, np.uint8))
    cli("predict", result["path"], "image.npy", "-o", "prediction.tif")
    assert read_raster("prediction.tif").shape == (37, 701)


def test_preset_sets_only_omitted_options(run_json):
    options = f"{ONE_STEP_OPTIONS} --encoder test_resnet --loss ce"
    [preset_result] = run_json(f"{options} --preset fast")
    [explicit_result] = run_json(f"{options} --model light-unet --crop 96 --lr 0.003")
    assert (explicit_result["status"], explicit_result["id"]) == ("cached", preset_result["id"])
    [svm_result] = run_json(f"{ONE_STEP_OPTIONS} --preset fast --model svm --set model.pixels=50")
    assert svm_result["config"]["loss"] is None


def test_preset_of_method_or_command_overrides_suite_hyperparameters():
    Path("s.toml").write_text('crop = 32\nlr = 0.5\n[[method]]\nloss = "ce"\nlr = 0.1\n[[method]]\npreset = "Fast"\n')

    def plan_hyperparameters(**options):
        runs = [row.initial_runs[0] for row in plan_rows(Suite.open("s.toml", dataset="tiny", **options), print)]
        return [(run.config.crop, run.config.lr) for run in runs]

    assert plan_hyperparameters() == [(32, 0.1), (96, 0.003)]
    assert plan_hyperparameters(preset="fast") == [(96, 0.1), (96, 0.003)]


@pytest.mark.parametrize(
    ("options", "encoder"),
    [
        ({}, "mobilenetv3_large_100"),
        ({"weights": ["imagenet", "none"]}, "mobilenetv3_large_100"),
        ({"weights": ["none", "mine.pt"]}, "resnet18"),
        ({"model": "unet"}, "resnet18"),
    ],
)
def test_preset_encoder_applies_only_to_its_model_with_named_weights(options, encoder):
    torch.save({"conv1.weight": torch.zeros(1)}, "mine.pt")
    runs = Planner(lambda *_: None).plan_runs(GridRequest.parse(dataset="tiny", preset="fast", **options))
    assert {run.config.encoder for run in runs} == {encoder}


def test_unknown_preset_error_lists_valid_names(cli):
    assert "fast" in cli("run --preset quick", status=1).stderr


@pytest.mark.parametrize("encoder", ["mobilenetv3_small_050", "test_convnext", "narrowswin"])
def test_light_unet_trains_with_other_encoders_and_depths(encoder, run_json):
    register_small_encoders()
    results = run_json(f"{ONE_STEP_OPTIONS} --preset fast --encoder {encoder} --set model.depth=2,3")
    assert [result["status"] for result in results] == ["finished"] * 2


def test_light_unet_with_crop_not_divisible_by_stride_equals_network_on_padded_input():
    padding_network, network = (LightUnet(3, 2, "test_resnet", "none", crop).eval() for crop in (60, 64))
    network.load_state_dict(padding_network.state_dict())
    images = torch.randn(1, 3, 60, 60)
    expected = network(torch.nn.functional.pad(images, (0, 4, 0, 4)))[..., :60, :60]
    assert torch.equal(padding_network(images), expected)


def test_light_unet_loads_encoder_weights_from_file():
    state_dict = timm.create_model("test_resnet").state_dict()
    save_file(state_dict, "weights.safetensors")
    network = LightUnet(3, 2, "test_resnet", "weights.safetensors", crop=64)
    assert torch.equal(network.encoder.model.layer2[0].conv2.weight, state_dict["layer2.0.conv2.weight"])


@pytest.mark.parametrize("encoder", ["mobilenetv4_conv_small", "test_efficientnet"])
def test_light_unet_skips_unused_stages_and_keeps_features_and_tensors(encoder):
    model = LightUnet(3, 2, encoder, "none", crop=32, depth=3).encoder.model.eval()
    reference = timm.create_model(encoder, features_only=True, out_indices=(0, 1, 2)).eval()
    reference.load_state_dict(model.state_dict())
    list(model.blocks.children())[-1].register_forward_pre_hook(lambda *_: pytest.fail("The last stage ran."))
    images = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(model(images), reference(images), rtol=0, atol=0)
