"""The caption and the notes of a paper table. They state the protocol, so that the table can be read alone."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rslossbench._utils.text import format_count
from rslossbench.analysis.config_diff import format_dataset_name, format_seeds
from rslossbench.analysis.leaderboard import Leaderboard, LeaderboardRow
from rslossbench.analysis.score_format import IMAGE_INTERVAL_NOTE
from rslossbench.reporting.row_columns import has_mixed_hardware, iter_baseline_notes
from rslossbench.reporting.score_columns import format_interval_units, get_class_metric, iter_boundary_notes
from rslossbench.reporting.source_tables import iter_unchecked_notes
from rslossbench.reporting.tables import METRIC_TITLES, Table, TableCell, format_miou_note, get_score_format
from rslossbench.reporting.tuning_tables import get_leaderboard_tunings, iter_tuning_notes
from rslossbench.split_spec import strip_fold
from rslossbench.storage.published import PublishedTable
from rslossbench.storage.table_options import CLASS_METRIC_TITLES

_ADVICE = re.compile(r" Try \w+ values\.$")
"""It is for the author of a paper, not for its readers."""
_MAX_LISTED_SEEDS = 10
_MIN_REPORTED_FRACTION = 0.005

type Blocks = Mapping[Leaderboard, Sequence[LeaderboardRow]]
"""The rows that a table shows of each leaderboard."""


def get_dataset_name(leaderboard: Leaderboard) -> str:
    """Return the dataset's name without a directory or extension, followed by the options that the user set."""
    metadata = leaderboard.metadata
    name = Path(metadata.config.dataset).name.removesuffix(".toml")
    options = metadata.dataset_title_options
    return ", ".join([name, *(f"{key}={Path(str(value)).name}" for key, value in options.items())])


def format_caption(blocks: Blocks, title: str | None, table: Table) -> str:
    """Return the caption of `table`, whose measured rows are those of `blocks`."""
    first, rows = next(iter(blocks)), [row for block_rows in blocks.values() for row in block_rows]
    sentences = [f"{title.rstrip('.')}."] if title else []
    sentences += [_format_data(blocks), _format_statistics(first, rows)]
    if any(cell.is_best for row in table.rows for cell in row):
        has_collapse = any(row.collapse for row in rows)
        scope = (" in each block" if len(blocks) > 1 else "") + (", excluding collapsed methods" * has_collapse)
        sentences.append(f"Bold: the best value{scope}.")
    if differences := [row.difference_from_baseline for row in rows if row.difference_from_baseline]:
        text = f"Δ {METRIC_TITLES[first.metric]}: the paired difference from the baseline"
        if any(difference.low is not None for difference in differences):
            units = format_interval_units(bool(rows[0].folds), max(row.image_count for row in rows))
            text += f", with its 95% confidence interval (CI) over {units}"
        sentences.append(f"{text}.")
        if any(difference.image_interval for difference in differences):
            sentences.append(IMAGE_INTERVAL_NOTE)
    return " ".join(sentences)


def _format_data(blocks: Blocks) -> str:
    first = next(iter(blocks))
    configs = [leaderboard.metadata.config for leaderboard in blocks]
    parts = [format_dataset_name(get_dataset_name(first), first.metadata.synthetic)]
    modalities = {"+".join(config.modalities) for config in configs}
    if len(modalities) == 1 and modalities != {"image"}:  # the name of a dataset file's only modality
        parts.append(f"{modalities.pop()} input")
    if len({config.labels for config in configs}) == 1 and configs[0].labels != "full":
        parts.append(f"{configs[0].labels} labels")
    parts.append(f"{strip_fold(configs[0].split)} split")
    if not first.rows[0].folds:
        parts.append(format_count(max(row.image_count for rows in blocks.values() for row in rows), "image"))
    subject = "Test results" if first.split == "test" else "Validation only (not test results)"
    return f"{subject} on {', '.join(parts)}."


def _format_statistics(first: Leaderboard, rows: Sequence[LeaderboardRow]) -> str:
    options = first.table_options
    subject = "Scores"
    if options.class_layout != "none":
        subject = f"Per-class {CLASS_METRIC_TITLES[get_class_metric(first.metric, options)]} and overall scores"
    unit = " in percent" if get_score_format(first).is_percent else ""
    seeds, folds = {seed for row in rows for seed in row.seeds}, {fold for row in rows for fold in row.folds}
    if max(len(row.runs) for row in rows) == 1:
        fold_text = f", fold {' or '.join(map(str, sorted(folds)))}" if folds else ""
        return f"{subject}{unit}, from a single run of each method ({format_seeds(sorted(seeds))}{fold_text})."
    sample = format_count(len(seeds), "seed")
    if len(seeds) <= _MAX_LISTED_SEEDS:
        sample += f" ({', '.join(map(str, sorted(seeds)))})"
    if folds:
        sample = f"{format_count(len(folds), 'fold')} and {sample}"
    is_complete = all(len(row.runs) == len(seeds) * max(len(folds), 1) for row in rows)
    return f"{subject}{unit}: mean ± standard deviation over {'' if is_complete else 'up to '}{sample}."


def iter_paper_notes(
    blocks: Blocks, headings: Mapping[Leaderboard, str], published: PublishedTable | None
) -> Iterator[str]:
    """Yield what a reader needs to interpret the rows of `blocks`, and the source of the published rows."""
    first, rows = next(iter(blocks)), [row for block_rows in blocks.values() for row in block_rows]
    options = first.table_options
    if first.metric == "miou" or "miou" in (options.columns or ()):
        yield format_miou_note(first.metadata.background_class)
    if published:
        yield " ".join([f"Published rows: {published.source.rstrip('.')}.", *published.notes])
    yield from iter_boundary_notes(rows, get_class_metric(first.metric, options))
    for leaderboard, block_rows in blocks.items():
        prefix = f"({headings[leaderboard]}) " if len(blocks) > 1 else ""
        notes = [*iter_baseline_notes(block_rows), *iter_tuning_notes(get_leaderboard_tunings(leaderboard))]
        yield from (prefix + _ADVICE.sub("", note) for note in notes)
    scored_sources = [source for row in rows for source in row.sources if source.split == first.split]
    yield from iter_unchecked_notes([(TableCell(""), scored_sources)])
    if omitted_classes := dict.fromkeys(name for row in rows for run in row.runs for name in run.metadata.left_out):
        yield f"Omitted from the runs in which they lack training or test pixels: {', '.join(omitted_classes)}."
    nearest_row = max(rows, key=lambda row: row.within_reach or 0)
    if (fraction := nearest_row.within_reach or 0) >= _MIN_REPORTED_FRACTION:
        yield (
            f"Up to {fraction:.0%} of the scored pixels have a training pixel in their receptive field"
            + (f" ({nearest_row.name})." if sum(row.within_reach == fraction for row in rows) == 1 else ".")
        )
    if any(run.metadata.trainings for row in rows for run in row.runs):
        count = "Each" if all(run.metadata.trainings for row in rows for run in row.runs) else "Where enabled, a"
        yield f"{count} run is scored at its best checkpoint on validation data, which may precede its last step."
    if "seconds" in (options.columns or ()):
        suffix = ", on different hardware or thread counts" * has_mixed_hardware(rows)
        yield f"Seconds: the time to fit one run{suffix}."
