"""The distance from scored pixels to training pixels, and accuracy as a function of that distance.

Distances are Chebyshev distances, since receptive fields are square.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench.evaluation.neighbors import Neighborhood
from rslossbench.labels.table import IGNORE_INDEX, compute_exact_classes
from rslossbench.metrics import ConfusionCounts, compute_ratio

# Inclusive. One more bin holds all larger distances.
_BIN_UPPER_BOUNDS = (2, 4, 8, 16, 32, 64)
_FAR_BIN = len(_BIN_UPPER_BOUNDS)
_UNKNOWN_BIN = _FAR_BIN + 1
_ROWS_PER_CHUNK = 512


class DistanceMap:
    """The distance from each pixel of an image to its nearest training pixel. Rows must be read from top to bottom.

    Args:
        neighborhood: The training pixels in and around the image.
        max_distance: Distances up to this value are exact. Larger ones are only known to be larger.
    """

    def __init__(self, neighborhood: Neighborhood, max_distance: int) -> None:
        self._neighborhood, self._max_distance = neighborhood, max_distance
        self._chunk_top, self._chunk = 0, np.empty((0, 0), dtype=np.int32)

    def __getitem__(self, rows: slice) -> NDArray[np.int32]:
        if rows.stop > self._chunk_top + len(self._chunk):
            bottom = max(rows.stop, rows.start + _ROWS_PER_CHUNK, rows.start + 2 * self._max_distance)
            self._chunk_top, self._chunk = rows.start, self._compute_rows(rows.start, bottom)
        return self._chunk[rows.start - self._chunk_top : rows.stop - self._chunk_top]

    def _compute_rows(self, top: int, bottom: int) -> NDArray[np.int32]:
        from scipy.ndimage import distance_transform_cdt

        # A training pixel is usually near, and a wide margin around a small chip contains hundreds of other chips.
        margin = min(_BIN_UPPER_BOUNDS[-1], self._max_distance)
        while True:
            mask, window = self._neighborhood.read_mask(top, bottom, margin)
            distances: NDArray[np.int32] = distance_transform_cdt(~mask)[window]
            distances[distances < 0] = self._max_distance + 1  # scipy returns -1 if there is no training pixel
            if margin == self._max_distance or distances.max() <= margin:
                return distances
            margin = min(3 * margin, self._max_distance)


class ProximityCounts:
    """Counts of the exactly labelled pixels, which are those that OA uses, by distance to the training pixels.

    Args:
        receptive_radius: The method's receptive-field radius in pixels, which may be infinite.
    """

    def __init__(self, receptive_radius: float) -> None:
        self._receptive_radius = receptive_radius
        self.max_distance = max(_BIN_UPPER_BOUNDS[-1], 0 if math.isinf(receptive_radius) else int(receptive_radius))
        self.within_radius_count = 0
        self.pixel_counts, self.correct_counts = np.zeros((2, _UNKNOWN_BIN + 1), dtype=np.int64)

    def add(
        self,
        distances: NDArray[np.int32],
        members: NDArray[np.bool_],
        codes: NDArray[Any],
        prediction: NDArray[Any],
        is_complete: bool = True,
    ) -> None:
        """Count pixels.

        Args:
            distances: The distance of each pixel to the nearest training pixel whose relative position is known.
            members: The [K, C] label sets.
            codes: The index into `members` of each pixel.
            prediction: The predicted class of each pixel.
            is_complete: Whether the relative position of every training pixel is known. If not, a large distance is
                only an upper bound, and counts as unknown.
        """
        true_classes = compute_exact_classes(members)[codes]
        is_exact = true_classes != IGNORE_INDEX
        distances = distances[is_exact]
        is_correct = true_classes[is_exact] == prediction[is_exact]
        bin_indices = np.searchsorted(_BIN_UPPER_BOUNDS, distances)
        is_within_radius = distances <= self._receptive_radius
        if not is_complete:
            bin_indices[(bin_indices == _FAR_BIN) & ~is_within_radius] = _UNKNOWN_BIN
        self.pixel_counts += np.bincount(bin_indices, minlength=len(self.pixel_counts))
        self.correct_counts += np.bincount(bin_indices[is_correct], minlength=len(self.pixel_counts))
        self.within_radius_count += int(np.count_nonzero(is_within_radius))

    def add_isolated_image(self, counts: ConfusionCounts, is_complete: bool) -> None:
        """Count an image without a known training pixel nearby: as far if `is_complete`, and otherwise as unknown."""
        bin_index = _FAR_BIN if is_complete else _UNKNOWN_BIN
        self.pixel_counts[bin_index] += counts.positives.sum()
        self.correct_counts[bin_index] += counts.true_positives.sum()

    def as_json(self) -> dict[str, Any]:
        """Return the `proximity` object that docs/guide/splits.md defines."""
        *distance_bins, unknown_bin = (
            {"pixels": pixel_count, "oa": compute_ratio(correct_count, pixel_count)}
            for pixel_count, correct_count in zip(self.pixel_counts.tolist(), self.correct_counts.tolist(), strict=True)
        )
        bounds = zip((0, *_BIN_UPPER_BOUNDS), (*_BIN_UPPER_BOUNDS, None), strict=True)
        # With unknown distances the fraction is a lower bound, and 0 would claim a separation.
        is_defined = self.within_radius_count or not unknown_bin["pixels"]
        return {
            "reach": None if math.isinf(self._receptive_radius) else int(self._receptive_radius),
            "within_reach": compute_ratio(self.within_radius_count, int(self.pixel_counts.sum()))
            if is_defined
            else None,
            "by_distance": [
                {"from": lower + 1, "to": upper, **distance_bin}
                for (lower, upper), distance_bin in zip(bounds, distance_bins, strict=True)
            ],
            "unknown": unknown_bin,
        }


def compute_unknown_fraction(proximity: Mapping[str, Any]) -> float:
    """Return the fraction of the pixels of a `proximity` object whose distance is unknown."""
    pixel_counts = [distance_bin["pixels"] for distance_bin in (*proximity["by_distance"], proximity["unknown"])]
    return compute_ratio(pixel_counts[-1], sum(pixel_counts)) or 0


def pool_proximity(proximities: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Combine the `proximity` objects of several runs of one method, weighting each by its pixel count."""
    radius = proximities[0]["reach"]
    total = ProximityCounts(math.inf if radius is None else radius)
    for proximity in proximities:
        bins = [*proximity["by_distance"], proximity["unknown"]]
        pixel_counts = [distance_bin["pixels"] for distance_bin in bins]
        total.pixel_counts += pixel_counts
        total.correct_counts += [round((distance_bin["oa"] or 0) * distance_bin["pixels"]) for distance_bin in bins]
        total.within_radius_count += round((proximity["within_reach"] or 0) * sum(pixel_counts))
    return total.as_json()
