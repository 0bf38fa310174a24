"""Matches the bands of two rasters by their descriptions and color tags."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import Self

from rslossbench._utils.text import fold_name
from rslossbench.data.io.band_tokens import get_band_key
from rslossbench.data.io.raster import BandMetadata

type Names = tuple[str | None, ...]

_RGB = ("red", "green", "blue")
_SYNONYMS = {
    "red": ("r",),
    "green": ("g",),
    "blue": ("b",),
    "nir": ("n", "ir", "infrared", "nearir", "nearinfrared", "nir1", "nearir1", "nearinfrared1", "nir08"),
    "rededge": ("re", "rededge1"),
    "coastal": ("coastalblue", "coastalaerosol"),
    "pan": ("panchromatic",),
    "thermal": ("tir", "lwir"),
    "swir1": ("swir", "swir16"),
    "swir2": ("swir22",),
    "yellow": (),
}
_COLORS_BY_SYNONYM = {synonym: color for color, synonyms in _SYNONYMS.items() for synonym in (color, *synonyms)}
_POLARIZATIONS = ("vv", "vh", "hh", "hv")
_BAND_CODE_PATTERN = re.compile(r"(?:sr|st)?b0?(\d{1,2}a?)")
_WAVELENGTH_PATTERN = re.compile(r"\d+(?:\.\d+)?\s*(?:nm|nanometers|[uμ]m|micrometers)")
# Every sensor numbers these bands in this order.
_SPECTRAL_ORDER = ("coastal", "blue", "green", "yellow", "red", "rededge", "nir", "swir1", "swir2")
# Band numbers, dates and filenames
_MEANINGLESS_PATTERN = re.compile(r"(?:band|layer|channel)?[\W_]*(?:\d.*)?|.*\d{4}.*|.*\.[a-z][a-z0-9]{1,3}")
_DATED_NAME_PATTERN = re.compile(r"(?P<band>.+)@t(?P<date>\d+)")
_QUALIFIER_PATTERN = re.compile(r"\d+(?:\.\d+)?\s*nm|(?:band|channel)[ _]?\d*|reflectance|sigma0|gamma0")


@dataclass(frozen=True)
class BandNames:
    """The names of some bands, in order. Field names are JSON keys of a run, and must not change.

    Attributes:
        descriptions: The normalized descriptions, or none unless each band has a distinct and meaningful one.
        standard_names: For each band its color ("red"), sensor band code ("b8a") or polarization ("vv"), or None.
        is_default: Whether `standard_names` are only the RGB tags that writers add to any image.
    """

    descriptions: tuple[str, ...] = ()
    standard_names: Names = ()
    is_default: bool = False

    def __str__(self) -> str:
        names = ", ".join(name or "unnamed" for name in self.standard_names or self.descriptions)
        return f"{names} (default tags)" if self.is_default else names

    def __bool__(self) -> bool:
        return bool(self.descriptions) or any(self.standard_names)

    @property
    def date_count(self) -> int:
        """The number of dates, if the descriptions name equally long runs of bands by date, and otherwise 1."""
        dates = [split_date(description)[1] for description in self.descriptions]
        runs = [len(list(run)) for _, run in groupby(dates)]
        return len(runs) if None not in dates and len(set(runs)) == 1 else 1

    def select(self, indices: Sequence[int]) -> Self:
        """Return the names of the bands at `indices`."""
        descriptions = tuple(self.descriptions[index] for index in indices) if self.descriptions else ()
        standard_names = tuple(self.standard_names[index] for index in indices) if self.standard_names else ()
        # Whoever reorders bands that have default tags knows that the tags are wrong.
        if not any(standard_names) or (self.is_default and standard_names[:3] != _RGB):
            return type(self)(descriptions)
        return type(self)(descriptions, standard_names, self.is_default)

    def merge(self, other: "BandNames") -> Self:
        """Return these names, completed by those of `other`, which names the same bands in the same order."""
        merged = replace(self, descriptions=self.descriptions or other.descriptions)
        if not self.standard_names or (self.is_default and other.standard_names and not other.is_default):
            return replace(merged, standard_names=other.standard_names, is_default=other.is_default)
        return merged

    def find_indices(self, reference: "BandNames") -> list[int] | None:
        """Return the index of each band of `reference`, or None unless both sides explicitly name all of them."""
        candidates: list[tuple[Names, Names]] = [(self.descriptions, reference.descriptions)]
        if not self.is_default and not reference.is_default:
            candidates.append((self.standard_names, reference.standard_names))
        for names, reference_names in candidates:
            indices = [index for index in match_names(names, reference_names) if index is not None]
            if indices and len(indices) == len(reference_names):
                return indices
        return None


class BandConflictError(ValueError):
    """Two rasters name different bands, or their names do not determine an order."""


def match_band_order(names: BandNames, reference: BandNames) -> list[int] | None:
    """Return the indices that put bands into the order of `reference`, or None if the names do not define one.

    Raises:
        BandConflictError: If the names contradict each other.
    """
    if indices := names.find_indices(reference):
        return indices
    own_names, reference_names = names.standard_names, reference.standard_names
    if not own_names or len(own_names) != len(reference_names):
        if _has_moved_description(names.descriptions, reference.descriptions):
            raise BandConflictError
        return None
    if not (names.is_default or reference.is_default) and _has_other_spectral_order(own_names, reference_names):
        raise BandConflictError
    matches = match_names(own_names, reference_names)
    unmatched_indices = (index for index in range(len(own_names)) if index not in matches)
    indices = [next(unmatched_indices) if index is None else index for index in matches]
    if names.is_default or reference.is_default:
        if len(matches) - matches.count(None) < len(_RGB):
            return None
        # Writers add the same tags to blue, green, red and infrared, which is as common as the order with red first.
        if len(indices) > len(_RGB) and indices != sorted(indices):
            raise BandConflictError
        return indices
    if matches.count(None) > 1 and indices != sorted(indices):
        raise BandConflictError
    for index, reference_name in zip(indices, reference_names, strict=True):
        name = own_names[index]
        if name and reference_name and name != reference_name and _get_scheme(name) == _get_scheme(reference_name):
            raise BandConflictError
    return indices


def _has_moved_description(descriptions: Names, reference_descriptions: Names) -> bool:
    indices = match_names(descriptions, reference_descriptions)
    return any(index not in (None, position) for position, index in enumerate(indices))


def _has_other_spectral_order(names: Names, reference_names: Names) -> bool:
    """Return whether one side has colors and the other band codes, and they sort differently by wavelength."""
    for colors, codes in ((names, reference_names), (reference_names, names)):
        matches = [match for code in codes if (match := _BAND_CODE_PATTERN.fullmatch(code or ""))]
        if len(matches) == len(codes) and set(colors) <= set(_SPECTRAL_ORDER):
            pairs = sorted(zip(matches, colors, strict=True), key=lambda pair: get_band_key(pair[0][0]))
            ranks = [_SPECTRAL_ORDER.index(color or "") for _, color in pairs]
            return ranks != sorted(ranks)
    return False


def contradicts_default_tags(names: BandNames, reference: BandNames) -> bool:
    """Return whether one side has default RGB tags, and the other names colors that are not red, green and blue."""
    explicit_names = reference if names.is_default else names
    colors = {name for name in explicit_names.standard_names if name in _SYNONYMS}
    return names.is_default != reference.is_default and bool(colors) and not colors >= set(_RGB)


@lru_cache(maxsize=256)
def get_band_names(bands: tuple[BandMetadata, ...]) -> BandNames:
    """Return the names of a raster's stored bands. Descriptions take precedence over color tags."""
    descriptions = [_normalize_description(band.name or "") for band in bands]
    if len(bands) > 1 and len(set(descriptions)) == 1:  # rioxarray repeats the name of an array for each band
        descriptions = [None] * len(bands)
    undated_names = (name and split_date(name)[0] for name in descriptions)
    standard_names: Names = tuple(name if name and _get_scheme(name) else None for name in undated_names)
    if standard_names == tuple(f"b{number}" for number in range(1, len(bands) + 1)):
        standard_names = ()  # some writers number the bands of any image like this
    is_default = False
    if not any(standard_names):
        standard_names = tuple(_COLORS_BY_SYNONYM.get(band.color or "") for band in bands)
        is_default = standard_names[:3] == _RGB and not any(standard_names[3:])
    distinct_descriptions = tuple(dict.fromkeys(filter(None, descriptions)))
    return BandNames(
        distinct_descriptions if len(distinct_descriptions) == len(bands) else (),
        standard_names if any(standard_names) else (),
        is_default,
    )


