"""The `profile-net` model."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from rslossbench.data.scenes import TrainingPixels
from rslossbench.errors import Unsuitable
from rslossbench.models.patch.bands import BandGroups, Projection, estimate_noise_covariance, select_bands
from rslossbench.models.patch.base import DescribingNetwork, crop_border
from rslossbench.models.patch.filters import (
    TEXTURE_COUNT,
    TEXTURE_MARGIN,
    apply_closing,
    average_neighbors,
    compute_edge_weights,
    compute_textures,
)

_DILATIONS = (1, 2, 4, 8)  # of the successive smoothing passes
_OUTPUT_DILATIONS = (1, 4, 8)  # the passes whose results are features
_VOTING_DILATIONS = _DILATIONS[:2]
_CROP = 2 * (TEXTURE_MARGIN + sum(_DILATIONS) + sum(_VOTING_DILATIONS)) + 1

_GUIDE_COMPONENT_COUNT = 10
# The squared differences that count as an edge, in units of the height variance and of a component's noise variance.
_HEIGHT_EDGE_THRESHOLD = 0.3
_SPECTRAL_EDGE_THRESHOLD = 10.0
_HEIGHT_LINEAR_RANGE = 0.1  # in standard deviations; the height transform is logarithmic above it
_HEIGHT_GAIN = 3.0  # without it the strongest spectral components would dominate the height features


class ProfileNet(DescribingNetwork):
    """A small network on fixed multi-scale features, for hyperspectral and LiDAR scenes with few labels.

    Spectra are reduced to the `components` with the highest signal-to-noise ratio, and texture features are computed
    from heights. Both are smoothed at three scales by an edge-preserving filter. An MLP with `hidden` units classifies
    that profile, with Gaussian `noise` added in training, and the same filter then smooths the class probabilities.
    With --crop 1 the network uses no spatial context.
    """

    budget: ClassVar[Mapping[str, Any]] = {
        "augment": "flips",  # overrides a preset's, which cannot apply to precomputed features
        "crop": _CROP,
        "batch_size": 128,
        "steps": 400,
        "lr": 5e-3,
        "weight_decay": 0.05,
        "precision": "float32",
    }

    floor: Tensor  # the minimum of each height band
    spread: Tensor  # the standard deviation of the first height band after the asinh transform

    def __init__(
        self,
        bands: int,
        classes: int,
        modalities: Mapping[str, int],
        crop: int,
        components: Annotated[int, Field(ge=1)] = 40,
        hidden: Annotated[int, Field(ge=1)] = 128,
        noise: Annotated[float, Field(ge=0)] = 0.3,
    ) -> None:
        super().__init__()
        if crop not in (1, _CROP):
            raise Unsuitable(
                f"profile-net requires --crop {_CROP}, or 1 for no spatial context, not {crop}. "
                "For other crop sizes, use --model unet."
            )
        self.has_context = crop > 1
        self.band_groups = BandGroups.from_modalities(modalities)
        height_band_count = len(self.band_groups.height)
        self.projection = Projection(len(self.band_groups.spectral), components)
        self.register_buffer("floor", torch.zeros(height_band_count, 1, 1))
        self.register_buffer("spread", torch.ones(()))
        feature_count = self.projection.component_count + height_band_count
        if height_band_count and self.has_context:
            feature_count += TEXTURE_COUNT
        scale_count = len(_OUTPUT_DILATIONS) if self.has_context else 1
        self.head = ProfileHead(scale_count, feature_count, hidden, classes, noise)

    def calibrate(self, pixels: TrainingPixels) -> None:
        """Fit the spectral projection, the feature gains and the height transform."""
        values = torch.from_numpy(pixels.values)
        if self.band_groups.spectral:
            spectra = values[:, self.band_groups.spectral]
            stds = self.projection.fit(spectra, estimate_noise_covariance(spectra, pixels))
            height_start = len(stds)
            texture_start = height_start + len(self.band_groups.height)
            gain = self.head.get_buffer("gain")
            # After standardization alone, noisy components would have the same weight as informative ones.
            gain[:, :height_start] = stds / stds.mean().clamp(min=1e-6)
            gain[:, height_start : height_start + 1] = _HEIGHT_GAIN
            gain[:, texture_start:] = _HEIGHT_GAIN
        if self.band_groups.height:
            self.floor.copy_(values[:, self.band_groups.height].amin(dim=0)[:, None, None])
            height_std = self._transform_heights(values[..., None, None])[:, 0].std(correction=0)
            self.spread.fill_(height_std if height_std > 0 else 1)

    def describe(self, windows: Tensor) -> Tensor:
        """Return the profile of every patch. The margin that only voting needs is removed first."""
        voting_margin = sum(_VOTING_DILATIONS) if self.has_context else 0
        profile, _ = self._compute_profile(crop_border(windows, voting_margin))
        return profile

    def scan(self, windows: Tensor) -> Tensor:
        """Return log probabilities, after averaging the probabilities of neighbors that no edge separates."""
        profile, edge_weights = self._compute_profile(windows)
        probabilities: Tensor = self.head(profile).float().softmax(dim=1)
        for dilation, weights in zip(_VOTING_DILATIONS, edge_weights, strict=False):
            probabilities = average_neighbors(probabilities, weights, dilation)
        return probabilities.log()

    def _transform_heights(self, windows: Tensor) -> Tensor:
        """Compress the height bands with asinh, so that hedge versus road differs as much as roof versus hedge."""
        heights = select_bands(windows, self.band_groups.height) - self.floor
        return (heights / _HEIGHT_LINEAR_RANGE).asinh() / self.spread

    def _compute_profile(self, windows: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the multi-scale features, and the edge weights of each smoothing pass."""
        features, guides = [], []
        margin = TEXTURE_MARGIN if self.has_context else 0
        if self.band_groups.spectral:
            components = crop_border(self.projection(select_bands(windows, self.band_groups.spectral)), margin)
            features.append(components)
            if self.has_context:
                leading = components[:, :_GUIDE_COMPONENT_COUNT]
                guides.append(leading / (_SPECTRAL_EDGE_THRESHOLD * leading.shape[1]) ** 0.5)
        if self.band_groups.height:
            heights = self._transform_heights(windows)
            features.append(crop_border(heights, margin))
            if self.has_context:
                features.append(compute_textures(heights[:, :1]))
                # The closing flattens a vineyard, so that its rows do not count as edges.
                closed_height = crop_border(apply_closing(heights[:, :1], 3), margin - 2)
                guides.append(closed_height / _HEIGHT_EDGE_THRESHOLD**0.5)
        if not self.has_context:
            return torch.cat(features, dim=1), []
        return _smooth_multiscale(torch.cat(features, dim=1), torch.cat(guides, dim=1) / len(guides) ** 0.5)


