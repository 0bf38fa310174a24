"""Fixed spatial filters that are equivariant to flips and to rotations by 90°.

Each takes [N, channels, h, w] and does not pad, so its output is smaller than its input.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from rslossbench.models.patch.base import crop_border

TEXTURE_MARGIN = 6
TEXTURE_COUNT = 12

_CENTER = 4  # the index of the pixel itself in a 3×3 neighborhood
_VARIOGRAM_EPSILON = 0.01  # in standard deviations; smaller differences are not texture


def _get_neighbors(images: Tensor, dilation: int) -> list[Tensor]:
    """Return the 9 shifted views of a dilated 3×3 neighborhood in row-major order. View n is opposite view 8 - n."""
    height, width = images.shape[2] - 2 * dilation, images.shape[3] - 2 * dilation
    offsets = (0, dilation, 2 * dilation)
    return [images[..., top : top + height, left : left + width] for top in offsets for left in offsets]


def apply_closing(images: Tensor, kernel_size: int) -> Tensor:
    """Apply a morphological closing, which fills gaps such as those between rows of vines.

    The output lacks `kernel_size - 1` pixels at each edge.
    """
    return -_apply_max_filter(-_apply_max_filter(images, kernel_size), kernel_size)


def _apply_max_filter(images: Tensor, kernel_size: int) -> Tensor:
    """Return the maximum of each square of `kernel_size` pixels, computed separably."""
    for dim in (2, 3):
        length = images.shape[dim] - kernel_size + 1
        maximum = images.narrow(dim, 0, length)
        for start in range(1, kernel_size):
            maximum = torch.maximum(maximum, images.narrow(dim, start, length))
        images = maximum
    return images


def compute_curvatures(images: Tensor, lag: int) -> Tensor:
    """Return the [4, N, channels, h - 2 lag, w - 2 lag] absolute second differences along the axes and diagonals."""
    neighbors = _get_neighbors(images, lag)
    return torch.stack([neighbors[n] + neighbors[8 - n] - 2 * neighbors[_CENTER] for n in range(4)]).abs()


def compute_textures(band: Tensor) -> Tensor:
    """Map one band to `TEXTURE_COUNT` texture features, which lack `TEXTURE_MARGIN` pixels at each edge."""
    features = [band, *(apply_closing(band, kernel_size) for kernel_size in (3, 5, 7))]
    variogram = []
    for lag in (1, 2, 3):
        neighbors = _get_neighbors(band, lag)
        center = neighbors[_CENTER]
        mean_difference = torch.stack([neighbor - center for neighbor in neighbors]).abs().sum(dim=0) / 8
        variogram.append(crop_border(F.avg_pool2d(mean_difference, 5, stride=1), 3 - lag))
        curvatures = torch.cat(compute_curvatures(band, lag).unbind(), dim=1)
        # The minimum is the curvature along a row of trees or a ridge, and the maximum that across it.
        minimum, maximum = F.avg_pool2d(curvatures, 3, stride=1).aminmax(dim=1, keepdim=True)
        features += [minimum.sqrt(), maximum.sqrt()]
    # Ratios measure the period of a pattern regardless of its contrast, so they generalize between fields.
    features += [variogram[n] / (variogram[n + 1] + _VARIOGRAM_EPSILON) for n in range(2)]
    output_height = band.shape[2] - 2 * TEXTURE_MARGIN
    return torch.cat([crop_border(feature, (feature.shape[2] - output_height) // 2) for feature in features], dim=1)


def compute_edge_weights(guide: Tensor, dilation: int) -> Tensor:
    """Return [9, N, 1, h, w] bilateral weights: the softmax over neighbors of minus the squared distance in `guide`."""
    neighbors = _get_neighbors(guide, dilation)
    squared_distances = [(neighbor - neighbors[_CENTER]).square_().sum(dim=1, keepdim=True) for neighbor in neighbors]
    return torch.stack(squared_distances).neg_().softmax(dim=0)


def average_neighbors(images: Tensor, weights: Tensor, dilation: int) -> Tensor:
    """Return the weighted mean of each pixel's 3×3 neighborhood. `weights` is center-cropped to the output size."""
    neighbors = _get_neighbors(images, dilation)
    weights = crop_border(weights, (weights.shape[-1] - neighbors[0].shape[-1]) // 2)
    total = neighbors[0] * weights[0]
    for neighbor, weight in zip(neighbors[1:], weights[1:], strict=True):
        total.addcmul_(neighbor, weight)
    return total
