"""Lays out charts, heatmaps and image grids for one or both columns of a two-column page. All lengths are in points."""

import io
import math
from collections.abc import Sequence
from itertools import batched, groupby

from PIL import Image

from rslossbench.visualization.canvas import (
    LINE_HEIGHT,
    Canvas,
    measure_text,
    use_paper_style,
    wrap_label,
    wrap_text,
)
from rslossbench.visualization.content import (
    CHART_HEIGHT,
    CHART_WIDTH,
    FILE_FORMATS,
    Chart,
    Label,
    Legend,
    LineStyle,
    MarkerStyle,
    Matrix,
    PanelGrid,
    PaperFigure,
    Point,
)

COLUMN_WIDTH = 3.5 * 72
TEXT_WIDTH = 7.16 * 72
MAX_HEIGHT = 8.5 * 72  # leaves room for a caption

_MARGIN = 1
_GAP = 4
_CHART_SCALE = COLUMN_WIDTH / CHART_WIDTH
_SWATCH_SIZE = 7
_LINE_SYMBOL_WIDTH = 16
_MAX_ROW_LABEL_WIDTH = 120
_MAX_CELL_WIDTH = 90
_SHADE_COLOR, _MAX_SHADE_OPACITY = (86, 180, 233), 0.85
_MAX_SQUARE_PANELS_PER_ROW = 8
_MIN_PANEL_WIDTH = 44  # fits the longest word of a mark


def render_figure(figure: PaperFigure) -> dict[str, bytes]:
    """Return the PDF and PNG files of `figure`, by format."""
    with use_paper_style():
        canvas = draw_figure(figure)
        return {file_format: canvas.save(file_format) for file_format in FILE_FORMATS}


def draw_figure(figure: PaperFigure) -> Canvas:
    """Draw `figure` above its notes. It must be called within `use_paper_style`."""
    canvas, content = Canvas(), figure.content
    canvas.height = _MARGIN
    if isinstance(content, Chart):
        _draw_chart(canvas, content)
    elif isinstance(content, Matrix):
        _draw_matrix(canvas, content)
    else:
        _draw_panel_grid(canvas, content, reserved_height=len(figure.notes) * LINE_HEIGHT)
    for note in figure.notes:
        _append_lines(canvas, wrap_text(note, canvas.width - 2 * _MARGIN))
    canvas.height += _MARGIN
    canvas.apply_size()
    return canvas


def _append_lines(canvas: Canvas, lines: Sequence[str], left: float = _MARGIN) -> None:
    canvas.add_text((left, canvas.height + LINE_HEIGHT / 2), lines)
    canvas.height += len(lines) * LINE_HEIGHT


def _draw_chart(canvas: Canvas, chart: Chart) -> None:
    def scale_point(point: Point) -> Point:
        return _CHART_SCALE * point[0], _CHART_SCALE * point[1]

    canvas.width, canvas.height = COLUMN_WIDTH, _CHART_SCALE * CHART_HEIGHT
    for line in chart.lines:
        canvas.add_line(list(map(scale_point, line.points)), line.style, _CHART_SCALE)
    for style, markers in groupby(chart.markers, lambda marker: marker.style):
        canvas.add_markers([scale_point(marker.point) for marker in markers], style, _CHART_SCALE)
    for text in chart.texts:
        align = "right" if text.anchor == "end" else "center"
        canvas.add_text(scale_point(text.point), [text.text], align, text.is_vertical)
    _draw_legend(canvas, chart.legend)
    _append_lines(canvas, wrap_text(chart.note, canvas.width - 2 * _MARGIN))


