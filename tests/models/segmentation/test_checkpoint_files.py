import argparse
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torchvision.models import swin_transformer as torchvision_swin

from rslossbench import UserError
from rslossbench.models.segmentation.checkpoint_files import convert_torchvision_swin
from rslossbench.models.segmentation.encoder_weights import create_timm_encoder
from rslossbench.models.segmentation.smp import SmpArchitecture


class AttributeDict(dict):
    pass


class FileCopy:
    """Copies a file when it is unpickled without restrictions."""

    def __reduce__(self):
        return shutil.copy, ("weights.ckpt", "copy.ckpt")


def create_state_dict(encoder="test_resnet", **options):
    state_dict = timm.create_model(encoder, **{"num_classes": 0, **options}).state_dict()
    return {key: torch.rand_like(value) if value.is_floating_point() else value for key, value in state_dict.items()}


def add_prefix(prefix, state_dict):
    return {prefix + key: tensor for key, tensor in state_dict.items()}


def load_checkpoint(checkpoint, band_count=3):
    torch.save(checkpoint, "weights.ckpt")
    return create_timm_encoder("test_resnet", "weights.ckpt", band_count).state_dict()


@pytest.mark.parametrize(
    ("prefix", "other_prefix"),
    [
        ("module.encoder_q.", "module.encoder_k."),
        ("module.base_encoder.", "module.momentum_encoder."),
        ("backbone.", "backbone_momentum."),
        ("teacher.backbone.", "student.module.backbone."),
        ("model._orig_mod.encoder.model.", None),
        ("any.other.name.", None),
    ],
)
def test_checkpoint_with_prefixes_loads_the_evaluated_encoder(prefix, other_prefix):
    expected = create_state_dict()
    state_dict = add_prefix(other_prefix, create_state_dict()) if other_prefix else {}
    state_dict |= add_prefix(prefix, {**expected, "fc.0.weight": torch.ones(5, 5)})
    torch.testing.assert_close(load_checkpoint({"epoch": 3, "state_dict": state_dict}), expected)


def test_checkpoint_with_nested_dictionaries_loads_teacher():
    expected = create_state_dict()
    checkpoint = {"student": create_state_dict(), "teacher": expected, "args": argparse.Namespace(lr=1)}
    torch.testing.assert_close(load_checkpoint(checkpoint), expected)


def test_checkpoint_with_pickled_hyperparameters_loads_without_running_their_code():
    expected = create_state_dict()
    values = AttributeDict(path=Path("data"), mean=np.ones(3), counts=defaultdict(list, a=[1]), callback=FileCopy())
    torch.testing.assert_close(load_checkpoint({"state_dict": expected, "hyper_parameters": values}), expected)
    assert not Path("copy.ckpt").exists()


def test_checkpoint_with_two_different_encoders_is_rejected():
    with pytest.raises(UserError, match=r"under 'optical\.' and 'radar\.'"):
        load_checkpoint({"optical": create_state_dict(), "radar": create_state_dict()})


def test_checkpoint_with_more_bands_keeps_its_first_filters_scaled():
    state_dict = create_state_dict(in_chans=8)
    expected = state_dict["conv1.0.weight"][:, :4] * 2
    torch.testing.assert_close(load_checkpoint(state_dict, band_count=4)["conv1.0.weight"], expected)


@pytest.mark.filterwarnings("ignore:Encoder does not have prefix tokens")
@pytest.mark.parametrize("class_count", [0, 7])
def test_dpt_loads_checkpoint_with_another_or_no_classifier(class_count):
    state_dict = create_state_dict("test_vit", num_classes=class_count)
    save_file(state_dict, "weights.safetensors")
    options = {"decoder_intermediate_channels": [8] * 4, "decoder_fusion_channels": 8}
    network = SmpArchitecture("dpt")(3, 2, encoder="test_vit", weights="weights.safetensors", crop=64, **options)
    assert torch.equal(network.encoder.model.blocks[5].mlp.fc1.weight, state_dict["blocks.5.mlp.fc1.weight"])


@pytest.mark.parametrize("version", [1, 2])
def test_converted_torchvision_swin_has_same_features_in_timm(version):
    torch.manual_seed(0)
    size = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2]}
    layers = {"block": torchvision_swin.SwinTransformerBlockV2, "downsample_layer": torchvision_swin.PatchMergingV2}
    source = torchvision_swin.SwinTransformer([4, 4], window_size=[4, 4], **size, **(layers if version == 2 else {}))
    for parameter in source.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model_class = timm.models.SwinTransformerV2 if version == 2 else timm.models.SwinTransformer
    model = model_class(img_size=64, window_size=4, num_classes=0, **size).eval()
    assert not model.load_state_dict(convert_torchvision_swin(source.state_dict()), strict=False).missing_keys
    images = torch.randn(1, 3, 64, 64)
    expected = source.norm(source.eval().features(images))
    torch.testing.assert_close(model.forward_features(images), expected, atol=1e-4, rtol=1e-4)
