"""Renders the report as one self-contained HTML file, which links to its figures as PDF and PNG files."""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import islice
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined

from rslossbench._utils.ownership import DeferredContent
from rslossbench.analysis.leaderboard import Leaderboard
from rslossbench.reporting.charts import build_loss_chart, build_time_chart, build_validation_chart
from rslossbench.reporting.commands import format_row_command
from rslossbench.reporting.figure_files import (
    MAX_FIGURES_VARIABLE,
    get_figure_files,
    get_figure_stems,
    get_max_figure_count,
)
from rslossbench.reporting.gallery import Gallery, load_gallery
from rslossbench.reporting.heatmaps import CONFUSION_NOTE, build_confusion_matrix, build_score_heatmap
from rslossbench.reporting.labels import get_colors_by_class
from rslossbench.reporting.leaderboard_tables import (
    build_area_table,
    build_class_table,
    build_leaderboard_source_table,
    build_missing_table,
    build_ranking_table,
    build_tuning_table,
    format_class_title,
)
from rslossbench.reporting.marks import is_collapsed_row
from rslossbench.reporting.tables import Table
from rslossbench.reporting.tuning_tables import build_search_table, build_trial_table, get_leaderboard_tunings
from rslossbench.visualization import content
from rslossbench.visualization.colors import Color, format_hex_color
from rslossbench.visualization.content import SYNTHETIC_NOTE, Chart, Matrix, PaperFigure

if TYPE_CHECKING:
    from rslossbench.reporting.report import Report

# Limits for the entire page, so that it can be emailed whatever the number of runs.
_MAX_LEADERBOARDS_WITH_FIGURES = 40
_MAX_SHADED_CELLS = 60_000
_MAX_PREDICTIONS = 150
_MAX_GALLERY_BYTES = 4_000_000

# Limits for each leaderboard.
_MAX_CONFUSION_CLASSES = 24
_MAX_PAPER_CONFUSION_MATRICES = 3
_MAX_PAPER_HEATMAP_SHAPE = (12, 7)


@dataclass(frozen=True)
class Page:
    """The HTML, and the files that it links to by their relative paths."""

    html: str
    figure_files: dict[str, DeferredContent]


@dataclass
class _SizeBudget:
    """What one leaderboard may still add to the page."""

    cell_count: int
    prediction_count: int
    gallery_bytes: int

    def reserve_cells(self, count: int) -> bool:
        """Deduct `count` shaded table cells if that many remain, and return whether they did."""
        if count > self.cell_count:
            return False
        self.cell_count -= count
        return True


@dataclass(frozen=True)
class _Figures:
    """The figures of one leaderboard. One that does not apply or exceeds the budget is None or empty."""

    class_colors: dict[str, Color]
    heatmap: Matrix | None
    class_table: Table | None
    area_table: Table | None
    source_table: Table | None
    trial_table: Table | None
    charts: dict[str, Chart]
    confusion_matrices: list[Matrix]
    gallery: Gallery


