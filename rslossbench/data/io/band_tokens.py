"""Recognizes the names of spectral bands and of auxiliary layers in the names of files and variables."""

import re
from collections.abc import Collection
from functools import lru_cache

from rslossbench._utils.text import fold_name

_WORD_ORDER = (
    *("coastal", "red", "green", "blue", "yellow", "rededge", "rededge1", "rededge2", "rededge3", "nir", "nir08"),
    *("nir09", "cirrus", "swir", "swir1", "swir16", "swir2", "swir22", "vv", "vh", "hh", "hv"),
)
_NUMBERED_BAND = r"(?:b|band[ _-]?)(\d{1,3})((?:a|_vcid_[12])?)"
_TOKEN = r"(?<![^\W_])(?:{})(?![^\W_])"  # unlike \b, an underscore is a delimiter
_AUXILIARY_PATTERN = re.compile(
    _TOKEN.format(
        "qa|bqa|qa60|msk_[a-z]{6}|scl|tci|aot|wvp|pvi|ql|cld|snw|fmask|datamask|visual|preview|thumb|thumbnail|"
        r"true_color|false_color|scene_classification_map|[sv][az]a|st_(?:b\d+|[tud]rad|atran|emis|emsd|cdist)"
    ),
    re.IGNORECASE,
)


def find_band_token(text: str, extra_names: Collection[str] = ()) -> str | None:
    """Return the last band name in `text`, such as "B04", "band4", "nir", "VV" or one of `extra_names`."""
    matches = [match[0] for match in _compile_band_pattern(frozenset(extra_names)).finditer(text)]
    return matches[-1] if matches else None


def is_band_name(text: str) -> bool:
    """Return whether the entire `text` is a band name."""
    return find_band_token(text) == text


def is_auxiliary_name(text: str) -> bool:
    """Return whether `text` names a quality, preview or surface temperature layer of a satellite product."""
    return bool(_AUXILIARY_PATTERN.search(text))


def replace_token(text: str, token: str, replacement: str) -> str:
    """Replace each delimited occurrence of `token`, in any letter case."""
    return re.sub(_TOKEN.format(re.escape(token)), lambda _: replacement, text, flags=re.IGNORECASE)


def get_band_key(name: str) -> tuple[int, int, str]:
    """Return a key that is equal for "B04", "b4" and "band_4", and that sorts B8 before B8A and red before nir."""
    name = fold_name(name)
    if match := re.fullmatch(_NUMBERED_BAND, name):
        return 0, int(match[1]), match[2]
    return 1, _WORD_ORDER.index(name) if name in _WORD_ORDER else len(_WORD_ORDER), name


@lru_cache(maxsize=16)
def _compile_band_pattern(extra_names: frozenset[str]) -> re.Pattern[str]:
    names = sorted(extra_names, key=len, reverse=True)
    return re.compile(_TOKEN.format("|".join([*map(re.escape, names), _NUMBERED_BAND, *_WORD_ORDER])), re.IGNORECASE)
