"""Finds the pixels that a label raster marks as invalid."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.alpha import get_visible_mask
from rslossbench.data.io.raster import NODATA_THRESHOLD, RasterMetadata, RasterSource
from rslossbench.errors import UserError

NODATA_KEY = "nodata"
"""The key of `labels` for pixels with the declared nodata value, NaN, or a PNG's transparent value."""
TRANSPARENT_KEY = "transparent"
"""The key of `labels` for pixels that an alpha band or the file's mask hides."""


def get_invalid_masks(
    metadata: RasterMetadata, values: NDArray[Any], file_mask: NDArray[np.bool_] | None
) -> dict[str, NDArray[np.bool_]]:
    """Return the disjoint [H, W] masks of the invalid pixels among [H, W, bands] values, by key, if they have any."""
    declares_nodata = metadata.transparent_indices or metadata.bands[0].nodata is not None
    if values.shape[2] == 1 and values.dtype.kind != "f" and file_mask is None and not declares_nodata:
        return {}
    if is_one_hot(values):  # its zeros are neither nodata nor transparency
        return {} if file_mask is None or file_mask.all() else {TRANSPARENT_KEY: ~file_mask}
    is_transparent = np.zeros(values.shape[:2], dtype=np.bool_) if file_mask is None else ~file_mask
    if _has_alpha(values):
        is_transparent |= ~get_visible_mask(values[..., -1], metadata)
    masks = {TRANSPARENT_KEY: is_transparent, NODATA_KEY: _get_nodata_mask(metadata, values) & ~is_transparent}
    return {key: mask for key, mask in masks.items() if mask.any()}


def get_opaque_mask(
    metadata: RasterMetadata, values: NDArray[Any], file_mask: NDArray[np.bool_] | None
) -> NDArray[np.bool_]:
    """Return the valid pixels, without the faint ones that antialiasing leaves around a shape."""
    alpha = values[..., -1] if _has_alpha(values) else np.ones(values.shape[:2], dtype=np.uint8)
    is_opaque: NDArray[np.bool_] = alpha > alpha.max() / 2
    for is_invalid in get_invalid_masks(metadata, values, file_mask).values():
        is_opaque &= ~is_invalid
    return is_opaque


def is_one_hot(values: NDArray[Any]) -> bool:
    """Return whether each pixel of [H, W, bands] values is 1 in one of several bands, and 0 in the others."""
    if values.shape[2] == 1 or values.max() != 1 or values.min() != 0:
        return False
    return bool((np.count_nonzero(values, axis=2) == 1).all())


def has_constant_patch(channels: NDArray[Any], is_selected: NDArray[np.bool_]) -> bool:
    """Return whether 3 x 3 selected pixels of [channels, H, W] are equal, which those of a soft edge are not."""
    for _ in ("rows", "columns"):
        is_equal = (channels[:, 1:] == channels[:, :-1]).all(axis=0) & is_selected[1:] & is_selected[:-1]
        is_selected, channels = (is_equal[1:] & is_equal[:-1]).T, channels[:, 1:-1].swapaxes(1, 2)
    return bool(is_selected.any())


def make_ambiguous_validity_error(raster: RasterSource, key: str, cause: str) -> UserError:
    """Return the error for invalid pixels that may stand for a class. `key` is the key of `labels` that decides."""
    pixels = "transparent or masked pixels" if key == TRANSPARENT_KEY else "pixels with its nodata value"
    return UserError(
        f"{raster.name} has {pixels}, and {cause}, so they may be either unlabelled or a class. Add the key {key} to "
        f"labels, with the name of their class, as in {key} = 'background', or with 'ignore'. If the marking "
        "is unintended, save the masks without it."
    )


def _has_alpha(values: NDArray[Any]) -> bool:
    return values.shape[2] in (2, 4) and not is_one_hot(values)


def _get_nodata_mask(metadata: RasterMetadata, values: NDArray[Any]) -> NDArray[np.bool_]:
    first_band = values[..., 0]
    is_nodata = np.zeros(first_band.shape, dtype=np.bool_)
    if metadata.transparent_indices:
        is_nodata |= np.isin(first_band, metadata.transparent_indices)
    if values.dtype.kind == "f":
        is_nodata |= ~(abs(first_band) <= min(NODATA_THRESHOLD, float(np.finfo(values.dtype).max)))
    nodata_values = [band.nodata for band in metadata.bands[: 3 if values.shape[2] >= 3 else 1]]
    if all(value is not None and abs(value) < NODATA_THRESHOLD for value in nodata_values):
        is_nodata |= np.logical_and.reduce([values[..., band] == value for band, value in enumerate(nodata_values)])
    return is_nodata
