"""The `texture-net` model."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from rslossbench.data.scenes import TrainingPixels
from rslossbench.models.patch.bands import BandGroups, Projection, estimate_noise_covariance, select_bands
from rslossbench.models.patch.base import ScanningNetwork, crop_border, validate_patch_size
from rslossbench.models.patch.filters import compute_curvatures

_MARGIN = 3  # of the curvature and the two convolutions
_INNER_WINDOW = 5
_MAX_LOG_SCALE = 0.15
_MAX_MIXING_DISTANCE = 5  # in pixels from the center; the minimum is 1
_SPECTRAL_NOISE_STD = 0.1
# In standard deviations of the height. The transforms are logarithmic above these values.
_HEIGHT_LINEAR_RANGE = 0.1
_CURVATURE_LINEAR_RANGE = 0.01


class TextureNet(ScanningNetwork):
    """A small CNN whose responses are averaged over windows, for hyperspectral and LiDAR scenes with few labels.

    Spectra are reduced to `components`, and each modality has two convolutions of `width` channels. Each training
    patch is rotated and rescaled, its heights are multiplied by up to exp(±`height_gain`), and with probability
    `mixing` the part beyond a random line is replaced by another patch, which imitates the edge of a field.
    """

    budget: ClassVar[Mapping[str, Any]] = {
        "crop": 17,
        "batch_size": 48,
        "steps": 600,
        "lr": 1e-2,
        "weight_decay": 0.05,
        "precision": "float32",
    }

    floor: Tensor  # the minimum of each height band

    def __init__(
        self,
        bands: int,
        classes: int,
        modalities: Mapping[str, int],
        crop: int,
        components: Annotated[int, Field(ge=1)] = 30,
        width: Annotated[int, Field(ge=1)] = 24,
        height_gain: Annotated[float, Field(ge=0, le=2)] = 0.4,
        mixing: Annotated[float, Field(ge=0, le=1)] = 0.5,
    ) -> None:
        super().__init__()
        validate_patch_size("texture-net", crop, min_size=2 * _MARGIN + _INNER_WINDOW)
        self.height_gain, self.mixing = height_gain, mixing
        self.window_sizes = (1, _INNER_WINDOW, crop - 2 * _MARGIN)
        self.band_groups = BandGroups.from_modalities(modalities)
        self.projection = Projection(len(self.band_groups.spectral), components)
        self.register_buffer("floor", torch.zeros(len(self.band_groups.height), 1, 1))
        channel_counts = (self.projection.component_count, 3 * len(self.band_groups.height))
        self.channel_counts = [count for count in channel_counts if count]
        self.branches = nn.ModuleList(
            nn.Sequential(*_make_stage(count, width), *_make_stage(width, width)) for count in self.channel_counts
        )
        feature_count = len(self.window_sizes) * len(self.branches) * width
        self.head = nn.Sequential(nn.Linear(feature_count, 64), nn.GELU(), nn.Linear(64, classes))

    def calibrate(self, pixels: TrainingPixels) -> None:
        """Fit the minimum noise fraction transform, and the origin of the heights."""
        values = torch.from_numpy(pixels.values)
        if self.band_groups.spectral:
            spectra = values[:, self.band_groups.spectral]
            stds = self.projection.fit(spectra, estimate_noise_covariance(spectra, pixels))
            self.projection.axes /= stds.mean().clamp(min=1e-6)
        if self.band_groups.height:
            self.floor.copy_(values[:, self.band_groups.height].amin(dim=0)[:, None, None])

    def scan(self, windows: Tensor) -> Tensor:
        """Return the logits of every patch. In training mode, each window must be a single patch."""
        inputs = self._compute_inputs(windows)
        if self.training:
            inputs = mix_half_planes(rotate_and_rescale(inputs), self.mixing)
        groups = zip(self.branches, inputs.split(self.channel_counts, dim=1), strict=True)
        responses = torch.cat(
            [branch(group.contiguous(memory_format=torch.channels_last)) for branch, group in groups], 1
        )
        means = [
            _average_windows(crop_border(responses, (self.window_sizes[-1] - size) // 2), size)
            for size in self.window_sizes
        ]
        logits: Tensor = self.head(torch.cat(means, dim=1).movedim(1, -1)).movedim(-1, 1)
        return logits

    def _compute_inputs(self, windows: Tensor) -> Tensor:
        """Return the components, and three channels for each height band. They lack one pixel at each edge."""
        inputs = []
        if self.band_groups.spectral:
            components = self.projection(crop_border(select_bands(windows, self.band_groups.spectral), 1))
            if self.training:
                components = components + _SPECTRAL_NOISE_STD * torch.randn_like(components[..., :1, :1])
            inputs.append(components)
        if self.band_groups.height:
            heights = select_bands(windows, self.band_groups.height) - self.floor
            if self.training:
                heights = heights * (self.height_gain * _sample_uniform(heights, -1, 1)).exp()
            # The minimum over directions separates a rough canopy from a roof, even at the roof's edge.
            roughness = (compute_curvatures(heights, 1).amin(dim=0) / _CURVATURE_LINEAR_RANGE).asinh() / 2
            heights = crop_border(heights, 1)
            inputs += [heights, (heights / _HEIGHT_LINEAR_RANGE).asinh(), roughness]
        return torch.cat(inputs, dim=1)


def _make_stage(in_channels: int, out_channels: int) -> list[nn.Module]:
    return [nn.Conv2d(in_channels, out_channels, 3, bias=False), nn.BatchNorm2d(out_channels), nn.ReLU()]


def _average_windows(images: Tensor, size: int) -> Tensor:
    """Return the mean of every square of `size` pixels. The filter is separable."""
    if images.shape[2:] == (size, size):  # its backward pass is faster than that of pooling
        return images.mean(dim=(2, 3), keepdim=True)
    return F.avg_pool2d(F.avg_pool2d(images, (size, 1), stride=1), (1, size), stride=1)


def _sample_uniform(patches: Tensor, low: float, high: float) -> Tensor:
    """Return [N, 1, 1, 1] random numbers, one for each patch."""
    return low + (high - low) * torch.rand(len(patches), 1, 1, 1, device=patches.device)


def _sample_rotated_coordinates(patches: Tensor) -> tuple[Tensor, Tensor]:
    """Return the [N, 1, size, size] offsets from the center along two randomly rotated axes, in pixels."""
    columns = torch.arange(patches.shape[-1], device=patches.device) - patches.shape[-1] // 2
    rows, angles = columns[:, None], _sample_uniform(patches, 0, 2 * math.pi)
    return columns * angles.cos() - rows * angles.sin(), columns * angles.sin() + rows * angles.cos()


def rotate_and_rescale(patches: Tensor) -> Tensor:
    """Resample each patch about its center. Interpolation would blur textures, so the nearest pixel is used."""
    scales = _sample_uniform(patches, -_MAX_LOG_SCALE, _MAX_LOG_SCALE).exp() / (patches.shape[-1] // 2)
    grid = torch.cat(_sample_rotated_coordinates(patches), dim=1) * scales
    return F.grid_sample(patches, grid.movedim(1, -1), mode="nearest", padding_mode="reflection", align_corners=True)


def mix_half_planes(patches: Tensor, probability: float) -> Tensor:
    """With `probability`, replace the pixels beyond a random line by the previous patch. The center is kept."""
    offsets, _ = _sample_rotated_coordinates(patches)
    is_replaced = offsets > _sample_uniform(patches, 1, _MAX_MIXING_DISTANCE)
    return torch.where(is_replaced & (_sample_uniform(patches, 0, 1) < probability), patches.roll(1, dims=0), patches)
