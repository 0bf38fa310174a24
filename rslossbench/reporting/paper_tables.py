"""The tables for a paper: one for each dataset and split, with a block of rows for each leaderboard."""

import re
import unicodedata
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rslossbench._utils.hashing import hash_json
from rslossbench.analysis.aggregation import SHORT_HASH_LENGTH
from rslossbench.analysis.baselines import list_reported_rows, strip_code_paths
from rslossbench.analysis.config_diff import format_settings, get_distinguishing_keys
from rslossbench.analysis.leaderboard import Leaderboard, LeaderboardRow
from rslossbench.reporting.latex_text import escape_latex
from rslossbench.reporting.paper_captions import format_caption, get_dataset_name, iter_paper_notes
from rslossbench.reporting.row_columns import make_name_cell, make_plugin_columns, make_selected_columns
from rslossbench.reporting.score_columns import ScoreColumns, get_class_metric, has_class_rows, list_column_keys
from rslossbench.reporting.tables import (
    METRIC_TITLES,
    Column,
    Table,
    TableCell,
    build_table,
    find_latex_label,
    get_score_format,
    make_numeric_cell,
)
from rslossbench.split_spec import STANDARD_SPLIT, strip_fold
from rslossbench.storage.published import PublishedRow
from rslossbench.storage.schema import SuiteRecord, merge_warnings
from rslossbench.storage.table_options import TableOptions

PAPER_TABLE_FILE = "table-{name}.tex"
_MAX_NAME_LENGTH = 80
_PUBLISHED_HEADING = "Published, not measured here"

type _Row = LeaderboardRow | PublishedRow


@dataclass(frozen=True)
class PaperTable:
    """A table with a caption.

    Attributes:
        name: The stem of its filename and its label.
        caption: Plain text.
        table: A row for each method. The first column has the names, and the next `class_count` the classes.
        headings: The heading of each row's block. It is empty for the only block of measured rows.
        class_count: The number of class columns.
        has_class_rows: Whether to transpose `table`.
    """

    name: str
    caption: str
    table: Table
    headings: Sequence[str]
    class_count: int
    has_class_rows: bool

    @property
    def filename(self) -> str:
        """The name of its LaTeX file."""
        return PAPER_TABLE_FILE.format(name=self.name)


def build_paper_tables(
    suites_by_leaderboard: Mapping[Leaderboard, Sequence[SuiteRecord]], title: str | None
) -> list[PaperTable]:
    """Build the tables of a report.

    Args:
        suites_by_leaderboard: The leaderboards, each with the suites that name some of its runs.
        title: The first sentence of each caption. By default the title of the table's suite, if it has a single one.

    Returns:
        The tables. A name depends only on the table's suite, dataset and split, unless two tables would share it.
    """
    groups = defaultdict(list)
    for leaderboard in suites_by_leaderboard:
        groups[get_table_key(leaderboard)].append(leaderboard)
    tables = {}
    for key, leaderboards in groups.items():
        suites = {suite.title: suite for leaderboard in leaderboards for suite in suites_by_leaderboard[leaderboard]}
        tables[key] = _build_paper_table(leaderboards, list(suites.values()), title)
    name_counts = Counter(table.name for table in tables.values())
    return [
        table if name_counts[table.name] == 1 else replace(table, name=f"{table.name}-{key[:SHORT_HASH_LENGTH]}")
        for key, table in tables.items()
    ]


def get_table_key(leaderboard: Leaderboard) -> str:
    """Return a key that is equal for the leaderboards of one dataset, split and metric."""
    metadata = leaderboard.metadata
    data = [metadata.config.dataset, metadata.config.options.get("dataset"), metadata.classes, metadata.synthetic]
    return hash_json([*data, strip_fold(metadata.config.split), leaderboard.split, leaderboard.metric])


def _format_table_name(leaderboard: Leaderboard, suite: SuiteRecord | None) -> str:
    split = strip_fold(leaderboard.metadata.config.split)
    parts = [suite.name if suite else None, get_dataset_name(leaderboard)]
    parts += [None if split == STANDARD_SPLIT else split, "validation" if leaderboard.split == "val" else None]
    text = " ".join(dict.fromkeys(filter(None, parts))).replace("%", "pct")
    ascii_text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower()
    return "-".join(re.findall(r"[a-z0-9]+", ascii_text))[:_MAX_NAME_LENGTH] or "results"


