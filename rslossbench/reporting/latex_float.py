"""Renders a paper table as LaTeX floats that fit a two-column page, using only booktabs and graphicx."""

import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from rslossbench.reporting.latex_text import (
    escape_latex,
    estimate_width,
    replace_unsupported_characters,
    strip_latex_commands,
)
from rslossbench.reporting.marks import COLLAPSED_MARK, LITERAL_MARK
from rslossbench.reporting.paper_tables import PaperTable
from rslossbench.reporting.tables import Table, TableCell

# Lengths in points, of article[twocolumn]. The pages of IEEEtran and of most conferences are larger.
_COLUMN_WIDTH, _TEXT_WIDTH, _TEXT_HEIGHT = 229, 469, 550
_COLUMN_PADDING, _LINE_HEIGHT = 7, 9.5
_MIN_SCALE = 0.8
"""A table that would have to shrink more than this is split by columns."""
_MAX_COLUMN_OVERFLOW = 1.1
_MAX_BODY_LINES = 36
_MAX_FOOTER_LENGTH = 1800
# Line lengths in characters.
_NAME_LENGTH, _CLASS_LENGTH, _HEADER_LENGTH, _WORD_LENGTH = 38, 22, 12, 30
_SMALL_FONT_SCALE = 0.9
_MARK_NOTES = {
    COLLAPSED_MARK: ("†", "Collapsed: the predicted area of a class is implausibly large or small"),
    LITERAL_MARK: ("‡", "Literal background: classes that a source does not annotate are learned as background"),
}


@dataclass(frozen=True)
class _Text:
    """LaTeX code with its estimated width in points, and its number of lines."""

    code: str
    width: float
    line_count: int = 1


@dataclass(frozen=True)
class _Column:
    """A rendered column. `heading` spans the adjacent columns that have the same one."""

    header: _Text
    cells: Sequence[_Text]
    heading: str = ""

    @property
    def width(self) -> float:
        return max(text.width for text in (self.header, *self.cells)) + _COLUMN_PADDING


def render_latex_floats(paper_table: PaperTable) -> str:
    r"""Return a file for \input. A table that exceeds a page continues in further floats."""
    table, headings = paper_table.table, paper_table.headings
    if paper_table.has_class_rows:
        table = table.transpose("Class", [row[0] for row in table.rows], 1)
        column_headings, row_headings = ["", *headings], [""] * len(table.rows)
    else:
        column_headings, row_headings = [""] * len(table.headers), list(headings)
    name_column, *columns = (_render_column(table, index, heading) for index, heading in enumerate(column_headings))
    rule_index = paper_table.class_count if paper_table.has_class_rows else None
    groups, row_ranges = _split_columns(name_column, columns), _split_rows(name_column, row_headings)
    tabulars = [_render_tabular(group, indices, row_headings, rule_index) for group in groups for indices in row_ranges]
    footer = _format_footer(paper_table.table)
    text_height = _estimate_height(1.25 * estimate_width(paper_table.caption) + estimate_width(footer), _COLUMN_WIDTH)
    is_wide = max(sum(column.width for column in group) for group in groups) > _COLUMN_WIDTH * _MAX_COLUMN_OVERFLOW
    is_wide |= text_height + _LINE_HEIGHT * (max(map(len, tabulars)) + 4) > _TEXT_HEIGHT
    environment = "table*" if is_wide else "table"
    lines = [r"% Made by rslossbench. It needs \usepackage{booktabs,graphicx}."]
    caption = escape_latex(paper_table.caption, _WORD_LENGTH)
    caption_lines = [rf"\caption{{{caption}}}", rf"\label{{tab:{paper_table.name}}}"]
    for index, tabular in enumerate(tabulars):
        lines += [
            rf"\begin{{{environment}}}[tp]",
            r"\centering",
            *([r"\addtocounter{table}{-1}", r"\caption[]{Continued.}"] if index else caption_lines),
            r"\footnotesize",
            r"\setlength{\tabcolsep}{3.5pt}",
            r"\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{% shrinks only a table that is too wide",
            *tabular,
        ]
        if footer and index == len(tabulars) - 1:
            lines += [r"\par\smallskip\raggedright\scriptsize", escape_latex(footer, _WORD_LENGTH)]
        lines.append(rf"\end{{{environment}}}")
    return "\n".join([*lines, ""])


def _estimate_height(text_width: float, line_width: float) -> float:
    return math.ceil(text_width / line_width) * 1.25 * _LINE_HEIGHT


def _render_column(table: Table, index: int, heading: str) -> _Column:
    header, cells = table.header_row[index], [row[index] for row in table.rows]
    if index == 0:
        line_length = _CLASS_LENGTH if table.header_cells else _NAME_LENGTH
        header_text, *texts = (_render_name(cell, line_length, "l") for cell in (header, *cells))
        return _Column(header_text, texts)
    widest_deviation = max((cell.text.partition(" ± ")[2] for cell in cells), key=len)
    texts = [_render_number(cell, widest_deviation) for cell in cells]
    return _Column(_render_name(header, _HEADER_LENGTH, "r"), texts, heading)


