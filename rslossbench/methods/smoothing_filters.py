"""Spatial filters of class probabilities. They consist of box filters, so their cost does not depend on the radius."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import uniform_filter

type FloatArray = NDArray[np.float32]

GUIDED_EPSILON = 0.05
"""The local variance of a standardized guide below which the guided filter averages, and above which it keeps edges."""

_GAUSSIAN_PASS_COUNT = 3
_MAX_CHANNELS_PER_MODALITY = 4
_MAX_GUIDE_CHANNELS = 6  # unless there are more modalities
_MAX_GUIDE_MAGNITUDE = 32  # a larger outlier would dominate the float32 rounding error of a local variance


def apply_gaussian_filter(scores: FloatArray, valid_mask: NDArray[np.bool_], radius: int) -> FloatArray:
    """Approximate a Gaussian filter with three box filters.

    Args:
        scores: The [C, H, W] probabilities.
        valid_mask: [H, W]. Other pixels, like those outside the array, have no weight.
        radius: The maximum distance along each axis at which a pixel affects another.

    Returns:
        The [C, H, W] filtered probabilities, with 0 outside `valid_mask`.
    """
    scores = np.where(valid_mask, scores, np.float32(0))
    for index in range(_GAUSSIAN_PASS_COUNT):
        scores = _make_box_filter(valid_mask, (radius + index) // _GAUSSIAN_PASS_COUNT)(scores)
    return scores.clip(0, 1)


def apply_guided_filter(
    scores: FloatArray, valid_mask: NDArray[np.bool_], radius: int, guide: FloatArray, epsilon: float = GUIDED_EPSILON
) -> FloatArray:
    """Apply the guided filter of He et al. 2013, which fits the scores in each window as a linear function of `guide`.

    Args:
        scores: The [C, H, W] probabilities.
        valid_mask: [H, W]. Other pixels, like those outside the array, have no weight.
        radius: The maximum distance along each axis at which a pixel affects another. The windows have half of it.
        guide: The [G, H, W] standardized imagery.
        epsilon: The ridge penalty of the fit.

    Returns:
        The [C, H, W] filtered probabilities, clipped to the range 0 to 1, with 0 outside `valid_mask`.
    """
    compute_mean, average_fits = (_make_box_filter(valid_mask, (radius + offset) // 2) for offset in (1, 0))
    scores, guide = (np.where(valid_mask, array, np.float32(0)) for array in (scores, guide))
    guide_mean = compute_mean(guide)
    covariance = np.empty((len(guide), *guide.shape), np.float32)
    for index, channel in enumerate(guide):
        products = compute_mean(channel * guide[index:]) - guide_mean[index] * guide_mean[index:]
        covariance[index, index:] = covariance[index:, index] = products
        covariance[index, index] += epsilon
    precision = _invert_matrices(covariance)
    for class_scores in scores:
        score_mean = compute_mean(class_scores)
        slopes = np.einsum("ijhw,jhw->ihw", precision, compute_mean(guide * class_scores) - guide_mean * score_mean)
        intercept = score_mean - np.einsum("ihw,ihw->hw", slopes, guide_mean)
        class_scores[:] = np.einsum("ihw,ihw->hw", average_fits(slopes), guide) + average_fits(intercept)
    return scores.clip(0, 1)


def compute_guide(values: FloatArray, mean: FloatArray, std: FloatArray, band_counts: Sequence[int]) -> FloatArray:
    """Reduce imagery to a few channels: the means of groups of adjacent standardized bands within each modality.

    Args:
        values: The [H, W, bands] pixel values of all modalities.
        mean: The [bands] means of the training pixels.
        std: The [bands] standard deviations of the training pixels.
        band_counts: The number of bands of each modality.

    Returns:
        The [G, H, W] guide.
    """
    max_group_count = min(_MAX_CHANNELS_PER_MODALITY, max(1, _MAX_GUIDE_CHANNELS // len(band_counts)))
    modalities = np.split((values - mean) / std, np.cumsum(band_counts)[:-1], axis=-1)
    groups = (np.array_split(bands, min(bands.shape[-1], max_group_count), axis=-1) for bands in modalities)
    guide = np.stack([group.mean(axis=-1) for modality_groups in groups for group in modality_groups])
    return guide.clip(-_MAX_GUIDE_MAGNITUDE, _MAX_GUIDE_MAGNITUDE)


def _make_box_filter(valid_mask: NDArray[np.bool_], radius: int) -> Callable[[FloatArray], FloatArray]:
    """Return the mean over each window's valid pixels. Its input and output are 0 outside `valid_mask`."""

    def filter_array(array: FloatArray) -> FloatArray:
        return np.asarray(uniform_filter(array, 2 * radius + 1, mode="constant", axes=(-2, -1)))

    weights = valid_mask.astype(np.float32)
    np.divide(weights, filter_array(weights), out=weights, where=valid_mask)
    return lambda array: filter_array(array) * weights


def _invert_matrices(matrices: FloatArray) -> FloatArray:
    """Invert [G, G, H, W] positive definite matrices in place by Gauss-Jordan elimination.

    `np.linalg.inv` calls LAPACK for each pixel, which is several times slower.
    """
    for index, pivot_row in enumerate(matrices):
        reciprocal = 1 / pivot_row[index]
        pivot_row[index] = 1
        pivot_row *= reciprocal
        for row in (*matrices[:index], *matrices[index + 1 :]):
            factor = row[index].copy()
            row[index] = 0
            row -= factor * pivot_row
    return matrices
