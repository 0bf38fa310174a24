"""Color jitter for any number of bands, in any units."""

import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from rslossbench.augmentations.base import sample_uniform, upload_parameters, validate_range
from rslossbench.errors import Unsuitable
from rslossbench.labels.label_sets import LabelSets

_HEIGHT_MODALITY_PATTERN = re.compile(r"lidar|height|elevation|depth|(?<![a-z])(n?dsm|dem|dtm|chm)(?![a-z])", re.I)


class Color:
    """Changes the brightness, contrast, saturation and band offsets of each crop.

    It works on z-scores from the training statistics, so the result does not depend on the units of any band. Gray is
    the mean z-score of a modality's bands on one date. A modality whose name denotes height, such as lidar or dsm, is
    unchanged.

    Args:
        brightness: The largest offset of all bands, in standard deviations.
        contrast: The largest factor, and the reciprocal of the smallest, of the distance from the training mean.
        desaturation: The largest fraction by which the distance from gray decreases. 1 reaches gray.
        saturation: The largest fraction by which that distance increases.
        shift: The largest offset of each single band, in standard deviations.
        bands: The numbers of the bands to change, from 1 and over all modalities, in place of the selection by name.
    """

    def __init__(
        self,
        band_mean: Tensor,
        band_std: Tensor,
        modalities: Mapping[str, int],
        brightness: float = 0.5,
        contrast: float = 1.5,
        desaturation: float = 1.0,
        saturation: float = 0.5,
        shift: float = 0.2,
        bands: list[int] | None = None,
    ) -> None:
        self._brightness = validate_range("color.brightness", brightness, 0)
        self._log_contrast = math.log(validate_range("color.contrast", contrast, 1))
        self._saturation_range = (
            1 - validate_range("color.desaturation", desaturation, 0, 1),
            1 + validate_range("color.saturation", saturation, 0),
        )
        self._shift = validate_range("color.shift", shift, 0)
        # [modalities, bands]. A constant band, such as an alpha channel, is in no group.
        self._groups = (upload_parameters(_group_bands(modalities, bands), band_std.device) & (band_std > 0)).float()
        self._mean, self._std = band_mean, band_std * self._groups.sum(dim=0)
        self._inverse_std = torch.where(self._std > 0, 1 / self._std, 0)
        self._gray_weights = (self._groups / self._groups.sum(dim=1, keepdim=True).clamp(min=1)).T

    def __call__(self, images: Tensor, target: LabelSets) -> tuple[Tensor, LabelSets]:
        """Return new [N, H, W, bands] images, with NaN where `images` has it, and `target`."""
        batch_size, band_count = len(images), images.shape[3]
        contrast = sample_uniform(-self._log_contrast, self._log_contrast, batch_size, 1).exp()
        saturation = sample_uniform(*self._saturation_range, batch_size, 1)
        offsets = sample_uniform(-self._brightness, self._brightness, batch_size, 1)
        offsets = offsets + sample_uniform(-self._shift, self._shift, batch_size, band_count)
        parameters = torch.broadcast_tensors(contrast * saturation - 1, contrast * (1 - saturation), offsets)
        band_parameters = upload_parameters(torch.stack(parameters), images.device) * self._std
        # On entire rows, since arithmetic on a last dimension of a few bands is not vectorized.
        rows, width = images.flatten(2), images.shape[2]
        score_gain, gray_gain, offset = band_parameters[:, :, None].tile(width)
        scores = (rows - self._mean.tile(width)).mul_(self._inverse_std.tile(width)).nan_to_num_(0.0)
        gray = (scores.view(images.shape) @ self._gray_weights @ self._groups).flatten(2)
        return (rows + offset).addcmul_(scores, score_gain).addcmul_(gray, gray_gain).view(images.shape), target


def _group_bands(modalities: Mapping[str, int], band_numbers: list[int] | None) -> Tensor:
    """Return a [modalities, bands] mask of each modality's selected bands."""
    groups = torch.eye(len(modalities), dtype=torch.bool).repeat_interleave(torch.tensor([*modalities.values()]), dim=1)
    if band_numbers is None:
        return groups & torch.tensor([[not _HEIGHT_MODALITY_PATTERN.search(name)] for name in modalities])
    valid_numbers = range(1, groups.shape[1] + 1)
    if not band_numbers or not set(band_numbers) <= set(valid_numbers):
        raise Unsuitable(f"augment.color.bands must list numbers from 1 to {len(valid_numbers)}, not {band_numbers}.")
    return groups & torch.tensor([number in band_numbers for number in valid_numbers])
