from functools import partial

import pytest
import segmentation_models_pytorch as smp
import torch

from rslossbench import Unsuitable
from rslossbench.models.segmentation.encoder_names import get_encoder_arguments
from rslossbench.models.segmentation.smp import ARCHITECTURES, SmpArchitecture
from rslossbench.models.segmentation.subpixel import SubpixelBlock

from encoder_helpers import register_small_encoders

pytestmark = pytest.mark.filterwarnings("ignore:Encoder does not have prefix tokens")

ONE_STEP_OPTIONS = "--dataset tiny --steps 1 --score val --precision float32"
# One for each layout of features that smp or timm gives an encoder.
ENCODER_FAMILIES = {
    "strides 2 to 32": "test_resnet",
    "depthwise, with hooks": "test_efficientnet",
    "strides 1 to 32": "narrowvgg",
    "strides 4 to 32": "test_convnext",
    "channels last, fixed size": "narrowswin",
}
# At its default width, a decoder takes most of a test's time.
NARROW_DECODER_OPTIONS = {
    "unet": {"decoder_channels": [16, 16, 8, 8, 8]},
    "unetplusplus": {"decoder_channels": [16, 16, 8, 8, 8]},
    "manet": {"decoder_channels": [16, 16, 8, 8, 8]},
    "fpn": {"decoder_pyramid_channels": 16, "decoder_segmentation_channels": 32},
    "deeplabv3": {"decoder_channels": 16},
    "deeplabv3plus": {"decoder_channels": 16},
    "upernet": {"decoder_channels": 16},
    "segformer": {"decoder_segmentation_channels": 16},
    "dpt": {"decoder_intermediate_channels": [8, 8, 16, 16], "decoder_fusion_channels": 8},
}


@pytest.fixture(autouse=True)
def _register_encoders():
    register_small_encoders()


def get_min_crop(architecture):
    return 128 if architecture == "pan" else 64


def format_decoder_options(architecture):
    options = NARROW_DECODER_OPTIONS.get(architecture, {})
    return " ".join(f"--set model.{name}={str(value).replace(' ', '')}" for name, value in options.items())


def build_unet_pair():
    """Return rslossbench's U-Net and smp's, built from the same seed."""
    torch.manual_seed(0)
    actual = SmpArchitecture("unet")(3, 3, encoder="test_resnet", weights="none", crop=64)
    torch.manual_seed(0)
    return actual, smp.Unet("tu-test_resnet", encoder_weights=None, classes=3)


def test_architectures_include_all_of_smp():
    assert set(ARCHITECTURES) == set(smp.MODEL_ARCHITECTURES_MAPPING)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architecture_trains_on_thirteen_bands(architecture, run_json):
    options = f"--dataset fields --encoder test_resnet --steps 1 --batch-size 2 --crop {get_min_crop(architecture)}"
    [result] = run_json(f"{options} --score val --model {architecture} {format_decoder_options(architecture)}")
    assert result["status"] == "finished"


