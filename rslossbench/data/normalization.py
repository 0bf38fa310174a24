"""Rescales imagery of different bit depths to common units, using only statistics of training pixels.

The training imagery of each modality is clustered into value ranges, such as 8-bit and 11-bit. The first range is
unchanged. The others are shifted and scaled to its per-band mean and standard deviation.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.decoding import SceneDecoder
from rslossbench.data.scenes import Imagery, LabelledScene
from rslossbench.data.spec import Source
from rslossbench.data.value_checks import (
    ALL_RULES,
    IMAGE_RULES,
    NONLINEAR_RULES,
    UNIT_RULES,
    ValueRule,
    find_value_mismatch,
)
from rslossbench.data.value_profile import ValueProfile
from rslossbench.data.value_sampling import SCALED_DTYPE, PixelValueSample, sample_image, sample_scenes
from rslossbench.errors import UserError

# The largest ratios of magnitudes within one range. They are large within a dtype, because dark and bright land cover,
# or rural and urban heights, differ widely in the same units. 12 against 16 bits, and 0-1 against 0-255, exceed them.
_MAX_INTEGER_RATIO = 8.0
_MAX_FLOAT_RATIO = 100.0
_MAX_TRAINING_CROSS_DTYPE_RATIO = 1.5
_MAX_INFERENCE_CROSS_DTYPE_RATIO = 2.5
_WARNING_RATIO = 4.0

DecodedScenes = Mapping[SceneDecoder, LabelledScene]


@dataclass(frozen=True)
class ValueRange:
    """The statistics of training imagery in the same units. `mean` and `std` have one value per band.

    It is stored in config.json, so field names must not change.

    Attributes:
        quantiles: The `low`, `median`, `high` and `lower_quartile` of a `ValueProfile`. Older runs have none.
        speckle: The `speckle` of that profile.
    """

    dtypes: Sequence[str]
    magnitude: float
    mean: Sequence[float]
    std: Sequence[float]
    quantiles: Sequence[Sequence[float]] = ()
    speckle: Sequence[float] = ()

    @classmethod
    def from_samples(cls, samples: Sequence[PixelValueSample]) -> Self:
        """Compute the statistics of the pooled samples. A constant band has a `std` of 1."""
        values = np.concatenate([sample.values for sample in samples]).astype(np.float64)
        std = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1)
        dtypes = sorted({sample.dtype for sample in samples})
        value_range = cls(dtypes, float(abs(values).mean()), values.mean(axis=0).tolist(), std.tolist())
        adjacent_values = [sample.adjacent_values for sample in samples if sample.adjacent_values is not None]
        pooled_adjacent_values = np.concatenate(adjacent_values) if len(adjacent_values) == len(samples) else None
        if (profile := ValueProfile.from_values(dtypes, values, pooled_adjacent_values)) is None:
            return value_range
        quantiles = np.array([profile.low, profile.median, profile.high, profile.lower_quartile]).tolist()
        return replace(
            value_range, quantiles=quantiles, speckle=() if profile.speckle is None else profile.speckle.tolist()
        )

    @cached_property
    def profile(self) -> ValueProfile:
        """The distribution of each band, which is estimated from `mean` and `std` if there are no `quantiles`."""
        if not self.quantiles:
            return ValueProfile.from_moments(self.dtypes, self.magnitude, self.mean, self.std)
        low, median, high, lower_quartile = np.array(self.quantiles)
        speckle = np.array(self.speckle) if self.speckle else None
        mean, std = np.array(self.mean), np.array(self.std)
        return ValueProfile(self.dtypes, low, median, high, lower_quartile, mean, std, high.max(), speckle)

    def compute_ratio(self, sample: PixelValueSample) -> float:
        """Return the larger of the two magnitudes divided by the smaller. All 8-bit imagery has a ratio of 1."""
        if (sample.dtype == "uint8" and "uint8" in self.dtypes) or not (self.magnitude and sample.magnitude):
            return 1.0
        return math.exp(abs(math.log(sample.magnitude / self.magnitude)))

    def compute_distance(self, sample: PixelValueSample) -> tuple[bool, float]:
        """Return a sort key that orders ranges by `compute_ratio`, with those of the sample's dtype first."""
        return sample.dtype not in self.dtypes, self.compute_ratio(sample)

    def contains(self, sample: PixelValueSample, max_cross_dtype_ratio: float) -> bool:
        """Return whether `sample` appears to be in this range's units."""
        if sample.dtype not in self.dtypes:
            return self.compute_ratio(sample) <= max_cross_dtype_ratio
        max_ratio = _MAX_FLOAT_RATIO if sample.dtype.startswith("float") else _MAX_INTEGER_RATIO
        return self.compute_ratio(sample) <= max_ratio


