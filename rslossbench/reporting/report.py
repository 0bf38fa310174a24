"""Assembles a report from stored runs, and writes its files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any, Self, cast

from rslossbench._utils.ownership import Owner, get_relative_path, write_files_with_manifest
from rslossbench._utils.text import format_count
from rslossbench.analysis.aggregation import has_score
from rslossbench.analysis.baselines import assign_baselines, find_rows, list_name_parts
from rslossbench.analysis.leaderboard import Leaderboard, LeaderboardRow, build_leaderboards
from rslossbench.errors import make_unknown_name_error
from rslossbench.metrics import MetricName
from rslossbench.reporting.commands import format_row_command
from rslossbench.reporting.leaderboard_tables import (
    MissingResult,
    build_area_table,
    build_class_table,
    build_leaderboard_source_table,
    build_missing_table,
    build_ranking_table,
    build_tuning_table,
    format_class_title,
    group_pending_records,
)
from rslossbench.reporting.paper_tables import PaperTable, build_paper_tables
from rslossbench.reporting.records import build_leaderboard_record, build_missing_record
from rslossbench.reporting.suite_outcomes import SuiteOutcome, build_suite_outcome
from rslossbench.reporting.tables import Table
from rslossbench.reporting.tuning_tables import build_search_table, get_leaderboard_tunings
from rslossbench.storage.collection import RunCollection
from rslossbench.storage.schema import PendingRunRecord, SuiteRecord
from rslossbench.storage.table_options import TableOptions

HTML_FILE = "index.html"
_DEFAULT_TITLE = "Leaderboard"
_RANKING_METRICS = ("miou", "oa")
_GENERATOR_MARKER = "Made by rslossbench"
_SUITE_KEY = "suite"
"""The key of the suite's name in the owner of a report. The other keys are run ids, with the runs' paths."""


@dataclass(frozen=True)
class Report:
    """The content of a report, in no particular output format.

    Attributes:
        title: The heading.
        leaderboards: The ranked runs.
        missing: The runs without a result.
        suite_outcomes: The claims and published results of the runs' suites.
        run_paths: The directory of each distinct, readable run, by run id.
        searched_directories: The directories whose runs are all included.
        paper_tables: A table for each dataset and split.
    """

    title: str
    leaderboards: list[Leaderboard]
    missing: list[MissingResult]
    suite_outcomes: list[SuiteOutcome]
    run_paths: Mapping[str, Path]
    searched_directories: Sequence[Path]
    paper_tables: list[PaperTable]

    @property
    def run_count(self) -> int:
        """The number of runs in `run_paths`."""
        return len(self.run_paths)

    @classmethod
    def from_collection(
        cls,
        collection: RunCollection,
        rank_by: str | None = None,
        title: str | None = None,
        options: TableOptions | None = None,
    ) -> Self:
        """Rank stored runs.

        Args:
            collection: The runs, pending records and suite records.
            rank_by: "miou" or "oa". The default depends on the suite and the dataset.
            title: The heading of the report, and the first sentence of the paper tables' captions.
            options: They override the table options of each leaderboard's suites.

        Returns:
            The report.

        Raises:
            UserError: If `rank_by` is invalid, or a name in `options` matches no row.
        """
        metric = cast(MetricName | None, None if rank_by is None else rank_by.lower())
        if metric is not None and metric not in _RANKING_METRICS:
            raise make_unknown_name_error("--rank-by", metric, _RANKING_METRICS)
        unscored_records = [
            PendingRunRecord(
                status="unscored",
                reason="The run has no validation or test pixels of a scored class.",
                config=run.metadata.config,
                synthetic=run.metadata.synthetic,
            )
            for run in collection.runs.values()
            if not any(has_score(run, split, metric or "miou") for split in ("val", "test"))
        ]
        leaderboards, options = build_leaderboards(collection, metric), options or TableOptions()
        _validate_row_names(options, leaderboards)
        suites = {leaderboard: _find_suites(leaderboard, collection) for leaderboard in leaderboards}
        for leaderboard in leaderboards:
            leaderboard.table_options = _merge_options(suites[leaderboard], options)
            assign_baselines(leaderboard.rows, leaderboard.table_options.baseline)
        return cls(
            title=title or _DEFAULT_TITLE,
            leaderboards=leaderboards,
            missing=group_pending_records([*collection.get_unresolved_records(), *unscored_records]),
            suite_outcomes=[
                build_suite_outcome(suite, suites, _merge_options([suite], options).percent)
                for suite in {suite.title: suite for suite in collection.suites}.values()
                if suite.claims or suite.published
            ],
            run_paths={run_id: run.path for run_id, run in collection.runs.items()},
            searched_directories=collection.searched_directories,
            paper_tables=build_paper_tables(suites, title),
        )

    def iter_titled_tables(self) -> Iterator[tuple[str, Table, Sequence[str]]]:
        """Yield the title, the table and the rows' commands of each table. A table of claims has only notes."""
        for outcome in self.suite_outcomes:
            for heading, findings in outcome.findings.items():
                notes = [" ".join(f"{line.rstrip('.')}." for line in finding) for finding in findings]
                yield heading, Table([], [], notes), []
            if outcome.published_table:
                yield f"Published and measured: {outcome.published_source}", outcome.published_table, []
        for leaderboard in self.leaderboards:
            title = leaderboard.title
            yield title, build_ranking_table(leaderboard), [format_row_command(row) for row in leaderboard.rows]
            if leaderboard.table_options.class_layout != "none":
                yield f"{title}: {format_class_title(leaderboard)}", build_class_table(leaderboard, True), []
            optional_tables = {
                "predicted / true area by class": build_area_table(leaderboard),
                "scores and class fractions by source": build_leaderboard_source_table(leaderboard),
                "tuning budget and chosen values": build_search_table(get_leaderboard_tunings(leaderboard)),
                "settings selected on validation": build_tuning_table(leaderboard),
            }
            yield from ((f"{title}: {subject}", table, []) for subject, table in optional_tables.items() if table.rows)
        if self.missing:
            commands = [result.command for result in self.missing if result.command]
            yield "Runs without a result", build_missing_table(self.missing), commands

    def get_records(self) -> list[dict[str, Any]]:
        """Return the rows of leaderboard.csv: the ranked rows, then the runs without a result."""
        records = []
        for leaderboard in self.leaderboards:
            records += [
                build_leaderboard_record(leaderboard, row) | _build_baseline_fields(row) for row in leaderboard.rows
            ]
        return records + [build_missing_record(result) for result in self.missing]

    def write(
        self, output_directory: Path, overwrite: bool = False, suite_name: str | None = None, maps: Sequence[Path] = ()
    ) -> Path:
        """Write index.html, leaderboard.{md,tex,csv} and the paper tables, or none of them.

        Args:
            output_directory: The directory of the files. It is created if necessary.
            overwrite: Whether to replace files that are not an unchanged, earlier report of these runs.
            suite_name: The suite that ran the runs. Its earlier report is replaced whichever runs that had.
            maps: The PNG files of the suite's class maps, to which the page links.

        Returns:
            The path of index.html.

        Raises:
            UserError: If a file cannot be written, or an existing one may not be replaced.
        """
        from rslossbench.reporting import exports, html, latex_float

        tables = list(self.iter_titled_tables())
        page = html.render_page(self, _GENERATOR_MARKER, [get_relative_path(path, output_directory) for path in maps])
        contents = {
            HTML_FILE: page.html,
            "leaderboard.md": exports.render_markdown(self.title, tables),
            "leaderboard.tex": exports.render_latex(self.title, tables),
            "leaderboard.csv": exports.render_csv(self.get_records()),
            **{table.filename: latex_float.render_latex_floats(table) for table in self.paper_tables},
        }
        owner = {run_id: get_relative_path(path, output_directory) for run_id, path in self.run_paths.items()}
        if suite_name is not None:
            owner[_SUITE_KEY] = suite_name
        write_files_with_manifest(
            output_directory,
            {name: text.encode("utf-8", "backslashreplace") for name, text in contents.items()} | page.figure_files,
            owner,
            partial(self._find_owner_conflict, owner, output_directory),
            overwrite,
        )
        return output_directory / HTML_FILE

    def _find_owner_conflict(self, owner: Owner, output_directory: Path, previous_owner: Owner) -> str | None:
        """Accept an earlier report of the same suite or directories, or of runs to which some were added."""
        if _SUITE_KEY in owner and previous_owner.get(_SUITE_KEY) == owner[_SUITE_KEY]:
            return None
        previous_ids = previous_owner.keys() - {_SUITE_KEY}
        paths = [(output_directory / str(previous_owner[run_id])).resolve() for run_id in previous_ids - owner.keys()]
        # A run that is missing from a searched directory was deleted, or is listed as unreadable.
        directories = [directory.resolve() for directory in self.searched_directories]
        omitted_paths = [path for path in paths if not any(map(path.is_relative_to, directories))]
        if omitted_paths and (len(omitted_paths) == len(previous_ids) or any(path.exists() for path in omitted_paths)):
            return f"it reports {format_count(len(omitted_paths), 'run')} that the new report would omit"
        return None


