"""Decides from its values whether a band that is tagged as alpha is a mask or imagery.

GDAL tags the fourth band of every 8-bit TIFF as alpha, so the tag alone does not distinguish an orthomosaic's
transparency from near infrared. A mask is opaque, except for gradients or compression artifacts at its edges.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.indices import get_evenly_spaced_indices
from rslossbench.data.io.grid import iter_row_slices
from rslossbench.data.io.raster import RasterMetadata, RasterSource
from rslossbench.errors import UserError

_MAX_SAMPLED_FILES = 32
_MAX_SAMPLED_FILE_PIXELS = 2**26  # in total, because sampling a PNG decodes all of it
_STRIP_COUNT = 16
_ROWS_PER_STRIP = 16
_MAX_SAMPLED_COLUMNS = 4096

# Fractions of the opaque value
_LOSSY_TOLERANCE = 1 / 32
_MIDTONE_MARGIN = 1 / 8
_LOSSY_MIDTONE_MARGIN = 1 / 4  # exceeds the amplitude of JPEG ringing
# Fractions of the visible pixels
_MAX_TEXTURED_FRACTION = 0.02
_MIN_OPAQUE_FRACTION = 0.05
_CONCLUSIVE_OPAQUE_FRACTION = 0.5
_MAX_PLATEAU_OPAQUE_FRACTION = 0.9
_MIN_GRADIENT_FRACTION = 0.6  # of the semitransparent pixels

_counts_by_raster: WeakKeyDictionary[RasterSource, Counter[str]] = WeakKeyDictionary()


class AlphaContent(Enum):
    """What the values of a band that is tagged as alpha indicate."""

    MASK = auto()
    IMAGERY = auto()
    SMOOTH = auto()  # neither opaque nor textured, like infrared over water or a tile inside a feathered edge
    EMPTY = auto()  # zero, except where all bands are saturated
    AMBIGUOUS = auto()


def find_alpha_index(metadata: RasterMetadata) -> int | None:
    """Return the zero-based index of the last band whose color or name is alpha, or None if there is none."""
    if metadata.has_alpha:
        return metadata.band_count - 1
    indices = [
        index
        for index, band in enumerate(metadata.declared_bands)
        if index and "alpha" in (band.color, (band.name or "").lower())
    ]
    return indices[-1] if indices else None


def get_visible_mask(alpha: NDArray[Any], metadata: RasterMetadata) -> NDArray[np.bool_]:
    """Return where the values of an alpha band are not transparent."""
    # Lossy compression leaves small values in the transparent area near an edge.
    return alpha > (np.iinfo(np.uint8).max // 2 if metadata.is_lossy and alpha.dtype == np.uint8 else 0)


def classify_alpha_band(rasters: Sequence[RasterSource]) -> AlphaContent:
    """Classify the values of the tagged band, jointly for rasters that all have one."""
    counts = _count_pixels_in_sample(rasters)
    visible_count = counts["opaque"] + counts["semitransparent"]
    if not visible_count:
        return AlphaContent.EMPTY
    if counts["textured"] > _MAX_TEXTURED_FRACTION * visible_count:
        return AlphaContent.IMAGERY
    opaque_fraction = counts["opaque"] / visible_count
    has_gradients = counts["gradient"] >= _MIN_GRADIENT_FRACTION * counts["semitransparent"]
    has_plateaus = opaque_fraction < _MAX_PLATEAU_OPAQUE_FRACTION and not has_gradients
    if opaque_fraction < _MIN_OPAQUE_FRACTION or (has_plateaus and not counts["transparent"]):
        return AlphaContent.SMOOTH
    is_feathered = counts["transparent"] and has_gradients
    is_mask = opaque_fraction >= _CONCLUSIVE_OPAQUE_FRACTION or is_feathered
    return AlphaContent.MASK if is_mask else AlphaContent.AMBIGUOUS


def decide_alpha_mask(rasters: Sequence[RasterSource]) -> bool | None:
    """Return whether the tagged band of `rasters` is a mask, or None if its content is `AlphaContent.EMPTY`.

    Raises:
        UserError: If the values are typical of neither a mask nor imagery.
    """
    content = classify_alpha_band(rasters)
    if content == AlphaContent.AMBIGUOUS or (content == AlphaContent.SMOOTH and rasters[0].metadata.has_alpha):
        raise UserError(
            f"A band of {rasters[0].name} is declared as alpha, but most pixels are semitransparent. "
            "Set alpha = false in its source to read it as imagery, or alpha = true if it is an alpha channel."
        )
    return None if content == AlphaContent.EMPTY else content == AlphaContent.MASK


def _count_pixels_in_sample(rasters: Sequence[RasterSource]) -> Counter[str]:
    """Sum the counts of evenly spaced rasters. If none has a visible pixel, continue with the other rasters."""
    sampled_indices = get_evenly_spaced_indices(len(rasters), _MAX_SAMPLED_FILES)
    counts: Counter[str] = Counter()
    file_count = pixel_count = 0
    for raster in dict.fromkeys([*(rasters[index] for index in sampled_indices), *rasters]):
        if raster not in _counts_by_raster:
            _counts_by_raster[raster] = _count_raster_pixels(raster)
        counts += _counts_by_raster[raster]
        file_count, pixel_count = file_count + 1, pixel_count + math.prod(raster.metadata.grid.shape)
        if _has_visible_pixels(counts) and (file_count >= _MAX_SAMPLED_FILES or pixel_count > _MAX_SAMPLED_FILE_PIXELS):
            break
    return counts


def _has_visible_pixels(counts: Counter[str]) -> bool:
    return bool(counts["opaque"] or counts["semitransparent"])


def _count_raster_pixels(raster: RasterSource) -> Counter[str]:
    """Count the pixels of evenly spaced strips. If none is visible, search the other rows."""
    metadata = raster.metadata
    height, width = metadata.grid.shape
    columns = slice(None, None, math.ceil(width / _MAX_SAMPLED_COLUMNS))
    with raster.open() as read_window:
        strips = [read_window(rows, slice(None))[0][:, columns].copy() for rows in _iter_strips(height)]
        counts = _count_pixels(strips, metadata)
        for rows in iter_row_slices(height, width * metadata.band_count):
            if _has_visible_pixels(counts) or height <= _STRIP_COUNT * _ROWS_PER_STRIP:
                break
            counts += _count_pixels([read_window(rows, slice(None))[0]], metadata)
    return counts


def _iter_strips(height: int) -> Iterator[slice]:
    if height <= _STRIP_COUNT * _ROWS_PER_STRIP:
        yield slice(0, height)
        return
    for top in np.linspace(0, height - _ROWS_PER_STRIP, _STRIP_COUNT).astype(int).tolist():
        yield slice(top, top + _ROWS_PER_STRIP)


def _count_pixels(windows: Sequence[NDArray[Any]], metadata: RasterMetadata) -> Counter[str]:
    """Count the pixels of [H, W, bands] windows by the value and the neighborhood of their tagged band."""
    index = find_alpha_index(metadata)
    assert index is not None
    alphas = [np.nan_to_num(window[..., index].astype(np.float64), posinf=0, neginf=0) for window in windows]
    opaque_value = _find_opaque_value(max(alpha.max() for alpha in alphas), metadata.is_lossy)
    counts: Counter[str] = Counter()
    for window, alpha in zip(windows, alphas, strict=True):
        opacity = alpha.clip(0) / opaque_value
        is_transparent = opacity <= (_LOSSY_TOLERANCE if metadata.is_lossy else 0)
        is_opaque = opacity >= 1 - _LOSSY_TOLERANCE
        is_semitransparent = ~is_transparent & ~is_opaque
        # Clouds, snow and white fill saturate all bands, so they do not indicate a mask.
        is_saturated = (abs(window[..., :index] / opaque_value - 1) <= _LOSSY_TOLERANCE).all(axis=2)
        # The product of the differences to both neighbors is positive on a gradient, and negative at an extremum.
        vertical, horizontal = (np.diff(np.pad(opacity, 1, mode="edge"), axis=axis) for axis in (0, 1))
        products = np.stack([(vertical[1:] * vertical[:-1])[:, 1:-1], (horizontal[:, 1:] * horizontal[:, :-1])[1:-1]])
        is_midtone = abs(opacity - 0.5) < 0.5 - (_LOSSY_MIDTONE_MARGIN if metadata.is_lossy else _MIDTONE_MARGIN)
        masks = {
            "transparent": is_transparent,
            "opaque": is_opaque & ~is_saturated,
            "semitransparent": is_semitransparent,
            "gradient": is_semitransparent & (products > 0).any(axis=0),
            "textured": is_midtone & (products < 0).any(axis=0),
        }
        counts.update({name: int(mask.sum()) for name, mask in masks.items()})
    return counts


def _find_opaque_value(max_value: float, is_lossy: bool) -> int:
    """Return 1, or else the maximum of the smallest bit depth from 8 that contains `max_value`."""
    if max_value <= 1 and not is_lossy:
        return 1
    return int(2 ** max(8, math.ceil(max_value).bit_length()) - 1)
