"""The linear conversion of stored values to physical values."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.raster import BandMetadata

REFLECTANCE_UNIT = 1e-4
"""The usual scale of integer reflectance, in files that declare none."""
MAX_REFLECTANCE = 1.6
"""The reflectance of snow and cloud on sunlit slopes."""

_SCALE_TOLERANCE = 1e-3  # a scale is often rounded to float32 or to a few digits
_MAX_NEGATIVE_FRACTION = 0.3  # of an offset; atmospheric correction leaves small negative values


@dataclass(frozen=True)
class Calibration:
    """`value = stored value * scale + offset`, for each band. Field names are JSON keys, and must not change."""

    scales: tuple[float, ...]
    offsets: tuple[float, ...]

    @classmethod
    def from_bands(cls, bands: Sequence[BandMetadata]) -> Self:
        """Return the calibration that `bands` declare."""
        return cls(tuple(band.scale for band in bands), tuple(band.offset for band in bands))

    @classmethod
    def make_identity(cls, band_count: int) -> Self:
        """Return the calibration that changes no value."""
        return cls((1.0,) * band_count, (0.0,) * band_count)

    @property
    def is_identity(self) -> bool:
        """Whether no value is changed."""
        return not self.has_scale and not any(self.offsets)

    @property
    def has_scale(self) -> bool:
        """Whether any band has a scale other than 1."""
        return set(self.scales) != {1}

    def apply(self, stored_values: NDArray[Any]) -> NDArray[np.float64]:
        """Convert values of shape [..., bands]."""
        values: NDArray[np.float64] = stored_values * np.array(self.scales)
        values += self.offsets
        return values

    def divide(self, unit: float) -> Self:
        """Return the calibration to multiples of `unit`. Bands without a scale stay in their stored units."""
        units = [1 if scale == 1 else unit for scale in self.scales]
        return type(self)(*(tuple(np.divide(values, units).tolist()) for values in (self.scales, self.offsets)))

    def replace_offset(self, offset: float) -> Self:
        """Return the calibration with `offset` for all bands."""
        return type(self)(self.scales, (offset,) * len(self.offsets))


def select_unit(calibrations: Iterable[Calibration], scale: float | None = None) -> float:
    """Return the physical value of the stored step that the user's `scale` multiplies.

    The user's `scale` replaces the declared one, so that it is not applied twice. If files or bands declare several,
    it replaces the one that equals it, or else the first, and the others keep their ratios to that one.
    """
    declared_scales = [value for calibration in calibrations for value in calibration.scales if value != 1]
    equal_scales = (
        value for value in declared_scales if scale and math.isclose(value, scale, rel_tol=_SCALE_TOLERANCE)
    )
    return next(equal_scales, declared_scales[0] if declared_scales else 1.0)


def may_be_reflectance(calibration: Calibration, stored_values: NDArray[Any]) -> bool:
    """Return whether [N, bands] values may be reflectance that has another scale than `REFLECTANCE_UNIT`."""
    has_other_scale = not math.isclose(select_unit([calibration]), REFLECTANCE_UNIT, rel_tol=_SCALE_TOLERANCE)
    return (
        calibration.has_scale
        and has_other_scale
        and compute_magnitude(calibration.apply(stored_values)) < MAX_REFLECTANCE
    )


def get_low_values(values: NDArray[Any]) -> NDArray[np.float64]:
    """Return the 1st percentile of each band of [N, bands] values."""
    return np.asarray(np.quantile(values, 0.01, axis=0), dtype=np.float64)


def excludes_offset(undeclared_low: NDArray[Any], offsets: Sequence[float], reference_low: NDArray[Any]) -> bool:
    """Return whether `offsets` would make imagery negative, although the quantity is not.

    Args:
        undeclared_low: The 1st percentile of each band of imagery that declares no offset.
        offsets: The offsets that other imagery declares, in the same units.
        reference_low: The 1st percentile of each band of that imagery, with its offsets applied.
    """
    limits = _MAX_NEGATIVE_FRACTION * np.array(offsets)
    return bool(((limits < 0) & (undeclared_low + offsets < limits) & (reference_low > limits)).any())


def compute_magnitude(values: NDArray[Any]) -> float:
    """Return the mean absolute value, or 0 for an empty array."""
    return float(abs(values).mean(dtype=np.float64)) if values.size else 0.0


def compute_log_ratio(magnitude: float, other_magnitude: float) -> float:
    """Return the absolute logarithm of the ratio of two magnitudes, or infinity if either is 0."""
    return abs(math.log(magnitude / other_magnitude)) if magnitude and other_magnitude else math.inf
