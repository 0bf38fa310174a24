"""The `run`, `bench` and `report` commands."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from rslossbench._utils.filesystem import expand_user
from rslossbench._utils.text import format_count
from rslossbench.cli.options import add_grid_options, add_table_options, json_option
from rslossbench.errors import UserError

_MAX_LISTED_TABLES = 5


@click.command("run")
@add_grid_options()
@add_table_options("percent", "columns", "class_metric")
@click.option("--tune", "tuning_ranges", multiple=True, hidden=True)
@click.option("--trials", "trial_count", hidden=True)
@json_option
def run_command(as_json: bool, tuning_ranges: tuple[str, ...], trial_count: str | None, **options: Any) -> None:
    """Train and score every combination of the options.

    The options from --preset to --set take several values, repeated or separated by commas. An omitted option
    follows the dataset's recommendation. A finished run is not repeated.
    """
    from rslossbench.reporting.grid_tables import print_results
    from rslossbench.runs.request import GridRequest
    from rslossbench.runs.runner import run_grid
    from rslossbench.storage.table_options import TableOptions

    if tuning_ranges or trial_count:
        raise UserError("`run` does not tune. Replace `run` with `bench`, which takes the same options.")
    table_options = TableOptions.pop_from(options)
    with redirect_stdout(sys.stderr):  # keeps the output of plugins out of the result
        request = GridRequest.parse(**options)
        results = run_grid(request)
    if as_json:
        click.echo(json.dumps([result.as_json() for result in results], indent=1))
    else:
        print_results(results, request.output_directory, request.explicit_options, table_options)
    if failed := [result for result in results if result.status == "failed"]:
        raise click.ClickException(f"{len(failed)} of {len(results)} runs failed. The first: {failed[0].reason}")


@click.command("bench")
@click.argument("suite", metavar="[NAME|FILE]", required=False)
@click.option("--profile", metavar="NAME", help="One of the suite's profiles. table2 has paper and paper-small.")
@click.option("--method", metavar="NAMES", multiple=True, help="Run only these methods.")
@click.option("--dry-run", is_flag=True, help="List the runs with a time estimate, and train none.")
@click.option("--overwrite", is_flag=True, help="Also replace edited report files and figures. Runs are not repeated.")
@click.option("--rank-by", metavar="miou|oa", help="The metric to tune and compare by. Default: the suite's, or miou.")
@click.option(
    "--tune",
    metavar="OPTION=RANGE",
    multiple=True,
    help="Tune an option on validation data: lr=1e-4:1e-2:log, loss.weight=0:3 or batch_size=8,16.",
)
@click.option(
    "--trials", metavar="N", help="The trials for each tuned method; 0 skips tuning. Default: the suite's, or 20."
)
@click.option("--prune", metavar="true|false", help="Whether to stop unpromising trials early. Default: true.")
@add_grid_options(shows_grid_defaults=False)
@add_table_options()
@json_option
def bench_command(suite: str | None, dry_run: bool, overwrite: bool, as_json: bool, **options: Any) -> None:
    """Run a suite, and compare its methods over seeds and test images.

    NAME is cross-domain (for a --dataset whose sources label different classes), table2 (Kong et al. 2019), trento
    (Zhang et al. 2022), dubai-5, indian-pines or houston2013-pixels. FILE is a suite file. The options from --preset
    to --set override the suite's top-level keys. Without a suite, the values of --loss, --model, --encoder and
    --augment are the methods. A finished run is not repeated.
    """
    from rslossbench.reporting.grid_tables import print_plan
    from rslossbench.reporting.suite_tables import print_comparison
    from rslossbench.suites.estimates import estimate_runs
    from rslossbench.suites.runner import run_suite
    from rslossbench.suites.suite import Suite

    with redirect_stdout(sys.stderr):  # keeps the output of plugins out of the result
        resolved_suite = Suite.open(suite, **options)
        result = estimate_runs(resolved_suite) if dry_run else run_suite(resolved_suite, overwrite=overwrite)
    if as_json:
        click.echo(json.dumps(result, indent=1, default=asdict))
    elif isinstance(result, list):
        print_plan(result)
    else:
        print_comparison(result, resolved_suite.config.requires_heterogeneous_labels, resolved_suite.table_options)
        if result.report:
            _print_paper_table_paths(Path(result.report).parent)
    if not isinstance(result, list) and (failures := result.failures):
        raise click.ClickException(f"Runs failed: {len(failures)}. The first: {failures[0]}")


@click.command("report")
@click.argument("directories", metavar="[DIR]...", nargs=-1)
@click.option("--out", "output_directory", metavar="DIR", default="report", help="The destination. Default: report.")
@click.option("--rank-by", metavar="miou|oa", help="Default: OA for one scene without background, else mIoU.")
@click.option("--title", help="The page's heading, and the start of the LaTeX captions.")
@click.option("--overwrite", is_flag=True, help="Also replace files that were edited, or that report other runs.")
@add_table_options()
def report_command(
    directories: tuple[str, ...],
    output_directory: str,
    rank_by: str | None,
    title: str | None,
    overwrite: bool,
    **options: Any,
) -> None:
    """Rank the runs in and below these directories (default: runs).

    The report is index.html, which works offline, and the same tables as Markdown, CSV and LaTeX. Each table-NAME.tex
    is a table for a paper. The options from --baseline on override those of the runs' suite.
    """
    from rslossbench.reporting.report import Report
    from rslossbench.storage.collection import read_run_directories
    from rslossbench.storage.table_options import TableOptions

    table_options = TableOptions.pop_from(options)
    collection = read_run_directories([*map(expand_user, directories or ["runs"])])
    report = Report.from_collection(collection, rank_by, title, table_options)
    page_path = report.write(expand_user(output_directory), overwrite)
    for missing in report.missing:
        if missing.record.status == "unreadable":
            click.echo(missing.record.reason, err=True)
    runs, leaderboards = format_count(report.run_count, "run"), format_count(len(report.leaderboards), "leaderboard")
    click.echo(f"Wrote {page_path}: {runs} in {leaderboards}.")
    _print_paper_table_paths(page_path.parent)
    if collapsed_count := sum(bool(row.collapse) for leaderboard in report.leaderboards for row in leaderboard.rows):
        click.echo(
            f"Warning: {format_count(collapsed_count, 'row')} with a collapsed map, and therefore without a rank."
        )


def _print_paper_table_paths(report_directory: Path) -> None:
    from rslossbench.reporting.paper_tables import PAPER_TABLE_FILE

    paths = sorted(report_directory.glob(pattern := PAPER_TABLE_FILE.format(name="*")))
    for path in paths if len(paths) <= _MAX_LISTED_TABLES else [report_directory / pattern]:
        click.echo(f"LaTeX table: {path}")