def render_page(report: "Report", generator: str, class_map_paths: Sequence[str] = ()) -> Page:
    """Return the page for `report`, and its figure files.

    Args:
        report: The content.
        generator: The text before the version, in the page's metadata and footer.
        class_map_paths: The PNG files of a suite's class maps, relative to the page. Each has a PDF file beside it.

    Raises:
        UserError: If the limit on the number of figure files is invalid.
    """
    environment = Environment(
        loader=PackageLoader("rslossbench.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "hex_color": format_hex_color,
        "data_uri": lambda image, image_format: f"data:image/{image_format};base64,{base64.b64encode(image).decode()}",
        "format_number": format,
        "format_row_command": format_row_command,
        "is_collapsed_row": is_collapsed_row,
    }
    environment.globals["content"] = content
    illustrated = report.leaderboards[:_MAX_LEADERBOARDS_WITH_FIGURES]
    figures = {
        leaderboard: _build_figures(leaderboard, _divide_budget(len(illustrated))) for leaderboard in illustrated
    }
    stems = dict(zip(report.leaderboards, get_figure_stems(report.leaderboards), strict=True))
    all_paper_figures = (
        (f"{stems[leaderboard]}-{name}", figure)
        for leaderboard in illustrated
        for name, figure in _iter_paper_figures(leaderboard, figures[leaderboard])
    )
    paper_figures = dict(islice(all_paper_figures, get_max_figure_count()))
    html = environment.get_template("page.html").render(
        report=report,
        generator=f"{generator} {version('rslossbench')}",
        figures_by_leaderboard=figures,
        figure_stems=stems,
        paper_figures=paper_figures,
        omitted_figure_count=sum(1 for _ in all_paper_figures),
        max_figures_variable=MAX_FIGURES_VARIABLE,
        class_map_paths=class_map_paths,
        confusion_note=CONFUSION_NOTE,
        format_class_title=format_class_title,
        build_ranking_table=build_ranking_table,
        build_tuning_table=build_tuning_table,
        build_search_table=lambda leaderboard: build_search_table(get_leaderboard_tunings(leaderboard)),
        build_missing_table=build_missing_table,
    )
    return Page(html, get_figure_files(paper_figures))


def _divide_budget(leaderboard_count: int) -> _SizeBudget:
    return _SizeBudget(
        *(limit // leaderboard_count for limit in (_MAX_SHADED_CELLS, _MAX_PREDICTIONS, _MAX_GALLERY_BYTES))
    )


def _build_figures(leaderboard: Leaderboard, budget: _SizeBudget) -> _Figures:
    rows, classes = leaderboard.rows, leaderboard.metadata.classes
    heatmap = build_score_heatmap(leaderboard)
    has_heatmap = len(rows) > 1 and budget.reserve_cells(len(heatmap.row_labels) * len(heatmap.column_labels))
    has_class_table = budget.reserve_cells(len(rows) * len(classes))
    area_table, source_table, trial_table = (
        table if table.rows and budget.reserve_cells(len(table.rows) * len(table.headers)) else None
        for table in (
            build_area_table(leaderboard),
            build_leaderboard_source_table(leaderboard),
            build_trial_table(leaderboard),
        )
    )
    confusion_rows = []
    if len(classes) <= _MAX_CONFUSION_CLASSES:
        confusion_rows = [row for row in rows if budget.reserve_cells((len(classes) + 2) ** 2)]
    charts = {
        "time": build_time_chart(leaderboard) if len(rows) > 1 else None,
        "validation": build_validation_chart(leaderboard),
        "loss": build_loss_chart(leaderboard),
    }
    return _Figures(
        class_colors=get_colors_by_class(leaderboard),
        heatmap=heatmap if has_heatmap else None,
        class_table=build_class_table(leaderboard) if has_class_table else None,
        area_table=area_table,
        source_table=source_table,
        trial_table=trial_table,
        charts={name: chart for name, chart in charts.items() if chart},
        confusion_matrices=[build_confusion_matrix(leaderboard, row) for row in confusion_rows],
        gallery=load_gallery(leaderboard, budget.prediction_count, budget.gallery_bytes),
    )


def _iter_paper_figures(leaderboard: Leaderboard, figures: _Figures) -> Iterator[tuple[str, PaperFigure]]:
    """Yield the name and content of each figure that is also written as files. page.html refers to the names."""
    notes = (SYNTHETIC_NOTE,) if leaderboard.metadata.synthetic else ()
    if figures.heatmap:
        yield "heatmap", PaperFigure(build_score_heatmap(leaderboard, _MAX_PAPER_HEATMAP_SHAPE), notes)
    yield from ((name, PaperFigure(chart, notes)) for name, chart in figures.charts.items())
    yield from ((name, PaperFigure(grid, notes)) for name, grid in figures.gallery.iter_panel_grids())
    for number, matrix in enumerate(figures.confusion_matrices[:_MAX_PAPER_CONFUSION_MATRICES], start=1):
        yield f"confusion-{number}", PaperFigure(matrix, (CONFUSION_NOTE, *notes))