def _find_suites(leaderboard: Leaderboard, collection: RunCollection) -> list[SuiteRecord]:
    """Return the suites after which some row is named."""
    titles = {row.seed_group.name.suite_title for row in leaderboard.rows if row.seed_group.name}
    run_ids = {run.metadata.id for row in leaderboard.rows for run in row.runs}
    return [suite for suite in collection.suites if suite.title in titles and not run_ids.isdisjoint(suite.names)]


def _merge_options(suites: Sequence[SuiteRecord], command_options: TableOptions) -> TableOptions:
    """The first suite has precedence over the others, as it has for the names of runs."""
    all_options = [*(suite.table_options for suite in reversed(suites)), command_options]
    return reduce(TableOptions.override, all_options)


def _validate_row_names(options: TableOptions, leaderboards: Sequence[Leaderboard]) -> None:
    rows = [row for leaderboard in leaderboards for row in leaderboard.rows]
    for flag, names in (("--baseline", options.baseline), ("--latex name", options.latex)):
        for name in names:
            if not find_rows(rows, name):
                raise make_unknown_name_error(flag, name, {part for row in rows for part in list_name_parts(row)})


def _build_baseline_fields(row: LeaderboardRow) -> dict[str, Any]:
    if row.baseline is None:
        return {}
    difference = row.difference_from_baseline
    bounds = {f"baseline_difference_{key}": getattr(difference, key, None) for key in ("low", "high")}
    return {"baseline": row.baseline.name, "baseline_difference": getattr(difference, "mean", None), **bounds}