def _smooth_multiscale(features: Tensor, guide: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Smooth at each of `_DILATIONS` in turn. Return the concatenated output scales and each pass's edge weights."""
    scales, edge_weights = [], []
    for index, dilation in enumerate(_DILATIONS):
        weights = compute_edge_weights(guide, dilation)
        edge_weights.append(weights)
        features = average_neighbors(features, weights, dilation)
        guide = average_neighbors(guide, weights, dilation)
        if dilation in _OUTPUT_DILATIONS:
            scales.append(crop_border(features, sum(_DILATIONS[index + 1 :])))
    return torch.cat(scales, dim=1), edge_weights


class CumulativeBatchNorm(nn.BatchNorm1d):
    """`BatchNorm1d(momentum=None)` without its host read of the batch count, which a CUDA graph cannot capture."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def forward(self, features: Tensor) -> Tensor:
        """Normalize [n, features] and, in training mode, update the cumulative averages."""
        if not self.training:
            return super().forward(features)
        mean, variance = torch.zeros_like(self.running_mean), torch.zeros_like(self.running_var)
        normalized = F.batch_norm(features, mean, variance, training=True, momentum=1, eps=self.eps)
        weight = 1 / self.num_batches_tracked.add_(1)
        self.running_mean.lerp_(mean, weight)
        self.running_var.lerp_(variance, weight)
        return normalized


class ProfileHead(nn.Module):
    """A per-pixel MLP on standardized features that are multiplied by a fixed `gain`."""

    gain: Tensor

    def __init__(
        self, scale_count: int, feature_count: int, hidden_size: int, num_classes: int, noise_std: float
    ) -> None:
        super().__init__()
        in_features = scale_count * feature_count
        self.noise_std = noise_std
        self.register_buffer("gain", torch.ones(scale_count, feature_count))
        self.standardise = CumulativeBatchNorm(in_features, affine=False)
        self.layers = nn.Sequential(nn.Linear(in_features, hidden_size), nn.GELU(), nn.Linear(hidden_size, num_classes))

    def forward(self, profile: Tensor) -> Tensor:
        """Map [N, scale_count * feature_count, h, w] to [N, num_classes, h, w] logits."""
        pixels = profile.movedim(1, -1)
        features = self.standardise(pixels.flatten(0, 2)) * self.gain.flatten()
        if self.training:
            features = features + self.noise_std * torch.randn_like(features)
        logits: Tensor = self.layers(features).view(*pixels.shape[:3], -1).movedim(-1, 1)
        return logits
