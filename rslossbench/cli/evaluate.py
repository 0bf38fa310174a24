"""The `evaluate` command."""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

import click

from rslossbench.api.evaluate import evaluate
from rslossbench.cli.options import add_options, json_option
from rslossbench.reporting.fold_summary import SUMMARY_TITLES, format_mean_and_std
from rslossbench.reporting.marks import COLLAPSED_MARK
from rslossbench.reporting.source_tables import iter_unchecked_notes, parse_sources, print_source_table
from rslossbench.reporting.tables import Table, TableCell, format_miou_note, format_score
from rslossbench.reporting.terminal import print_table, print_text


@click.command("evaluate")
@click.option("--dataset", metavar="D", required=True, help="A name or a dataset file.")
@click.option("--predictions", metavar="DIR", required=True, help="Class-index rasters, named like the images.")
@click.option("--score", metavar="test|val", default="test", help="The split to score. Default: test.")
@add_options("split", "holdout")
@click.option("--seed", metavar="N", help="The seed of a random split or holdout.")
@add_options("modalities")
@click.option("--metric", metavar="NAMES", multiple=True, help="Further metrics to compute, such as boundary-iou.")
@click.option("--set", metavar="KIND.OPTION=VALUE", multiple=True, help="An option of a named dataset or of a metric.")
@add_options("data_dir")
@json_option
def evaluate_command(as_json: bool, **options: Any) -> None:
    """Score any tool's predictions with the scorer that runs use."""
    with redirect_stdout(sys.stderr):
        metrics = evaluate(**options)
    if as_json:
        click.echo(json.dumps(metrics, indent=1))
        return
    titles = {"iou": "IoU", "precision": "precision", "recall": "recall", "f1": "F1"}
    if distance := metrics.get("boundary_distance"):
        titles["boundary_iou"] = f"boundary IoU ({distance} px)"
    rows = [(name, *(format_score(metrics[key][name]) for key in titles)) for name in metrics["iou"]]
    print_table(Table.from_text(["class", *titles.values()], rows, first_numeric_column=1))
    marks = (COLLAPSED_MARK,) if metrics["collapse"] else ()
    folds = metrics.get("folds", [metrics])
    overall = [f"{title} {format_mean_and_std(fold[key] for fold in folds)}" for key, title in SUMMARY_TITLES.items()]
    overall += (
        f"{name} {format_mean_and_std(fold['extra'][name] for fold in folds)}" for name in metrics.get("extra", {})
    )
    summary = TableCell(", ".join(overall), marks=marks).marked_text
    print_text(
        f"\n{summary}{' (synthetic data)' if metrics['synthetic'] else ''}\n"
        f"{metrics['pixels']:,} pixels of the {metrics['split']} split, "
        f"{metrics['exact_share']:.0%} of them labelled with one class. "
        f"{format_miou_note(metrics['background_class'])}"
    )
    if "folds" in metrics:
        print_text(f"Scores are the mean ± standard deviation over {len(folds)} folds.")
    named_sources = [(TableCell("", marks=marks), parse_sources(metrics["sources"]))]
    for note in iter_unchecked_notes(named_sources):
        print_text(note)
    print_source_table(named_sources, metrics["background_class"])
    if metrics["collapse"]:
        print_text("\n  ".join(["\nWarning: the map has collapsed, so these scores mislead.", *metrics["collapse"]]))
