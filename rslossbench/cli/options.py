"""Generates click options from `rslossbench.config`."""

from collections.abc import Callable
from typing import Any

import click

from rslossbench.config import GRID_AXES, MULTI_VALUE_OPTIONS, OPTIONS

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
dataset_set_option = click.option(
    "--set", metavar="dataset.OPTION=VALUE", multiple=True, help="An option of a named dataset."
)
_TABLE_OPTIONS = {
    "baseline": click.option(
        "--baseline", metavar="NAME", multiple=True, help="The method from which each row's difference is shown."
    ),
    "percent": click.option(
        "--percent/--no-percent", default=None, help="Show scores in percent. Default: only if ranked by OA."
    ),
    "columns": click.option(
        "--columns",
        metavar="NAMES",
        multiple=True,
        help="The columns beside the ranking metric: miou, oa, aa, kappa, mean_precision, mean_recall, mean_f1, "
        "parameters, steps, seconds.",
    ),
    "class_metric": click.option(
        "--class-metric",
        metavar="NAME",
        help="The score of each class: iou, accuracy, precision, recall, f1 or boundary_iou.",
    ),
    "class_layout": click.option(
        "--class-layout",
        metavar="auto|rows|columns|none",
        help="Where the classes are. Default: auto, which is rows for more than 6.",
    ),
    "latex": click.option(
        "--latex", metavar="NAME=LABEL", multiple=True, help="The LaTeX code that replaces a method's name."
    ),
}


def add_options(*names: str) -> Decorator:
    """Return a decorator that adds these options of `run`, each with one value."""
    return _combine([_create_option(name) for name in names])


def add_grid_options(shows_grid_defaults: bool = True) -> Decorator:
    """Return a decorator that adds all options of `run`. The ones that a grid crosses come first.

    Args:
        shows_grid_defaults: Whether the help gives the defaults of the crossed options.
    """
    crossed = (*GRID_AXES, "set")
    return _combine(
        [
            _create_option(name, name in MULTI_VALUE_OPTIONS, shows_grid_defaults or name not in crossed)
            for name in dict.fromkeys([*crossed, *OPTIONS])
        ]
    )


def add_table_options(*names: str) -> Decorator:
    """Return a decorator that adds the options for these fields of `TableOptions`, by default for all."""
    return _combine([_TABLE_OPTIONS[name] for name in names or _TABLE_OPTIONS])


def _create_option(name: str, multiple: bool = False, shows_default: bool = True) -> Decorator:
    # The value stays a string, or None if it is omitted, so that Python callers get the same validation.
    option = OPTIONS[name]
    return click.option(option.flag, metavar=option.metavar, multiple=multiple, help=option.format_help(shows_default))


def _combine(decorators: list[Decorator]) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate
