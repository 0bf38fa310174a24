"""Per-band statistics of imagery, from which its units can be compared with those of other imagery."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

type BandValues = NDArray[np.floating[Any]]
"""One value per band."""

MAX_SPECKLE_BANDS = 2
"""Speckle is measured for single and dual polarization radar. On optical imagery it would measure texture."""

_RANGE_QUANTILES = (0.01, 0.5, 0.99)
_RANGE_STANDARD_DEVIATIONS = 2.5
_MIN_SPECKLE_PAIRS = 200


@dataclass(frozen=True, eq=False)
class ValueProfile:
    """The distribution of each band of a sample of pixels.

    Attributes:
        dtypes: The data types of the imagery.
        low: The 1st percentile.
        median: The 50th percentile.
        high: The 99th percentile.
        lower_quartile: The 25th percentile. Unlike the others, it counts pixels that are 0 in all bands, which are
            usually undeclared nodata, but are the ground in a height model.
        mean: The mean.
        std: The standard deviation.
        maximum: The maximum over all bands, or its estimate.
        speckle: The median absolute log ratio of adjacent pixels, or None if it was not measured.
        has_quantiles: False if the percentiles are estimated from `mean` and `std`.
    """

    dtypes: Collection[str]
    low: BandValues
    median: BandValues
    high: BandValues
    lower_quartile: BandValues
    mean: BandValues
    std: BandValues
    maximum: float
    speckle: BandValues | None = None
    has_quantiles: bool = True

    @classmethod
    def from_values(
        cls, dtypes: Collection[str], values: NDArray[Any], adjacent_values: NDArray[Any] | None = None
    ) -> Self | None:
        """Summarize a sample, or return None if it has only zeros.

        Args:
            dtypes: The data types of the imagery.
            values: The [N, bands] finite values.
            adjacent_values: The [N, bands] values of the pixel to the right of each pixel, if they were read.
        """
        nonzero_values = values[values.any(axis=1)].astype(np.float64)
        if not len(nonzero_values):
            return None
        low, median, high = np.quantile(nonzero_values, _RANGE_QUANTILES, axis=0)
        mean, std = nonzero_values.mean(axis=0), nonzero_values.std(axis=0)
        speckle = None if adjacent_values is None else _measure_speckle(values, adjacent_values)
        return cls(
            dtypes, low, median, high, np.quantile(values, 0.25, axis=0), mean, std, nonzero_values.max(), speckle
        )

    @classmethod
    def from_moments(
        cls, dtypes: Collection[str], magnitude: float, means: Sequence[float], stds: Sequence[float]
    ) -> Self:
        """Estimate the percentiles from the mean absolute value `magnitude`, and each band's mean and deviation."""
        mean, std = np.array(means), np.array(stds)
        std[std == 1] = 0  # 1 is stored for a constant band
        low, high = mean - _RANGE_STANDARD_DEVIATIONS * std, mean + _RANGE_STANDARD_DEVIATIONS * std
        is_non_negative = math.isclose(magnitude, mean.mean(), rel_tol=0.05) | (mean > std / 2)
        low = np.where(is_non_negative, low.clip(0), low)
        return cls(dtypes, low, mean, high, low, mean, std, (mean + std).max(), has_quantiles=False)

    @property
    def band_count(self) -> int:
        """The number of bands."""
        return len(self.median)

    @property
    def width(self) -> BandValues:
        """The distance from `low` to `high`."""
        return self.high - self.low

    @property
    def max_magnitude(self) -> BandValues:
        """The larger absolute value of `low` and `high`."""
        return np.maximum(abs(self.low), abs(self.high))

    @property
    def is_fractional(self) -> NDArray[np.bool_]:
        """Whether each band varies and has percentiles that are not integers."""
        has_fraction = (np.array([self.low, self.lower_quartile, self.median, self.high]) % 1 != 0).sum(axis=0) > 1
        return np.asarray(has_fraction & (self.width > 0))

    def has_dtype(self, *prefixes: str) -> bool:
        """Return whether the name of one of `dtypes` starts with one of `prefixes`."""
        return any(dtype.startswith(prefixes) for dtype in self.dtypes)

    def format_range(self, bands: NDArray[np.bool_]) -> str:
        """Format the range of the selected bands, such as "-23.1 to -2.4"."""
        low, high = (f"{float(f'{value:.3g}'):g}" for value in (self.low[bands].min(), self.high[bands].max()))
        return f"{low} to {high}"


def _measure_speckle(values: NDArray[Any], adjacent_values: NDArray[Any]) -> BandValues | None:
    is_valid = ((values > 0) & (adjacent_values > 0) & np.isfinite(adjacent_values)).all(axis=1)
    if is_valid.sum() < _MIN_SPECKLE_PAIRS:
        return None
    log_ratios = np.log(values[is_valid], dtype=np.float64) - np.log(adjacent_values[is_valid], dtype=np.float64)
    return np.asarray(np.median(abs(log_ratios), axis=0))
