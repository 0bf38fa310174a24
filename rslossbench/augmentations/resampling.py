"""Resamples the center of larger windows through linear maps."""

import math
from functools import reduce
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from rslossbench.augmentations.base import upload_parameters


def compute_context(crop: int, max_extent: float) -> int:
    """Return the pixels that `resample_windows` needs at each edge of a crop, including the support of its filter."""
    return max(0, math.ceil((crop - 1) / 2 * (max_extent - 1) + max_extent))


def resample_windows(images: Tensor, codes: Tensor, matrices: Tensor, context: int) -> tuple[Tensor, Tensor]:
    """Interpolate the imagery bilinearly, and take the labels and nodata from the nearest pixel.

    Args:
        images: [N, size, size, bands] windows, with NaN for nodata.
        codes: The [N, size - 2 margin, size - 2 margin] label codes of their centers.
        matrices: [N, 2, 2] CPU matrices that map an (x, y) offset from the center of the result to one in the window.
        context: The pixels by which the results are smaller at each edge.

    Returns:
        The resampled images and codes.
    """
    crop, margin = images.shape[1] - 2 * context, (images.shape[1] - codes.shape[1]) // 2
    axis = torch.arange(crop, device=images.device) - (crop - 1) / 2
    # [N, 2, crop, crop], since arithmetic on a last dimension of length 2 is not vectorized.
    x_steps, y_steps = upload_parameters(matrices, images.device)[..., None, None].unbind(dim=2)
    offsets = x_steps * axis + y_steps * axis[:, None]
    bands = images.permute(0, 3, 1, 2)
    taps = upload_parameters(_compute_antialiasing_taps(matrices), images.device)[..., None, None]
    values = reduce(Tensor.add_, (_sample_offsets(bands, offsets + tap, "bilinear") for tap in taps)).div_(len(taps))
    # Interpolation alone would spread nodata to labelled pixels. The sum is NaN if either term is.
    nearest_values = _sample_offsets(bands, offsets, "nearest")
    values = torch.where((values + nearest_values).isnan(), nearest_values, values)
    output = slice(margin, crop - margin)
    resampled_codes = _sample_offsets(codes[:, None].float(), offsets[..., output, output], "nearest")
    return values.permute(0, 2, 3, 1).contiguous(), resampled_codes[:, 0].to(codes.dtype)


def _compute_antialiasing_taps(matrices: Tensor) -> Tensor:
    """Return [taps, N, 2] offsets that give the bilinear kernel the variance that it has at the new pixel size."""
    pixel_sizes = matrices.norm(dim=1).amax(dim=1)
    tap_count = math.ceil(float(pixel_sizes.max()) - 1e-3)
    if tap_count <= 1:
        return torch.zeros(1, len(matrices), 2)
    spacings: Tensor = (2 * (pixel_sizes**2 - 1).clamp(min=0) / (tap_count**2 - 1)).sqrt()
    unit_taps = torch.tensor(list(product(range(tap_count), repeat=2))) - (tap_count - 1) / 2
    return unit_taps[:, None] * spacings[:, None]


def _sample_offsets(windows: Tensor, offsets: Tensor, mode: str) -> Tensor:
    """Sample [N, C, size, size] windows at [N, 2, H, W] offsets from their centers, in pixels."""
    grid = (offsets * (2 / windows.shape[2])).permute(0, 2, 3, 1)
    return F.grid_sample(windows, grid, mode, align_corners=False)
