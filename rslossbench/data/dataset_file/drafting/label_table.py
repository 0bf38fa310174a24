"""Counts the values of masks, and drafts the keys of `labels` that cover them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from rslossbench.data.dataset_file.schema import PLACEHOLDER
from rslossbench.data.io.mask_validity import NODATA_KEY, TRANSPARENT_KEY
from rslossbench.data.io.masks import WILDCARD_KEY, NotGrayscaleError, count_values
from rslossbench.data.io.raster import RasterSource
from rslossbench.data.spec import BACKGROUND, IGNORE
from rslossbench.errors import UserError
from rslossbench.limits import MAX_CLASSES

_MAX_COUNTED_COLORS = 4096
_MAX_LISTED_VALUES = 64
_MAX_GRAY_LEVELS = 16
_MIN_COLOR_FRACTION = 0.005
_MIN_LEVEL_FRACTION = 0.02
_TOLERANCE = 20
_BACKGROUND_KEYS = ("0", "#000000")
_NODATA_MAGNITUDE = 1e30


@dataclass(frozen=True)
class LabelEntry:
    """A key of `labels`, its drafted label, and the number of pixels that it matches, if they are known."""

    key: str
    label: str
    pixel_count: int | None = None


@dataclass
class MaskValues:
    """The values of a group of masks.

    Attributes:
        by_color: Whether the keys of `counts` are colors rather than numbers.
        counts: The pixel count for each key of `labels`. Of very many keys, only the most frequent are kept.
        transparent_count: The number of transparent pixels, which are not in `counts`.
        nodata_values: The nodata values that the files declare.
        is_lossy: Whether a mask is a JPEG file.
        errors: The error of each mask that is unreadable.
    """

    by_color: bool
    counts: Counter[str] = field(default_factory=Counter)
    transparent_count: int = 0
    nodata_values: set[float] = field(default_factory=set)
    is_lossy: bool = False
    errors: dict[RasterSource, UserError] = field(default_factory=dict)

    @property
    def has_soft_values(self) -> bool:
        """Whether compression, antialiasing or instance ids give more values than there are classes."""
        value_count = len(self.counts)
        if self.is_lossy or self.by_color:
            return value_count > (2 if self.is_lossy else _MAX_LISTED_VALUES)
        values = [float(key) for key in self.counts if not self._is_nodata(key)]
        if not all(value.is_integer() for value in values):
            return value_count > _MAX_GRAY_LEVELS
        if value_count > _MAX_GRAY_LEVELS and {key for key, _ in self.counts.most_common(2)} == {"0", "255"}:
            return True
        is_byte_ramp = (
            value_count > _MAX_LISTED_VALUES and sum(128 <= value <= 255 for value in values) > value_count / 3
        )
        return value_count > MAX_CLASSES or (is_byte_ramp and max(values) <= 255)

    def draft_entries(self) -> list[LabelEntry]:
        """Return entries whose keys match every pixel of the masks."""
        entries = self._draft_value_entries()
        if self.has_soft_values and self.nodata_values:  # a range does not match nodata pixels
            may_be_class = not self.nodata_values.isdisjoint((0, 255))
            entries.append(LabelEntry(NODATA_KEY, PLACEHOLDER if may_be_class else IGNORE))
        if self.transparent_count:
            # In an overlay, only the objects are opaque. If the background is opaque too, transparency means no data.
            has_background = not self.counts.keys().isdisjoint(_BACKGROUND_KEYS) and len(self.counts) > 1
            label = IGNORE if has_background else BACKGROUND if len(self.counts) == 1 else PLACEHOLDER
            entries.append(LabelEntry(TRANSPARENT_KEY, label, self.transparent_count))
        return entries

    def _draft_value_entries(self) -> list[LabelEntry]:
        if not self.has_soft_values:
            return self._list_values(self.counts)
        if self.by_color:
            peaks = _select_peaks(self.counts, _MIN_COLOR_FRACTION)
            counts = Counter({f"{color}~{_TOLERANCE}": self.counts[color] for color in peaks})
            return [LabelEntry(WILDCARD_KEY, IGNORE), *self._list_values(counts)]
        return self._draft_ranges()

    def _is_nodata(self, key: str) -> bool:
        if self.by_color:
            return False
        value = float(key)
        if not abs(value) < _NODATA_MAGNITUDE:
            return True
        # Many tools declare 0 or 255 as nodata in a binary mask, where both are classes.
        is_class = value == 0 or (0 < value <= 255 and len(self.counts) <= 2)
        return not is_class and any(math.isclose(value, nodata, rel_tol=1e-6) for nodata in self.nodata_values)

    def _list_values(self, counts: Counter[str]) -> list[LabelEntry]:
        keys = [key for key in counts if not self._is_nodata(key)]
        entries = []
        for key in sorted(keys) if self.by_color else sorted(keys, key=float):
            # With more than two values, 0 means "unlabelled" as often as background, so the user must decide.
            is_background = len(keys) == 2 and key.partition("~")[0] in _BACKGROUND_KEYS
            entries.append(LabelEntry(key, BACKGROUND if is_background else PLACEHOLDER, counts[key]))
        return entries + [LabelEntry(key, IGNORE, counts[key]) for key in sorted(counts.keys() - keys)]

    def _draft_ranges(self) -> list[LabelEntry]:
        values = [float(key) for key in self.counts if not self._is_nodata(key)]
        low, high = min(values), max(values)
        levels = sorted(map(int, _select_peaks(self.counts, _MIN_LEVEL_FRACTION))) if self.is_lossy else []
        if len(levels) > 2 or (len(levels) == 2 and levels[1] < 255 - _TOLERANCE):
            bounds = [0, *((first + second + 1) // 2 for first, second in pairwise(levels)), 256]
            return [LabelEntry(f"{start}-{stop - 1}", PLACEHOLDER) for start, stop in pairwise(bounds)]
        # Probabilities and 8-bit intensities are split in the middle. Any other positive value is an instance id.
        threshold = 128 if 128 <= high <= 255 else 0.5
        if not any(abs(float(key)) >= _NODATA_MAGNITUDE for key in self.counts):
            return [LabelEntry(f"<{threshold}", BACKGROUND), LabelEntry(f">={threshold}", PLACEHOLDER)]
        return [  # open ranges would include an undeclared nodata value
            LabelEntry(f"{min(0, math.floor(low))}..{threshold - 1e-8:.8f}", BACKGROUND),
            LabelEntry(f"{threshold}..{max(math.ceil(high), 1)}", PLACEHOLDER),
            LabelEntry(WILDCARD_KEY, IGNORE),
        ]


def count_mask_values(masks: Sequence[RasterSource]) -> MaskValues:
    """Read every mask in full, since a rare value may occur in only one."""
    # Palette indices are comparable only if all masks have the same palette.
    palettes = {None if mask.metadata.palette is None else mask.metadata.palette.tobytes() for mask in masks}
    try:
        return _count_mask_values(masks, by_color=len(palettes) > 1)
    except NotGrayscaleError:
        return _count_mask_values(masks, by_color=True)


def _count_mask_values(masks: Sequence[RasterSource], by_color: bool) -> MaskValues:
    values = MaskValues(by_color)
    for mask in masks:
        try:
            values.counts.update(count_values(mask, by_color))
        except NotGrayscaleError:
            raise
        except UserError as error:
            values.errors[mask] = error
            continue
        values.transparent_count += values.counts.pop(TRANSPARENT_KEY, 0)
        values.is_lossy |= mask.name.lower().endswith((".jpg", ".jpeg"))
        if mask.metadata.nodata is not None:
            values.nodata_values.add(mask.metadata.nodata)
        if len(values.counts) > 2 * _MAX_COUNTED_COLORS:
            extremes = [] if by_color else [select(values.counts, key=float) for select in (min, max)]
            kept_counts = {key: values.counts[key] for key in extremes}
            values.counts = Counter(dict(values.counts.most_common(_MAX_COUNTED_COLORS)) | kept_counts)
    if "-0" in values.counts:
        values.counts["0"] += values.counts.pop("-0")
    return values


def _select_peaks(counts: Counter[str], min_fraction: float) -> list[str]:
    """Return the frequent colors or gray levels whose tolerances do not overlap."""
    levels_by_key: dict[str, list[int]] = {}
    min_count = min_fraction * counts.total()
    for key, count in counts.most_common(_MAX_LISTED_VALUES):
        levels = list(bytes.fromhex(key[1:])) if key.startswith("#") else [int(key)]
        distances = [abs(np.subtract(levels, other_levels)).max() for other_levels in levels_by_key.values()]
        if (count > min_count or not levels_by_key) and all(distance > 2 * _TOLERANCE for distance in distances):
            levels_by_key[key] = levels
    return list(levels_by_key)
