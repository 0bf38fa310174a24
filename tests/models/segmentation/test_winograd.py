import copy
import random
from functools import partial

import pytest
import segmentation_models_pytorch as smp
import torch
from torch import nn
from torch.nn import functional as F

from rslossbench.models.segmentation import convolution, winograd
from rslossbench.models.segmentation.convolution import WinogradConv2d, use_winograd_convolutions
from rslossbench.models.segmentation.subpixel import use_subpixel_blocks
from rslossbench.models.segmentation.winograd import Winograd
from rslossbench.training.device import DeviceConfig
from rslossbench.training.normalized_network import NormalizedNetwork


def assert_all_close(actual_tensors, expected_tensors, tolerance=1e-4):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() <= tolerance * expected.norm()


def create_layer(channel_count):
    layer = nn.Conv2d(channel_count, channel_count, 3, padding=1)
    use_winograd_convolutions(layer)
    return layer


@pytest.mark.parametrize("tile_size", [2, 4])
@pytest.mark.parametrize(("padding", "scale"), [(1, 1), (0, 1), (1, 2)])
def test_convolve_random_shapes_matches_conv2d_with_gradients(tile_size, padding, scale, monkeypatch):
    monkeypatch.setattr(winograd, "_CHUNK_VALUES", 1)
    monkeypatch.setattr(winograd, "_MIN_CHUNK_TILES", 12)  # several chunks, of which the last may be smaller
    generator = random.Random(0)
    torch.manual_seed(0)
    for _ in range(15):
        count, in_channels, out_channels = (
            generator.randint(1, 5),
            generator.choice([1, 7, 65]),
            generator.randint(1, 9),
        )
        height, width = (generator.randint(3 - 2 * padding, 13) for _ in range(2))
        shapes = [(count, in_channels, height, width), (out_channels, in_channels, 3, 3), (out_channels,)]
        images, weight, bias = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        expected = F.conv2d(F.interpolate(images, scale_factor=scale), weight, bias, padding=padding)
        actual = Winograd(tile_size, padding, scale).convolve(images, weight, bias)
        gradient = torch.randn_like(expected)
        assert_all_close(
            [actual, *torch.autograd.grad(actual, inputs, gradient)],
            [expected, *torch.autograd.grad(expected, inputs, gradient)],
        )


@pytest.mark.parametrize("index", [0, 1])
def test_convolve_one_constant_operand_returns_other_gradient(index):
    inputs = [torch.randn(2, 3, 6, 5), torch.randn(4, 3, 3, 3)]
    inputs[index].requires_grad_()
    outputs = Winograd(4).convolve(*inputs), F.conv2d(*inputs, padding=1)
    assert_all_close(*(torch.autograd.grad(output.relu_().square().sum(), inputs[index]) for output in outputs))


def test_convolve_gradient_penalty_matches_conv2d():
    images, weight = torch.randn(2, 3, 6, 5, requires_grad=True), torch.randn(4, 3, 3, 3, requires_grad=True)

    def differentiate_penalty(output):
        [gradient] = torch.autograd.grad(output.square().sum(), images, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), [images, weight])

    outputs = Winograd(4).convolve(images, weight), F.conv2d(images, weight, padding=1)
    assert_all_close(*map(differentiate_penalty, outputs))


def test_convolve_shared_weight_with_create_graph_matches_conv2d():
    images, weight = torch.randn(2, 3, 6, 5), torch.randn(3, 3, 3, 3, requires_grad=True)

    def compute_derivatives(convolve):
        output = convolve(convolve(images, weight), weight)
        [gradient] = torch.autograd.grad(output.square().sum(), weight, create_graph=True)
        return gradient, *torch.autograd.grad(gradient.square().sum(), weight)

    assert_all_close(*map(compute_derivatives, [Winograd(4).convolve, partial(F.conv2d, padding=1)]))


def test_convolve_after_inference_mode_computes_gradients():
    images, weight = torch.randn(1, 2, 17, 19), torch.randn(2, 2, 3, 3, requires_grad=True)
    with torch.inference_mode():  # the cached transforms are created here
        Winograd(4).convolve(images, weight)
    outputs = Winograd(4).convolve(images, weight), F.conv2d(images, weight, padding=1)
    assert_all_close(*(torch.autograd.grad(output.sum(), weight) for output in outputs))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((16, 128, 16, 16), Winograd(4)),
        ((16, 512, 4, 4), Winograd(2)),
        ((16, 16, 128, 128), None),
        ((1, 512, 4, 4), None),
        ((0, 128, 16, 16), None),
    ],
)
def test_select_algorithm_shape_returns_fastest(shape, expected):
    assert create_layer(shape[1]).select_algorithm(torch.empty(shape)) == expected


def test_select_algorithm_autocast_or_float64_returns_none():
    layer, images = create_layer(128), torch.empty(16, 128, 16, 16)
    assert layer.select_algorithm(images.double()) is None
    with torch.autocast("cpu"):
        assert layer.select_algorithm(images) is None


def test_winograd_conv2d_under_torch_func_matches_autograd():
    layer, images = create_layer(128), torch.randn(4, 128, 16, 16, requires_grad=True)
    assert layer.select_algorithm(images) == Winograd(4)
    actual = torch.func.grad(lambda inputs: layer(inputs).square().sum())(images)
    assert_all_close([actual], torch.autograd.grad(layer(images).square().sum(), images))


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": (0, 1)}, {"padding_mode": "reflect"}]
)
def test_use_winograd_convolutions_unsupported_layer_is_unchanged(options):
    layer = nn.Conv2d(4, 4, 3, **options)
    use_winograd_convolutions(layer)
    assert type(layer) is nn.Conv2d


@pytest.mark.parametrize(("precision", "expected_type"), [("float32", WinogradConv2d), ("bfloat16", nn.Conv2d)])
def test_move_to_avx2_converts_only_float32(precision, expected_type, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    network = NormalizedNetwork(nn.Conv2d(3, 3, 3), 3).move_to(DeviceConfig.select("cpu", precision))
    assert type(network.network) is expected_type


def test_use_winograd_convolutions_unet_keeps_state_logits_and_gradients(monkeypatch):
    monkeypatch.setattr(convolution, "_CALL_COST", -1e12)  # every layer uses Winograd's algorithm
    torch.manual_seed(0)
    plain = smp.Unet("resnet18", encoder_depth=3, encoder_weights=None, decoder_channels=(16, 8, 4), classes=3)
    converted = use_subpixel_blocks(copy.deepcopy(plain))
    use_winograd_convolutions(converted)
    images = torch.randn(2, 3, 24, 16)

    def compute_logits_and_gradient(network):
        logits = network(images)
        gradients = torch.autograd.grad(logits.square().mean(), list(network.parameters()), materialize_grads=True)
        return logits, torch.cat([gradient.flatten() for gradient in gradients])

    assert list(converted.state_dict()) == list(plain.state_dict())
    assert_all_close(compute_logits_and_gradient(converted), compute_logits_and_gradient(plain), tolerance=1e-3)
