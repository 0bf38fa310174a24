"""Finds the rows of a leaderboard that a name refers to, and compares each row with its baseline."""

import re
from collections.abc import Iterable, Sequence

from rslossbench._utils.text import fold_name
from rslossbench.analysis.config_diff import format_settings
from rslossbench.analysis.leaderboard import LeaderboardRow

NAME_SEPARATOR = " · "
"""It joins the model and the loss in the name of a row that belongs to no suite."""


def format_unique_name(row: LeaderboardRow) -> str:
    """Return the row's name, with the settings that distinguish it from other rows."""
    return ", ".join(filter(None, [row.name, format_settings(row.distinguishing_settings)]))


def strip_code_paths(text: str, rows: Iterable[LeaderboardRow]) -> str:
    """Shorten each FILE.py:NAME that one of `rows` uses to NAME, wherever it occurs in `text`."""
    names = {row.seed_group.settings.get(key) or "" for row in rows for key in ("model", "loss", "augment")}
    prefixes = {prefix.strip() for name in names for prefix in re.findall(r"[^+*]*\.py:", name)}
    for prefix in sorted(prefixes, key=len, reverse=True):
        text = text.replace(prefix, "")
    return text


def list_name_parts(row: LeaderboardRow) -> list[str]:
    """Return the model and the loss in the row's name, without paths. A name from a suite has one part."""
    name = strip_code_paths(row.name, [row])
    return [name] if row.seed_group.name else name.split(NAME_SEPARATOR)


def normalize_row_name(name: str, row: LeaderboardRow) -> str:
    """Return a key under which the names of `row` are equal regardless of letter case, paths and `NAME_SEPARATOR`."""
    return fold_name(strip_code_paths(name, [row])).replace(NAME_SEPARATOR, " ")


def find_rows(rows: Sequence[LeaderboardRow], name: str) -> list[LeaderboardRow]:
    """Return the rows that have this name, or else those that have it as the model or loss in their name."""

    def has_name(row: LeaderboardRow, row_names: Iterable[str]) -> bool:
        return normalize_row_name(name, row) in (normalize_row_name(row_name, row) for row_name in row_names)

    matches = [row for row in rows if has_name(row, [row.name, format_unique_name(row)])]
    return matches or [row for row in rows if has_name(row, list_name_parts(row))]


def list_reported_rows(rows: Sequence[LeaderboardRow]) -> list[LeaderboardRow]:
    """Return `rows` without the rejected candidates of a suite's sweeps, which a validation leaderboard lists."""
    rejected_groups = {group for row in rows for group in row.candidates if group is not row.seed_group}
    return [row for row in rows if row.seed_group not in rejected_groups]


def assign_baselines(rows: Sequence[LeaderboardRow], names: Sequence[str]) -> None:
    """Set `baseline` and `difference_from_baseline` of one leaderboard's rows.

    Args:
        rows: The rows.
        names: The first of these names that matches a row applies. If it matches several, as a loss does in a grid of
            models, a row's baseline is the match that differs from it in the fewest settings. With a tie it has none.
    """
    reported_rows = list_reported_rows(rows)
    baselines = next(filter(None, (find_rows(reported_rows, name) for name in names)), [])
    for row in rows if baselines else ():
        distances = [_count_different_settings(row, baseline) for baseline in baselines]
        if distances.count(min(distances)) == 1:
            row.baseline = baselines[distances.index(min(distances))]
            row.difference_from_baseline = None if row.baseline is row else row.compute_difference(row.baseline)


def _count_different_settings(row: LeaderboardRow, other: LeaderboardRow) -> tuple[int, int]:
    """The model and the loss are counted first, since each implies many other settings."""
    settings, other_settings = row.seed_group.settings, other.seed_group.settings
    keys = {key for key in settings | other_settings if settings.get(key) != other_settings.get(key)}
    return len(keys & {"model", "loss"}), len(keys)
