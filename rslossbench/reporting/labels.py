"""The names of rows, classes and scores in figures."""

from collections import Counter
from functools import lru_cache

from rslossbench.analysis.leaderboard import Leaderboard, LeaderboardRow
from rslossbench.reporting.marks import get_marks
from rslossbench.reporting.row_columns import make_name_cell
from rslossbench.reporting.tables import METRIC_TITLES, get_score_format
from rslossbench.visualization.colors import Color, get_class_colors
from rslossbench.visualization.content import Label


def make_row_label(leaderboard: Leaderboard, row: LeaderboardRow, with_rank: bool = False) -> Label:
    """Return the name and marks of `row`, after its rank if that is requested or another row has the same name."""
    with_rank = with_rank or _count_names(leaderboard)[row.name] > 1
    prefix = f"{row.rank}. " if with_rank and row.rank else ""
    return Label(row.name, get_marks(row), prefix, make_name_cell(row, leaderboard.table_options).latex)


@lru_cache(maxsize=1)
def _count_names(leaderboard: Leaderboard) -> Counter[str]:
    return Counter(row.name for row in leaderboard.rows)


def format_score_title(leaderboard: Leaderboard) -> str:
    """Return the ranking metric and its unit. A figure in a paper has no leaderboard title to name the split."""
    prefix = "Validation " if leaderboard.split == "val" else ""
    return f"{prefix}{METRIC_TITLES[leaderboard.metric]}{get_score_format(leaderboard).unit}"


def get_colors_by_class(leaderboard: Leaderboard) -> dict[str, Color]:
    """Return the color of each class, including the background."""
    classes = leaderboard.metadata.classes
    return dict(zip(classes, get_class_colors(len(classes), leaderboard.metadata.background), strict=True))
