"""The tables, notes and DataFrame columns that show how each method's hyperparameters were selected."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

from rslossbench._utils.text import format_count
from rslossbench.analysis.config_diff import flatten_config, format_settings, get_distinguishing_keys
from rslossbench.analysis.partitions import format_by_partition, format_partitions, get_partition_unit, group_partitions
from rslossbench.reporting.tables import METRIC_TITLES, Table, TableCell, get_score_format, make_numeric_cell
from rslossbench.split_spec import strip_fold
from rslossbench.storage.schema import RunResult
from rslossbench.storage.tuning import Tuning

if TYPE_CHECKING:
    from rslossbench.analysis.comparison import RunEstimate
    from rslossbench.analysis.leaderboard import Leaderboard

type NamedTunings = Sequence[tuple[str, Tuning | None]]
"""The name of each method of one table, and its search if it had one."""

_MAX_LISTED_METHODS = 6
_COUNT_FIELDS = ("budget", "completed", "pruned", "failed")


def get_leaderboard_tunings(leaderboard: "Leaderboard") -> NamedTunings:
    """Return one entry for each method of `leaderboard`. The candidates of a sweep are one method."""
    rows = {row.seed_group.sweep_key: row for row in reversed(leaderboard.rows)}
    name_counts = Counter(row.name for row in rows.values())
    return [
        (row.name if name_counts[row.name] == 1 else f"{row.name} (rank {row.rank or 'none'})", row.tuning)
        for row in leaderboard.rows
        if rows[row.seed_group.sweep_key] is row
    ]


def get_result_tunings(results: Iterable[RunResult]) -> NamedTunings:
    """Return one entry for each method among the scored results of a grid on one dataset."""
    scored_results = [result for result in results if result.val_metrics]
    settings = [
        flatten_config(result.config | {"split": strip_fold(result.config["split"])}) for result in scored_results
    ]
    swept_keys = {key for result in scored_results if result.tuning for key in result.tuning.ranges}
    keys = [key for key in get_distinguishing_keys(settings) if key not in ("seed", "model", "loss", *swept_keys)]
    tunings = {}
    for result, values in zip(scored_results, settings, strict=True):
        distinguishing = format_settings({key: values[key] for key in keys if "." not in key and values[key]})
        name = " ".join(filter(None, [values["model"], values["loss"], distinguishing and f"({distinguishing})"]))
        tunings[name] = result.tuning
    return list(tunings.items())


def _list_searches(tunings: NamedTunings) -> list[tuple[str, Tuning]]:
    return [(name, tuning) for name, tuning in tunings if tuning]


def build_search_table(tunings: NamedTunings) -> Table:
    """Build the table of each method's budget, trial counts, ranges and chosen values, with a row for each option."""
    return build_block_search_table({"": tunings})


def build_block_search_table(tunings_by_block: Mapping[str, NamedTunings]) -> Table:
    """Like `build_search_table`, with a column of chosen values for each block. Trial counts are sums over blocks."""
    searches_by_method: dict[tuple[str, int, str], dict[str, Tuning]] = defaultdict(dict)
    for block, tunings in tunings_by_block.items():
        for name, tuning in _list_searches(tunings):
            searches_by_method[name, tuning.budget, repr(tuning.ranges)][block] = tuning
    blocks = [block for block, tunings in tunings_by_block.items() if _list_searches(tunings)]
    rows = []
    for (name, budget, _), searches in searches_by_method.items():
        counts = [budget, *(sum(getattr(item, field) for item in searches.values()) for field in _COUNT_FIELDS[1:])]
        for index, (key, search_range) in enumerate(next(iter(searches.values())).ranges.items()):
            chosen = (_format_chosen_values(searches[block], key) if block in searches else "" for block in blocks)
            count_cells = (make_numeric_cell(None if index else count, "d") for count in counts)
            rows.append([*map(TableCell, [name, key, str(search_range), *chosen]), *count_cells])
    chosen_headers = [f"Chosen on\n{block}" if len(tunings_by_block) > 1 else "Chosen" for block in blocks]
    notes = ["The budget is for each chosen value, and the other counts are sums."] if len(blocks) > 1 else []
    return Table(["Method", "Option", "Range", *chosen_headers, *map(str.capitalize, _COUNT_FIELDS)], rows, notes)


def _format_chosen_values(tuning: Tuning, key: str) -> str:
    """Return text such as "0.1 (upper edge)", or "fold 1: 0.1 (upper edge); folds 2, 3: 0.03"."""
    texts = {
        partition: str(search.chosen.get(key, "-")) + (f" ({search.edges[key]} edge)" if key in search.edges else "")
        for partition, search in tuning.searches.items()
    }
    groups = group_partitions(texts)
    return "; ".join(text if len(groups) == 1 else f"{partitions}: {text}" for text, partitions in groups.items())


