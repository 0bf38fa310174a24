"""Builds a leaderboard's heatmaps: the scores by loss and model, and the confusion matrices."""

from collections import defaultdict

import numpy as np

from rslossbench.analysis.leaderboard import Leaderboard, LeaderboardRow
from rslossbench.config import NO_SMOOTHING
from rslossbench.reporting.labels import format_score_title, get_colors_by_class, make_row_label
from rslossbench.reporting.marks import get_marks
from rslossbench.reporting.tables import find_latex_label, get_score_format
from rslossbench.visualization.content import Label, Matrix, MatrixCell

CONFUSION_NOTE = "Percent of each true class (rows) by predicted class (columns), over all seeds."


def build_score_heatmap(leaderboard: Leaderboard, max_shape: tuple[int, int] | None = None) -> Matrix:
    """Show the best score of each loss and model, both in the order of their best rank.

    Args:
        leaderboard: The rows.
        max_shape: The numbers of losses and models to keep, or None for all.
    """
    rows_by_cell = defaultdict(list)
    has_several_encoders = len({row.seed_group.settings.get("encoder") for row in leaderboard.rows} - {None}) > 1
    for row in leaderboard.rows:
        loss = row.seed_group.settings.get("loss") or "no loss"
        rows_by_cell[loss, _format_model_name(row, has_several_encoders)].append(row)
    scores = [row.score for row in leaderboard.rows if not row.collapse]
    best_score, worst_score = max(scores, default=0), min(scores, default=0)

    def make_cell(rows: list[LeaderboardRow]) -> MatrixCell:
        row = max(rows, key=lambda row: (not row.collapse, row.score))
        relative_score = (row.score - worst_score) / ((best_score - worst_score) or 1)
        shade = 0 if row.collapse else 0.1 + 0.9 * relative_score**2  # squared, to separate the top scores
        text = get_score_format(leaderboard).format(row.score) + ("*" if len(rows) > 1 else "")
        return MatrixCell(Label(text, get_marks(row)), shade)

    losses, models = (list(dict.fromkeys(names)) for names in zip(*rows_by_cell, strict=True))
    notes = ["* The best of several rows."] if len(rows_by_cell) < len(leaderboard.rows) else []
    if max_shape and (len(losses) > max_shape[0] or len(models) > max_shape[1]):
        notes.append(f"At most the best {max_shape[0]} losses and {max_shape[1]} models are shown.")
        losses, models = losses[: max_shape[0]], models[: max_shape[1]]
    return Matrix(
        title=Label(f"{format_score_title(leaderboard)} by loss and model"),
        row_labels=[Label(loss, latex=find_latex_label(loss, leaderboard.table_options)) for loss in losses],
        column_labels=[Label(model, latex=find_latex_label(model, leaderboard.table_options)) for model in models],
        cells=[
            [make_cell(rows) if (rows := rows_by_cell.get((loss, model))) else None for model in models]
            for loss in losses
        ],
        note=" ".join(notes),
    )


def _format_model_name(row: LeaderboardRow, shows_encoder: bool) -> str:
    settings = row.seed_group.settings
    networks = "per class" if settings.get("networks") == "per-class" else None
    smoothing = None if settings["smoothing"] == NO_SMOOTHING else settings["smoothing"]
    encoder = settings.get("encoder") if shows_encoder else None
    return ", ".join(filter(None, (settings["model"], networks, encoder, smoothing)))


def build_confusion_matrix(leaderboard: Leaderboard, row: LeaderboardRow) -> Matrix:
    """Show what `CONFUSION_NOTE` describes."""
    counts = np.sum([scores.confusion for scores in row.scores], axis=0)
    fractions = (counts[:, :-1] / counts.sum(axis=1, keepdims=True).clip(min=1)).tolist()
    classes = list(enumerate(get_colors_by_class(leaderboard).items(), start=1))
    return Matrix(
        title=make_row_label(leaderboard, row),
        row_labels=[Label(name, prefix=f"{number} ", color=color) for number, (name, color) in classes],
        column_labels=[Label(str(number), color=color) for number, (_, color) in classes],
        cells=[
            [MatrixCell(Label(f"{100 * value:.0f}"), value) if value else None for value in values]
            for values in fractions
        ],
    )
