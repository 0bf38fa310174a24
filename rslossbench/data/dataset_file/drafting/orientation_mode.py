"""Infers whether labels were drawn on images as displayed, or on their stored pixels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.indices import get_evenly_spaced_indices
from rslossbench.data.io.raster import OrientationMode, RasterSource

_MAX_SAMPLED_PAIRS = 8
_MAX_SAMPLED_SIZE = 256
_MAX_WINDOW_SIZE = 4096
_MIN_SCORE_RATIO = 2
_MIN_MEAN_SCORE = 0.01


def infer_orientation_mode(pairs: Sequence[tuple[RasterSource, RasterSource]]) -> OrientationMode | None:
    """Return the mode in which the masks fit the images far better, or None if there is no such mode.

    Args:
        pairs: Images, each with a mask whose orientation tag differs from the image's.
    """
    sample = [pairs[index] for index in get_evenly_spaced_indices(len(pairs), _MAX_SAMPLED_PAIRS)]
    modes: list[OrientationMode] = ["apply", "ignore"]
    scores = {
        mode: sum(_score_pair(image.with_orientation(mode), mask.with_orientation(mode)) for image, mask in sample)
        for mode in modes
    }
    other_mode, best_mode = sorted(modes, key=scores.__getitem__)
    min_score = _MIN_SCORE_RATIO * scores[other_mode] + _MIN_MEAN_SCORE * len(sample)
    return best_mode if scores[best_mode] > min_score else None


def _score_pair(image: RasterSource, mask: RasterSource) -> float:
    """Return the fraction of the image's variance that the mask's values explain, or -1 if the shapes differ."""
    if image.metadata.grid.shape != mask.metadata.grid.shape:
        return -1
    pixels = _sample_grid(image)
    pixels -= pixels.mean(axis=0)
    codes = np.unique(_sample_grid(mask), axis=0, return_inverse=True)[1].ravel()
    sums = np.array([np.bincount(codes, band) for band in pixels.T])
    return float((sums**2 / np.bincount(codes)).sum() / ((pixels**2).sum() or 1))


def _sample_grid(raster: RasterSource) -> NDArray[np.float64]:
    """Return the [N, bands] values of a regular grid of pixels."""
    height, width = raster.metadata.grid.shape
    step = min(max(height, width), _MAX_WINDOW_SIZE) // _MAX_SAMPLED_SIZE + 1
    with raster.open() as read_window:
        # Only a central window, since a TIFF may be larger than memory.
        top, left = (max(0, length - _MAX_WINDOW_SIZE) // 2 for length in (height, width))
        pixels = read_window(slice(top, height - top), slice(left, width - left))[0][::step, ::step]
    return np.nan_to_num(pixels.reshape(-1, pixels.shape[2]).astype(np.float64))
