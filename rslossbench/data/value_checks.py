"""Detects imagery whose values are in other units than those of the training imagery.

Distance alone cannot decide this: a tile of snow is 10 times as bright as the average land, and calm water is 100
times as dark in radar or near infrared. So each rule matches a pattern that land cover does not produce.
docs/reference/units.md lists the rules and their limits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.calibration import MAX_REFLECTANCE
from rslossbench.data.value_profile import MAX_SPECKLE_BANDS, ValueProfile

type _BandMask = NDArray[np.bool_] | np.bool_ | bool
"""The bands that a rule rejects. A scalar applies to all bands."""
type _Predicate = Callable[[ValueProfile, ValueProfile], _BandMask]

_MIN_SPECTRAL_BANDS = 3  # with fewer bands, agreement between the bands is no evidence
_MAX_REFLECTANCE_INTEGER = 20_000
_MAX_BACKSCATTER_DECIBELS = -2.5  # of the median of land or water
_MAX_GROUND_HEIGHT = 1.5
_MAX_CANOPY_HEIGHT = 30
_MAX_BUILDING_HEIGHT = 100
_MAX_RELIEF = 1000
_MAX_TYPICAL_ELEVATION = 1500
_MAX_BRIGHTNESS_RATIO = 50  # of snow to the brightest pixels of forest
_MIN_BIT_DEPTH_FACTOR = 6  # 8 against 11 bits, with a margin
_MIN_FLOAT_FACTOR = 25
_MIN_CLOSE_MATCH_FACTOR = 3
_MAX_SENSOR_VALUES = (255, 2047, 4095)
_MIN_SPECKLE = 0.12  # 20 looks in amplitude
_SENTINEL_2_SHIFT = 1000
_MOST_BANDS = 0.9


@dataclass(frozen=True)
class ValueRule:
    """A predicate of the new imagery and the training imagery, and the likely cause if it holds."""

    predicate: _Predicate
    cause: str
    is_factor: bool = False


@dataclass(frozen=True, eq=False)
class ValueMismatch:
    """The bands in which `actual` and `expected` appear to have different units."""

    actual: ValueProfile
    expected: ValueProfile
    bands: NDArray[np.bool_]
    rule: ValueRule

    def format_message(
        self, name: str, expected_name: str, scale_option: str | None, scale: float, override: str
    ) -> str:
        """Return an error message with both ranges.

        Args:
            name: The name of the imagery of `actual`.
            expected_name: The name of the imagery of `expected`.
            scale_option: The key or option that multiplies the values, if there is one.
            scale: The present value of that option.
            override: The clause that says how to disable the check.
        """
        bands, location = self.bands, ""
        if not bands.all():
            first_index = int(bands.argmax())
            bands, location = np.arange(len(bands)) == first_index, f" in band {first_index + 1}"
        fix = "Convert the values"
        if self.rule.is_factor and scale_option and not location:
            factor = scale * self.expected.max_magnitude.mean() / self.actual.max_magnitude.mean()
            fix = f"State what to multiply them by with {scale_option} (about {factor:.2g})"
        return (
            f"{name} has values of {self.actual.format_range(bands)}{location}, but {expected_name} has "
            f"{self.expected.format_range(bands)}. {self.rule.cause} {fix}, or {override} if the units are the same."
        )


def _in_either_order(predicate: _Predicate) -> _Predicate:
    return lambda actual, expected: predicate(actual, expected) | predicate(expected, actual)


def _is_within_factor(ratio: NDArray[np.floating], factor: float) -> NDArray[np.bool_]:
    return (ratio > 1 / factor) & (ratio < factor)


def _is_non_negative(profile: ValueProfile) -> NDArray[np.bool_]:
    # Noise removal and atmospheric correction leave some small negative values.
    return (profile.median > 0) & (profile.low > -0.05 * profile.high)


def _is_decibels_and_power(decibels: ValueProfile, power: ValueProfile) -> _BandMask:
    return (decibels.median < _MAX_BACKSCATTER_DECIBELS) & _is_non_negative(power) & (power.median < MAX_REFLECTANCE)


def _is_decibels_and_digital_numbers(decibels: ValueProfile, linear: ValueProfile) -> _BandMask:
    is_negative = (decibels.median < _MAX_BACKSCATTER_DECIBELS) & _is_non_negative(linear)
    return np.all(is_negative & (linear.median > decibels.high))


def _is_far_below_zero(actual: ValueProfile, expected: ValueProfile) -> _BandMask:
    return _is_non_negative(expected) & (actual.lower_quartile < -0.5 * expected.high)


def _has_fewer_bits(narrow: ValueProfile, wide: ValueProfile) -> _BandMask:
    if "uint8" in narrow.dtypes:
        return np.median(wide.high) > 300
    max_value = next((value for value in _MAX_SENSOR_VALUES if narrow.maximum <= value), np.inf)
    # Dark water also stays below such a limit, but does not fill the range up to it.
    fills_range = narrow.high.min() > 0.75 * max_value and narrow.width.min() > 0.5 * max_value
    # Land in reflectance can fill 11 or 12 bits by chance, so the other imagery must then be brighter than snow.
    min_wide_median = 2 * max_value if max_value == 255 else MAX_REFLECTANCE * 10_000
    return narrow.band_count >= _MIN_SPECTRAL_BANDS and fills_range and np.median(wide.median) > min_wide_median


def _is_unit_interval_in_all_bands(unit: ValueProfile, large: ValueProfile) -> _BandMask:
    is_unit_interval = unit.max_magnitude.max() <= MAX_REFLECTANCE and unit.is_fractional.any()
    return unit.band_count >= _MIN_SPECTRAL_BANDS and is_unit_interval and large.median.min() > 4


def _is_unit_interval(unit: ValueProfile, large: ValueProfile) -> _BandMask:
    # A lower threshold would reject flat ground in a height model.
    return (unit.max_magnitude <= MAX_REFLECTANCE) & unit.is_fractional & (large.median > _MAX_CANOPY_HEIGHT)


def _is_far_larger(actual: ValueProfile, expected: ValueProfile) -> _BandMask:
    ratios = np.where(expected.width > 0, abs(actual.median) / expected.max_magnitude, 0)
    if np.median(actual.median) > max(_MAX_REFLECTANCE_INTEGER, 8 * float(np.median(expected.median))):
        return True
    # Cloud brightens an absorption band far more than the others.
    typical_ratio = float(np.quantile(ratios, 0.5, method="lower"))
    return ratios > _MAX_BRIGHTNESS_RATIO / 2 * (1 if typical_ratio > _MAX_BRIGHTNESS_RATIO else max(typical_ratio, 1))


def _is_far_smaller(actual: ValueProfile, expected: ValueProfile) -> _BandMask:
    if actual.band_count >= _MIN_SPECTRAL_BANDS and (100 * actual.max_magnitude < abs(expected.median)).all():
        return actual.width.any()
    is_below_range = (1000 * actual.max_magnitude < expected.median) & (10 * actual.max_magnitude < expected.low)
    return is_below_range & actual.is_fractional


def _is_far_darker(actual: ValueProfile, expected: ValueProfile) -> _BandMask:
    """Match integers that are 8 times as dark in every band, and have the contrast of land, which water lacks."""
    is_spectral_integer = actual.band_count >= _MIN_SPECTRAL_BANDS and actual.has_dtype("int", "uint")
    is_darker = (8 * abs(actual.median) < expected.median) & (8 * actual.high < expected.high)
    return is_spectral_integer and actual.median.any() and is_darker.all() and (actual.high > 2 * actual.low).all()


def _is_multiple(actual: ValueProfile, expected: ValueProfile) -> _BandMask:
    """Match imagery that has the spectrum and the contrast of `expected` after division by one large factor."""
    factor = float(np.median(actual.mean / expected.mean))
    is_spectral = actual.band_count >= _MIN_SPECTRAL_BANDS
    if actual.is_fractional.any() and not expected.has_dtype("int", "uint"):
        is_large = is_spectral and factor > _MIN_FLOAT_FACTOR  # radar and heights vary as much with the land cover
    else:
        is_large = factor > (_MIN_BIT_DEPTH_FACTOR if is_spectral else 2 * _MIN_BIT_DEPTH_FACTOR)
    mean_ratio, std_ratio = actual.mean / factor / expected.mean, actual.std / factor / expected.std
    if is_large:
        # A tile with partial cloud cover also has a high mean and contrast, but keeps its dark pixels.
        has_low = actual.low >= np.minimum(expected.median, factor * expected.low / 3)
        return (_is_within_factor(mean_ratio, 1.3) & _is_within_factor(std_ratio, 1.6) & has_low).mean() >= _MOST_BANDS
    # Water, shadow and bright ground can resemble a smaller factor, so that needs a closer match.
    if is_spectral or (expected.median < 0).all():
        min_factor = _MIN_CLOSE_MATCH_FACTOR
    elif expected.has_dtype("int", "uint"):
        min_factor = 2 * _MIN_BIT_DEPTH_FACTOR
    else:
        return False
    matches = _is_within_factor(mean_ratio, 1.15) & _is_within_factor(std_ratio, 1.3) & _is_outside(actual, expected)
    if factor < 1 and actual.band_count <= _MIN_SPECTRAL_BANDS:  # without infrared, dark water is gray like land
        matches &= _is_within_factor(mean_ratio, 1.05)
        if expected.has_quantiles:
            matches &= _is_within_factor(actual.median / factor / expected.median, 1.1)
            matches &= _is_within_factor(actual.width / factor / expected.width, 1.15)
        elif not expected.has_dtype("int", "uint"):
            return False
    return factor > 0 and max(factor, 1 / factor) > min_factor and matches.mean() >= _MOST_BANDS


def _is_raised(actual: ValueProfile, expected: ValueProfile) -> _BandMask:
    """Match imagery that is above the training range, and has its spectrum and contrast after one gain and offset."""
    gain = float(np.median(actual.std / expected.std))
    # Snow and cloud have less contrast than land, and raise red, green and blue alike.
    max_gain = np.inf if actual.band_count > _MIN_SPECTRAL_BANDS else 1.25
    offsets = actual.mean - gain * expected.mean
    matches = _is_within_factor(actual.std / gain / expected.std, 1.3) & (actual.low > expected.high)
    matches &= abs(offsets - np.median(offsets)) < 0.5 * actual.std
    return actual.band_count >= _MIN_SPECTRAL_BANDS and 0.8 < gain < max_gain and matches.mean() >= _MOST_BANDS


def _is_outside(actual: ValueProfile, expected: ValueProfile) -> NDArray[np.bool_]:
    low = expected.low if expected.has_quantiles else expected.mean / 8  # its estimate is often 0
    return (actual.median < low) | (actual.median > expected.high)


def _is_single_band_smaller(actual: ValueProfile, expected: ValueProfile) -> _BandMask:
    """Match a very dark band beside ordinary ones. Water would also change the others."""
    is_smaller = (50 * actual.max_magnitude < expected.median) & (actual.width > 0)
    is_smaller &= (expected.low > actual.high) | (expected.median > 1.5 * expected.std)  # unlike a height model
    has_contrast = _is_within_factor(actual.std / expected.std, 2) & (expected.std > 0.2 * abs(expected.mean))
    return is_smaller & (actual.band_count > 1 and has_contrast[~is_smaller].mean() > 0.5)


def _is_shifted(shifted: ValueProfile, unshifted: ValueProfile) -> _BandMask:
    """Match imagery that has the contrast of `unshifted`, and is brighter by Sentinel-2's shift in every band."""
    shift = _SENTINEL_2_SHIFT if shifted.high.max() > MAX_REFLECTANCE else _SENTINEL_2_SHIFT / 10_000
    low_error, mean_error = (
        abs(difference / shift - 1) for difference in (shifted.low - unshifted.low, shifted.mean - unshifted.mean)
    )
    std_ratio = shifted.std / unshifted.std
    if shifted.band_count > _MIN_SPECTRAL_BANDS:
        # The darkest pixels are much the same in any scene, and the mean is the same in similar scenes.
        is_plausible = _is_within_factor(std_ratio, 2) & (shifted.mean > shift)
        return max(((error < 0.2) & is_plausible).mean() for error in (low_error, mean_error)) >= _MOST_BANDS
    # Bright ground raises red, green and blue by similar amounts, so these need more evidence.
    if shift < 1 and (shifted.band_count < _MIN_SPECTRAL_BANDS or unshifted.median.min() > 2 * shift):
        return False
    has_quantiles = shifted.has_quantiles and unshifted.has_quantiles
    matches = (low_error < 0.08) & (mean_error < 0.25) if has_quantiles else mean_error < 0.1
    has_contrast = shifted.band_count == _MIN_SPECTRAL_BANDS or unshifted.std.min() > 0.15 * unshifted.mean.max()
    return has_contrast and (matches & _is_within_factor(std_ratio, 1.3) & (shifted.low > 0.9 * shift)).all()


