"""Merges a method's options with those of its suite and of the command into one grid request and its ranges."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rslossbench._utils.filesystem import expand_user
from rslossbench._utils.text import find_stored_path
from rslossbench.analysis.config_diff import is_component_option
from rslossbench.config import PRESETS, is_weights_path
from rslossbench.data.resolve import is_dataset_file
from rslossbench.errors import UserError, prefix_errors
from rslossbench.runs.request import GridRequest
from rslossbench.runs.settings import parse_settings
from rslossbench.suites.command_methods import iter_command_methods
from rslossbench.suites.ranges import Ranges
from rslossbench.suites.schema import MethodConfig, ProfileConfig
from rslossbench.suites.tuning_options import TuningOptions

_DEFAULT_SEEDS = [0, 1, 2]
_NAME_AXES = ("preset", "model", "encoder", "loss")
"""A method without a name is named after the values that it sets for these axes."""


@dataclass(frozen=True)
class SuiteMethod:
    """One `[[method]]` of a suite.

    Attributes:
        name: The name of its rows.
        request: Its grid, including the options that it inherits from the suite and the command.
        setting_keys: The (component type, option name) pairs that the method itself sets.
        axis_names: The grid axes that the method itself sets.
        ranges: The options to tune, including those that it inherits. They need not apply to its runs.
        range_keys: The keys of the ranges that the method itself gives.
    """

    name: str
    request: GridRequest
    setting_keys: Sequence[tuple[str, str]]
    axis_names: Collection[str]
    ranges: Ranges
    range_keys: Collection[str]


def get_explicit_axes(request: GridRequest) -> dict[str, list[Any]]:
    """Return the axes that the user gave."""
    return {axis: values for axis, values in request.axes.items() if values != [None]}


def build_file_methods(
    config: ProfileConfig, command: GridRequest, tuning: TuningOptions, directory: Path
) -> list[SuiteMethod]:
    """Return the methods of a suite file in `directory`, or raise `UserError`."""
    if not config.method:
        raise UserError('The suite has no methods. Add a [[method]] with, for example, loss = "ca".')
    methods = []
    for index, method_config in enumerate(config.method, start=1):
        with prefix_errors(f"method {index}"):
            methods.append(_build_suite_method(method_config, config, command, tuning, directory))
    return methods


def build_command_methods(command: GridRequest, tuning: TuningOptions) -> list[SuiteMethod]:
    """Return the methods of a command without a suite, or raise `UserError`."""
    methods = []
    for name, axes in iter_command_methods(command):
        request = replace(command, axes={**command.axes, **axes})
        methods.append(_build_suite_method(MethodConfig(name=name), ProfileConfig(), request, tuning, Path()))
    return methods


def validate_command_ranges(command: GridRequest, tuning: TuningOptions) -> None:
    """Raise `UserError` if the command gives both a value and a range for an option."""
    _validate_not_fixed(tuning.tune, _get_fixed_keys(get_explicit_axes(command), command.settings))


def _get_fixed_keys(axes: Iterable[str], setting_keys: Iterable[tuple[str, str]]) -> set[str]:
    return {*axes, *map(".".join, setting_keys)}


def _validate_not_fixed(ranges: Ranges, fixed_keys: Collection[str]) -> None:
    for key in filter(fixed_keys.__contains__, ranges):
        raise UserError(f"{key} has both a value and a range to tune. Omit one of them.")


def _merge_ranges(method: MethodConfig, suite: ProfileConfig, command: GridRequest, tuning: TuningOptions) -> Ranges:
    """A method's value overrides the shared ranges, and the command's value overrides all ranges."""
    command_keys = _get_fixed_keys(get_explicit_axes(command), command.settings)
    method_keys = _get_fixed_keys(method.axes, parse_settings(method.set))
    _validate_not_fixed(method.tune, method_keys)
    is_disabled = (suite.trials if tuning.trials is None else tuning.trials) == 0
    shared_ranges = tuning.tune if is_disabled else suite.tune | tuning.tune
    ranges = {key: value for key, value in shared_ranges.items() if key not in method_keys}
    ranges |= {} if is_disabled else method.tune
    return {key: value for key, value in ranges.items() if key not in command_keys}


def _build_suite_method(
    method: MethodConfig, suite: ProfileConfig, command: GridRequest, tuning: TuningOptions, directory: Path
) -> SuiteMethod:
    """Merge the options. The method's override the command's, which override the suite's top-level keys."""
    command_axes = get_explicit_axes(command)
    overrides = {axis: values for axis, values in command_axes.items() if axis not in method.axes}
    file_axes = _get_file_axes(method, suite, command, directory)
    file_options: dict[str, Any] = {axis: values for axis, values in file_axes.items() if axis not in overrides}
    metrics = [_resolve_code_paths(directory, name) for name in suite.metric]
    file_request = GridRequest.parse(metric=metrics, listener=suite.listener, executor=suite.executor, **file_options)
    if "steps" in method.axes and "steps" in command_axes:
        suite_steps = suite.axes.get("steps", [])
        overrides["steps"] = _scale_steps(file_request.axes["steps"], suite_steps, command_axes["steps"])
    method_settings = parse_settings(method.set)
    ranges = _merge_ranges(method, suite, command, tuning)
    # A tuned option counts as given, since that can change the default model and which other options apply.
    overrides |= {
        key: values.choices or [values.high] for key, values in ranges.items() if not is_component_option(key)
    }
    request = replace(
        command,
        axes={**file_request.axes, **overrides},
        settings=parse_settings(suite.set) | command.settings | method_settings,
        splits=command.splits[-1:],
        auxiliary_names={**file_request.auxiliary_names, **command.auxiliary_names},
    )
    name = method.name or " ".join("/".join(file_request.axes[axis]) for axis in _NAME_AXES if axis in method.axes)
    if not name and "augment" in method.axes:
        name = "/".join(file_request.axes["augment"])
    if not name:
        raise UserError("The method must set name, loss or model.")
    range_keys = [key for key, search_range in method.tune.items() if ranges.get(key) is search_range]
    return SuiteMethod(name, request, list(method_settings), method.axes.keys(), ranges, range_keys)


