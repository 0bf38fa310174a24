"""The interfaces of augmentations that move pixels, and helpers that the built-in ones share."""

import math
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from rslossbench.errors import UserError
from rslossbench.labels.label_sets import LabelSets


@runtime_checkable
class GeometricAugmentation(Protocol):
    """A linear map about the center of each crop. The maps of a chain are multiplied, so a crop is resampled once."""

    @property
    def max_extent(self) -> float:
        """The largest side of the bounding box of a mapped unit square, which determines the context that is read."""

    def sample_matrices(self, batch_size: int) -> Tensor:
        """Return [N, 2, 2] matrices on the CPU that map an (x, y) offset in the crop to an offset in the scene."""


@runtime_checkable
class MixingAugmentation(Protocol):
    """Exchanges pixels between the samples of a batch, as `MixedLabelSets` describes."""

    def sample_origins(self, images: Tensor, target: LabelSets) -> Tensor:
        """Return int64 [N, H, W] sample indices on the device of `images`: a permutation of 0 to N - 1 per pixel."""


def upload_parameters(parameters: Tensor, device: torch.device) -> Tensor:
    """Copy to `device` without synchronizing. Parameters are sampled on the CPU, so all devices get the same ones."""
    return parameters.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else parameters.to(device)


def sample_uniform(minimum: float, maximum: float, *shape: int) -> Tensor:
    """Return a CPU tensor of `shape` with uniformly distributed values."""
    return minimum + (maximum - minimum) * torch.rand(shape)


def validate_range(name: str, value: float, minimum: float, maximum: float = math.inf) -> float:
    """Return `value`, or raise `UserError` if the option `name` is outside the closed interval."""
    if not minimum <= value <= maximum:
        interval = f"{minimum:g} or more" if maximum == math.inf else f"from {minimum:g} to {maximum:g}"
        raise UserError(f"The option augment.{name} must be {interval}, not {value:g}.")
    return value
