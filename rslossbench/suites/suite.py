"""Combines a suite file, a profile and the command's options into a validated suite."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rslossbench._utils.filesystem import expand_user
from rslossbench._utils.text import find_stored_path, fold_name, normalize_text
from rslossbench._utils.toml import read_toml
from rslossbench.data.spec import Split
from rslossbench.errors import UserError, make_unknown_name_error, prefix_errors
from rslossbench.runs.request import GridRequest
from rslossbench.storage.table_options import TableOptions
from rslossbench.suites.command_methods import make_command_suite_name
from rslossbench.suites.methods import (
    SuiteMethod,
    build_command_methods,
    build_file_methods,
    get_explicit_axes,
    validate_command_ranges,
)
from rslossbench.suites.schema import ProfileConfig, SuiteConfig
from rslossbench.suites.tuning_options import DEFAULT_TRIALS, TuningOptions

_BUILT_IN_DIRECTORY = Path(__file__).parent / "builtin"
_DEFAULT_PROFILE = "default"
_RANKING_METRICS = ("miou", "oa")


@dataclass(frozen=True)
class Suite:
    """A validated suite.

    Attributes:
        name: The stem of its filename.
        title: The heading of its tables and report.
        config: The file's content, with the profile applied.
        methods: The methods that `--method` selects.
        all_methods: The methods in the file.
        command_request: The command's options alone.
        command_tuning: The command's tuning options alone.
    """

    name: str
    title: str
    config: ProfileConfig
    methods: Sequence[SuiteMethod]
    all_methods: Sequence[SuiteMethod]
    command_request: GridRequest
    command_tuning: TuningOptions

    @classmethod
    def open(
        cls,
        name: Path | str | None,
        profile: str | None = None,
        method: str | Iterable[str] | None = None,
        rank_by: str | None = None,
        **options: Any,
    ) -> Self:
        """Read and validate a suite.

        Args:
            name: The name of a built-in suite, or the path of a .toml file. If None, `options` give the methods.
            profile: The profile to apply.
            method: The names of the methods to run. The default is all.
            rank_by: "miou" or "oa", in place of the suite's ranking metric.
            **options: Options of `run`, and fields of `TableOptions` and `TuningOptions`. They override the suite's
                top-level keys.

        Returns:
            The suite.

        Raises:
            UserError: If the file or an argument is invalid, or an option would have no effect.
        """
        table_options, tuning = TableOptions.pop_from(options), TuningOptions.extract_from(options)
        command = GridRequest.parse(**options)
        validate_command_ranges(command, tuning)
        if name is None:
            stem = make_command_suite_name(command, tuning.tune)
            all_methods = build_command_methods(command, tuning)
            config = _apply_profile(SuiteConfig(baseline=[all_methods[0].name]), profile)
            config = config.model_copy(update=dict(config.override(table_options)))
            _validate_method_references(config, all_methods)
        else:
            path = _find_suite_file(str(name))
            stem = normalize_text(path.stem)
            with prefix_errors(str(name)):
                config = _apply_profile(read_toml(path, SuiteConfig), profile)
                all_methods = build_file_methods(config, command, tuning, path.parent)
                config = _apply_table_options(config, all_methods, table_options)
                _validate_method_references(config, all_methods)
        if rank_by is not None:
            if rank_by.lower() not in _RANKING_METRICS:
                raise make_unknown_name_error("--rank-by", rank_by, _RANKING_METRICS)
            config = config.model_copy(update={"rank_by": rank_by.lower()})
        methods = _select_methods(all_methods, method)
        for axis in get_explicit_axes(command):
            if axis != "steps" and all(axis in selected.axis_names for selected in methods):
                raise UserError(f"Every selected method sets {axis}, so the option would have no effect. Omit it.")
        return cls(stem, config.title or stem, config, methods, all_methods, command, tuning)

    @property
    def is_tuned(self) -> bool:
        """Whether hyperparameters are selected by Optuna, rather than by running every candidate of a sweep."""
        trials = self.config.trials if self.command_tuning.trials is None else self.command_tuning.trials
        return bool(trials or any(method.ranges for method in self.all_methods))

    @property
    def trials(self) -> int:
        """The trial budget of each tuned row."""
        return self.command_tuning.trials or self.config.trials or DEFAULT_TRIALS

    @property
    def prunes(self) -> bool:
        """Whether unpromising trials are stopped early."""
        return next(value for value in (self.command_tuning.prune, self.config.prune, True) if value is not None)

    @property
    def table_options(self) -> TableOptions:
        """What the tables show. `latex` has the label of each method that has one, by the method's name."""
        return TableOptions().override(self.config)

    @property
    def split(self) -> Split:
        """The split on which the methods are compared."""
        return self.command_request.splits[-1]


def _find_suite_file(name: str) -> Path:
    if name.lower().endswith(".toml"):
        return find_stored_path(expand_user(name))
    paths = {path.stem: path for path in _BUILT_IN_DIRECTORY.glob("*.toml")}
    if name.lower() not in paths:
        raise make_unknown_name_error("suite", name, paths, "A suite file's name ends in .toml.")
    return paths[name.lower()]


def _apply_profile(config: SuiteConfig, name: str | None) -> ProfileConfig:
    profiles = {_DEFAULT_PROFILE: ProfileConfig()} | {fold_name(key): value for key, value in config.profile.items()}
    profile = profiles.get(fold_name(name or _DEFAULT_PROFILE))
    if profile is None:
        raise make_unknown_name_error("profile", str(name), profiles)
    values = {key: getattr(profile, key) for key in profile.model_fields_set}
    if values.get("tune") == {}:  # the inherited budget was for the ranges that the profile removes
        values.setdefault("trials", None)
    return config.model_copy(update=values)


def _apply_table_options(config: ProfileConfig, methods: Sequence[SuiteMethod], options: TableOptions) -> ProfileConfig:
    """Merge the methods' LaTeX labels and the command's table options into the top-level keys."""
    labels = {method.name: entry.latex for method, entry in zip(methods, config.method, strict=True) if entry.latex}
    return config.model_copy(update=dict(config.override(TableOptions(latex=labels)).override(options)))


def _validate_method_references(config: ProfileConfig, methods: Sequence[SuiteMethod]) -> None:
    names = [*config.baseline, *config.latex, *(row.method for claim in config.claim for row in claim.order)]
    if config.published:
        names += [row.method for row in config.published.rows if not row.source]
    _validate_method_names(names, methods)


def _validate_method_names(names: Iterable[str], methods: Sequence[SuiteMethod]) -> None:
    valid_names = {fold_name(method.name): method.name for method in methods}
    for name in names:
        if fold_name(name) not in valid_names:
            raise make_unknown_name_error("method", name, valid_names.values())


def _select_methods(methods: Sequence[SuiteMethod], selection: str | Iterable[str] | None) -> Sequence[SuiteMethod]:
    names = []
    for text in [selection] if isinstance(selection, str) else selection or ():
        is_name = any(fold_name(method.name) == fold_name(text) for method in methods)  # a name may contain commas
        names += [text] if is_name else [name.strip() for name in text.split(",")]
    _validate_method_names(names, methods)
    return [method for method in methods if not names or fold_name(method.name) in map(fold_name, names)]
