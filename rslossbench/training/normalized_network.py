"""Wraps a model's network with input normalization, and measures its output shape and memory use."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from rslossbench.data.scenes import TrainingPixels
from rslossbench.errors import Unsuitable
from rslossbench.models.frozen.base import FrozenEncoderNetwork
from rslossbench.models.patch.base import PatchNetwork, ScanningNetwork, apply_to_patches
from rslossbench.models.segmentation.convolution import use_winograd_convolutions
from rslossbench.models.segmentation.initial_weights import PretrainedInputs
from rslossbench.training.device import DeviceConfig

_ACTIVATION_COPIES = 4  # for an eager step, the graphs of two phases, and a prediction batch
_WEIGHT_COPIES = 10  # with gradients, moments, a teacher, and the copies that verify a graph
_WORKSPACE_BYTES = 2**28
_PROBE_SIZE_INCREMENT = 32


class NormalizedNetwork(nn.Module):
    """Maps [N, H, W, bands] pixel values in the imagery's units, with NaN for nodata, to [N, C, h, w] logits.

    The band statistics are buffers, so they are stored with the weights.

    Args:
        network: A module that takes normalized [N, bands, H, W] input.
        band_count: The number of input bands.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, band_count: int) -> None:
        super().__init__()
        self.network = network
        self.memory_format = torch.contiguous_format
        self.is_encoder_frozen = False
        self.register_buffer("mean", torch.zeros(band_count))
        self.register_buffer("std", torch.ones(band_count))

    def get_encoder(self) -> nn.Module | None:
        """Return the network's submodule `encoder`, if it has one."""
        encoder = getattr(self.network, "encoder", None)
        return encoder if isinstance(encoder, nn.Module) else None

    def freeze_encoder(self) -> None:
        """Exclude the encoder from the backward pass, and keep it in evaluation mode."""
        if (encoder := self.get_encoder()) is not None:
            encoder.requires_grad_(False).eval()
            self.is_encoder_frozen = True

    def train(self, mode: bool = True) -> Self:
        """Set the mode of all submodules, apart from a frozen encoder."""
        super().train(mode)
        if self.is_encoder_frozen:
            self.network.get_submodule("encoder").eval()
        return self

    def fit_statistics(self, pixels: TrainingPixels) -> None:
        """Set each band's mean and standard deviation, and calibrate the fixed transforms of a `PatchNetwork`.

        The statistics that the network's initial weights expect take precedence over those of `pixels`.
        """
        inputs = getattr(self.network, "pretrained_inputs", PretrainedInputs())
        values = pixels.values
        is_constant = values.min(axis=0) == values.max(axis=0)
        mean = values.mean(axis=0, dtype=np.float64).astype(np.float32)
        std = np.where(is_constant, 1, values.std(axis=0, dtype=np.float64)).astype(np.float32)
        if isinstance(self.network, FrozenEncoderNetwork):
            published = self.network.get_input_statistics(values)
            mean, std = (mean, std) if published is None else published
        for index, statistics in enumerate(inputs.statistics):
            if statistics:
                mean[index], std[index] = statistics
        self.mean.copy_(torch.from_numpy(mean))
        self.std.copy_(torch.from_numpy(std))
        if isinstance(self.network, PatchNetwork) and not inputs.is_calibrated:
            with torch.no_grad():
                self.network.cpu().calibrate(replace(pixels, values=(values - mean) / std))
            self.network.to(self.mean.device)

    def move_to(self, device_config: DeviceConfig) -> Self:
        """Move the network to the device, and convert its 2-D convolutions to its fastest layout and algorithm."""
        self.to(device_config.device)
        self.memory_format = device_config.memory_format
        for module in self.modules():
            # Module.to(memory_format=...) would fail on a network that has 3-D convolutions.
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                module.weight.data = module.weight.data.to(memory_format=self.memory_format)
        if device_config.prefers_winograd:
            use_winograd_convolutions(self)
        return self

    def normalize(self, pixels: Tensor) -> Tensor:
        """Convert [N, H, W, bands] pixel values to [N, bands, H, W] z-scores, with 0 for nodata."""
        # A CPU vectorizes only along the last axis, so make that a row of pixels instead of a few bands.
        values, mean, std = pixels, self.mean, self.std
        if pixels.is_cpu:
            values, mean, std = pixels.flatten(2), mean.repeat(pixels.shape[2]), std.repeat(pixels.shape[2])
        normalized = (values - mean).div_(std).nan_to_num_(0.0).view(*pixels.shape[:3], len(self.mean))
        return normalized.permute(0, 3, 1, 2).contiguous(memory_format=self.memory_format)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the [N, C, h, w] logits of [N, H, W, bands] pixel values."""
        return _to_spatial_logits(self.network(self.normalize(pixels)))

    def heads(self, pixels: Tensor) -> list[tuple[float, Tensor]]:
        """Return the weight and the [N, C, h, w] logits of each head that the loss is applied to."""
        if not isinstance(self.network, PatchNetwork):
            return [(1, self(pixels))]
        return [(weight, _to_spatial_logits(logits)) for weight, logits in self.network.heads(self.normalize(pixels))]

    def scan(self, pixels: Tensor, patch_size: int) -> Tensor:
        """Return a patch classifier's logits for every patch in [N, H, W, bands] pixel values."""
        normalized = self.normalize(pixels)
        if isinstance(self.network, ScanningNetwork):
            return self.network.scan(normalized)
        return apply_to_patches(self.network, normalized, patch_size)