def _layout_legend(legend: Legend, width: float) -> tuple[float, float, list[list[list[str]]]]:
    """Return the widths of a symbol and of a column, and the lines of each entry, by row."""
    has_lines = any(isinstance(symbol, LineStyle) for _, symbol in legend)
    symbol_width = (_LINE_SYMBOL_WIDTH if has_lines else _SWATCH_SIZE) + _GAP
    entries = [wrap_label(label, COLUMN_WIDTH - symbol_width - 3 * _GAP, max_line_count=2) for label, _ in legend]
    column_width = symbol_width + max((measure_text(line) for lines in entries for line in lines), default=0) + 2 * _GAP
    column_count = max(1, int((width + _GAP) // column_width))
    return symbol_width, column_width, [list(row) for row in batched(entries, column_count)]


def _measure_row(entries: Sequence[Sequence[str]]) -> float:
    return LINE_HEIGHT * max(map(len, entries), default=0)


def _draw_legend(canvas: Canvas, legend: Legend) -> None:
    symbol_width, column_width, rows = _layout_legend(legend, canvas.width)
    symbols = (symbol for _, symbol in legend)
    for row in rows:
        y = canvas.height + LINE_HEIGHT / 2
        for column, lines in enumerate(row):
            x, symbol = _MARGIN + column * column_width, next(symbols)
            if isinstance(symbol, LineStyle):
                canvas.add_line([(x, y), (x + _LINE_SYMBOL_WIDTH, y)], symbol, _CHART_SCALE)
            elif isinstance(symbol, MarkerStyle):
                canvas.add_markers([(x + _SWATCH_SIZE / 2, y)], symbol, _CHART_SCALE)
            else:
                canvas.add_rectangle((x, y - _SWATCH_SIZE / 2), _SWATCH_SIZE, _SWATCH_SIZE, symbol)
            canvas.add_text((x + symbol_width, y), lines)
        canvas.height += max(LINE_HEIGHT, _measure_row(row))


def _draw_matrix(canvas: Canvas, matrix: Matrix) -> None:
    """Use one column of the page if no word is broken in it."""
    row_labels = [wrap_label(label, _MAX_ROW_LABEL_WIDTH, max_line_count=2) for label in matrix.row_labels]
    left = _MARGIN + max((measure_text(line) for lines in row_labels for line in lines), default=0) + _GAP
    labels = {*matrix.column_labels, *(cell.label for row in matrix.cells for cell in row if cell)}
    words = (word for label in labels for line in wrap_label(label, _MAX_CELL_WIDTH) for word in line.split())
    min_width = left + len(matrix.column_labels) * (max(map(measure_text, words), default=0) + 2) + _MARGIN
    canvas.width = COLUMN_WIDTH if min_width <= COLUMN_WIDTH else TEXT_WIDTH
    cell_width = min(_MAX_CELL_WIDTH, (canvas.width - left - _MARGIN) / len(matrix.column_labels))
    centers = [left + (index + 0.5) * cell_width for index in range(len(matrix.column_labels))]

    _append_lines(canvas, wrap_label(matrix.title, canvas.width - 2 * _MARGIN, max_line_count=2))
    headers = [wrap_label(label, cell_width - 1.5, max_line_count=5) for label in matrix.column_labels]
    canvas.height += _GAP + _measure_row(headers)
    for x, lines in zip(centers, headers, strict=True):
        canvas.add_text((x, canvas.height - (len(lines) - 0.5) * LINE_HEIGHT), lines, "center")
    for row_label, cells in zip(row_labels, matrix.cells, strict=True):
        entries = [wrap_label(cell.label, cell_width - 1.5) if cell else [] for cell in cells]
        height = _measure_row([row_label, *entries]) + _GAP / 2
        y = canvas.height + height / 2
        canvas.add_text((left - _GAP, y - (len(row_label) - 1) * LINE_HEIGHT / 2), row_label, "right")
        for x, cell, lines in zip(centers, cells, entries, strict=True):
            if cell:
                corner, opacity = (x - cell_width / 2, canvas.height), _MAX_SHADE_OPACITY * cell.shade
                canvas.add_rectangle(corner, cell_width, height, _SHADE_COLOR, alpha=opacity, linewidth=0)
                canvas.add_text((x, y - (len(lines) - 1) * LINE_HEIGHT / 2), lines, "center")
        canvas.add_rectangle((left, canvas.height), len(centers) * cell_width, height, None, edgecolor="0.8")
        canvas.height += height
    canvas.height += _GAP / 2
    _append_lines(canvas, wrap_text(matrix.note, canvas.width - 2 * _MARGIN))


type _GridRow = tuple[list[str], list[list[str]], Sequence[Image.Image], float]
"""The lines of the caption, the lines of each title, the images, and the height of the tallest image."""


def _draw_panel_grid(canvas: Canvas, grid: PanelGrid, reserved_height: float) -> None:
    """Add columns, which shrinks the panels, until the figure fits the page."""
    images = [[Image.open(io.BytesIO(content)) for _, content in row.panels] for row in grid.rows]
    panel_count = max(map(len, images))
    aspect_ratio = max(1, min(row[0].width / row[0].height for row in images))
    max_column_count = max(1, round(_MAX_SQUARE_PANELS_PER_ROW / aspect_ratio))
    column_count = math.ceil(panel_count / math.ceil(panel_count / max_column_count))  # rows of equal length
    is_narrow = column_count * aspect_ratio <= 4 and len(grid.legend) <= 12
    canvas.width = COLUMN_WIDTH if is_narrow else TEXT_WIDTH
    reserved_height += 2 * _MARGIN + sum(map(_measure_row, _layout_legend(grid.legend, canvas.width)[2]))
    while True:
        pitch = (canvas.width - 2 * _MARGIN + _GAP) / column_count
        rows = _layout_grid_rows(grid, images, column_count, pitch - _GAP)
        height = sum(
            len(caption) * LINE_HEIGHT + _measure_row(titles) + size + _GAP for caption, titles, _, size in rows
        )
        is_narrowest = pitch * column_count / (column_count + 1) < _MIN_PANEL_WIDTH + _GAP
        if is_narrowest or height + reserved_height <= MAX_HEIGHT:
            break
        column_count += 1
    left = (canvas.width - min(column_count, panel_count) * pitch + _GAP) / 2
    for caption, titles, row_images, image_height in rows:
        canvas.height += _measure_row(titles)
        for column, (lines, image) in enumerate(zip(titles, row_images, strict=True)):
            x = left + column * pitch
            canvas.add_text((x + (pitch - _GAP) / 2, canvas.height - (len(lines) - 0.4) * LINE_HEIGHT), lines, "center")
            canvas.add_image((x, canvas.height), pitch - _GAP, image)
        canvas.height += image_height + _GAP / 4
        _append_lines(canvas, caption, left)
        canvas.height += 3 * _GAP / 4
    _draw_legend(canvas, grid.legend)


def _layout_grid_rows(
    grid: PanelGrid, images: Sequence[Sequence[Image.Image]], column_count: int, panel_width: float
) -> list[_GridRow]:
    """Wrap each row of `grid` at `column_count` panels. Titles that equal those of the row above are omitted."""
    rows: list[_GridRow] = []
    previous_labels: Sequence[Label] = []
    caption_width = min(column_count, max(map(len, images))) * panel_width
    for row, row_images in zip(grid.rows, images, strict=True):
        for start in range(0, len(row_images), column_count):
            end = start + column_count
            labels = [label for label, _ in row.panels[start:end]]
            titles = [[] if labels == previous_labels else wrap_label(label, panel_width) for label in labels]
            caption = wrap_label(Label(row.caption), caption_width, max_line_count=2) if end >= len(row_images) else []
            height = max(panel_width * image.height / image.width for image in row_images[start:end])
            rows.append((caption, titles, row_images[start:end], height))
            previous_labels = labels
    return rows
