import pytest
import torch
from torch.nn import functional as F

from rslossbench.models.patch.bands import BandGroups, select_bands
from rslossbench.models.patch.cascaded_attention import Attention, CascadedAttention
from rslossbench.models.patch.cocnn import CoupledCnn

MODALITIES = {"hsi": 63, "lidar": 1}


def test_band_groups_select_bands_of_interleaved_modalities():
    groups = BandGroups.from_modalities({"rgb": 3, "DSM": 2, "swir": 2, "intensity": 1})
    assert groups == BandGroups(spectral=[0, 1, 2, 5, 6], height=[3, 4, 7])
    images = torch.randn(2, 8, 3, 3)
    assert torch.equal(select_bands(images, groups.spectral), images[:, groups.spectral])


@pytest.mark.parametrize(("stage", "branches"), [("hsi", {"hsi"}), ("lidar", {"lidar"}), ("fusion", {"hsi", "lidar"})])
def test_cascaded_attention_stage_trains_only_its_branches_and_classifier(stage, branches):
    network = CascadedAttention(64, 6, MODALITIES, 9)
    network.stage = stage
    network(torch.randn(2, 64, 9, 9)).sum().backward()
    trained_modules = {name.split(".")[1] for name, weight in network.named_parameters() if weight.grad is not None}
    assert trained_modules == {*branches, stage}


def test_cascaded_attention_options_remove_cascade_and_attention():
    def get_module_types(**options):
        return {type(module).__name__ for module in CascadedAttention(64, 6, MODALITIES, 9, **options).modules()}

    assert "Attention" in get_module_types() - get_module_types(attention=False)
    assert "Cascade" in get_module_types() - get_module_types(cascade=False)


def test_attention_matches_equations_of_paper():
    torch.manual_seed(0)
    attention, features = Attention(8), torch.randn(8, 5, 5)
    channel_gate = F.elu(attention.channels(features.mean((1, 2))) + attention.channels(features.amax((1, 2))))
    gated = features * channel_gate[:, None, None]
    expected = gated * F.elu(attention.places((gated.mean(0) + gated.amax(0))[None]))
    actual = attention(features.permute(1, 2, 0)[..., None])[..., 0].permute(2, 0, 1)
    torch.testing.assert_close(actual, expected)


def test_cocnn_shares_two_convolutions_and_has_three_heads():
    network = CoupledCnn(64, 6, MODALITIES, 11)
    kernel_shapes = [tuple(parameter.shape[:2]) for parameter in network.parameters() if parameter.ndim == 4]
    assert sorted(kernel_shapes) == [(32, 1), (32, 20), (64, 32), (128, 64)]
    assert [weight for weight, _ in network.heads(torch.randn(2, 64, 11, 11))] == [1, 0.01, 0.01]


@pytest.mark.parametrize(
    ("options", "expected_message"), [("cocnn --crop 10", "must be odd"), ("profile-net --crop 9", "--crop 49")]
)
def test_patch_network_rejects_invalid_crop(options, expected_message, cli):
    assert expected_message in cli(f"run --dataset fields --model {options}", status=1).stderr
