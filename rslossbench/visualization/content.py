"""What a figure shows, in no particular output format. The HTML report and `visualization.paper` both render it.

The classes hold only plain values, so that the `repr` of a figure identifies its content.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Literal

from rslossbench.visualization.colors import Color

CHART_WIDTH, CHART_HEIGHT, CHART_FONT_SIZE = 400, 264, 12
"""In the units of a chart's coordinates, whose y axis points down."""
FILE_FORMATS = ("pdf", "png")
SYNTHETIC_NOTE = "Synthetic data."

type Point = tuple[float, float]


@dataclass(frozen=True)
class Label:
    """A name that the user chose.

    Attributes:
        text: Plain text, which may be shortened to fit.
        marks: Warnings such as "collapsed", which are never shortened.
        prefix: Precedes `text` or `latex`.
        latex: Replaces `text` in a paper figure, if matplotlib can typeset it.
        color: The color of the class that the label names.
    """

    text: str
    marks: tuple[str, ...] = ()
    prefix: str = ""
    latex: str | None = None
    color: Color | None = None


@dataclass(frozen=True)
class LineStyle:
    """A stroke. `dashes` alternates the lengths of dashes and gaps."""

    color: Color
    width: float = 2
    dashes: tuple[float, ...] = ()


@dataclass(frozen=True)
class MarkerStyle:
    """The symbol of a data point."""

    shape: Literal["filled", "hollow", "cross"]
    color: Color
    radius: float = 3.5


@dataclass(frozen=True)
class Line:
    """A polyline. One with a `label` shows data."""

    points: Sequence[Point]
    style: LineStyle
    label: Label | None = None


@dataclass(frozen=True)
class Marker:
    """A data point."""

    point: Point
    style: MarkerStyle
    label: Label


@dataclass(frozen=True)
class ChartText:
    """One line of text, centered vertically on `point`."""

    point: Point
    text: str
    anchor: Literal["middle", "end"] = "middle"
    is_vertical: bool = False


type Legend = Sequence[tuple[Label, Color | LineStyle | MarkerStyle]]


@dataclass(frozen=True)
class Chart:
    """The elements of a chart in drawing order, positioned within `CHART_WIDTH` and `CHART_HEIGHT`."""

    title: str
    lines: Sequence[Line]
    markers: Sequence[Marker]
    texts: Sequence[ChartText]
    legend: Legend
    note: str = ""


@dataclass(frozen=True)
class MatrixCell:
    """A value, and the shade of its background from 0 to 1."""

    label: Label
    shade: float


@dataclass(frozen=True)
class Matrix:
    """A heatmap. `cells` has one list for each of `row_labels`, with None for an empty cell."""

    title: Label
    row_labels: Sequence[Label]
    column_labels: Sequence[Label]
    cells: Sequence[Sequence[MatrixCell | None]]
    note: str = ""


@dataclass(frozen=True)
class PanelRow:
    """Titled PNG images of one area, above an optional caption."""

    panels: Sequence[tuple[Label, bytes]]
    caption: str = ""


@dataclass(frozen=True)
class PanelGrid:
    """Rows of images above a legend."""

    rows: Sequence[PanelRow]
    legend: Legend


@dataclass(frozen=True)
class PaperFigure:
    """A figure that is written as PDF and PNG, with lines of text below it that qualify its content."""

    content: Chart | Matrix | PanelGrid
    notes: Sequence[str] = ()

    @cached_property
    def input_hash(self) -> str:
        """A hash of all that determines the files, so that they are drawn again only if it changes."""
        return hashlib.sha256(ascii([self, version("rslossbench"), version("matplotlib")]).encode()).hexdigest()

    def render(self, file_format: str) -> bytes:
        """Return the "pdf" or "png" file. The first call imports matplotlib, and draws both."""
        return self._files[file_format]

    @cached_property
    def _files(self) -> dict[str, bytes]:
        from rslossbench.visualization.paper import render_figure

        return render_figure(self)