def _get_file_axes(
    method: MethodConfig, suite: ProfileConfig, command: GridRequest, directory: Path
) -> dict[str, list[Any]]:
    """Return the values that the suite file gives the method, with paths resolved relative to `directory`."""
    # A preset of the method or the command overrides the top-level keys that it sets.
    preset_request = GridRequest.parse(preset=method.axes["preset"]) if "preset" in method.axes else command
    preset_axes = {axis for name in preset_request.axes["preset"] for axis in PRESETS.get(name, ())}
    suite_axes = {axis: values for axis, values in suite.axes.items() if axis not in preset_axes}
    axes: dict[str, list[Any]] = {"seed": _DEFAULT_SEEDS, **suite_axes, **method.axes}
    for axis in {"dataset", "weights"} & axes.keys():
        axes[axis] = [path for value in axes[axis] for path in _resolve_data_paths(directory, axis, str(value))]
    for axis in {"loss", "augment", "model", "dataset"} & axes.keys():
        axes[axis] = [_resolve_code_paths(directory, str(value)) for value in axes[axis]]
    return axes


def _resolve_path(directory: Path, text: str) -> Path:
    return find_stored_path(directory / expand_user(text))


def _resolve_data_paths(directory: Path, axis: str, text: str) -> list[str]:
    """Split a value of `dataset` or `weights` at commas, and resolve the parts that are paths."""
    is_file = _resolve_path(directory, text).is_file()
    values = [text] if is_file else [value.strip() for value in text.split(",")]
    is_path = is_dataset_file if axis == "dataset" else is_weights_path
    return [str(_resolve_path(directory, value)) if is_path(value) else value for value in values]


def _resolve_code_paths(directory: Path, text: str) -> str:
    """Resolve the path of each FILE.py:NAME in `text`."""
    return re.sub(r"[^+*,\s][^+*,]*\.py(?=:)", lambda match: str(_resolve_path(directory, match[0])), text)


def _scale_steps(method_steps: Sequence[int], suite_steps: Sequence[Any], command_steps: list[int]) -> list[int]:
    """Keep the ratio of a method's steps to the suite's under `--steps`. Without the suite's, replace them."""
    if not suite_steps:
        return command_steps
    reference_steps = max(GridRequest.parse(steps=suite_steps).axes["steps"])
    scaled_steps = (round(steps * target / reference_steps) for steps in method_steps for target in command_steps)
    return list(dict.fromkeys(max(1, steps) for steps in scaled_steps))
