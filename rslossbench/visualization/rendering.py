"""Selects a window of a scene, and converts imagery and class maps to RGB arrays of shape [H, W, 3]."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.grid import iter_row_slices
from rslossbench.data.scenes import Imagery, LabelledScene
from rslossbench.labels.table import UNLABELLED
from rslossbench.visualization.colors import WHITE, Color
from rslossbench.visualization.layout import PANEL_SIZE

type Window = tuple[slice, slice]

_BAND_PERCENTILES = (2, 98)
_PHOTO_PERCENTILES = (0.5, 99.5)
_ELEVATION_PATTERN = re.compile(r"lidar|n?d[est]m|chm|height|elevation")
_RADAR_PATTERN = re.compile(r"sar|radar|s1[ad]?|sentinel-?1")
_POLARIZATIONS = {"vv", "vh", "hh", "hv"}
_RGB_NAMES = (("red", "green", "blue"), ("b4", "b3", "b2"))  # the codes of Sentinel-2, and of Landsat 8 and 9
_RGB_INDICES_BY_BAND_COUNT = {
    3: (0, 1, 2),
    4: (0, 1, 2),
    8: (4, 2, 1),  # WorldView
    10: (2, 1, 0),  # Sentinel-2 without its 60 m bands
    12: (3, 2, 1),
    13: (3, 2, 1),
}


def select_preview_window(scene: LabelledScene, members: NDArray[np.bool_], background: int | None) -> Window:
    """Return a window around the median foreground pixel, or else around the median labelled pixel.

    The window depends only on the labels, so it is the same for every method.
    """
    height, width = scene.codes.shape
    is_target_code = np.arange(len(members)) != UNLABELLED
    count_by_row = scene.labelled_count_by_row
    if background is not None:
        is_foreground_code = is_target_code & ~members[:, background]
        foreground_count_by_row = np.concatenate(
            [is_foreground_code.take(scene.codes[rows]).sum(axis=1) for rows in iter_row_slices(height, width)]
        )
        if foreground_count_by_row.any():
            is_target_code, count_by_row = is_foreground_code, foreground_count_by_row
    row = int(np.searchsorted(count_by_row.cumsum(), count_by_row.sum() / 2))
    columns = np.flatnonzero(is_target_code[scene.codes[row]])
    column = int(columns[len(columns) // 2]) if len(columns) else 0
    return _make_centered_slice(row, height), _make_centered_slice(column, width)


def _make_centered_slice(center: int, length: int) -> slice:
    start = max(0, min(center - PANEL_SIZE // 2, length - PANEL_SIZE))
    return slice(start, min(start + PANEL_SIZE, length))


def render_rgb(imagery: Imagery, window: Window) -> NDArray[np.uint8]:
    """Return the first date of the first modality as [H, W, 3] RGB with a contrast stretch. Nodata is black."""
    modality, raster = next(iter(imagery.rasters.items()))
    values = raster[window][..., : raster.shape[2] // imagery.date_count]
    modality_words = re.split(r"[_\s]", modality.lower())
    band_count, is_8_bit = values.shape[2], values.dtype == np.uint8
    is_radar = any(map(_RADAR_PATTERN.fullmatch, modality_words)) or bool(_POLARIZATIONS & set(imagery.band_names))
    is_photo = False
    if band_count == 1 or (band_count != 3 and any(map(_ELEVATION_PATTERN.fullmatch, modality_words))):
        channels = _to_decibels(values[..., :1]) if is_radar else values[..., :1]
    elif is_radar:
        decibels = _to_decibels(values[..., :2])
        channels = np.dstack([decibels, decibels[..., 0] - decibels[..., 1]])
    elif band_count == 2:
        channels = values[..., [0, 1, 0]]
    elif indices := _find_rgb_indices(imagery.band_names, band_count, is_8_bit):
        channels, is_photo = values[..., indices], is_8_bit
    else:  # a mean has less noise than a single band, which may lie in an absorption window or show a cloudy date
        channels = np.dstack([third.mean(axis=2, dtype=np.float32) for third in np.array_split(values, 3, 2)[::-1]])
    channels = channels.astype(np.float32)
    if (nodata_mask := imagery.get_nodata_mask(window)) is not None:
        channels[nodata_mask] = np.nan
    if is_photo:  # one stretch for all bands preserves the hues
        return _stretch_contrast(channels, _PHOTO_PERCENTILES)
    stretched = np.dstack([_stretch_contrast(channel, _BAND_PERCENTILES) for channel in np.moveaxis(channels, 2, 0)])
    return stretched.repeat(3 // stretched.shape[2], axis=2)


def _find_rgb_indices(band_names: Sequence[str | None], band_count: int, is_8_bit: bool) -> list[int] | None:
    """Return the indices of red, green and blue, of the first date if there are several."""
    for rgb_names in _RGB_NAMES:
        if set(rgb_names) <= set(band_names[:band_count]):
            return [band_names.index(name) for name in rgb_names]
    if is_8_bit and band_count in (6, 9):  # several dates of RGB
        return [0, 1, 2]
    return list(_RGB_INDICES_BY_BAND_COUNT.get(band_count, ())) or None


def _to_decibels(values: NDArray[np.generic]) -> NDArray[np.float32]:
    """Convert backscatter to decibels, unless it has 8 bits or negative values, which imply that it was converted."""
    backscatter = values.astype(np.float32)
    if values.dtype == np.uint8 or (backscatter < 0).mean() > (backscatter > 0).mean() / 10:
        return backscatter
    return 10 * np.log10(np.where(backscatter > 0, backscatter, np.float32("nan")))


def _stretch_contrast(values: NDArray[np.float32], percentiles: tuple[float, float]) -> NDArray[np.uint8]:
    finite_values = values[np.isfinite(values)]
    low, high = np.percentile(finite_values, percentiles) if finite_values.size else (0, 1)
    if low == high:  # a few objects on a constant background
        low, high = np.percentile(finite_values, (0, 100))
    stretched = np.nan_to_num((values - low) / ((high - low) or 1))
    return np.asarray(stretched.clip(0, 1) * 255, dtype=np.uint8)


def render_class_map(class_map: NDArray[Any], colors: Sequence[Color]) -> NDArray[np.uint8]:
    """Return the color of each class index, and white for any other value."""
    palette = np.array([WHITE, *colors, WHITE], dtype=np.uint8)
    return palette.take(class_map.astype(np.intp) + 1, axis=0, mode="clip")
