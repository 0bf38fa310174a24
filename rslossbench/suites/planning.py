"""Expands a suite into runs, grouped by table row and sweep candidate."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from rslossbench._utils.hashing import hash_json
from rslossbench._utils.text import fold_name
from rslossbench.analysis.config_diff import is_component_option
from rslossbench.analysis.partitions import get_partition
from rslossbench.data.loading import ProgressCallback
from rslossbench.data.spec import Dataset
from rslossbench.errors import UserError, prefix_errors
from rslossbench.runs.data_views import DataView
from rslossbench.runs.planner import PlannedRun, Planner, count_runs, validate_run_count, validate_settings_are_used
from rslossbench.runs.settings import parse_settings
from rslossbench.runs.training_options import validate_options_are_used
from rslossbench.storage.tuning import Tuning
from rslossbench.suites.methods import SuiteMethod
from rslossbench.suites.ranges import get_setting_key
from rslossbench.suites.search_space import SearchSpace
from rslossbench.suites.suite import Suite


@dataclass(frozen=True, eq=False)
class PlannedRow:
    """One method on one view of the data.

    Attributes:
        method: The method's name.
        candidates: For each combination of the swept settings, one run for each seed and fold.
        space: The ranges that have yet to be tuned. They replace the sweep.
        tuning: The outcome of tuning, if the only candidate consists of its winners.
    """

    method: str
    candidates: Sequence[Sequence[PlannedRun]]
    space: SearchSpace | None = None
    tuning: Tuning | None = None

    @property
    def data(self) -> DataView:
        """The view of the first seed and fold."""
        return self.candidates[0][0].data

    @property
    def labels(self) -> str:
        """The value of `--labels`, or "partial" if that is "full" and the dataset itself is partially labelled."""
        is_partial = self.data.labels == "full" and not self.data.loaded.dataset.is_fully_labelled
        return "partial" if is_partial else self.data.labels

    @property
    def is_sweep(self) -> bool:
        """Whether a candidate has to be selected."""
        return len(self.candidates) > 1

    @cached_property
    def partition_rows(self) -> "dict[str, PlannedRow]":
        """The part of the row in each partition."""
        candidates: dict[str, dict[int, list[PlannedRun]]] = defaultdict(lambda: defaultdict(list))
        for index, runs in enumerate(self.candidates):
            for run in runs:
                candidates[get_partition(run.config)][index].append(run)
        return {
            partition: PlannedRow(
                self.method, [*runs.values()], self.space and replace(self.space, partition=partition)
            )
            for partition, runs in candidates.items()
        }

    @cached_property
    def initial_runs(self) -> list[PlannedRun]:
        """The runs to execute before selection. Those of a sweep score only the validation split."""
        runs = [run for candidate in self.candidates for run in candidate]
        if self.is_sweep:
            return [run.copy_with_splits(("val",)) for run in runs]
        return runs


def plan_rows(suite: Suite, on_progress: ProgressCallback) -> list[PlannedRow]:
    """Load the suite's data and plan its runs.

    Args:
        suite: The suite.
        on_progress: Receives the progress of loading.

    Returns:
        The rows, in the order of the suite's methods.

    Raises:
        UserError: If the methods cannot be compared, or a setting would have no effect.
    """
    validate_run_count(sum(count_runs(method.request) for method in suite.all_methods))
    planner = Planner(on_progress, [method.request for method in suite.all_methods])
    rows: dict[tuple[str, str], PlannedRow] = {}
    for method in suite.methods:
        for row in _iter_method_rows(method, planner, suite.is_tuned):
            existing_row = rows.setdefault((fold_name(method.name), row.data.block_key), row)
            if _describe_row(existing_row) != _describe_row(row):
                raise UserError(f"Two different methods are named {method.name!r}. Give each a unique name.")
            _validate_splits(row, suite)
    if suite.config.requires_heterogeneous_labels:
        _validate_heterogeneous_labels(rows.values(), suite)
    # A setting in the file may be meant for a method that `--method` excludes.
    _validate_shared_settings(list(suite.command_request.settings), suite.methods, planner)
    _validate_shared_settings(list(parse_settings(suite.config.set)), suite.all_methods, planner)
    _validate_tuning(list(rows.values()), suite)
    for names, methods in (
        (suite.command_request.explicit_options, suite.methods),
        (suite.config.axes, suite.all_methods),
    ):
        validate_options_are_used(names, (run.config for item in methods for run in planner.plan_runs(item.request)))
    return list(rows.values())


def _describe_row(row: PlannedRow) -> list[object]:
    return [row.space and row.space.ranges, *(run.config for run in row.initial_runs)]


def _iter_method_rows(method: SuiteMethod, planner: Planner, is_tuned: bool) -> list[PlannedRow]:
    runs = planner.plan_runs(method.request)
    validate_settings_are_used(method.setting_keys, runs)
    validate_options_are_used(method.axis_names, (run.config for run in runs))
    if "loss" in method.axis_names and not any(run.config.loss for run in runs):
        raise UserError(f"The method {method.name!r} sets loss, but {runs[0].config.model} is not a network.")
    if len(method.request.axes["holdout"]) > 1:
        raise UserError(
            f"The method {method.name!r} has several values of holdout, whose validation scores are not comparable. "
            "Give each method one holdout."
        )
    candidates_by_data: dict[str, dict[str, list[PlannedRun]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        candidates_by_data[run.data.block_key][hash_json(run.config.model_dump(exclude={"seed", "split"}))].append(run)
    rows = [PlannedRow(method.name, list(candidates.values())) for candidates in candidates_by_data.values()]
    with prefix_errors(f"The method {method.name!r}"):
        for index, row in enumerate(rows):
            if is_tuned and not all(run.data.skip_reason for run in row.candidates[0]):
                space = SearchSpace.create(method.ranges, method.request, row.data.block_key, planner)
                rows[index] = replace(row, space=space if space.ranges else None)
        _validate_ranges_are_used(method.range_keys, rows)
    return rows


def _validate_tuning(rows: Sequence[PlannedRow], suite: Suite) -> None:
    """Require that the tuning options have an effect. The file's may be meant for a method that is not selected."""
    command, config = suite.command_tuning, suite.config
    has_all_methods = len(suite.methods) == len(suite.all_methods)
    inherited_keys = {key for method in suite.methods for key in method.ranges if key not in method.range_keys}
    for key in command.tune.keys() - inherited_keys:
        raise UserError(f"Every selected method sets {key}, so its range would have no effect. Omit it.")
    _validate_ranges_are_used([*command.tune, *(inherited_keys if has_all_methods else ())], rows)
    has_file_ranges = config.tune or any(method.tune for method in config.method)
    has_unused_budget = suite.is_tuned and config.trials and has_all_methods and not has_file_ranges
    tuned_rows = [row for row in rows if row.space]
    if (command.trials or command.prune is not None or has_unused_budget) and not tuned_rows:
        raise UserError(
            "There is nothing to tune. Give a range, as in --tune lr=1e-4:1e-2:log, or omit trials and prune."
        )
    validate_run_count(suite.trials * sum(len(row.partition_rows) for row in tuned_rows))