@pytest.mark.parametrize("encoder", ENCODER_FAMILIES.values(), ids=ENCODER_FAMILIES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architecture_matches_smp_or_is_unsuitable_where_smp_fails(architecture, encoder):
    torch.manual_seed(0)
    crop, decoder_options = get_min_crop(architecture), NARROW_DECODER_OPTIONS.get(architecture, {})
    build_network = partial(
        SmpArchitecture(architecture), 4, 3, encoder=encoder, weights="none", crop=crop, **decoder_options
    )
    try:
        options = {"encoder_weights": None, "in_channels": 4, "classes": 3, **get_encoder_arguments(encoder, crop)}
        expected_network = smp.create_model(architecture, f"tu-{encoder}", **options, **decoder_options)
    except (AssertionError, TypeError, ValueError):
        with pytest.raises(Unsuitable, match=f"cannot build {architecture} on the encoder '{encoder}'") as exc_info:
            build_network()
        assert "--crop" not in str(exc_info.value)
        return
    network, images, results = build_network(), torch.randn(2, 4, crop, crop), []
    expected_network.load_state_dict(network.state_dict())
    for module in (network, expected_network):
        torch.manual_seed(0)  # for dropout
        logits = module(images)
        gradients = torch.autograd.grad(logits.square().mean(), list(module.parameters()), materialize_grads=True)
        results.append((logits.detach(), torch.cat([gradient.flatten() for gradient in gradients])))
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= 0.01 * expected.norm()


def test_dpt_on_plain_vit_has_same_seeded_logits_as_smp():
    options, images, logits = NARROW_DECODER_OPTIONS["dpt"], torch.randn(1, 3, 64, 64), []
    for build_network in (
        partial(SmpArchitecture("dpt"), 3, 3, encoder="test_vit", weights="none", crop=64),
        partial(smp.DPT, "tu-test_vit", encoder_weights=None, classes=3, img_size=64),
    ):
        torch.manual_seed(0)
        logits.append(build_network(**options).eval()(images))
    assert torch.equal(*logits)


def test_unet_has_same_seeded_state_dict_as_smp():
    actual, expected = build_unet_pair()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_subpixel_unet_has_same_outputs_and_gradients_as_smp():
    networks = [network.double() for network in build_unet_pair()]
    assert any(isinstance(module, SubpixelBlock) for module in networks[0].modules())
    images = torch.randn(2, 3, 64, 128, dtype=torch.float64)
    outputs = [network(images) for network in networks]
    torch.testing.assert_close(*outputs)
    (outputs[0].square().mean() + outputs[1].square().mean()).backward()
    torch.testing.assert_close(*([parameter.grad for parameter in network.parameters()] for network in networks))


@pytest.mark.parametrize(
    ("architecture", "encoder"),
    [
        ("unet", "mobilenetv3_small_050"),
        ("unet", "test_convnext"),
        ("unet", "narrowswin"),
        ("fpn", "narrowswin"),
        ("dpt", "test_vit"),
    ],
)
def test_architecture_trains_with_other_encoder_families(architecture, encoder, run_json):
    options = f"--model {architecture} --encoder {encoder} --crop 64 --batch-size 2"
    [result] = run_json(f"{ONE_STEP_OPTIONS} {options} {format_decoder_options(architecture)}")
    assert (result["status"], result["config"]["encoder"]) == ("finished", encoder)


def test_model_options_are_passed_to_smp(run_json):
    options = "--encoder test_resnet --set model.encoder_depth=2 --set model.decoder_channels=[8,4]"
    [result] = run_json(f"{ONE_STEP_OPTIONS} --model unet --crop 4 {options}")  # the default depth needs 32 pixels
    assert result["config"]["options"]["model"]["decoder_channels"] == [8, 4]


@pytest.mark.parametrize(
    ("options", "expected_reason"),
    [
        ("--model pixel,deeplabv3 --encoder test_resnet --batch-size 1 --crop 64", "--batch-size 1"),
        ("--model pixel,pan --encoder test_resnet --crop 64", "--crop 64"),
        ("--model pixel,dpt --encoder mit_b0 --crop 64", "needs one of timm's encoders"),
    ],
)
def test_unsuitable_run_is_skipped_with_reason(options, expected_reason, run_json):
    finished, skipped = run_json(f"{ONE_STEP_OPTIONS} {options}")
    assert (finished["status"], skipped["status"]) == ("finished", "skipped")
    assert expected_reason in skipped["reason"]


@pytest.mark.parametrize(
    ("encoder", "suggestion"), [("resnet18x", "resnet18"), ("resnet18.a1_in2k", "resnet18.a1_in1k")]
)
def test_unknown_encoder_error_suggests_closest_name(cli, encoder, suggestion):
    assert f"'{suggestion}'" in cli(f"run {ONE_STEP_OPTIONS} --model unet --encoder {encoder}", status=1).stderr
