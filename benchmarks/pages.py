"""Writes the result files into the docs, between the comments `result: PART` and `end`."""

import io
import re
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

from pydantic import TypeAdapter

from benchmarks.records import ROOT, SuiteResult, Table, read_record
from benchmarks.summaries import SUMMARIES
from rslossbench.analysis.comparison import Comparison
from rslossbench.reporting.suite_tables import print_comparison

_BLOCK_PATTERN = re.compile(r"(<!-- result: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def format_table(table: Table) -> str:
    """Return `table` as Markdown."""
    rows = [[f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row] for row in table.rows]
    header, *lines = (f"| {' | '.join(row)} |" for row in [table.columns, *rows])
    return "\n".join([header, "|---" * len(table.columns) + "|", *lines])


def format_suite(result: SuiteResult) -> str:
    """Return the command, and the tables that it prints."""
    with redirect_stdout(io.StringIO()) as output:
        comparison = TypeAdapter(Comparison).validate_python(result.comparison)
        is_cross_domain = "cross-domain" in result.command
        # The tables by class and by distance matter for single scenes, and that by source across domains.
        print_comparison(comparison, is_cross_domain, compact=comparison.rank_by != "oa" and not is_cross_domain)
    lines = "\n".join(line.rstrip() for line in output.getvalue().splitlines())
    return f"```text\n$ {result.command}\n{lines}\n```"


def format_block(name: str) -> str:
    """Return the Markdown of the summary `name`, or of that part with its commit and hardware."""
    if name in SUMMARIES:
        return format_table(SUMMARIES[name]())
    if not (record := read_record(name)):
        return f"Part `{name}` has not been measured."
    result = record.result
    sections = [format_suite(result)] if isinstance(result, SuiteResult) else map(format_table, result)
    return "\n\n".join([*sections, f"Part `{name}`, commit {record.commit}: {record.hardware}; {record.software}."])


def iter_outdated_pages() -> Iterator[tuple[Path, str]]:
    """Yield each page whose blocks differ from the result files, with its current text."""
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]:
        text = path.read_text(encoding="utf-8")
        updated_text = _BLOCK_PATTERN.sub(lambda match: f"{match[1]}\n{format_block(match[2])}\n\n{match[3]}", text)
        if updated_text != text:
            yield path, updated_text


def update_pages() -> list[Path]:
    """Rewrite the outdated pages, and return their paths."""
    pages = dict(iter_outdated_pages())
    for path, text in pages.items():
        path.write_text(text, encoding="utf-8")
    return list(pages)
