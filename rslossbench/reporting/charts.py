"""Lays out a leaderboard's charts, which templates/macros.html draws as SVG and `visualization.paper` as PDF and PNG.

The SVG is not drawn with matplotlib, whose 32 ms and 22 kB per chart double the time of a report of 40 leaderboards.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rslossbench.analysis.leaderboard import Leaderboard, LeaderboardRow
from rslossbench.reporting.labels import format_score_title, make_row_label
from rslossbench.reporting.tables import get_score_format
from rslossbench.visualization.colors import AMBIGUOUS_COLOR, ERROR_COLOR
from rslossbench.visualization.content import (
    CHART_FONT_SIZE,
    CHART_HEIGHT,
    CHART_WIDTH,
    Chart,
    ChartText,
    Line,
    LineStyle,
    Marker,
    MarkerStyle,
    Point,
)

_TOP, _BOTTOM = 12, CHART_HEIGHT - 46
_CHARACTER_WIDTH = 0.66 * CHART_FONT_SIZE  # a digit in the widest common fonts, such as DejaVu Sans and Verdana
_TEXT_HEIGHT = 1.3 * CHART_FONT_SIZE
_TICK_GAP = 8

_GRID_STYLE, _LEADER_STYLE = LineStyle((221, 226, 232), width=1), LineStyle(AMBIGUOUS_COLOR, width=0.6)
_BLUE = (0, 114, 178)
_MARKER_STYLE = MarkerStyle("filled", _BLUE)
_WORSE_STYLE, _COLLAPSED_STYLE = MarkerStyle("hollow", _BLUE), MarkerStyle("cross", ERROR_COLOR)
# Okabe and Ito's colorblind-safe palette. The dashes also separate the series in grayscale.
_CURVE_STYLES = (
    *(LineStyle(color) for color in ((0, 0, 0), _BLUE, ERROR_COLOR)),
    *(LineStyle(color, dashes=(6, 4)) for color in ((0, 158, 115), (230, 159, 0))),
    *(LineStyle(color, dashes=(1, 4)) for color in ((204, 121, 167), (86, 180, 233))),
)

_MAX_NAMED_MARKERS = 15
_MAX_CURVE_POINTS = 80
_TICK_INTERVAL_COUNT = 5
_MIN_LOG_SCALE_RATIO = 30
_MIN_SECONDS = 0.01
_EPSILON = 1e-9

type Points = list[Point]


@dataclass(frozen=True)
class Axis:
    """A scale that maps the first and last of `ticks` to the chart coordinates `start` and `end`."""

    ticks: list[float]
    start: float
    end: float
    is_logarithmic: bool = False

    @classmethod
    def from_values(cls, values: Sequence[float], start: float, end: float, allow_log_scale: bool = False) -> Self:
        """Return an axis with round ticks that enclose `values`."""
        low, high = min(values), max(values)
        if allow_log_scale and high > _MIN_LOG_SCALE_RATIO * low > _EPSILON:
            exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
            return cls([10.0**exponent for exponent in exponents], start, end, is_logarithmic=True)
        # Means over seeds can differ by rounding alone, which would give ticks with equal labels.
        is_constant = math.isclose(low, high, rel_tol=1e-4, abs_tol=_EPSILON)
        min_step = (max(abs(high), 0.01) if is_constant else high - low) / _TICK_INTERVAL_COUNT
        magnitude = 10.0 ** math.floor(math.log10(min_step))
        step = magnitude * next(factor for factor in (1, 2, 5, 10) if factor * magnitude >= min_step)
        first_index = math.floor(low / step)
        last_index = max(math.ceil(high / step), first_index + 1)
        return cls([round(index * step, 12) for index in range(first_index, last_index + 1)], start, end)

    def to_coordinate(self, value: float) -> float:
        """Return the chart coordinate of `value`."""
        low, high = self.ticks[0], self.ticks[-1]
        if self.is_logarithmic:
            value, low, high = math.log(value), math.log(low), math.log(high)
        return round(self.start + (self.end - self.start) * (value - low) / (high - low), 1)


@dataclass(frozen=True)
class _Frame:
    """The axes of a chart, with their grid lines and texts."""

    x_axis: Axis
    y_axis: Axis
    lines: list[Line]
    texts: list[ChartText]

    def to_coordinates(self, points: Points) -> Points:
        return [(self.x_axis.to_coordinate(x), self.y_axis.to_coordinate(y)) for x, y in points]


def _build_frame(points: Points, x_title: str, y_title: str, allow_log_x: bool = False) -> _Frame:
    """Make the margins wide enough for the tick labels, and omit the x labels that would overlap."""
    x_values, y_values = zip(*points, strict=True)
    y_axis, x_axis = Axis.from_values(y_values, _BOTTOM, _TOP), Axis.from_values(x_values, 0, 1, allow_log_x)
    x_label_width, y_label_width = (
        math.ceil(_CHARACTER_WIDTH * max(len(f"{tick:g}") for tick in axis.ticks)) for axis in (x_axis, y_axis)
    )
    left = round(_TEXT_HEIGHT + max(y_label_width + 2 * _TICK_GAP, x_label_width / 2))
    x_axis = replace(x_axis, start=left, end=CHART_WIDTH - max(_TICK_GAP, x_label_width / 2 + 1))
    stride = math.ceil((x_label_width + _TICK_GAP) * (len(x_axis.ticks) - 1) / (x_axis.end - left))
    x_title += ", log scale" if x_axis.is_logarithmic else ""
    lines, texts = [], []
    for tick in y_axis.ticks:
        y = y_axis.to_coordinate(tick)
        lines.append(Line([(left, y), (x_axis.end, y)], _GRID_STYLE))
        texts.append(ChartText((left - _TICK_GAP, y), f"{tick:g}", "end"))
    for tick in x_axis.ticks[::stride]:
        x = x_axis.to_coordinate(tick)
        lines.append(Line([(x, _BOTTOM), (x, _BOTTOM + 5)], _GRID_STYLE))
        texts.append(ChartText((x, _BOTTOM + 17), f"{tick:g}"))
    texts.append(ChartText(((left + x_axis.end) / 2, _BOTTOM + 35), x_title))
    texts.append(ChartText((_TEXT_HEIGHT / 2 + 1, (_TOP + _BOTTOM) / 2), y_title, is_vertical=True))
    return _Frame(x_axis, y_axis, lines, texts)


def build_time_chart(leaderboard: Leaderboard) -> Chart:
    """Plot each row's score against its training time. The first rows are numbered by rank, and named in the legend."""
    rows, score_title = leaderboard.rows, format_score_title(leaderboard)
    scale = get_score_format(leaderboard).scale
    points = [(max(row.seconds, _MIN_SECONDS), scale * row.score) for row in rows]
    frame = _build_frame(points, "Training time (s)", score_title, allow_log_x=True)
    points = frame.to_coordinates(points)
    markers = [
        Marker(point, _get_marker_style(row), make_row_label(leaderboard, row, with_rank=True))
        for row, point in zip(rows, points, strict=True)
    ]
    ranks = [str(row.rank) for row in rows[:_MAX_NAMED_MARKERS] if row.rank]  # rows without a rank are last
    rank_texts, leaders = _position_point_labels(ranks, points, frame.x_axis)
    notes = {
        "Numbers are ranks.": ranks,
        "Hollow markers are significantly worse than the best.": any(item.style == _WORSE_STYLE for item in markers),
        "Crosses are collapsed rows.": any(row.collapse for row in rows),
        f"The first {_MAX_NAMED_MARKERS} of {len(rows)} rows are named.": len(rows) > _MAX_NAMED_MARKERS,
    }
    return Chart(
        title=f"{score_title} against training time",
        lines=[*frame.lines, *leaders],
        markers=markers[::-1],  # the best rows are drawn on top
        texts=[*frame.texts, *rank_texts],
        legend=[(marker.label, marker.style) for marker in markers[:_MAX_NAMED_MARKERS]],
        note=" ".join(note for note, applies in notes.items() if applies),
    )


