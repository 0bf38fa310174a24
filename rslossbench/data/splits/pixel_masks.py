"""Samples the pixel masks of the single-scene splits, which docs/guide/splits.md describes.

`labels` is always an [H, W] array of label indices, with 0 for unlabelled pixels.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import ndimage

type Labels = NDArray[np.uint16]
type Mask = NDArray[np.bool_]

_HOLDOUT_REGION_FRACTION = 0.25


def sample_split_masks(split_type: str, parameters: list[float], labels: Labels, rng: Generator) -> tuple[Mask, Mask]:
    """Return the training mask and the test mask for a split type and its parameters, as `parse_split` returns them."""
    if split_type == "blocks":
        block_size, fraction, buffer_width = parameters
        return _sample_blocks(labels, int(block_size), fraction, int(buffer_width), rng)
    if split_type == "random":
        train_mask = _sample_pixels(labels, partial(_get_sample_size, parameters[0]), rng)
    else:
        train_mask = _sample_regions(labels, parameters[0], rng)
    return train_mask, (labels > 0) & ~train_mask


def sample_holdout_mask(holdout: str, training_labels: Labels, rng: Generator) -> Mask:
    """Return the mask of the training pixels to move to validation. Every label retains some training pixels."""
    if holdout == "half":
        return _sample_pixels(training_labels, lambda pixel_count: pixel_count // 2, rng)
    return _sample_regions(training_labels, _HOLDOUT_REGION_FRACTION, rng)


def _get_sample_size(size: float, pixel_count: int) -> int:
    """Return the number of training pixels of one label. A `size` below 1 is a fraction, which is rounded half up."""
    if size >= 1:
        return min(int(size), (pixel_count + 1) // 2)
    exact_size = round(size * pixel_count, 6)  # 0.35 * 90 is below 31.5 in floating point
    return max(1, min(math.floor(exact_size + 0.5), pixel_count - 1))


def _sample_blocks(
    labels: Labels, block_size: int, fraction: float, buffer_width: int, rng: Generator
) -> tuple[Mask, Mask]:
    """Select `fraction` of the blocks for training, and the pixels beyond `buffer_width` from them for testing."""
    block_rows, block_columns = (np.arange(length) // block_size for length in labels.shape)
    block_mask = np.zeros((block_rows[-1] + 1, block_columns[-1] + 1), dtype=np.bool_)
    block_mask.flat[rng.permutation(block_mask.size)[: max(1, round(fraction * block_mask.size))]] = True
    train_mask = block_mask[np.ix_(block_rows, block_columns)]
    dilated_mask = ndimage.maximum_filter(train_mask, 2 * min(buffer_width, max(labels.shape)) + 1)
    return (labels > 0) & train_mask, (labels > 0) & ~dilated_mask


def _sample_pixels(labels: Labels, get_sample_size: Callable[[int], int], rng: Generator) -> Mask:
    """Select `get_sample_size(pixel_count)` pixels of each label."""
    mask = np.zeros(labels.shape, dtype=np.bool_)
    for (pixel_indices,) in ndimage.value_indices(labels.ravel(), ignore_value=0).values():
        mask.flat[rng.choice(pixel_indices, get_sample_size(len(pixel_indices)), replace=False)] = True
    return mask


def _sample_regions(labels: Labels, fraction: float, rng: Generator) -> Mask:
    """Select `fraction` of the 8-connected regions of each label that has several: at least one, and never all."""
    mask = np.zeros(labels.shape, dtype=np.bool_)
    for label in np.unique(labels[labels > 0]):
        region_ids, region_count = ndimage.label(labels == label, np.ones((3, 3)))
        if region_count > 1:
            sample_size = np.clip(round(fraction * region_count), 1, region_count - 1)
            mask |= np.isin(region_ids, 1 + rng.permutation(region_count)[:sample_size])
    return mask
