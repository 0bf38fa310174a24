"""Drafts the `bands` with which all sources have the same bands, in the same order."""

from collections.abc import Sequence
from itertools import combinations

from rslossbench.data.dataset_file.drafting.sources import COLOR_BAND_COUNT, DetectedSource, have_conflicting_names
from rslossbench.data.io.band_names import BandNames

type Bands = tuple[int | str, ...]

_RGB_NAMES = (("red", "green", "blue"), ("b4", "b3", "b2"))  # the codes of Sentinel-2, and of Landsat 8 and 9


def draft_bands(sources: Sequence[DetectedSource]) -> list[Bands | None]:
    """Return each source's band names, or else its first band numbers, or None if it needs no `bands`."""
    band_counts = {count for source in sources for count in source.band_counts}
    all_names = {names for source in sources for names in source.band_names}
    if len(band_counts) == 1 and not any(have_conflicting_names(*pair) for pair in combinations(all_names, 2)):
        return [None] * len(sources)
    band_count = min((count for count in band_counts if count >= COLOR_BAND_COUNT), default=max(band_counts))
    names_by_source = [_find_common_names(source.band_names) for source in sources]
    # Descriptions such as B1 to B4 may be a mere numbering, so they count only if all other images have them too.
    descriptions = _intersect_names([names.descriptions for names in all_names])
    common_names = _intersect_names(names_by_source) or tuple(sorted(filter(str.isidentifier, descriptions)))
    if common_names:
        return [common_names] * len(sources)
    selections: list[Bands | None] = []
    for source, names in zip(sources, names_by_source, strict=True):
        # Imagery without band names is assumed to start with red, green and blue.
        rgb_names = next((rgb_names for rgb_names in _RGB_NAMES if set(rgb_names) <= set(names)), ())
        if rgb_names and len(names) >= band_count and (band_count == COLOR_BAND_COUNT or _has_rgb_tags(sources)):
            selections.append(tuple(dict.fromkeys(rgb_names + names))[:band_count])
        elif source.band_counts == {band_count}:
            selections.append(None)
        else:
            selections.append(tuple(min(band, *source.band_counts) for band in range(1, band_count + 1)))
    return selections


def _has_rgb_tags(sources: Sequence[DetectedSource]) -> bool:
    return any(names.is_default for source in sources for names in source.band_names)


def _find_common_names(all_names: Sequence[BandNames]) -> tuple[str, ...]:
    """Return the standard names that each item states explicitly."""
    return _intersect_names([() if names.is_default else names.standard_names for names in all_names])


def _intersect_names(name_lists: Sequence[Sequence[str | None]]) -> tuple[str, ...]:
    return tuple(name for name in dict.fromkeys(name_lists[0]) if name and all(name in names for names in name_lists))
