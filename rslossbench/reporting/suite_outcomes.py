"""Evaluates a suite's claims on stored runs, and places those runs beside the suite's published results."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rslossbench.analysis.aggregation import SeedGroup
from rslossbench.analysis.baselines import list_reported_rows
from rslossbench.analysis.claims import evaluate_claim
from rslossbench.analysis.comparison import SuiteRow, compare_rows
from rslossbench.analysis.config_diff import format_dataset_name
from rslossbench.analysis.leaderboard import Leaderboard, LeaderboardRow
from rslossbench.reporting.paper_captions import get_dataset_name
from rslossbench.reporting.paper_tables import get_table_key
from rslossbench.reporting.published_tables import build_published_table, format_measurement
from rslossbench.reporting.tables import Table
from rslossbench.split_spec import strip_fold
from rslossbench.storage.schema import SuiteRecord


@dataclass(frozen=True)
class SuiteOutcome:
    """What a report shows of one suite, other than its leaderboards.

    Attributes:
        findings: The outcomes of the claims, by heading. Each has a verdict line, followed by lines of evidence.
        published_source: The publication of the published rows, if the suite has any.
        published_table: The published rows and the matching measured ones.
    """

    findings: dict[str, list[list[str]]]
    published_source: str | None
    published_table: Table | None


def build_suite_outcome(
    suite: SuiteRecord, suites_by_leaderboard: Mapping[Leaderboard, Sequence[SuiteRecord]], percent: bool | None
) -> SuiteOutcome:
    """Return the outcome of `suite` on the leaderboards that have its rows. `percent` is the table option."""
    leaderboards_by_table = defaultdict(list)
    for leaderboard, suites in suites_by_leaderboard.items():
        if any(other.title == suite.title for other in suites):
            leaderboards_by_table[get_table_key(leaderboard)].append(leaderboard)
    findings, measured = {}, {}
    for leaderboards in leaderboards_by_table.values():
        first = leaderboards[0]
        dataset = format_dataset_name(get_dataset_name(first), first.metadata.synthetic)
        description = format_measurement(dataset, strip_fold(first.metadata.config.split), first.split)
        rows = [
            _convert_row(row)
            for leaderboard in leaderboards
            for row in list_reported_rows(leaderboard.rows)
            if row.seed_group.name and row.seed_group.name.suite_title == suite.title
        ]
        if rows and suite.published:
            measured[description] = compare_rows(rows, [], first.metadata.classes, [])
        if suite.claims:
            findings[f"Claims of {suite.name}, {description}"] = [
                [line.strip() for line in finding.splitlines()]
                for claim in suite.claims
                for finding in evaluate_claim(claim, rows, percent)
            ]
    if suite.published is None:
        return SuiteOutcome(findings, None, None)
    return SuiteOutcome(findings, suite.published.source, build_published_table(suite.published, measured, percent))


def _convert_row(row: LeaderboardRow) -> SuiteRow:
    config = row.runs[0].metadata.config
    is_partial = config.labels == "full" and any(source.unchecked for source in row.sources)
    settings = row.seed_group.settings | {"modalities": "+".join(config.modalities), "holdout": config.holdout}
    seed_group = SeedGroup(row.runs, settings)
    return SuiteRow(seed_group, row.split, row.metric, row.name, "partial" if is_partial else config.labels)
