"""Parses the values of `--split`. A run stores the normalized value, which spells out every parameter.

`kfold:K` stands for K runs, whose stored values `kfold:K:FOLD` number the folds from 1.
"""

import math
from typing import Final

from rslossbench.errors import UserError, make_unknown_name_error

STANDARD_SPLIT = "standard"
KFOLD_SPLIT = "kfold"
NO_HOLDOUT: Final = "none"

_MAX_PARAMETER = 10**6
_INTEGER_RANGES = {"BUFFER": (0, _MAX_PARAMETER), "K": (2, 20)}
_DEFAULT_PARAMETERS: dict[str, dict[str, float | None]] = {
    STANDARD_SPLIT: {},
    "random": {"N": 50},
    "blocks": {"SIDE": 16, "SHARE": 0.25, "BUFFER": 4},
    "regions": {"SHARE": 0.5},
    KFOLD_SPLIT: {"K": 5, "FOLD": None},
}


def is_random_split(split: str, holdout: str) -> bool:
    """Return whether the seed determines the training pixels."""
    return holdout != NO_HOLDOUT or split.partition(":")[0] not in (STANDARD_SPLIT, KFOLD_SPLIT)


def parse_split(text: str) -> tuple[str, list[float]]:
    """Return the split type and its parameters, with defaults for those that `text` omits. 5% becomes 0.05."""
    split_type, *tokens = (token.strip() for token in text.lower().split(":"))
    if split_type not in _DEFAULT_PARAMETERS:
        hint = "Parameters follow a colon, as in random:50, random:5%, kfold:5 or blocks:16:0.25:4."
        raise make_unknown_name_error("--split", text, _DEFAULT_PARAMETERS, hint)
    defaults = _DEFAULT_PARAMETERS[split_type]
    syntax = ":".join([split_type, *defaults])
    if len(tokens) > len(defaults):
        raise UserError(f"--split {text} has too many numbers. The form is {syntax}.")
    values = [_parse_parameter(name, token, syntax) for name, token in zip(defaults, tokens, strict=False)]
    if split_type == KFOLD_SPLIT and len(values) == 2 and values[1] > values[0]:
        raise UserError(f"In --split {syntax}, FOLD is a whole number from 1 to {values[0]:g}, not {tokens[1]!r}.")
    return split_type, values + [value for value in list(defaults.values())[len(values) :] if value is not None]


def normalize_split(text: str) -> str:
    """Return the canonical spelling of a split, such as "blocks:16:0.25:4" for "Blocks"."""
    split_type, parameters = parse_split(text)
    if split_type == "random" and parameters[0] < 1:
        return f"random:{100 * parameters[0]:.12g}%"
    return ":".join([split_type, *(f"{value:.12g}" for value in parameters)])


def get_fold_count(split: str) -> int | None:
    """Return the K of a normalized k-fold split, or None for any other split."""
    split_type, *parameters = split.split(":")
    return int(parameters[0]) if split_type == KFOLD_SPLIT else None


def get_fold(split: str) -> int | None:
    """Return the fold that a normalized split tests on, or None if it names none."""
    split_type, *parameters = split.split(":")
    return int(parameters[1]) if split_type == KFOLD_SPLIT and len(parameters) == 2 else None


def strip_fold(split: str) -> str:
    """Return a normalized split without its fold: the value that the runs of one table row share."""
    return split.rpartition(":")[0] if get_fold(split) else split


def expand_folds(split: str) -> list[str]:
    """Return the split of each run that a normalized split stands for."""
    fold_count = get_fold_count(split)
    if fold_count is None or get_fold(split):
        return [split]
    return [f"{split}:{fold}" for fold in range(1, fold_count + 1)]


def _parse_parameter(name: str, token: str, syntax: str) -> float:
    is_percentage = name == "N" and token.endswith("%")
    try:
        value = float(token[:-1]) / 100 if is_percentage else float(token)
    except ValueError:
        value = math.nan
    minimum, maximum = _INTEGER_RANGES.get(name, (1, _MAX_PARAMETER))
    if is_percentage:
        is_valid, expected = 0 < round(value, 12) < 1, "a percentage above 0% and below 100%"
    elif name == "SHARE":
        is_valid, expected = 0 < value < 1, "the training fraction, between 0 and 1"
    else:
        is_valid = value.is_integer() and minimum <= value <= maximum
        expected = f"a whole number from {minimum} to {'K' if name == 'FOLD' else f'{maximum:,}'}"
        expected += ", or a percentage such as 5%" if name == "N" else ""
    if not is_valid:
        raise UserError(f"In --split {syntax}, {name} is {expected}, not {token!r}.")
    return value