def get_declared_names(bands: tuple[BandMetadata, ...]) -> list[Names]:
    """Return the descriptions and standard names, or an empty list if the bands have at most default tags."""
    names = get_band_names(bands)
    has_names = names.descriptions or (names.standard_names and not names.is_default)
    return [names.descriptions, names.standard_names] if has_names else []


def find_band_index(bands: tuple[BandMetadata, ...], name: str) -> int | None:
    """Return the index of the first band with the description, standard name or color tag `name`."""
    candidates: list[tuple[Sequence[str | None], str | None]] = [
        ([fold_name(band.name or "").strip() for band in bands], fold_name(name).strip()),
        ([_normalize_description(band.name or "") for band in bands], _normalize_description(name)),
        (get_band_names(bands).standard_names, _normalize_description(name)),
        ([band.color for band in bands], "alpha" if fold_name(name) == "alpha" else None),
    ]
    for band_names, key in candidates:
        with suppress(ValueError):
            if key:
                return band_names.index(key)
    return None


@lru_cache(maxsize=4096)
def _normalize_description(description: str) -> str | None:
    """Return the standard name that a description states, or else its folded text, or None if it is meaningless."""
    text = fold_name(description).strip()
    band, date_number = split_date(text)
    if date_number is not None:
        return format_dated_name(_normalize_description(band) or band, date_number)
    # As in "Band 4 (Red)" or "B4, central wavelength 665 nm". A color takes precedence over a band code.
    parts = [re.sub(r"[\W_]", "", part) for part in re.split(r"[(),:]| - ", _QUALIFIER_PATTERN.sub("", text))]
    for part in parts:
        if part in _COLORS_BY_SYNONYM or part in _POLARIZATIONS:
            return _COLORS_BY_SYNONYM.get(part, part)
    if match := _BAND_CODE_PATTERN.fullmatch(parts[0]):
        return f"b{match[1]}"
    return None if _MEANINGLESS_PATTERN.fullmatch(text) and not _WAVELENGTH_PATTERN.fullmatch(text) else text


def format_dated_name(name: str, date_number: int) -> str:
    """Return the name of a band or a modality on one date of a stack, such as "red@t2"."""
    return f"{name}@t{date_number}"


def split_date(name: str) -> tuple[str, int | None]:
    """Return the arguments of `format_dated_name` that give `name`, or else `name` and None."""
    match = _DATED_NAME_PATTERN.fullmatch(name)
    return (match["band"], int(match["date"])) if match else (name, None)


def _get_scheme(name: str) -> str | None:
    """Return the naming scheme of a standard name, or None for another name. Schemes cannot be compared."""
    if name in _SYNONYMS:
        return "color"
    if name in _POLARIZATIONS:
        return "polarization"
    return "code" if _BAND_CODE_PATTERN.fullmatch(name) else None


def match_names(names: Names, reference_names: Names) -> list[int | None]:
    """Return the index in `names` of each reference name, or None. Repeated names are matched in order."""
    indices_by_name: dict[str | None, list[int]] = {}
    for index, name in enumerate(names):
        indices_by_name.setdefault(name, []).append(index)
    return [indices_by_name[name].pop(0) if name and indices_by_name.get(name) else None for name in reference_names]