def _is_amplitude_and_power(amplitude: ValueProfile, power: ValueProfile) -> _BandMask:
    # Backscatter is calibrated, or in digital numbers. Heights are between the two.
    means = np.array([amplitude.mean, power.mean])
    is_backscatter = (amplitude.low >= 0) & (power.low >= 0) & (means.max() < 1.2 or means.min() > _MAX_CANOPY_HEIGHT)
    # The second moment of the amplitude is the mean of the power.
    converted_ratio, ratio = (amplitude.mean**2 + amplitude.std**2) / power.mean, amplitude.mean / power.mean
    if amplitude.speckle is not None and power.speckle is not None:
        # Speckle is multiplicative, so the square root halves its logarithm over any land cover.
        is_halved = _is_within_factor(2 * amplitude.speckle / power.speckle, 1.2) & (amplitude.speckle > _MIN_SPECKLE)
        return is_backscatter & is_halved & (abs(np.log(converted_ratio)) < abs(np.log(ratio)))
    if any(profile.speckle is not None and profile.speckle.min() < _MIN_SPECKLE for profile in (amplitude, power)):
        return False
    # Cross-polarized bands are several times weaker than co-polarized bands, unlike the bands of an RGB image.
    has_polarizations = power.band_count <= 4 and power.mean.max() > 3 * power.mean.min()
    converted_std = np.sqrt(4 * amplitude.mean**2 * amplitude.std**2 + 2 * amplitude.std**4)
    matches = _is_within_factor(converted_ratio, 1.3) & _is_within_factor(converted_std / power.std, 1.3)
    matches &= is_backscatter & ~_is_within_factor(ratio, 1.6)
    return (power.band_count <= MAX_SPECKLE_BANDS or has_polarizations) and matches.all()