def _validate_ranges_are_used(keys: Iterable[str], rows: Sequence[PlannedRow]) -> None:
    runs = [run for row in rows if not row.data.skip_reason for run in row.initial_runs]
    for key in keys if runs else ():
        if not any(row.space and key in row.space.ranges for row in rows):
            validate_settings_are_used([get_setting_key(key)] if is_component_option(key) else [], runs)
            models = " or ".join(dict.fromkeys(run.config.model for run in runs))
            raise UserError(f"{key} has no effect on the runs of {models}, so it cannot be tuned. Omit its range.")


def _validate_shared_settings(
    setting_keys: Sequence[tuple[str, str]], methods: Sequence[SuiteMethod], planner: Planner
) -> None:
    """Require that each setting applies to a method that does not override it."""
    if not setting_keys:
        return
    method_runs = [(method, run) for method in methods for run in planner.plan_runs(method.request)]
    validate_settings_are_used(setting_keys, [run for _, run in method_runs])
    for component_type, name in setting_keys:
        runs = [run for method, run in method_runs if (component_type, name) not in method.setting_keys]
        components = (component for run in runs for component in run.get_components(component_type))
        if not any(component.resolve_option_names(name) for component in components):
            raise UserError(
                f"Every method that accepts {component_type}.{name} overrides it, so it would have no effect. Omit it."
            )


def _validate_heterogeneous_labels(rows: Iterable[PlannedRow], suite: Suite) -> None:
    """Require a row with heterogeneous labels in each table. Other rows may have full labels, as a reference."""
    views = [row.data for row in rows if not row.data.skip_reason]
    valid_tables = {view.table_key for view in views if _has_heterogeneous_labels(view.loaded.dataset)}
    for view in views:
        if view.table_key not in valid_tables:
            dataset = view.loaded.dataset
            hint = "Pass --dataset with a file whose sources label different classes"
            if dataset.is_fully_labelled and dataset.background is not None and len(dataset.foreground_classes) > 1:
                hint += ", or simulate such sources with --labels disjoint"
            raise UserError(
                f"The suite {suite.name} requires training sources that label different classes, "
                f"but every training source of {view.name} labels the same classes. {hint}."
            )


def _has_heterogeneous_labels(dataset: Dataset) -> bool:
    return len({dataset.get_label_table(source).annotated.tobytes() for source in dataset.get_sources("train")}) > 1


def _validate_splits(row: PlannedRow, suite: Suite) -> None:
    if row.data.skip_reason:
        return
    dataset = row.data.loaded.dataset
    if not dataset.get_sources(suite.split):
        hint = " On a single scene, --holdout regions creates one."
        if suite.split == "test":
            hint = " Omit the split of a source to divide it automatically"
            hint += ", or pass --score val." if dataset.get_sources("val") else "."
        raise UserError(f"{row.data.name} has no {suite.split} split to compare the methods on.{hint}")
    if row.space and not dataset.get_sources("val"):
        raise UserError(
            f"The method {row.method!r} is tuned, but {row.data.name} has no validation split to tune on. "
            "Add one (on a single scene, with --holdout regions), or skip tuning with --trials 0."
        )
    if row.is_sweep and not dataset.get_sources("val"):
        raise UserError(
            f"The method {row.method!r} is a sweep, but {row.data.name} has no validation split to select on. "
            "Add one (on a single scene, set holdout), or make each value a separate method."
        )
