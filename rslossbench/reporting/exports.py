"""Renders the report's tables as Markdown, LaTeX and CSV. Names are escaped, so that they never act as markup."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rslossbench.reporting.latex_text import escape_latex, estimate_width, strip_latex_commands
from rslossbench.reporting.tables import Table, TableCell

type TitledTables = Iterable[tuple[str, Table, Sequence[str]]]
"""The heading of each table, the table, and the commands that reproduce its rows."""

_LATEX_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[a4paper,landscape,margin=15mm]{geometry}
\usepackage{amsmath,amssymb,array,booktabs,longtable}
\setlength{\parindent}{0pt}
\setlength{\LTleft}{0pt}
\setlength{\tabcolsep}{4pt}
\begin{document}
\footnotesize"""
# Widths in points, for that preamble.
_LATEX_LINE_WIDTH = 759
_LATEX_COLUMN_PADDING = 8
_LATEX_MAX_COLUMN_WIDTH = 160
_LATEX_WIDTH_MARGIN = 1.2  # for bold text, and errors of the estimate
_LATEX_KEY_COLUMN_COUNT = 2
_LATEX_MAX_WORD_LENGTH = 20


def render_markdown(title: str, tables: TitledTables) -> str:
    """Return a Markdown document with each table, its notes and its commands."""
    lines = [f"# {_escape_markdown(title)}"]
    for heading, table, commands in tables:
        rows = [
            list(map(_render_markdown_cell, table.header_row)),
            ["--:" if is_numeric else "---" for is_numeric in table.numeric],
            *(list(map(_render_markdown_cell, row)) for row in table.rows),
        ]
        lines += ["", f"## {_escape_markdown(heading)}"]
        if table.headers:
            lines += ["", *(f"| {' | '.join(row)} |" for row in rows)]
        for note in table.footer_lines:
            lines += ["", _escape_markdown(note)]
        if commands:
            lines += ["", "The commands, row by row:", ""]
            # An indented code block has no fence that a name could close.
            lines += [f"    {line}" for command in commands for line in command.splitlines()]
    return "\n".join([*lines, ""])


def _render_markdown_cell(cell: TableCell) -> str:
    return f"**{_escape_markdown(cell.text)}**" if cell.is_best else _escape_markdown(cell.marked_text)


def _escape_markdown(text: str) -> str:
    # The last two alternatives prevent autolinks.
    return re.sub(r"[\\`*_\[\]<>|&~$#@]|:(?=/)|(?<=www)\.", r"\\\g<0>", " ".join(text.split()))


@dataclass(frozen=True)
class _LatexColumn:
    """The escaped header and cells of a column, and its width in points."""

    texts: list[str]
    is_numeric: bool
    width: int


def render_latex(title: str, tables: TitledTables) -> str:
    """Return a pdfLaTeX document with each table and its notes."""
    lines = [_LATEX_PREAMBLE, rf"\section*{{{_escape_latex(title)}}}"]
    for heading, table, _ in tables:
        lines += ["", rf"\subsection*{{{_escape_latex(heading)}}}"]
        columns = [
            _make_latex_column([header, *(row[index] for row in table.rows)], is_numeric)
            for index, (header, is_numeric) in enumerate(zip(table.header_row, table.numeric, strict=True))
        ]
        key_count = 1 if table.header_cells else max(_LATEX_KEY_COLUMN_COUNT, table.first_numeric_column or 0)
        for group in _split_wide_table(columns, key_count):
            lines += _render_longtable(group)
        lines += [rf"{_escape_latex(note)}\par" for note in table.footer_lines]
    return "\n".join([*lines, r"\end{document}", ""])


def _make_latex_column(cells: Sequence[TableCell], is_numeric: bool) -> _LatexColumn:
    texts = (replace(cell, text=strip_latex_commands(cell.latex)) if cell.latex else cell for cell in cells)
    width = _LATEX_WIDTH_MARGIN * max(estimate_width(cell.marked_text) for cell in texts)
    return _LatexColumn(list(map(_render_latex_cell, cells)), is_numeric, round(min(width, _LATEX_MAX_COLUMN_WIDTH)))


def _render_latex_cell(cell: TableCell) -> str:
    if cell.latex:
        return f"{{{cell.latex}}} {_escape_latex(replace(cell, text='').marked_text)}"
    return rf"\textbf{{{_escape_latex(cell.text)}}}" if cell.is_best else _escape_latex(cell.marked_text)


def _split_wide_table(columns: Sequence[_LatexColumn], key_count: int) -> Iterator[list[_LatexColumn]]:
    """Yield groups of columns that fit the page. Each starts with the `key_count` that identify the row."""
    key_columns = columns[:key_count]
    group = list(key_columns)
    for column in columns[key_count:]:
        if sum(member.width + _LATEX_COLUMN_PADDING for member in (*group, column)) > _LATEX_LINE_WIDTH:
            yield group
            group = list(key_columns)
        group.append(column)
    if group:
        yield group


def _render_longtable(columns: Sequence[_LatexColumn]) -> list[str]:
    # Not `Styler.to_latex`, which would only join these lines, and would make `report` and `bench` import pandas.
    # Fixed widths align the header with the body in a single pdfLaTeX pass.
    column_spec = "".join(
        rf">{{\ragged{'left' if column.is_numeric else 'right'}\arraybackslash}}p{{{column.width}pt}}"
        for column in columns
    )
    header, *body = (" & ".join(row) + r" \\" for row in zip(*(column.texts for column in columns), strict=True))
    return [
        rf"\begin{{longtable}}{{{column_spec}}}",
        rf"\toprule {header} \midrule \endhead",
        r"\bottomrule \endfoot",
        *body,
        r"\end{longtable}",
    ]


def _escape_latex(text: str) -> str:
    return escape_latex(text, _LATEX_MAX_WORD_LENGTH)


def render_csv(records: Sequence[Mapping[str, Any]]) -> str:
    """Return a CSV file with a column for each key of any of `records`."""
    keys = list(dict.fromkeys(key for record in records for key in record))
    buffer = io.StringIO()
    # Quoted, so that a spreadsheet that splits at semicolons finds no formula inside a name either.
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_escape_csv_formula, keys))
    writer.writerows([_escape_csv_formula(record.get(key)) for key in keys] for record in records)
    return buffer.getvalue()


def _escape_csv_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return value
