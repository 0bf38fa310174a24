"""Decides whether two images show the same pixels under a proposed alignment."""

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from rslossbench.data.splits.overlap.candidates import KEYPOINT_VOTES, Alignment
from rslossbench.data.splits.overlap.features import CELL_SIZE, ORIENTATIONS, Luminance

_MAX_CELLS = 2**12
_MAX_SINGLE_VOTE_PIXELS = 2**12  # a larger overlap contains several keypoints
_MIN_EXACT_VALUE_COUNT = 14
_MIN_CORRELATION = 0.5
_MAX_CORRELATION = 0.995
_MIN_Z_SCORE = 8
_MIN_COPY_SUPPORT = 0.15
_MIN_RESCALED_CORRELATION = 0.98
_MIN_EDITED_COPY_CORRELATION = 0.92
_MAX_JPEG_ERROR = 2  # of the mean of a cell, in 8-bit levels; it is typically 1.2 at quality 50
_MIN_DETAIL_SIMILARITY = 0.4
_MAX_JPEG_DETAIL_AMPLITUDE = 1  # in 8-bit levels; stronger details correlate after compression
_MAX_REFINEMENT_STEPS = 3
_ROTATIONS: list[list[list[int]]] = ORIENTATIONS.tolist()
_SIGNS = np.repeat([-1, 1], CELL_SIZE // 2)
_GRADIENT_FILTERS = np.array([np.tile(_SIGNS, CELL_SIZE), np.repeat(_SIGNS, CELL_SIZE)], dtype=np.float64)
_ROWS, _COLUMNS = np.indices((CELL_SIZE, CELL_SIZE)).reshape(2, -1)
_QUADRATIC_TERMS = np.array([_ROWS**y * _COLUMNS**x for y in range(3) for x in range(3 - y)])
_DETAIL_BASIS = np.linalg.svd(_QUADRATIC_TERMS).Vh[len(_QUADRATIC_TERMS) :].T
"""An orthonormal basis of the cells that are orthogonal to every quadratic surface."""

type _Window = tuple[slice, slice]


def verify_alignment(
    alignment: Alignment, votes: int, source: Luminance, target: Luminance, is_8_bit: bool, is_lossy: bool
) -> Alignment | None:
    """Compare two images throughout their proposed overlap.

    Args:
        alignment: The proposed alignment.
        votes: Its votes from matching features.
        source: The image `alignment.source`.
        target: The image `alignment.target`.
        is_8_bit: Whether the images have 8-bit values, so that they may have JPEG artifacts.
        is_lossy: Whether one is stored with lossy compression, which may have removed its details.

    Returns:
        `alignment` with a refined offset, or None if the images do not overlap in this way.
    """
    source_pixels, target_pixels = _crop_overlap(alignment, source, target)
    if min(target_pixels.shape) < CELL_SIZE:
        return None
    if votes <= KEYPOINT_VOTES and target_pixels.size > _MAX_SINGLE_VOTE_PIXELS:
        return None
    is_copy = source_pixels.size == source.size == target.size
    correlation = _compare_pixels(source_pixels, target_pixels, is_copy)
    if correlation and not is_copy and source.shape == target.shape:
        # A logo or a frame also matches at the same position of both images.
        window = _get_overlap_window(alignment, source.shape, target.shape)
        if _compare_pixels(source[window], target_pixels) >= correlation:
            return None
    # Smooth imagery also correlates at a wrong offset, and across the common edge of adjacent images.
    for _ in range(_MAX_REFINEMENT_STEPS):
        if correlation in (0, 1):
            return alignment if correlation else None
        neighbors = [
            alignment._replace(x=alignment.x + x, y=alignment.y + y) for x, y in ((1, 0), (-1, 0), (0, 1), (0, -1))
        ]
        correlations = [_compare_pixels(*_crop_overlap(neighbor, source, target), is_copy) for neighbor in neighbors]
        if max(correlations) <= correlation:
            break
        correlation, alignment = max(zip(correlations, neighbors, strict=True))
    else:
        return None
    pixels = _crop_overlap(alignment, source, target)
    # Unrelated smooth images have similar gradients by chance, and images of one pattern differ only in their noise.
    similarity, amplitude = _compare_details(*pixels)
    has_same_details = similarity >= _MIN_DETAIL_SIMILARITY
    if has_same_details and correlation >= (_MIN_EDITED_COPY_CORRELATION if is_copy else _MIN_RESCALED_CORRELATION):
        return alignment
    if not is_8_bit or not (has_same_details or (is_lossy and amplitude <= _MAX_JPEG_DETAIL_AMPLITUDE)):
        return None
    # Rows of identical houses correlate as well as a low-quality JPEG does, but differ by more than its artifacts.
    # Only a well-supported alignment may have many outliers, as a watermark causes.
    error = _compute_error(*pixels, 0.5 if votes > KEYPOINT_VOTES else 0.75, match_contrast=has_same_details)
    return alignment if error <= _MAX_JPEG_ERROR else None


def _get_overlap_window(alignment: Alignment, source_shape: tuple[int, ...], target_shape: tuple[int, ...]) -> _Window:
    """Return the rows and columns of the target that the source covers."""
    left, top, height, width = _get_bounds(alignment, source_shape)
    return _clip_span(top, height, target_shape[0]), _clip_span(left, width, target_shape[1])


def _get_bounds(alignment: Alignment, source_shape: tuple[int, ...]) -> tuple[int, int, int, int]:
    """Return the left, top, height and width of the source in the pixel coordinates of the target."""
    x_extent, y_extent = (x * source_shape[1] + y * source_shape[0] for x, y in _ROTATIONS[alignment.orientation])
    return alignment.x + min(x_extent, 0), alignment.y + min(y_extent, 0), abs(y_extent), abs(x_extent)


def _clip_span(start: int, length: int, limit: int) -> slice:
    return slice(max(start, 0), max(min(start + length, limit), 0))


def _crop_overlap(alignment: Alignment, source: Luminance, target: Luminance) -> tuple[Luminance, Luminance]:
    """Return views of the overlap in both images, in the orientation of `target`."""
    left, top, height, width = _get_bounds(alignment, source.shape)
    rotation = _ROTATIONS[alignment.orientation]
    x_sign, y_sign = map(sum, rotation)
    oriented = (source if rotation[0][0] else source.T)[::y_sign, ::x_sign]
    source_window = _clip_span(-top, target.shape[0], height), _clip_span(-left, target.shape[1], width)
    return oriented[source_window], target[_get_overlap_window(alignment, source.shape, target.shape)]


def _compare_pixels(first: Luminance, second: Luminance, is_copy: bool = False) -> float:
    """Return 1 for equal textured pixels, the correlation of the gradients if it is significant, and otherwise 0."""
    if min(first.shape) < CELL_SIZE:
        return 0
    cells = _sample_cells(first, second)
    if (cells[0] == cells[1]).all() and len(np.unique(cells[0])) >= _MIN_EXACT_VALUE_COUNT:
        return 1
    gradients = _GRADIENT_FILTERS @ cells.transpose(0, 2, 1)  # [image, axis, cell]
    magnitudes = abs(gradients)
    scales = magnitudes.sum(axis=2, keepdims=True) / max(cells.shape[1], 1)
    if not scales.all():
        return 0
    # Saturation keeps the edges of a logo or of padding from outweighing the rest of the overlap.
    first_gradients, second_gradients = np.tanh(gradients / scales)
    products = first_gradients * second_gradients
    norms = np.sqrt(np.vecdot(first_gradients, first_gradients) * np.vecdot(second_gradients, second_gradients))
    # Both axes must agree, because a straight edge matches at any offset along it.
    correlation = min(float((products.sum(axis=1) / norms).min()), _MAX_CORRELATION)
    if correlation < _MIN_CORRELATION or (is_copy and products.mean() < _MIN_COPY_SUPPORT):
        return 0
    # If the strong gradients are equal, compression is lossless, so the weak ones of a true overlap are equal too.
    is_equal = (cells[0] == cells[1]).all(axis=1)
    is_strong, is_textured = (magnitudes[0] > scales[0]).any(axis=0), magnitudes.any(axis=(0, 1))
    if is_equal[is_strong].sum() > is_strong.sum() / 2 and is_equal[is_textured].mean() < 1 / 2:
        return 0
    sample_size = float((np.abs(products).sum(axis=1) ** 2 / np.vecdot(products, products)).min())
    return correlation if math.atanh(correlation) * math.sqrt(sample_size) >= _MIN_Z_SCORE else 0


def _compare_details(first: Luminance, second: Luminance) -> tuple[float, float]:
    """Return the median cosine similarity and the median RMS of the cells' residuals from a quadratic surface."""
    cells = _sample_cells(first, second).astype(np.float64)
    details = (cells - cells[..., :1]) @ _DETAIL_BASIS
    norms = np.linalg.norm(details, axis=2)
    is_textured = (norms > 1e-6 * np.ptp(cells, axis=2)).all(axis=0)
    if not is_textured.any():
        return 0, 0
    similarities = np.vecdot(*details[:, is_textured]) / norms[:, is_textured].prod(axis=0)
    return float(np.median(similarities)), float(np.median(norms.min(axis=0))) / CELL_SIZE


def _compute_error(first: Luminance, second: Luminance, quantile: float, match_contrast: bool) -> float:
    """Return a quantile of the differences of the textured cells' means, or the lower one after matching contrast."""
    cells = _sample_cells(first, second)
    deviations = cells[0].std(axis=1)
    means = cells[:, deviations >= min(deviations.mean(), deviations.max())].mean(axis=2)
    errors = [means[0] - means[1]]
    if match_contrast and (spreads := means.std(axis=1)).all():
        first_means, second_means = (means - means.mean(axis=1, keepdims=True)) * (spreads.max() / spreads[:, None])
        errors.append(first_means - second_means)
    return float(np.quantile(np.abs(errors), quantile, axis=1).min())


def _sample_cells(first: Luminance, second: Luminance) -> NDArray[np.float32]:
    """Return the [2, N, CELL_SIZE ** 2] values of up to about `_MAX_CELLS` evenly spaced cells without nodata."""
    step = max(CELL_SIZE // 2, math.ceil(math.sqrt(first.size / _MAX_CELLS)))
    # The cells are the last axis in memory, because NumPy is slow on a short last axis.
    shape = (CELL_SIZE, CELL_SIZE, *((length - CELL_SIZE) // step + 1 for length in first.shape))
    windows = [
        as_strided(pixels, shape, (*pixels.strides, *(step * stride for stride in pixels.strides)))
        for pixels in (first, second)
    ]
    cells = np.array(windows).reshape(2, CELL_SIZE**2, -1).swapaxes(1, 2)
    return cells[:, ~np.isnan(cells[0] + cells[1]).any(axis=1)] if np.isnan(cells).any() else cells