def select_range(ranges: Sequence[ValueRange], sample: PixelValueSample) -> int:
    """Return the index of the training range for imagery that was not trained on, even if none contains it."""
    index = _find_nearest_range(ranges, sample, _MAX_INFERENCE_CROSS_DTYPE_RATIO)
    if index is None:
        return min(range(len(ranges)), key=lambda index: ranges[index].compute_distance(sample))
    return index


def compute_rescaling(ranges: Sequence[ValueRange], index: int, scale: float | None) -> NDArray[np.float32]:
    """Return the [2, bands] gain and offset that convert stored values in `ranges[index]` to the first range."""
    target_range, source_range = ranges[0], ranges[index]
    gain = np.divide(target_range.std, source_range.std)
    return np.array([gain * (scale or 1), target_range.mean - gain * source_range.mean], dtype=np.float32)


def rescale_imagery(imagery: Imagery, rescalings: Sequence[NDArray[np.float32]]) -> Imagery:
    """Return `imagery` with one [2, bands] rescaling per modality, which is applied when pixels are read."""
    rescaling = np.concatenate(rescalings, axis=1)
    return imagery if _is_identity(rescaling) else replace(imagery, rescaling=rescaling)


def _is_identity(rescaling: NDArray[np.float32]) -> bool:
    gain, offset = rescaling
    return bool((gain == 1).all() and not offset.any())


def _cluster_samples(samples: Sequence[PixelValueSample]) -> tuple[list[ValueRange], list[int]]:
    """Return the value ranges of the training samples, and the range index of each sample."""
    initial_ranges: list[ValueRange] = []  # each from the first sample of its cluster
    clusters: dict[int, list[PixelValueSample]] = defaultdict(list)
    indices = []
    for sample in samples:
        index = _find_nearest_range(initial_ranges, sample, _MAX_TRAINING_CROSS_DTYPE_RATIO)
        if index is None:
            index = len(initial_ranges)
            initial_ranges.append(ValueRange.from_samples([sample]))
        clusters[index].append(sample)
        indices.append(index)
    return [ValueRange.from_samples(clusters[index]) for index in sorted(clusters)], indices


def _find_nearest_range(
    ranges: Sequence[ValueRange], sample: PixelValueSample, max_cross_dtype_ratio: float
) -> int | None:
    """Return the index of the nearest range that contains `sample`, preferring ranges with its dtype."""
    if sample.dtype == SCALED_DTYPE:
        return 0
    distances = {
        index: value_range.compute_distance(sample)
        for index, value_range in enumerate(ranges)
        if value_range.contains(sample, max_cross_dtype_ratio)
    }
    return min(distances, key=distances.__getitem__, default=None)


class _ImageGroup(NamedTuple):
    """Identifies the images that are assigned to a value range together."""

    modality: str
    source: Source
    dtype: str
    scale: float | None