def build_trial_table(leaderboard: "Leaderboard") -> Table:
    """Build the table of all of Optuna's trials for the rows of `leaderboard`."""
    rows, score_format = [], get_score_format(leaderboard)
    searches = [
        (f"{name}, {partition}" if partition else name, search)
        for name, tuning in _list_searches(get_leaderboard_tunings(leaderboard))
        for partition, search in tuning.searches.items()
    ]
    for name, tuning in searches:
        for number, trial in enumerate(tuning.trials, start=1):
            outcome = "selected" if trial.settings == tuning.chosen else "collapsed" if trial.collapsed else ""
            cells = [TableCell(name), make_numeric_cell(number, "d"), TableCell(format_settings(trial.settings))]
            score_cell = TableCell(score_format.format(trial.score), trial.score)
            rows.append([*cells, score_cell, TableCell(trial.reason or outcome)])
    metric_titles = sorted({METRIC_TITLES[tuning.metric] for _, tuning in searches if tuning.trials})
    score_header = f"Validation {' or '.join(metric_titles)}{score_format.unit}"
    return Table(["Method", "Trial", "Settings", score_header, "Outcome"], rows)


def iter_tuning_notes(tunings: NamedTunings) -> Iterator[str]:
    """Yield the notes on what limits the fairness of a comparison: its budgets, and winners at an edge."""
    searches = _list_searches(tunings)
    names_by_budget = defaultdict(list)
    for name, tuning in tunings:
        names_by_budget[tuning.budget if tuning else 0].append(name)
    noun = "trial" if any(tuning.all_trials for _, tuning in searches) else "candidate"
    if len(names_by_budget) > 1:
        budgets = (
            f"{format_count(budget, noun) if budget else 'not tuned'} ({_format_names(names)})"
            for budget, names in sorted(names_by_budget.items(), reverse=True)
        )
        yield f"Unequal tuning budgets: {'; '.join(budgets)}."
    elif noun == "trial":
        yield f"Each method was tuned on validation data, with a budget of {format_count(max(names_by_budget), noun)}."
    if partitions := next((tuning.partitions for _, tuning in searches if tuning.partitions), None):
        unit = get_partition_unit(partitions)
        yield f"Selection is nested: each {unit} has its own search and budget, on its own validation pixels alone."
    yield from _iter_edge_notes(searches)
    for name, tuning in searches:
        yield from (f"{name}: {note}" for note in _iter_search_notes(tuning))


def _iter_edge_notes(searches: Sequence[tuple[str, Tuning]]) -> Iterator[str]:
    """Yield one note for all methods whose chosen value is at the same edge of the same range."""
    values_by_edge: dict[tuple[str, str, str], dict[str, str]] = defaultdict(dict)
    for name, tuning in searches:
        items = tuning.searches.items()
        for key, edge in product(tuning.ranges, ("lower", "upper")):
            if values := {part: str(item.chosen[key]) for part, item in items if item.edges.get(key) == edge}:
                value = format_by_partition(values) if tuning.partitions else values[""]
                values_by_edge[key, edge, str(tuning.ranges[key])][name] = value
    for (key, edge, search_range), values in values_by_edge.items():
        value, *other_values = set(values.values())
        yield (
            f"{_format_names(list(values))}: the chosen {key}{'' if other_values else f', {value},'} is at the {edge} "
            f"edge of its range ({search_range}). Try {'smaller' if edge == 'lower' else 'larger'} values."
        )


def _iter_search_notes(tuning: Tuning) -> Iterator[str]:
    searches = tuning.searches
    causes = {
        partition: "all collapsed" if search.completed else "none completed"
        for partition, search in searches.items()
        if search.trials and not search.chosen
    }
    for cause, partitions in group_partitions(causes).items():
        yield f"no trial was selected{f' in {partitions}' if tuning.partitions else ''}, because {cause}."
    if limited_partitions := [partition for partition, search in searches.items() if search.budget < tuning.budget]:
        yield f"{format_partitions(limited_partitions)} had fewer than {tuning.budget} candidates."
    if 0 < (trial_count := max(len(search.trials) for search in searches.values())) < tuning.budget:
        yield f"its {trial_count} trials cover all combinations of its ranges."
    if failed_trials := [trial for trial in tuning.all_trials if trial.status == "failed"]:
        yield f"{format_count(len(failed_trials), 'trial')} failed with an error. The first: {failed_trials[0].reason}"


def _format_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_METHODS
    return ", ".join(names[:_MAX_LISTED_METHODS]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def format_trial_count(estimates: Sequence["RunEstimate"]) -> str:
    """Return the note of `--dry-run` on the runs that are trials, or an empty string if there are none."""
    statuses = [estimate.status for estimate in estimates if estimate.trial]
    if not statuses:
        return ""
    return (
        f"Trial runs: {len(statuses):,}, of which {statuses.count('waiting'):,} are to execute. Their times are for "
        "the middle of each range, without pruning."
    )


def build_tuning_fields(tuning: Tuning | None) -> Mapping[str, Any]:
    """Return the columns of a DataFrame or of leaderboard.csv. A method without a search has none."""
    if tuning is None:
        return {}
    fields = {f"tuning_{field}": getattr(tuning, field) for field in _COUNT_FIELDS}
    for key, search_range in tuning.ranges.items():
        fields[f"range_{key}"] = str(search_range)
        for prefix, field in (("chosen", "chosen"), ("edge", "edges")):
            values = {partition: getattr(search, field).get(key) for partition, search in tuning.searches.items()}
            first, *others = values.values()
            texts = {partition: str(value) for partition, value in values.items() if value is not None}
            fields[f"{prefix}_{key}"] = first if all(first == other for other in others) else format_by_partition(texts)
    return fields