def _is_elevation_and_height(elevation: ValueProfile, height: ValueProfile) -> _BandMask:
    if height.has_dtype("uint"):  # dark water and undeclared nodata are also near 0
        return False
    has_ground = np.minimum(abs(height.low), abs(height.lower_quartile)) < _MAX_GROUND_HEIGHT
    is_height = has_ground & (height.high > MAX_REFLECTANCE) & (height.high < _MAX_BUILDING_HEIGHT)
    is_higher = is_height & (elevation.low > np.maximum(_MAX_CANOPY_HEIGHT, 2 * height.high))
    # Water is also near 0 in infrared bands, but the reflectance of land has a wider range.
    return is_higher & (elevation.width < _MAX_RELIEF)


def _is_distant(actual: ValueProfile, expected: ValueProfile) -> _BandMask:
    """Match a band that is many times its width away from the training range, unless cloud or snow explains it."""
    if actual.band_count > 1:
        brighter_count = (actual.median > expected.high).sum()
        min_width = np.maximum(0.1 * abs(expected.median), 0.02 * np.median(expected.max_magnitude))
        is_distant = actual.median > expected.high + 5 * np.maximum(expected.width, min_width)
        return is_distant & (expected.width > 0) & (brighter_count <= max(1, actual.band_count / 4))
    if actual.has_dtype("uint") or actual.high[0] <= MAX_REFLECTANCE or expected.width[0] == 0:
        return False
    if expected.median[0] > _MAX_TYPICAL_ELEVATION or actual.median[0] > 2 * _MAX_TYPICAL_ELEVATION:
        return False  # may be reflectance times 10,000
    is_above = actual.low > np.maximum(expected.high + 8 * expected.width, 1.5 * expected.high)
    is_below = actual.high < np.minimum(expected.low - 8 * expected.width, expected.low / 1.5)
    return is_above | is_below