class RangeNormalizer:
    """Fits value ranges to the training scenes, and rescales the scenes of any split to the first range.

    Args:
        training_scenes: The decoded training split.
        modalities: The decoded modalities.
        check_values: Whether to raise `UserError` for imagery in units that rescaling does not convert.

    Attributes:
        ranges: The value ranges of each modality.
        warnings: One message for each source that is rescaled, or whose magnitude is suspect.
    """

    def __init__(self, training_scenes: DecodedScenes, modalities: Sequence[str], check_values: bool = True) -> None:
        self._check_values = check_values
        self._reference_images: dict[_ImageGroup, PixelValueSample] = {}
        self.ranges: dict[str, list[ValueRange]] = {}
        self.warnings: list[str] = []
        self._range_indices: dict[_ImageGroup, int] = {}
        self._first_source_ranges: dict[str, ValueRange] = {}
        self._training_keys = {decoder.imagery_key for decoder in training_scenes}
        samples = _sample_groups(training_scenes)
        for modality in modalities:
            groups = [group for group, sample in samples.items() if group.modality == modality and len(sample.values)]
            self.ranges[modality], indices = _cluster_samples([samples[group] for group in groups])
            for group, index in zip(groups, indices, strict=True):
                # Different classes of one image can look like different units.
                if group.scale != 1 and len(self._training_keys) > 1:
                    self._validate_sample(samples[group], samples[groups[0]], NONLINEAR_RULES)
                    self._validate_sample(samples[group], samples[groups[indices.index(index)]], UNIT_RULES)
                self._assign_range(group, samples[group], index)

    def get_range_index(self, decoder: SceneDecoder, modality: str) -> int | None:
        """Return the index in `ranges[modality]` for a scene, or None if no range has been assigned yet."""
        return self._range_indices.get(_get_groups(decoder)[modality])

    def normalize_scenes(self, scenes: DecodedScenes) -> DecodedScenes:
        """Return `scenes` with their imagery rescaled. Sources that were not trained on get the nearest range."""
        if self._check_values:
            self._validate_images(scenes)
        unassigned_scenes = {
            decoder: scene
            for decoder, scene in scenes.items()
            if any(group not in self._range_indices for group in _get_groups(decoder).values())
        }
        new_sources = {decoder.source.root for decoder in scenes if decoder.imagery_key not in self._training_keys}
        for group, sample in _sample_groups(unassigned_scenes).items():
            if group not in self._range_indices:
                index = select_range(self.ranges[group.modality], sample)
                if self._check_values and group.scale != 1 and group.source in new_sources:
                    _validate_held_out_sample(sample, self.ranges[group.modality][index])
                self._assign_range(group, sample, index)
        compute_rescalings = cache(self._compute_rescalings)
        return {
            decoder: replace(scene, imagery=rescale_imagery(scene.imagery, rescalings))
            if (rescalings := compute_rescalings(*_get_groups(decoder).values()))
            else scene
            for decoder, scene in scenes.items()
        }

    def _validate_sample(
        self, sample: PixelValueSample, reference: PixelValueSample, rules: Sequence[ValueRule]
    ) -> None:
        if self._check_values and sample is not reference:
            _validate_units(sample, reference.profile, reference.name.replace("The ", "the ", 1), rules)

    def _validate_images(self, scenes: DecodedScenes) -> None:
        """Compare each floating-point image with the first of its group, since a group's sample pools its images."""
        for decoder, scene in scenes.items():
            for modality, group in _get_groups(decoder).items():
                if group.dtype.startswith("float") and scene.labelled_count_by_row.any():
                    sample = sample_image(decoder, scene, modality)
                    if sample.profile:
                        reference = self._reference_images.setdefault(group, sample)
                        _validate_units(sample, reference.profile, reference.name, IMAGE_RULES, scale_option=None)

    def _assign_range(self, group: _ImageGroup, sample: PixelValueSample, index: int) -> None:
        self._range_indices[group] = index
        if not len(sample.values):
            return
        reference = self._first_source_ranges.setdefault(group.modality, ValueRange.from_samples([sample]))
        if group.scale is not None:
            return
        prefix = (
            f"{sample.name} has values of about {sample.magnitude:.3g}, against {reference.magnitude:.3g} in the "
            "first source"
        )
        if index > 0:
            hint = f"If their units agree, set scale = {sample.scale:g}."
            self.warnings.append(f"{prefix}, and is shifted and scaled to match. {hint}")
        elif reference.compute_ratio(sample) > _WARNING_RATIO:
            self.warnings.append(f"{prefix}, and is not rescaled. If their units differ, set its scale.")

    def _compute_rescalings(self, *groups: _ImageGroup) -> list[NDArray[np.float32]]:
        """Return the rescaling of each group of a scene, or none if they change no value."""
        rescalings = [
            compute_rescaling(self.ranges[group.modality], self._range_indices[group], group.scale) for group in groups
        ]
        return [] if all(map(_is_identity, rescalings)) else rescalings


def _validate_units(
    sample: PixelValueSample,
    expected: ValueProfile | None,
    expected_name: str,
    rules: Sequence[ValueRule],
    scale_option: str | None = "the source's scale",
) -> None:
    if mismatch := find_value_mismatch(sample.profile, expected, rules):
        override = "set check_values = false at the top of the dataset file"
        raise UserError(mismatch.format_message(sample.name, expected_name, scale_option, sample.scale, override))


def _validate_held_out_sample(sample: PixelValueSample, value_range: ValueRange) -> None:
    _validate_units(sample, value_range.profile, "the training imagery", ALL_RULES)
    # Unlike one tile, a whole source is unlikely to show only cloud or water, so its magnitude is also evidence.
    if sample.dtype != SCALED_DTYPE and not value_range.contains(sample, _MAX_INFERENCE_CROSS_DTYPE_RATIO):
        raise UserError(
            f"{sample.name} has {sample.dtype} values of about {sample.magnitude:.3g}, but the training imagery has "
            f"{' and '.join(value_range.dtypes)} values of about {value_range.magnitude:.3g}. State what to multiply "
            f"them by with the source's scale, such as {sample.scale * value_range.magnitude / sample.magnitude:.2g}, "
            f"or {sample.scale:g} if the units are the same."
        )


def _get_groups(decoder: SceneDecoder) -> dict[str, _ImageGroup]:
    return {
        modality: _ImageGroup(modality, decoder.source.root, reader.range_dtype.name, reader.reading.scale)
        for modality, reader in decoder.readers.items()
    }


def _sample_groups(scenes: DecodedScenes) -> dict[_ImageGroup, PixelValueSample]:
    scenes_by_group: dict[_ImageGroup, list[LabelledScene]] = defaultdict(list)
    readers = {}
    for decoder, scene in scenes.items():
        for group in _get_groups(decoder).values():
            scenes_by_group[group].append(scene)
            readers[group] = decoder.readers[group.modality]
    samples = {}
    for group, group_scenes in scenes_by_group.items():
        name = f"The {group.modality} imagery of the source {group.source.name!r}"
        samples[group] = sample_scenes(name, readers[group], group_scenes, group.modality)
    return samples
