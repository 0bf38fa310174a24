"""Matches the bands and units of a dataset to those on which some weights were trained."""

import re
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from rslossbench.data.io.band_names import BandNames, Names, match_names, split_date
from rslossbench.data.normalization import ValueRange
from rslossbench.models.segmentation.initial_weights import BandIndices, BandStatistics

SENTINEL2_BANDS = ("b1", "b2", "b3", "b4", "b5", "b6", "b7", "b8", "b8a", "b9", "b10", "b11", "b12")

_RGB = ("red", "green", "blue")
_SENTINEL2_CODES = {"coastal": 1, "blue": 2, "green": 3, "red": 4, "rededge": 5, "nir": 8, "swir1": 11, "swir2": 12}
_OLI_CODES = {"coastal": 1, "blue": 2, "green": 3, "red": 4, "nir": 5, "swir1": 6, "swir2": 7, "pan": 8, "thermal": 10}
_TM_CODES = {"blue": 1, "green": 2, "red": 3, "nir": 4, "swir1": 5, "thermal": 6, "swir2": 7, "pan": 8}
_COLORS_BY_INITIAL = {"r": "red", "g": "green", "b": "blue", "n": "nir"}

# The nominal maximum of reflectances, 8-bit values and digital numbers, by the largest value that implies it.
_FULL_SCALES = {2.0: 1.0, 300.0: 255.0, np.inf: 10_000.0}
_MAX_STD_RATIO = 5.0
_MAX_MEAN_DISTANCE = 8.0  # in standard deviations


def get_band_labels(names: BandNames, band_count: int, is_8_bit: bool) -> Names:
    """Return each band's standard name or description, or None. Three unnamed 8-bit bands are red, green and blue."""
    if names.date_count > 1:
        return names.descriptions
    standard_names = () if names.is_default and band_count > len(_RGB) else names.standard_names
    descriptions = names.descriptions
    if descriptions == tuple(f"b{number}" for number in range(1, band_count + 1)):
        descriptions = ()  # some writers number the bands of any image like this
    unnamed = (None,) * band_count
    pairs = zip(standard_names or unnamed, descriptions or unnamed, strict=True)
    labels = tuple(name or description for name, description in pairs)
    return _RGB if is_8_bit and labels == (None,) * len(_RGB) else labels


def match_sensor_bands(labels: Names, weights_bands: Sequence[str], weights_name: str = "") -> BandIndices:
    """Return the index in `weights_bands` of each of the data's `labels`, or None.

    A color and a band number correspond as on the Landsat sensor in `weights_name`, or else as on Sentinel-2. If
    the weights are for one date, each date of a stack is matched to the same bands.
    """
    codes = _SENTINEL2_CODES
    if "LANDSAT" in weights_name:
        codes = _TM_CODES if "TM_" in weights_name else _OLI_CODES

    def normalize_name(name: str) -> str:
        name = _COLORS_BY_INITIAL.get(name.lower(), name.lower())
        return f"b{codes[name]}" if name in codes else re.sub(r"^(?:sr_)?b0?(?=\d)", "b", name)

    weights_names = tuple(normalize_name(split_date(name)[0]) for name in weights_bands)
    has_one_date = len(set(weights_names)) == len(weights_names)
    groups = groupby((split_date(label or "") for label in labels), key=lambda pair: has_one_date and pair[1])
    return [
        index
        for _, pairs in groups
        for index in match_names(weights_names, tuple(normalize_name(name) for name, _ in pairs))
    ]


def convert_statistics(statistics: BandStatistics, value_range: ValueRange) -> tuple[BandStatistics, float | None]:
    """Express the statistics of published weights in the units of one modality.

    Returns:
        The statistics, and the modality's nominal maximum if a conversion was needed. If only one side is in decibels,
        no conversion exists, and all statistics are None.
    """
    indices = [index for index, pair in enumerate(statistics) if pair]
    if not indices:
        return statistics, None
    profile = value_range.profile
    expects_decibels = max(pair[0] + pair[1] for pair in statistics if pair) < 0
    has_decibels = bool(np.median(profile.median[indices]) < -1)
    if expects_decibels or has_decibels:
        return statistics if expects_decibels == has_decibels else [None] * len(statistics), None
    data_scale = _get_full_scale(float(profile.high[indices].max()))
    factors = [data_scale / _get_full_scale(sum(pair)) if pair else 1 for pair in statistics]
    converted = [
        pair and (pair[0] * factor, pair[1] * factor) for pair, factor in zip(statistics, factors, strict=True)
    ]
    return converted, data_scale if set(factors) != {1} else None


def _get_full_scale(value: float) -> float:
    return next(scale for limit, scale in _FULL_SCALES.items() if value <= limit)


def has_same_units(statistics: tuple[float, float], mean: float, std: float) -> bool:
    """Return whether a band with `mean` and `std` appears to be in the units of an earlier run's `statistics`."""
    source_mean, source_std = statistics
    has_similar_spread = 1 / _MAX_STD_RATIO <= std / source_std <= _MAX_STD_RATIO
    return has_similar_spread and abs(mean - source_mean) <= _MAX_MEAN_DISTANCE * source_std
