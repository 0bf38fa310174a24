"""The options of the result tables, as a command or a suite file gives them and suite.json stores them."""

import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from rslossbench._utils.toml import ByName, Name, NonEmptyString, TomlModel, ensure_list
from rslossbench.errors import UserError, make_unknown_name_error

CLASS_METRIC_TITLES = {
    "iou": "IoU",
    "accuracy": "accuracy",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "boundary_iou": "boundary IoU",
}
"""The scores that have a value for each class, by their field of `SplitScores`."""
SCORE_TITLES = {
    "miou": "mIoU",
    "oa": "OA",
    "aa": "AA",
    "kappa": "kappa",
    "mean_precision": "mean precision",
    "mean_recall": "mean recall",
    "mean_f1": "mF1",
}
"""The scores that have one value, by their field of `SplitScores`."""
COST_COLUMNS = ("parameters", "steps", "seconds")
CLASS_LAYOUTS = ("auto", "rows", "columns", "none")
_MAX_LABEL_LENGTH = 200


def _parse_choice(description: str, choices: Collection[str], hint: str, raw_value: Any) -> str:
    value = str(raw_value).strip().lower().replace("-", "_")
    if value not in choices:
        raise make_unknown_name_error(description, str(raw_value), choices, hint)
    return value


def _parse_columns(raw_value: Any) -> list[str] | None:
    if raw_value is None:
        return None
    names = [name for text in ensure_list(raw_value) for name in str(text).split(",")]
    hint = "A score that --metric adds always has a column."
    return list(dict.fromkeys(_parse_choice("column", [*SCORE_TITLES, *COST_COLUMNS], hint, name) for name in names))


def _validate_latex_label(label: Any) -> Any:
    """Reject a label that would end its table cell, or leave a group open beyond it."""
    if not isinstance(label, str):
        return label
    if not label.isprintable():
        raise UserError(
            f"The LaTeX label {label!r} has a control character. Keep its backslashes literal: use 'single quotes' in "
            "TOML, and a raw string in Python."
        )
    if len(label) > _MAX_LABEL_LENGTH:
        raise UserError(f"A LaTeX label has {len(label)} characters. The maximum is {_MAX_LABEL_LENGTH}.")
    markup = re.sub(r"\\\\|\\.", lambda match: match[0] if match[0] == r"\\" else "x", label.strip())
    if match := re.search(r"[%&#]|\\+", markup):
        raise UserError(f"The LaTeX label {label} has {match[0]}, which would break the table. Escape or remove it.")
    group_count = 1
    while group_count:
        markup, group_count = re.subn(r"\{[^{}$]*\}|\$[^{}$]+\$", "x", markup)
    if re.search(r"[{}$]", markup):
        raise UserError(f"The LaTeX label {label} has an unmatched brace or $. In a shell, put it in 'single quotes'.")
    return label


_ClassMetric = Annotated[str, AfterValidator(partial(_parse_choice, "metric", CLASS_METRIC_TITLES, ""))]
_ClassLayout = Annotated[str, AfterValidator(partial(_parse_choice, "layout", CLASS_LAYOUTS, ""))]
LatexLabel = Annotated[NonEmptyString, BeforeValidator(_validate_latex_label)]
"""LaTeX code that replaces a method's name. It is the only user text that the LaTeX tables do not escape."""


class TableOptions(TomlModel):
    """What the tables show. An option that is None or empty has a default that depends on the table.

    Attributes:
        baseline: The names of the methods to compare the others with. The first one that is present applies.
        percent: Whether scores are in percent. By default they are if the ranking metric is OA.
        columns: The keys of `SCORE_TITLES` and `COST_COLUMNS` to show after the ranking metric.
        class_metric: The key of `CLASS_METRIC_TITLES` to show for each class.
        class_layout: One of `CLASS_LAYOUTS`.
        latex: The LaTeX label of a method, model or loss, by its name.
    """

    baseline: Annotated[list[Name], BeforeValidator(ensure_list)] = Field(default=[])
    percent: bool | None = None
    columns: Annotated[list[str] | None, BeforeValidator(_parse_columns)] = None
    class_metric: _ClassMetric | None = None
    class_layout: _ClassLayout | None = None
    latex: ByName[LatexLabel] = Field(default={})

    @classmethod
    def pop_from(cls, options: dict[str, Any]) -> Self:
        """Remove the table options from a command's or function's `options`, and validate them.

        None and an empty tuple mean omitted. `latex` is a mapping, or strings of the form NAME=LABEL.

        Raises:
            UserError: If a value is invalid.
        """
        values = {name: options.pop(name, None) for name in cls.model_fields}
        values = {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
        values = {name: value for name, value in values.items() if value not in (None, [])}
        if not isinstance(values.get("latex", {}), Mapping):
            values["latex"] = dict(map(_split_label_argument, ensure_list(values["latex"])))
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            details = error.errors()[0]
            cause = details.get("ctx", {}).get("error") or f"{details['msg']}, not {details['input']!r}."
            raise UserError(f"--{str(details['loc'][0]).replace('_', '-')}: {cause}") from error

    def override(self, other: "TableOptions") -> "TableOptions":
        """Return the table options of `self`, with those that `other` sets in their place. Labels are merged."""
        values = {name: getattr(self, name) for name in TableOptions.model_fields}
        values |= {name: value for name in values if (value := getattr(other, name)) not in (None, [])}
        return TableOptions.model_validate(values | {"latex": self.latex | other.latex})


def _split_label_argument(argument: Any) -> tuple[str, str]:
    name, separator, label = str(argument).partition("=")
    if not separator:
        raise UserError(rf"--latex: Expected NAME=LABEL, as in 'ca=$L_\mathrm{{ca}}$', not {argument!r}.")
    return name.strip(), label