def _render_name(cell: TableCell, line_length: int, alignment: str) -> _Text:
    """Wrap a name to lines of `line_length` characters, and append the symbols of its marks."""
    symbols = "".join(symbol for mark, (symbol, _) in _MARK_NOTES.items() if mark in " ".join(cell.marks))
    if cell.latex:
        return _Text(
            f"{{{cell.latex}}}{escape_latex(symbols)}", estimate_width(strip_latex_commands(cell.latex) + symbols)
        )
    lines = textwrap.wrap(replace_unsupported_characters(cell.text), line_length, break_long_words=False)
    lines = [part for line in lines for part in textwrap.wrap(line, _NAME_LENGTH)] or [""]
    lines[-1] += symbols
    code = (r" \\ \enspace " if alignment == "l" else r" \\ ").join(map(escape_latex, lines))
    if len(lines) > 1:
        position = "t" if alignment == "l" else "b"
        code = rf"\begin{{tabular}}[{position}]{{@{{}}{alignment}@{{}}}}{code}\end{{tabular}}"
    return _Text(code, max(map(estimate_width, lines)), len(lines))


def _render_number(cell: TableCell, widest_deviation: str) -> _Text:
    """Pad the deviation to the width of `widest_deviation`, which aligns the means of a column."""
    if cell.text.startswith("["):
        return _Text(
            rf"{{\scriptsize{escape_latex(cell.text)}}}",
            _SMALL_FONT_SCALE * estimate_width(cell.text.replace("-", "+")),
        )
    mean, _, deviation = cell.text.partition(" ± ")
    code = "--" if mean == "-" else escape_latex(mean)
    code, width = rf"\textbf{{{code}}}" if cell.is_best else code, estimate_width(mean) * (1.15 if cell.is_best else 1)
    if not widest_deviation or not mean or mean.isalpha():
        return _Text(code, width)
    padding = "0" * (len(widest_deviation) - len(deviation))
    suffix = rf"\,$\pm$\,{deviation}" + (rf"\phantom{{{padding}}}" if padding else "")
    if not deviation:
        suffix = rf"\phantom{{\,$\pm$\,{re.sub(r'\d', '0', widest_deviation)}}}"
    return _Text(rf"{code}{{\scriptsize{suffix}}}", width + _SMALL_FONT_SCALE * estimate_width(f" ±{widest_deviation}"))


def _split_columns(name_column: _Column, columns: Sequence[_Column]) -> list[list[_Column]]:
    """Return the fewest groups of about equal size that fit the text width. Each starts with `name_column`."""
    available_width = _TEXT_WIDTH / _MIN_SCALE - name_column.width
    group_count = 1
    while True:
        size = math.ceil(len(columns) / group_count)
        groups = [columns[start : start + size] for start in range(0, len(columns), size)]
        if size == 1 or all(sum(column.width for column in group) <= available_width for group in groups):
            return [[name_column, *group] for group in groups]
        group_count += 1


def _split_rows(name_column: _Column, headings: Sequence[str]) -> list[list[int]]:
    """Return the row indices of each float, so that the floats have about equal heights."""
    heights = [
        cell.line_count + 1.5 * (index > 0 and heading != headings[index - 1])
        for index, (cell, heading) in enumerate(zip(name_column.cells, headings, strict=True))
    ]
    max_height = sum(heights) / math.ceil(sum(heights) / _MAX_BODY_LINES)
    ranges: dict[int, list[int]] = {}
    for index, offset in enumerate(accumulate(heights[:-1], initial=0)):
        ranges.setdefault(int(offset // max_height), []).append(index)
    return list(ranges.values())


def _render_tabular(
    columns: Sequence[_Column], row_indices: Sequence[int], row_headings: Sequence[str], rule_index: int | None
) -> list[str]:
    lines = [rf"\begin{{tabular}}{{@{{}}l{'r' * (len(columns) - 1)}@{{}}}}", r"\toprule"]
    if any(column.heading for column in columns):
        lines += _render_column_headings(columns)
    lines.append(" & ".join(column.header.code for column in columns) + r" \\")
    for heading, indices in groupby(row_indices, row_headings.__getitem__):
        lines.append(r"\midrule")
        if heading:
            lines.append(rf"\multicolumn{{{len(columns)}}}{{@{{}}l}}{{\textit{{{escape_latex(heading)}}}}} \\")
        for index in indices:
            if index == rule_index and index != row_indices[0]:
                lines.append(r"\midrule")
            lines.append(" & ".join(column.cells[index].code for column in columns) + r" \\")
    return [*lines, r"\bottomrule", r"\end{tabular}}"]


def _render_column_headings(columns: Sequence[_Column]) -> list[str]:
    cells, rules, start = [], [], 1
    for heading, members in groupby(columns, lambda column: column.heading):
        count = len(list(members))
        text = _render_name(TableCell(heading), _HEADER_LENGTH * count, "c")
        cells.append(rf"\multicolumn{{{count}}}{{c}}{{\textit{{{text.code}}}}}")
        if heading:
            rules.append(rf"\cmidrule(l){{{start}-{start + count - 1}}}")
        start += count
    return [" & ".join(cells) + r" \\", "".join(rules)]


def _format_footer(table: Table) -> str:
    """Join the notes. Those that would make the float taller than a page are left to the report."""
    notes = [*_iter_mark_notes(table), *dict.fromkeys(table.footer_lines)]
    lengths = accumulate(map(len, notes))
    kept_notes = [note for note, length in zip(notes, lengths, strict=True) if length <= _MAX_FOOTER_LENGTH]
    if len(kept_notes) < len(notes):
        kept_notes.append(f"Further notes in the full report: {len(notes) - len(kept_notes)}.")
    return " ".join(kept_notes)


def _iter_mark_notes(table: Table) -> Iterator[str]:
    for mark, (symbol, note) in _MARK_NOTES.items():
        suffixes = [text.removeprefix(mark).strip() for row in table.rows for text in row[0].marks if mark in text]
        if suffixes:
            counts = f" (runs affected, in table order: {', '.join(suffix or '1/1' for suffix in suffixes)})"
            yield f"{symbol}{note}{counts if any(suffixes) else ''}."