def _to_spatial_logits(logits: object) -> Tensor:
    if not isinstance(logits, Tensor):
        raise Unsuitable(
            f"The network must return a tensor of logits, not a {type(logits).__name__}. "
            "Turn off deep supervision, or return only the main output from `forward`."
        )
    return logits[..., None, None] if logits.ndim == 2 else logits  # [N, C] logits classify the center pixel


def measure_margin(network: NormalizedNetwork, crop: int, num_classes: int) -> int:
    """Return the pixels that the output lacks at each edge of the input, as with unpadded convolutions or patches.

    Args:
        network: The network, which is left in evaluation mode.
        crop: The height and width of the input.
        num_classes: The expected number of output channels.

    Raises:
        Unsuitable: If the output is not a centered square of logits at the input's resolution.
    """
    shape = _measure_output_shape(network, crop)
    if len(shape) != 3 or shape[0] != num_classes or shape[1] != shape[2] or shape[1] > crop:
        actual_shape = ", ".join(["N", *map(str, shape)])
        raise Unsuitable(
            f"For a crop of {crop}, the network must return [N, {num_classes}, {crop}, {crop}] logits, a smaller "
            f"square or [N, {num_classes}], but it returns [{actual_shape}]."
        )
    output_size = shape[1]
    size_difference = crop - output_size
    if size_difference and output_size > 1 and _is_downsampling(network, crop, size_difference):
        raise Unsuitable(
            f"The network reduces {crop} pixels to {output_size} by downsampling. "
            "Upsample its logits to the input size."
        )
    if size_difference % 2:
        raise Unsuitable(
            f"The network's output of {output_size} pixels cannot be centered in a crop of {crop}. Change --crop."
        )
    return size_difference // 2


def estimate_training_bytes(network: NormalizedNetwork, crop: int, batch_size: int) -> int:
    """Return a conservative estimate of the device memory for training and scoring, from one forward pass."""
    activation_bytes = [crop**2 * network.mean.nbytes]

    def record_output_bytes(module: nn.Module, inputs: object, output: object) -> None:
        activation_bytes.append(output.nbytes if isinstance(output, Tensor) else 0)

    with ExitStack() as hooks:
        for module in network.modules():
            if not any(module.children()):
                hooks.enter_context(module.register_forward_hook(record_output_bytes))
        _measure_output_shape(network, crop)
    weight_bytes = sum(parameter.nbytes for parameter in network.parameters())
    return _ACTIVATION_COPIES * batch_size * sum(activation_bytes) + _WEIGHT_COPIES * weight_bytes + _WORKSPACE_BYTES


def _is_downsampling(network: NormalizedNetwork, crop: int, size_difference: int) -> bool:
    """Return whether `size_difference` changes with the input size, which a margin does not."""
    probe_size = crop + _PROBE_SIZE_INCREMENT
    try:
        return probe_size - _measure_output_shape(network, probe_size)[-1] != size_difference
    except Exception:  # a network with a fixed input size may raise any exception type
        return False


@torch.no_grad()
def _measure_output_shape(network: NormalizedNetwork, input_size: int) -> list[int]:
    """Return the shape of one sample's logits."""
    return list(network.eval()(network.mean.expand(1, input_size, input_size, -1)).shape[1:])