_DECIBEL_CAUSE = "One may be in decibels and the other linear."
_FACTOR_CAUSE = "Their units or bit depths differ."
_DECIBEL_RULE = ValueRule(_in_either_order(_is_decibels_and_power), _DECIBEL_CAUSE)
_UNIT_INTERVAL_RULE = ValueRule(_in_either_order(_is_unit_interval_in_all_bands), _FACTOR_CAUSE, is_factor=True)

NONLINEAR_RULES = (_DECIBEL_RULE,)
"""The rules for a difference that no gain and offset can correct."""
IMAGE_RULES = (_DECIBEL_RULE, _UNIT_INTERVAL_RULE)
"""The rules that hold between any two images, each of which may show a single land cover."""
UNIT_RULES = (
    *IMAGE_RULES,
    ValueRule(_in_either_order(_is_decibels_and_digital_numbers), _DECIBEL_CAUSE),
    ValueRule(_is_far_below_zero, "It may be standardized, in decibels, or have an undeclared nodata value."),
    ValueRule(_in_either_order(_is_elevation_and_height), "One may be elevation and the other height above ground."),
    ValueRule(_in_either_order(_is_unit_interval), _FACTOR_CAUSE, is_factor=True),
    ValueRule(_is_far_larger, _FACTOR_CAUSE, is_factor=True),
    ValueRule(_is_far_smaller, _FACTOR_CAUSE, is_factor=True),
    ValueRule(_in_either_order(_is_amplitude_and_power), "One may be amplitude and the other power, its square."),
    ValueRule(_in_either_order(_is_shifted), "One may have Sentinel-2's offset of 1000, which is 0.1 in reflectance."),
)
"""The rules between training sources, whose ranges may be far apart, since the model is fitted to all of them."""
ALL_RULES = (
    *UNIT_RULES,
    ValueRule(_in_either_order(_has_fewer_bits), _FACTOR_CAUSE, is_factor=True),
    ValueRule(_is_far_darker, _FACTOR_CAUSE, is_factor=True),
    ValueRule(_is_multiple, _FACTOR_CAUSE, is_factor=True),
    ValueRule(_is_raised, "It may have an offset that its file does not declare."),
    ValueRule(_is_single_band_smaller, _FACTOR_CAUSE),
    ValueRule(_is_distant, "The model was not trained on similar values."),
)
"""The rules for imagery that the model is applied to."""


def find_value_mismatch(
    actual: ValueProfile | None, expected: ValueProfile | None, rules: Sequence[ValueRule] = ALL_RULES
) -> ValueMismatch | None:
    """Return the mismatch of the first of `rules` that applies, or None. Empty and all 8-bit imagery have none."""
    if actual is None or expected is None or ("uint8" in actual.dtypes and "uint8" in expected.dtypes):
        return None
    with np.errstate(all="ignore"):  # a ratio of zeros is NaN, for which every comparison is false
        for rule in rules:
            if np.any(bands := rule.predicate(actual, expected)):
                return ValueMismatch(actual, expected, np.broadcast_to(bands, actual.band_count), rule)
    return None
