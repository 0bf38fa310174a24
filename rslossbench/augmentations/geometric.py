"""Flips, scaling and rotation."""

import math

import torch
from torch import Tensor

from rslossbench.augmentations.base import sample_uniform, validate_range

_MAX_SCALE_FACTOR = 4  # the window that is read for a crop grows with its square


class Identity:
    """Leaves the crops unchanged."""


class Flips(Identity):
    """Selects one of the eight symmetries of a square for each crop, which the batch loader applies."""


class Scale:
    """Magnifies each crop by a log-uniform factor. A factor below 1 shows more of the scene, and is antialiased.

    Args:
        minimum: The smallest factor, from 0.25.
        maximum: The largest factor, up to 4.
    """

    def __init__(self, minimum: float = 0.65, maximum: float = 1.55) -> None:
        validate_range("scale.minimum", minimum, 1 / _MAX_SCALE_FACTOR, _MAX_SCALE_FACTOR)
        validate_range("scale.maximum", maximum, minimum, _MAX_SCALE_FACTOR)
        self._log_range = math.log(minimum), math.log(maximum)
        self.max_extent = 1 / minimum

    def sample_matrices(self, batch_size: int) -> Tensor:
        """Return [N, 2, 2] multiples of the identity matrix."""
        return torch.eye(2) / sample_uniform(*self._log_range, batch_size, 1, 1).exp()


class Rotation:
    """Rotates each crop by a uniformly sampled angle. Its corners are filled from the scene.

    Args:
        degrees: The largest angle in either direction.
    """

    def __init__(self, degrees: float = 180.0) -> None:
        self._max_angle = math.radians(validate_range("rotation.degrees", degrees, 0, 180))
        widest_angle = min(self._max_angle, math.pi / 4)
        self.max_extent = math.cos(widest_angle) + math.sin(widest_angle)

    def sample_matrices(self, batch_size: int) -> Tensor:
        """Return [N, 2, 2] rotation matrices."""
        angles = sample_uniform(-self._max_angle, self._max_angle, batch_size)
        return torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], dim=1).view(-1, 2, 2)