def _build_paper_table(
    leaderboards: Sequence[Leaderboard], suites: Sequence[SuiteRecord], title: str | None
) -> PaperTable:
    first = leaderboards[0]
    options, metric = first.table_options, first.metric
    blocks = _sort_blocks(leaderboards, suites)
    rows = [row for block_rows in blocks.values() for row in block_rows]
    leaderboards_by_id = {id(row): leaderboard for leaderboard, block_rows in blocks.items() for row in block_rows}
    suite = suites[0] if len(suites) == 1 else None
    title = title or (suite.title if suite else None)
    # Published scores are on test data.
    published = suite.published if suite and first.split == "test" else None
    published_rows = [row for row in published.rows if getattr(row, metric) is not None] if published else []

    all_rows: list[_Row] = [*rows, *published_rows]
    name_cells = ChainMap(*(_make_unique_name_cells(*block) for block in blocks.items()))

    def make_method_cell(row: _Row) -> TableCell:
        if isinstance(row, PublishedRow):
            return _make_published_name_cell(row, options)
        return name_cells[id(row)]

    classes = [] if options.class_layout == "none" else first.classes
    is_transposed = has_class_rows(options, len(classes), len(all_rows))
    scores = ScoreColumns(get_score_format(first), shows_deviations=True)
    # Classes as columns leave no room for their deviations.
    class_scores = replace(scores, shows_deviations=is_transposed)
    default_keys = ["aa", "kappa"] if metric == "oa" else []
    if len({row.total_steps for row in rows} - {None}) > 1:
        default_keys.append("steps")
    columns: list[Column[_Row]] = [
        ("Method", make_method_cell),
        *class_scores.make_class_columns(get_class_metric(metric, options), classes, rows),
        *make_selected_columns(list_column_keys(metric, options, default_keys), rows, scores),
        *make_plugin_columns(blocks, scores),
        *_make_comparison_columns(first, rows),
    ]
    headings = _format_headings(list(blocks))
    notes = iter_paper_notes(blocks, headings, published if published_rows else None)
    table = build_table(
        columns,
        all_rows,
        (strip_code_paths(note, rows) for note in notes),
        warnings=merge_warnings(leaderboard.warnings for leaderboard in blocks),
        first_numeric_column=1,
        get_group=lambda row: leaderboards_by_id.get(id(row)),
    )
    return PaperTable(
        name=_format_table_name(first, suite),
        caption=format_caption(blocks, None if suite and title == suite.name else title, table),
        table=table,
        headings=[
            *(headings[leaderboards_by_id[id(row)]] for row in rows),
            *(_PUBLISHED_HEADING for _ in published_rows),
        ],
        class_count=len(classes),
        has_class_rows=is_transposed,
    )


def _sort_blocks(
    leaderboards: Sequence[Leaderboard], suites: Sequence[SuiteRecord]
) -> dict[Leaderboard, list[LeaderboardRow]]:
    """Put blocks and rows in the order of the suite file. Rows that belong to no suite follow by rank."""
    run_ids = dict.fromkeys(run_id for suite in suites for run_id in suite.names)
    indices = {run_id: index for index, run_id in enumerate(run_ids)}

    def get_index(row: LeaderboardRow) -> int:
        return min(indices.get(run.metadata.id, len(indices)) for run in row.runs)

    blocks = {leaderboard: sorted(list_reported_rows(leaderboard.rows), key=get_index) for leaderboard in leaderboards}
    return dict(sorted(blocks.items(), key=lambda block: get_index(block[1][0])))


def _format_headings(leaderboards: Sequence[Leaderboard]) -> dict[Leaderboard, str]:
    """Name each block by its modalities and labels, where those vary. If that is ambiguous, use the full titles."""
    configs = [leaderboard.metadata.config for leaderboard in leaderboards]
    parts = [["+".join(config.modalities) for config in configs], [f"{config.labels} labels" for config in configs]]
    varying_parts = [values for values in parts if len(set(values)) > 1]
    headings = [", ".join(values[index] for values in varying_parts) for index in range(len(configs))]
    if len(set(headings)) < len(headings):
        headings = [leaderboard.title for leaderboard in leaderboards]
    return dict(zip(leaderboards, headings, strict=True))


def _make_unique_name_cells(leaderboard: Leaderboard, rows: Sequence[LeaderboardRow]) -> dict[int, TableCell]:
    """Return each row's name without paths, by the row's `id`. Rows of equal name add the settings that differ."""
    rows_by_name = defaultdict(list)
    for row in rows:
        rows_by_name[strip_code_paths(row.name, [row])].append(row)
    cells = {}
    for name, equal_rows in rows_by_name.items():
        keys = get_distinguishing_keys([row.seed_group.settings for row in equal_rows])
        keys = [key for key in keys if key != "code"] or keys
        for row in equal_rows:
            settings = {key: value for key in keys if (value := row.seed_group.settings.get(key)) is not None}
            # Files that define the same NAME are told apart by their filenames.
            text = format_settings({key: Path(str(value)).name for key, value in settings.items()})
            cell = replace(make_name_cell(row, leaderboard.table_options), text=name)
            cells[id(row)] = _append_details(cell, [text])
    return cells


def _make_published_name_cell(row: PublishedRow, options: TableOptions) -> TableCell:
    cell = TableCell(row.method, latex=None if row.source else find_latex_label(row.method, options))
    return _append_details(cell, [row.modalities, row.labels and f"{row.labels} labels", row.source])


def _append_details(cell: TableCell, details: Sequence[str | None]) -> TableCell:
    if not (text := ", ".join(filter(None, details))):
        return cell
    return replace(cell, text=f"{cell.text} ({text})", latex=cell.latex and f"{{{cell.latex}}} ({escape_latex(text)})")


def _make_comparison_columns(leaderboard: Leaderboard, rows: Sequence[LeaderboardRow]) -> Iterator[Column[Any]]:
    """Define the difference from the baseline and its interval, after the seed counts if the rows differ in them."""
    score_format = get_score_format(leaderboard)

    def format_difference(row: _Row) -> str:
        if isinstance(row, PublishedRow) or row.baseline is None:
            return ""
        if difference := row.difference_from_baseline:
            return score_format.format(difference.mean, "+")
        return "baseline" if row.baseline is row else "-"

    def format_bounds(row: _Row) -> str:
        difference = getattr(row, "difference_from_baseline", None)
        return score_format.format_bounds(difference) if difference else ""

    if len({len(row.runs) for row in rows}) > 1:
        yield "Runs", lambda row: make_numeric_cell(len(getattr(row, "runs", ())) or None, "d")
    if any(row.difference_from_baseline for row in rows):
        yield f"Δ {METRIC_TITLES[leaderboard.metric]}", format_difference
        yield "95% CI", format_bounds
