"""Loads the single-band images that the overlap search compares."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.indices import get_evenly_spaced_indices
from rslossbench.data.io.grid import iter_row_slices
from rslossbench.data.io.images import ImageReader
from rslossbench.data.splits.overlap.features import Luminance

_MAX_CACHED_BYTES = 2**29
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], dtype=np.float32)  # JPEG preserves this combination best
_MIN_OVERLAY_SAMPLE_SIZE = 16
_MAX_OVERLAY_SAMPLE_SIZE = 64
_MIN_OVERLAY_Z_SCORE = 5
_OVERLAY_DILATION_SIZE = 7
_MAX_OVERLAY_FRACTION = 1 / 3


class SearchImage(NamedTuple):
    """An image in the overlap search.

    Attributes:
        read: Returns the pixels as a new array.
        shape: The height and width.
        is_8_bit: Whether the stored values have 8 bits.
        is_lossy: Whether the file's format has lossy compression.
        needs_search: Two images are compared only if this is true for at least one of them.
    """

    read: Callable[[], Luminance]
    shape: tuple[int, int]
    is_8_bit: bool
    is_lossy: bool
    needs_search: bool


def read_luminance(reader: ImageReader) -> Luminance:
    """Return the luma of three bands, or else the mean of the bands. Equal pixels give equal values."""
    luminance = np.empty(reader.grid_pair.grid.shape, dtype=np.float32)
    with reader.open() as read_rows, np.errstate(invalid="ignore", over="ignore"):
        for rows in iter_row_slices(len(luminance), reader.values_per_row):
            values, valid_mask = read_rows(rows)
            if values.shape[2] == len(_LUMA_WEIGHTS):
                # Not a matrix product, whose rounding depends on the pixel's position.
                luminance[rows] = sum(values[..., band] * weight for band, weight in enumerate(_LUMA_WEIGHTS))
            else:
                luminance[rows] = values.mean(axis=2, dtype=np.float64)
            if valid_mask is not None:
                luminance[rows][~valid_mask] = np.nan
    return luminance


class LuminanceLoader:
    """Loads images through a bounded cache, with NaN for a logo or watermark that most images of a shape share."""

    def __init__(self, images: Sequence[SearchImage]) -> None:
        self._images = images
        self._cache: OrderedDict[int, Luminance] = OrderedDict()
        self._cached_bytes = 0
        indices_by_shape = defaultdict(list)
        for index, image in enumerate(images):
            indices_by_shape[image.shape].append(index)
        self._overlay_masks = {shape: self._find_overlay(indices) for shape, indices in indices_by_shape.items()}

    def load_image(self, index: int) -> Luminance:
        """Return the pixels of the image `index`."""
        image = self._read_cached_image(index)
        overlay_mask = self._overlay_masks[self._images[index].shape]
        return image if overlay_mask is None else np.where(overlay_mask, np.float32(np.nan), image)

    def _read_cached_image(self, index: int) -> Luminance:
        if index not in self._cache:
            self._cache[index] = self._images[index].read()
            self._cached_bytes += self._cache[index].nbytes
            while self._cached_bytes > _MAX_CACHED_BYTES and len(self._cache) > 1:
                self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        self._cache.move_to_end(index)
        return self._cache[index]

    def _find_overlay(self, indices: Sequence[int]) -> NDArray[np.bool_] | None:
        """Return the pixels near which the gradient has the same sign in most of the images `indices`, if any."""
        if len(indices) < _MIN_OVERLAY_SAMPLE_SIZE:
            return None
        sample = sorted(get_evenly_spaced_indices(len(indices), _MAX_OVERLAY_SAMPLE_SIZE))
        sign_sums = np.zeros((2, *self._images[indices[0]].shape), dtype=np.int8)
        for position in sample:
            image = self._read_cached_image(indices[position])
            for sums, pixels in ((sign_sums[0], image), (sign_sums[1].T, image.T)):
                sums[1:] += (pixels[1:] > pixels[:-1]).view(np.int8) - (pixels[1:] < pixels[:-1]).view(np.int8)
        edge_mask = (abs(sign_sums) >= min(len(sample), _MIN_OVERLAY_Z_SCORE * len(sample) ** 0.5)).any(axis=0)
        if not edge_mask.any():
            return None
        from scipy import ndimage

        mask: NDArray[np.bool_] = ndimage.maximum_filter(edge_mask, _OVERLAY_DILATION_SIZE)
        # A larger area means that the images are copies of each other.
        return mask if mask.mean() <= _MAX_OVERLAY_FRACTION else None
