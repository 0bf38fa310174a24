"""Drafts the `scale` of a source whose values the loader would reject as being in other units."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rslossbench._utils.indices import get_evenly_spaced_indices
from rslossbench.data.io.images import ImageReader
from rslossbench.data.normalization import ValueRange
from rslossbench.data.value_checks import ALL_RULES, NONLINEAR_RULES, UNIT_RULES, find_value_mismatch
from rslossbench.data.value_sampling import PixelValueSample, make_value_sample
from rslossbench.errors import UserError

_MAX_SAMPLED_FILES = 8
_STRIP_CENTERS = (0.2, 0.5, 0.8)
_STRIP_HEIGHT = 16
_MAX_STRIP_PIXELS = 2048
_MAX_CROSS_DTYPE_RATIO = 2.0  # the loader accepts 2.5, but measures another sample
_USUAL_FACTORS = (1, 255, 1 / 255, 10_000, 1 / 10_000)
_MAX_BRIGHTNESS_RATIO = 2


def sample_values(readers: Sequence[ImageReader]) -> PixelValueSample:
    """Return decoded values from a few strips of a few images."""
    samples = []
    for reader in (readers[index] for index in get_evenly_spaced_indices(len(readers), _MAX_SAMPLED_FILES)):
        with reader.open() as read_rows:
            for center in _STRIP_CENTERS:
                height = reader.grid_pair.grid.height
                top = max(0, int(height * center) - _STRIP_HEIGHT // 2)
                pixels, valid_mask = read_rows(slice(top, min(height, top + _STRIP_HEIGHT)))
                values = pixels.reshape(-1, reader.band_count) if valid_mask is None else pixels[valid_mask]
                samples.append(values[get_evenly_spaced_indices(len(values), _MAX_STRIP_PIXELS)])
    return make_value_sample("", readers[0], np.concatenate(samples, dtype=np.float32))


def draft_scale(
    sample: PixelValueSample, training_samples: Sequence[PixelValueSample], is_held_out: bool
) -> float | None:
    """Return the `scale` that converts `sample` to the units of `training_samples`, or None if none is needed.

    Raises:
        UserError: If no factor converts the units. The message is the likely cause.
    """
    references = [reference for reference in training_samples if reference.profile]
    if not sample.profile or not references:
        return None
    if mismatch := find_value_mismatch(sample.profile, references[0].profile, NONLINEAR_RULES):
        raise UserError(mismatch.rule.cause)
    ranges = [ValueRange.from_samples([reference]) for reference in references]
    nearest_range = min(ranges, key=lambda value_range: value_range.compute_distance(sample))
    is_in_range = nearest_range.contains(sample, _MAX_CROSS_DTYPE_RATIO)
    if not (is_in_range or is_held_out):
        return None  # the loader rescales a training source, and warns
    rules = ALL_RULES if is_held_out else UNIT_RULES
    if is_in_range:
        if not (mismatch := find_value_mismatch(sample.profile, nearest_range.profile, rules)):
            return None
        if not mismatch.rule.is_factor:
            raise UserError(mismatch.rule.cause)
    estimate = references[0].magnitude / sample.magnitude
    # The ratio of the magnitudes also contains the difference in land cover, which a usual factor preserves.
    usual_factor = min(_USUAL_FACTORS, key=lambda factor: abs(math.log(estimate / factor)))
    is_usual = abs(math.log(estimate / usual_factor)) < math.log(_MAX_BRIGHTNESS_RATIO)
    for factor in [usual_factor] * is_usual + [float(f"{estimate:.2g}")]:
        scaled_sample = replace(sample, dtype="float32", values=sample.values * np.float32(factor))
        if not (mismatch := find_value_mismatch(scaled_sample.profile, ranges[0].profile, rules)):
            return float(f"{factor * sample.scale:.6g}")
        cause = mismatch.rule.cause
    raise UserError(cause)
