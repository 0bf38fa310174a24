"""Grouping, selection and dimensionality reduction of input bands."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rslossbench.data.scenes import TrainingPixels
from rslossbench.data.spec import HEIGHT_MODALITIES

_MIN_NOISE_VARIANCE = 1e-3


@dataclass(frozen=True)
class BandGroups:
    """The indices of the spectral bands and of the height bands in a network's input."""

    spectral: list[int]
    height: list[int]

    @classmethod
    def from_modalities(cls, modalities: Mapping[str, int]) -> Self:
        """Group the bands of `modalities`, which maps names to band counts.

        A modality is a height if its name is that of an elevation product, or if it has one band.
        """
        groups = cls(spectral=[], height=[])
        start = 0
        for name, band_count in modalities.items():
            is_height = name.lower() in HEIGHT_MODALITIES or band_count == 1
            indices = groups.height if is_height else groups.spectral
            indices.extend(range(start, start + band_count))
            start += band_count
        return groups


def select_bands(images: Tensor, band_indices: list[int]) -> Tensor:
    """Return `images[:, band_indices]`, as a view if the indices are consecutive."""
    # Slices, because a list index is copied from the host, which a CUDA graph cannot capture.
    ranges: list[list[int]] = []
    for index in band_indices:
        if ranges and ranges[-1][1] == index:
            ranges[-1][1] = index + 1
        else:
            ranges.append([index, index + 1])
    slices = [images[:, start:stop] for start, stop in ranges]
    return torch.cat(slices, dim=1) if len(slices) > 1 else slices[0]


class Projection(nn.Module):
    """A fixed linear map from `band_count` bands to at most `max_components` components."""

    axes: Tensor

    def __init__(self, band_count: int, max_components: int) -> None:
        super().__init__()
        self.component_count = min(band_count, max_components)
        self.register_buffer("axes", torch.eye(self.component_count, band_count))

    def fit(self, spectra: Tensor, noise_covariance: Tensor | None = None) -> Tensor:
        """Set `axes` by principal component analysis or, with `noise_covariance`, by minimum noise fraction.

        Args:
            spectra: [n, bands].
            noise_covariance: [bands, bands], float64. If given, the components are scaled to unit noise variance.

        Returns:
            The standard deviation of each component, in descending order.
        """
        covariance = compute_covariance(spectra - spectra.mean(dim=0))
        if noise_covariance is None:
            whitening = torch.eye(len(covariance)).double()
        else:
            whitening = torch.linalg.cholesky(noise_covariance).inverse()
        variances, eigenvectors = torch.linalg.eigh(whitening @ covariance @ whitening.T)
        axes = (eigenvectors.T @ whitening).flip(0)[: self.component_count]
        # An eigenvector's sign is arbitrary. Choose it so that a brighter pixel has a higher value.
        self.axes.copy_(torch.where(axes.sum(dim=1, keepdim=True) < 0, -axes, axes))
        stds: Tensor = variances.flip(0)[: self.component_count].clamp(min=0).sqrt().float()
        return stds

    def forward(self, images: Tensor) -> Tensor:
        """Map [N, bands, h, w] images to [N, components, h, w], in float32."""
        # The weak components are small differences of large values, which bfloat16 and TF32 would lose.
        dtype = torch.float64 if images.is_cuda else torch.float32
        with torch.autocast(images.device.type, enabled=False):
            return F.linear(images.movedim(1, -1).to(dtype), self.axes.to(dtype)).float().movedim(-1, 1)


def compute_covariance(deviations: Tensor) -> Tensor:
    """Return the [bands, bands] float64 covariance of [n, bands] zero-mean `deviations`."""
    return deviations.T.double() @ deviations.double() / max(len(deviations), 1)


def estimate_noise_covariance(spectra: Tensor, pixels: TrainingPixels) -> Tensor:
    """Estimate noise from adjacent pixels of equal class. With few pairs, shrink to the within-class covariance."""
    labels = torch.from_numpy(pixels.labels)
    first, second = torch.from_numpy(pixels.touching_pairs()).T
    differences = (spectra[first] - spectra[second])[labels[first] == labels[second]]
    class_spectra = [spectra[labels == label] for label in labels.unique()]
    residuals = torch.cat([group - group.mean(dim=0) for group in class_spectra])
    band_count = spectra.shape[1]
    pair_weight = min(1.0, len(differences) / (2 * band_count))
    return (
        pair_weight * compute_covariance(differences) / 2
        + (1 - pair_weight) * compute_covariance(residuals)
        + _MIN_NOISE_VARIANCE * torch.eye(band_count)
    )
