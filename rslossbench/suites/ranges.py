"""Parses the ranges of `--tune` and of a suite's `tune` tables."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rslossbench.analysis.config_diff import is_component_option
from rslossbench.config import OPTIONS, TRAINING_OPTIONS
from rslossbench.errors import UserError, make_unknown_name_error, prefix_errors
from rslossbench.runs.request import GridRequest
from rslossbench.runs.settings import parse_settings
from rslossbench.storage.tuning import SearchRange

type Ranges = dict[str, SearchRange]
"""By the name of a run option, or by TYPE.OPTION."""
type RawRanges = Mapping[str, Any] | Sequence[str] | str

_TUNABLE_OPTIONS = (*TRAINING_OPTIONS, "encoder", "smoothing")
_TUNABLE_TYPES = ("loss", "model", "augment")
_INTERVAL_KEYS = {"low", "high", "log"}
_SYNTAX_HINT = "Write LOW:HIGH, LOW:HIGH:log or at least two choices, such as lr=1e-4:1e-2:log or batch_size=8,16."


def parse_ranges(raw_ranges: RawRanges) -> Ranges:
    """Parse strings such as "lr=1e-4:1e-2:log", or a mapping from names to ranges.

    A range in a mapping is such a string, a list of choices, a tuple `(low, high)` or `(low, high, "log")`, or a
    mapping with the keys `low`, `high` and `log`.

    Raises:
        UserError: If an option cannot be tuned, or a range is malformed.
    """
    if isinstance(raw_ranges, Mapping):
        pairs = _flatten_ranges(raw_ranges)
    else:
        texts = raw_ranges if isinstance(raw_ranges, list | tuple) else [raw_ranges]
        pairs = [str(text).partition("=")[::2] for text in texts]
    ranges = {}
    for raw_key, raw_range in pairs:
        if (key := _parse_key(raw_key)) in ranges:
            raise UserError(f"There are two ranges for {key}. Omit one.")
        with prefix_errors(f"The range of {key}"):
            ranges[key] = _parse_range(key, raw_range)
    return ranges


def get_setting_key(key: str) -> tuple[str, str]:
    """Return the key of `GridRequest.settings` for TYPE.OPTION."""
    return key.partition(".")[::2]


def _flatten_ranges(table: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Join nested keys with dots, as TOML reads `loss.weight = ...` as nested tables."""
    pairs = []
    for key, value in table.items():
        is_table = isinstance(value, Mapping) and value
        if is_table and (key in _TUNABLE_TYPES or (is_component_option(key) and not value.keys() & _INTERVAL_KEYS)):
            pairs += _flatten_ranges({f"{key}.{name}": leaf for name, leaf in value.items()})
        else:
            pairs.append((key, value))
    return pairs


def _parse_key(text: str) -> str:
    component_type, dot, _ = (text := text.strip()).partition(".")
    if dot and component_type.lower() in _TUNABLE_TYPES:
        [key] = parse_settings({text: 0})
        return ".".join(key)
    if (name := text.lower().replace("-", "_")) in _TUNABLE_OPTIONS:
        return name
    hint = "An option of a component is loss.OPTION, model.OPTION or augment.OPTION."
    raise make_unknown_name_error("option to tune", text, _TUNABLE_OPTIONS, hint)


def _parse_range(key: str, raw_range: Any) -> SearchRange:
    if isinstance(raw_range, Mapping):
        if not {"low", "high"} <= raw_range.keys() <= _INTERVAL_KEYS or type(raw_range.get("log", False)) is not bool:
            raise UserError(f"Expected the keys low, high and optionally log = true, not {dict(raw_range)}.")
        raw_range = (raw_range["low"], raw_range["high"], *(["log"] if raw_range.get("log") else []))
    if isinstance(raw_range, str) and ":" in raw_range and _parse_number(raw_range.partition(":")[0]) is not None:
        raw_range = tuple(raw_range.split(":"))
    if isinstance(raw_range, tuple):
        return _parse_interval(key, [str(part).strip() for part in raw_range])
    choices: list[Any] = []
    if raw_range != "" and is_component_option(key):
        [choices] = parse_settings(f"{key}={raw_range}" if isinstance(raw_range, str) else {key: raw_range}).values()
    elif raw_range != "":
        choices = GridRequest.parse(**{key: raw_range}).axes[key]
    if len(choices := list({repr(choice): choice for choice in choices}.values())) < 2:
        raise UserError(f"{raw_range!r} is not a range. {_SYNTAX_HINT}")
    return SearchRange(choices=choices)


def _parse_interval(key: str, parts: list[str]) -> SearchRange:
    low, high = (_parse_number(text) for text in [*parts, "", ""][:2])
    if low is None or high is None or [part.lower() for part in parts[2:]] not in ([], ["log"]):
        raise UserError(f"{':'.join(parts)!r} is not a range. {_SYNTAX_HINT}")
    if low >= high:
        raise UserError(f"The lower bound, {low}, must be below the upper bound, {high}.")
    interval = SearchRange(low, high, log=len(parts) == 3)
    if interval.log and low <= 0:
        raise UserError(f"A log range needs a lower bound above 0, not {low}.")
    if not is_component_option(key):  # the option's type decides between integers and real numbers
        interval = replace(interval, low=OPTIONS[key].parse(str(low)), high=OPTIONS[key].parse(str(high)))
        if any(isinstance(bound, str | bool | None) for bound in interval.extremes):
            raise UserError(f"The option is not a number. List its choices, as in {key}=A,B.")
    return interval


def _parse_number(text: str) -> int | float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    if not math.isfinite(number):
        return None
    return int(text) if text.strip().lstrip("+-").isdecimal() else number
