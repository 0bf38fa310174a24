"""Creating a loss, and running a grid."""

import inspect
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from rslossbench.config import GRID_AXES, MULTI_VALUE_OPTIONS, OPTIONS
from rslossbench.registry.objects import OBJECT_TYPES
from rslossbench.registry.registry import get_registry

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn


def get_loss(name: str, **options: Any) -> "nn.Module":
    """Create a loss for use in any training loop.

    Args:
        name: Any value of `--loss`: a registered name, a sum such as "marginal+0.5*dice", FILE.py:NAME or MODULE:NAME.
        **options: The loss's options, and `class_names` for a loss that takes them.

    Returns:
        A module that is called as `loss(logits, target)`, with `[N, C, H, W]` logits and either `[N, H, W]` class
        indices (-100 is ignored) or `LabelSets`. It returns a scalar.

    Raises:
        UserError: If the name or an option is invalid.
    """
    get_registry().clear_import_path_cache()
    class_names = options.pop("class_names", ())
    component = get_registry().get("loss", name)
    loss: nn.Module = component.create(options=component.parse_options(options), class_names=class_names)
    if ":" not in name:
        return loss
    from rslossbench.losses.adapter import adapt_loss

    return adapt_loss(loss)


def run(*, progress: bool = True, **options: Any) -> "pd.DataFrame":
    """Train and score every combination of the options, as `rslossbench run` does.

    The options from `preset` to `holdout` are crossed: each takes a value, a list, or a comma-separated string.
    `set` takes the command's strings, or a mapping such as `{"loss.weight": [0.5, 1]}`. None means omitted.

    `loss`, `model` and `dataset` also take Python objects: a loss instance, class or function, a class or function
    that creates a model, and a `Dataset` or torch dataset. A mapping such as `{"mine": MyLoss(2)}` names their rows.

    Args:
        **options: Generated from `OPTIONS`.
        progress: Whether to report progress on standard error.

    Returns:
        One row for each run, with its configuration and scores. A run that was skipped or failed has a `status` and a
        `reason`, and no scores.

    Raises:
        UserError: If an option or the data is invalid, or every run is skipped.
    """
    import pandas as pd

    from rslossbench.reporting.records import build_run_record
    from rslossbench.runs.request import GridRequest
    from rslossbench.runs.runner import run_grid

    return pd.DataFrame([build_run_record(result) for result in run_grid(GridRequest.parse(**options), progress)])


def _document_run_options() -> None:
    """Give `run` a parameter and a line of `Args` for each option, for `help`, completion and the API reference."""
    parameters, lines = [], []
    for name in dict.fromkeys([*GRID_AXES, *OPTIONS]):
        option = OPTIONS[name]
        value_type: Any = str if option.choices or name == "modalities" else option.value_type
        annotation = value_type | Iterable[value_type] if name in MULTI_VALUE_OPTIONS else value_type
        annotation = Any if value_type is Any or name in OBJECT_TYPES else annotation | str | None
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
        choices = f" One of: {', '.join(option.choices)}." if option.choices else ""
        lines.append(f"{name}: {option.format_help()}{choices}")
    signature = inspect.signature(run)
    vars(run)["__signature__"] = signature.replace(parameters=[*parameters, signature.parameters["progress"]])
    run.__doc__ = inspect.cleandoc(run.__doc__ or "").replace(
        "**options: Generated from `OPTIONS`.", "\n    ".join(lines)
    )


_document_run_options()
