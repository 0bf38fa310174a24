"""The `boundary-iou` metric. It holds one bit per class and pixel, for a few rows of an image at a time."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from rslossbench.labels.table import compute_negative_mask, compute_positive_mask
from rslossbench.metrics import NO_PREDICTION, Truth, compute_foreground_mean

type _Bits = NDArray[np.uint8]
"""Masks of shape [..., ceil(C / 8), rows, W], with class c in bit c % 8 of plane c // 8."""

_BYTES_PER_SLICE = 2**18


class BoundaryIoU:
    """Boundary IoU (Cheng et al. 2021): the IoU of the pixels within `distance` pixels of each class's contour.

    The distance is the larger of the row and column offsets. Pixels whose label does not decide a class are ignored,
    and neither they nor the image border form a contour. The value is the mean over the foreground classes.
    """

    def __init__(self, class_names: Sequence[str], distance: Annotated[int, Field(ge=1, le=255)] = 3) -> None:
        self.class_names, self.distance = class_names, distance
        self.background: int | None = None
        self._counts = np.zeros((3, len(class_names)), np.int64)  # the true boundary, the intersection, the union
        self._class_bits = _pack_classes(np.eye(len(class_names), NO_PREDICTION + 1, dtype=np.bool_))

    def start_image(self) -> "BoundaryCounter":
        """Return a counter that adds the rows of one image to this metric."""
        return BoundaryCounter(self._counts, self._class_bits, self.distance)

    def add(self, prediction: NDArray[np.uint8], truth: Truth) -> None:
        """Accumulate one full image."""
        counter = self.start_image()
        counter.add_rows(truth.members, truth.codes, prediction)
        counter.finish()

    def compute_class_values(self) -> dict[str, float | None]:
        """Return the score of each class, or None if its labels have no boundary."""
        return {
            name: intersection / union if true_count else None
            for name, (true_count, intersection, union) in zip(self.class_names, self._counts.T.tolist(), strict=True)
        }

    def value(self) -> float | None:
        """Return the mean of the classes other than `background`."""
        return compute_foreground_mean(self.compute_class_values().values(), self.background)


class BoundaryCounter:
    """Counts the boundary pixels of one image, whose rows arrive from top to bottom.

    A row is counted once the `distance` rows below it are known, so the result does not depend on the chunks.
    """

    def __init__(self, counts: NDArray[np.int64], class_bits: _Bits, distance: int) -> None:
        self._counts, self._class_bits, self._distance = counts, class_bits, distance
        self._slices: list[_Bits] = []
        self._row_count = 0
        self._counted_row_count = 0  # the first rows of `_slices`, which remain as context

    def add_rows(
        self,
        members: NDArray[np.bool_],
        codes: NDArray[Any],
        prediction: NDArray[np.uint8],
        masks: NDArray[np.bool_] | None = None,
    ) -> None:
        """Add the next rows. The arguments are those of `ConfusionCounts.from_prediction`."""
        positive_bits = _pack_classes(compute_positive_mask(members).T)
        negative_bits = _pack_classes(compute_negative_mask(members).T)
        slice_height = max(1, _BYTES_PER_SLICE // (codes.shape[1] * len(positive_bits)))
        for top in range(0, len(codes), slice_height):
            rows = slice(top, top + slice_height)
            indices = codes[rows].astype(np.intp)
            positive, negative = positive_bits.take(indices, axis=1), negative_bits.take(indices, axis=1)
            if masks is None:
                predicted = self._class_bits.take(prediction[rows], axis=1)
            else:
                predicted = _pack_classes(masks[:, rows])
            decided = positive | negative
            self._slices.append(np.array([[positive, predicted & decided], [negative, ~predicted & decided]]))
            self._row_count += len(indices)
            if self._row_count >= 4 * self._distance:  # so that at most half of the work is on context rows
                self._count_rows(self._row_count - self._distance)

    def finish(self) -> None:
        """Count the last rows."""
        if self._slices:
            self._count_rows(self._row_count)

    def _count_rows(self, stop: int) -> None:
        """Count the buffered rows above `stop`, and drop those that no later row depends on."""
        bits = np.concatenate(self._slices, axis=-2)
        (inside, outside), rows = bits, slice(self._counted_row_count, stop)
        near_outside = _dilate(outside.swapaxes(-1, -2), self._distance).swapaxes(-1, -2)[..., rows, :]
        true, predicted = inside[..., rows, :] & _dilate(near_outside, self._distance)
        for counts, planes in zip(self._counts, (true, true & predicted, true | predicted), strict=True):
            counts += [np.count_nonzero(planes[index // 8] & (1 << index % 8)) for index in range(len(counts))]
        self._slices = [bits[..., stop - self._distance :, :]]
        self._row_count, self._counted_row_count = 2 * self._distance, self._distance


def _pack_classes(masks: NDArray[np.bool_]) -> _Bits:
    return np.packbits(masks, axis=0, bitorder="little")


def _dilate(bits: _Bits, distance: int) -> _Bits:
    """Return the bitwise OR over `distance` elements on both sides along the last axis, in logarithmic time."""
    radius = 0
    while radius < distance:
        shift = min(radius + 1, distance - radius)
        dilated = bits.copy(order="K")
        dilated[..., shift:] |= bits[..., :-shift]
        dilated[..., :-shift] |= bits[..., shift:]
        bits, radius = dilated, radius + shift
    return bits
