from pathlib import Path

import numpy as np
import pytest
import segmentation_models_pytorch as smp
import timm
import torch
from safetensors.torch import load_file, save_file

from rslossbench import UserError
from rslossbench.models.segmentation.light_unet import LightUnet
from rslossbench.models.segmentation.smp import ARCHITECTURES, SmpArchitecture

from encoder_helpers import register_small_encoders
from helpers import read_raster

OPTIONS = "--dataset tiny --model light-unet --steps 1 --batch-size 2 --score val --precision float32"


@pytest.fixture(autouse=True)
def _register_encoders():
    register_small_encoders()


@pytest.mark.parametrize(
    ("architecture", "encoder"),
    [
        *((architecture, "narrowdinov2") for architecture in ARCHITECTURES),
        *((architecture, encoder) for architecture in ("fpn", "dpt") for encoder in ("narrowdinov3", "test_convnext")),
    ],
)
@pytest.mark.filterwarnings("ignore:Encoder does not have prefix tokens")
def test_architecture_with_dino_encoder_returns_logits_of_odd_crop(architecture, encoder):
    with torch.device("meta"):
        network = SmpArchitecture(architecture)(4, 3, encoder=encoder, weights="none", crop=135)
        assert network.eval()(torch.zeros(1, 4, 135, 135)).shape == (1, 3, 135, 135)


def test_vit_pyramid_has_outputs_of_evenly_spaced_blocks():
    source = timm.create_model("narrowdinov2", img_size=224).eval()
    save_file(source.state_dict(), "weights.safetensors")
    encoder = LightUnet(3, 2, "narrowdinov2", "weights.safetensors", crop=224, depth=5).encoder.eval()
    images = torch.randn(1, 3, 224, 224)
    outputs = source.forward_intermediates(images, [0, 1, 2, 3], norm=True, intermediates_only=True)
    for level, output, size in zip(encoder(images)[2:], outputs, (56, 28, 14, 7), strict=True):
        torch.testing.assert_close(level, torch.nn.functional.interpolate(output, size, mode="bilinear"))


def test_run_with_dinov2_and_odd_crop_predicts_image_of_any_size(run_json, cli):
    [result] = run_json(f"{OPTIONS} --encoder narrowdinov2 --crop 25")
    np.save("image.npy", np.full((9, 61, 3), 100, np.uint8))
    cli("predict", result["path"], "image.npy", "-o", "prediction.tif")
    assert read_raster("prediction.tif").shape == (9, 61)


def test_smp_encoder_loads_published_weights_from_cache_or_names_their_source(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"Cannot fetch the pretrained weights of 'mit_b0' from smp-hub/mit_b0"):
        LightUnet(1, 2, "mit_b0", "imagenet", crop=32)
    revision = smp.encoders.encoders["mit_b0"]["pretrained_settings"]["imagenet"]["revision"]
    (directory := Path("hub/models--smp-hub--mit_b0.imagenet/snapshots", revision)).mkdir(parents=True)
    expected = smp.encoders.get_encoder("mit_b0").state_dict()
    save_file(expected, directory / "model.safetensors")
    network = SmpArchitecture("segformer")(1, 2, encoder="mit_b0", weights="imagenet", crop=50)
    expected["patch_embed1.proj.weight"] = expected["patch_embed1.proj.weight"].sum(dim=1, keepdim=True)
    torch.testing.assert_close(network.encoder.state_dict(), expected)
    assert network(torch.zeros(1, 1, 50, 50)).shape == (1, 2, 50, 50)


def read_encoder_change(result, initial):
    """Return the largest change of the encoder's parameters, and that of its batch norm means."""
    weights = load_file(Path(result["path"], "weights.safetensors"))
    keys = ("conv1.0.weight", "bn1.running_mean")
    return [(weights[f"network.encoder.model.{key}"] - initial[key]).abs().max().item() for key in keys]


def test_freeze_and_encoder_lr_determine_encoder_update(run_json):
    save_file(initial := timm.create_model("test_resnet", zero_init_last=False).state_dict(), "weights.safetensors")
    options = f"{OPTIONS} --encoder test_resnet --weights weights.safetensors --schedule constant --lr 0.01"
    options += " --weight-decay 0 --labels disjoint --set loss.start=0"
    results = run_json(f"{options} --loss infill --freeze none,encoder --encoder-lr same,0.01,0.001,0")
    configs = [(result["config"]["freeze"], result["config"]["encoder_lr"]) for result in results]
    assert configs == [("none", "same"), ("encoder", "same"), ("none", 0.001)]
    same, frozen, separate = (read_encoder_change(result, initial) for result in results)
    assert frozen == [0, 0]
    # AdamW's first update of a parameter has the magnitude of its learning rate.
    assert (same[0], separate[0]) == pytest.approx((0.01, 0.001), rel=0.01)
    assert separate[1] > 0
    heads = [load_file(Path(result["path"], "weights.safetensors"))["network.head.weight"] for result in results]
    assert torch.equal(heads[0], heads[2])


@pytest.mark.parametrize("option", ["--freeze none,encoder", "--encoder-lr same,0.001"])
def test_encoder_option_with_network_without_encoder_is_skipped(option, run_json):
    finished, skipped = run_json(f"--dataset tiny --model pixel --steps 1 --score val {option}")
    assert (finished["status"], skipped["status"]) == ("finished", "skipped")
    assert "submodule named encoder, and pixel has none" in skipped["reason"]


def test_list_encoders_prints_names_of_timm_and_smp(cli):
    assert cli("list encoders mit_b0").stdout.split() == ["mit_b0"]
    assert "convnext_tiny.dinov3_lvd1689m" in cli("list encoders DINOv3").stdout.split()
