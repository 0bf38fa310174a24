"""Derives the methods of `bench` without a suite file from the command's options."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from rslossbench._utils.hashing import hash_json
from rslossbench.errors import UserError
from rslossbench.registry.registry import get_registry
from rslossbench.runs.request import GridRequest

_METHOD_AXES = ("model", "encoder", "weights", "loss", "augment", "networks")


def iter_command_methods(request: GridRequest) -> Iterator[tuple[str, dict[str, list[Any]]]]:
    """Yield the name and the axes of each combination of the models, encoders, weights, losses and augmentations.

    Raises:
        UserError: If the command names no method.
    """
    given_axes = [axis for axis in _METHOD_AXES if request.axes[axis] != [None]]
    if not given_axes:
        raise UserError("Name a suite, as in `bench table2`, or the methods to compare, as in `bench --loss ce,dice`.")
    name_axes = [axis for axis in given_axes if len(request.axes[axis]) > 1]
    name_axes = name_axes or [axis for axis in given_axes if axis in ("model", "loss")] or given_axes
    methods: dict[str, dict[str, list[Any]]] = {}
    for combination in itertools.product(*(request.axes[axis] for axis in given_axes)):
        values = dict(zip(given_axes, combination, strict=True))
        is_network = "model" not in values or get_registry().get("model", values["model"]).is_network
        name = " ".join(values[axis] for axis in name_axes) if is_network else values["model"]
        methods.setdefault(name, {axis: [value] for axis, value in values.items()})
    yield from methods.items()


def make_command_suite_name(request: GridRequest, ranges: Mapping[str, Any]) -> str:
    """Return a name that stays the same with other seeds, trials or bounds, so that the report is replaced."""
    axes = {axis: values for axis, values in request.axes.items() if axis != "seed" and values != [None]}
    settings = {key: values for key, values in request.settings.items() if key[0] != "executor"}
    return f"comparison-{hash_json(repr([axes, settings, sorted(ranges)]))[:6]}"
