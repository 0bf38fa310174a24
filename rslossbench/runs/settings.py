"""Parses the values of `--set`, and crosses them."""

import ast
import itertools
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from rslossbench._utils.text import normalize_option_value
from rslossbench.errors import UserError
from rslossbench.registry.registry import PLURAL_BY_COMPONENT_TYPE, TYPE_BY_NAME, get_registry

type Settings = dict[tuple[str, str], list[Any]]
"""The values to cross, by component type and option name."""

AUXILIARY_TYPES = ("metric", "listener", "executor")
"""The component types that do not affect what a run learns. They are neither crossed nor part of its id."""


def parse_settings(assignments: Mapping[str, Any] | Iterable[str] | str) -> Settings:
    """Parse strings such as "loss.weight=0.5,1", or a mapping such as `{"loss.weight": [0.5, 1]}`.

    Raises:
        UserError: If an assignment is malformed, or gives several values to an option that is not crossed.
    """
    if isinstance(assignments, Mapping):
        pairs = [(key, _list_grid_values(value)) for key, value in assignments.items()]
    else:
        parts = [text.partition("=") for text in ([assignments] if isinstance(assignments, str) else assignments)]
        pairs = [(key, list(map(_parse_literal, _split_outside_brackets(text)))) for key, _, text in parts]
    settings: Settings = {}
    for key, values in pairs:
        type_name, _, option = key.strip().partition(".")
        if (component_type := TYPE_BY_NAME.get(type_name.lower())) is None or not option or not values:
            raise UserError(
                "--set takes KIND.OPTION=VALUES, such as loss.weight=0.5,1, where KIND is "
                f"{', '.join(PLURAL_BY_COMPONENT_TYPE)}. {key!r} is not of that form."
            )
        term, dot, name = option.rpartition(".")  # a term of a loss expression keeps its hyphens
        settings.setdefault((component_type, term + dot + name.replace("-", "_")), []).extend(
            normalize_option_value(values)
        )
    for (component_type, option), values in settings.items():
        if component_type in AUXILIARY_TYPES and len(values) > 1:
            raise UserError(f"--set {component_type}.{option} takes one value. Write a list as '[a,b]'.")
    return settings


def expand_settings(
    settings: Settings, component_type: str, name: str, inherited_options: Mapping[str, Any] | None = None
) -> list[dict[str, Any]]:
    """Return each combination of the `--set` values that a component accepts, without those equal to its defaults."""
    component = get_registry().get(component_type, name)
    # An option of one term of a loss expression comes last, so that it overrides the same option of all terms.
    axes = [
        [dict.fromkeys(option_names, value) for value in values]
        for (setting_type, key), values in sorted(settings.items(), key=lambda item: "." in item[0][1])
        if setting_type == component_type and (option_names := component.resolve_option_names(key))
    ]
    merged = ({key: value for part in parts for key, value in part.items()} for parts in itertools.product(*axes))
    return [component.serialize_options({**(inherited_options or {}), **options}) for options in merged]


def _list_grid_values(value: Any) -> list[Any]:
    """A list, range or array is crossed. A tuple is one value."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | range) else [value]


def _split_outside_brackets(text: str) -> list[str]:
    parts, depth = [""], 0
    for character in text:
        depth += (character in "[({") - (character in "])}")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    if depth:
        raise UserError(f"--set has an unmatched bracket in {text!r}. Write a list as '[1,2,3]', in quotes.")
    return [part.strip() for part in parts if part.strip()]


def _parse_literal(text: str) -> Any:
    """Parse a number, list, boolean or None in Python or JSON syntax. Anything else is a string."""
    if text.lower() in ("true", "false", "none", "null"):
        return {"true": True, "false": False}.get(text.lower())
    for parse in (ast.literal_eval, json.loads):
        with suppress(ValueError, SyntaxError):
            return parse(text)
    if text[0] + text[-1] == "[]":  # a list of strings whose quotes the shell has removed
        return list(map(_parse_literal, _split_outside_brackets(text[1:-1])))
    return text