def _get_marker_style(row: LeaderboardRow) -> MarkerStyle:
    if row.collapse:
        return _COLLAPSED_STYLE
    return _WORSE_STYLE if row.significance_label == "worse" else _MARKER_STYLE


def _position_point_labels(labels: Sequence[str], points: Points, x_axis: Axis) -> tuple[list[ChartText], list[Line]]:
    """Put a label of up to two digits beside each of the first `points`, with a leader line.

    Each gets the nearest position in the plot area that is free of labels, and preferably of markers and leaders.
    """
    size = np.array([2 * _CHARACTER_WIDTH + 3, _TEXT_HEIGHT])
    radii, angles = (grid.ravel() for grid in np.meshgrid(np.arange(15, 160, 8), np.arange(24) * math.tau / 24))
    directions = np.column_stack([np.cos(angles), -np.sin(angles)])
    lower_bound, upper_bound = (x_axis.start, 0) + size / 2, (CHART_WIDTH, _BOTTOM + _TICK_GAP) - size / 2
    obstacles, positions = np.unique(np.round(points), axis=0), np.empty((0, 2))
    texts, leaders = [], []

    def has_neighbor(centers: NDArray[np.float64], others: NDArray[np.float64], reach: Any) -> NDArray[np.bool_]:
        return np.asarray((abs(centers[..., None, :] - others) < reach).all(axis=-1).any(axis=-1))

    for label, point in zip(labels, points, strict=False):
        candidates = (point + radii[:, None] * directions).round(1)
        leader_ends = candidates - 0.5 * size * directions
        leader_samples = np.linspace(point, leader_ends, 12)
        is_outside = ((candidates < lower_bound) | (candidates > upper_bound)).any(axis=1)
        costs = radii + 1e4 * (is_outside | has_neighbor(candidates, positions, size))
        costs += 200 * has_neighbor(candidates, obstacles, size / 2 + _MARKER_STYLE.radius)
        costs += 100 * has_neighbor(leader_samples, positions, size / 2).any(axis=0)
        index = costs.argmin()
        positions, obstacles = (
            np.vstack([positions, candidates[index]]),
            np.vstack([obstacles, leader_samples[:, index]]),
        )
        texts.append(ChartText(tuple(candidates[index].tolist()), label))
        leaders.append(Line([point, tuple(leader_ends[index].round(1).tolist())], _LEADER_STYLE))
    return texts, leaders


def build_validation_chart(leaderboard: Leaderboard) -> Chart | None:
    """Plot the mIoU on validation crops against the step, if a network has it."""
    score_format = get_score_format(leaderboard)
    title = f"mIoU on validation crops{score_format.unit}"
    return _build_curve_chart(leaderboard, "val_crops_miou", title, scale=score_format.scale)


def build_loss_chart(leaderboard: Leaderboard) -> Chart | None:
    """Plot the training loss against the step, if there is a network."""
    return _build_curve_chart(leaderboard, "loss", "Training loss", note="Different losses are not comparable.")


def _build_curve_chart(
    leaderboard: Leaderboard, column: str, y_title: str, scale: int = 1, note: str = ""
) -> Chart | None:
    """Plot a `column` of the first networks' curves.csv against the step, or return None if none has a value for it."""
    # The curves of per-class networks are for binary tasks, so they are not comparable with the others.
    rows = [row for row in leaderboard.rows if row.seed_group.settings.get("networks") == "one"]
    curves = [
        (make_row_label(leaderboard, row), style, [(step, scale * value) for step, value in points])
        for row, style in zip(rows, _CURVE_STYLES, strict=False)
        if (points := _compute_mean_curve(row, column))
    ]
    if not curves:
        return None
    frame = _build_frame([point for *_, points in curves for point in points], "Step", y_title)
    lines = [Line(frame.to_coordinates(points), style, label) for label, style, points in curves]
    return Chart(y_title, [*frame.lines, *lines], [], frame.texts, [(label, style) for label, style, _ in curves], note)


def _compute_mean_curve(row: LeaderboardRow, column: str) -> Points:
    """Average the curve over seeds, and subsample it so that its last point remains."""
    values_by_step = defaultdict(list)
    for run in row.runs:
        step_offset = previous_step = 0.0
        for point in run.read_curve():
            step, value = _parse_float(point.get("step")), _parse_float(point.get(column))
            if step <= previous_step:  # each stage or network counts from 1
                step_offset += previous_step
            previous_step = step
            if math.isfinite(step_offset + step + value):
                values_by_step[step_offset + step].append(value)
    points = [(step, fmean(values)) for step, values in sorted(values_by_step.items())]
    stride = max(1, math.ceil(len(points) / _MAX_CURVE_POINTS))
    return points[(len(points) - 1) % stride :: stride]


def _parse_float(text: str | None) -> float:
    try:
        return float(text or "nan")
    except ValueError:
        return math.nan
