"""Infers the component type of an import path from its interface, for the commands that take a name without a type."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rslossbench._utils.signatures import unwrap_partial
from rslossbench.registry.import_path import import_target, is_torchgeo_dataset
from rslossbench.registry.own_component import adapt_target

_DATASET_PARAMETERS = {"root", "wanted_modalities"}


def infer_component_type(import_path: str) -> str:
    """Return "loss", "model", "dataset", "augment" or "metric". This imports FILE.py:NAME, and may call it.

    Raises:
        UserError: If the import fails.
    """
    if is_torchgeo_dataset("dataset", import_path):
        return "dataset"
    target = import_target("component", import_path)[0]
    return _infer_from_members(unwrap_partial(target)) or _infer_from_function(target)


def _infer_from_members(value: Any) -> str | None:
    """Return the type of a class or an instance, or None for a function."""
    if inspect.isroutine(value):
        return None
    if hasattr(value, "add") and hasattr(value, "value"):
        return "metric"
    if hasattr(value, "sample_matrices") or hasattr(value, "sample_origins"):
        return "augment"
    if hasattr(value, "forward"):
        return _infer_from_inputs(value.forward)
    if hasattr(value, "fit") and hasattr(value, "predict"):
        return "model"
    if hasattr(value, "sources") or (hasattr(value, "__getitem__") and not isinstance(value, str)):
        return "dataset"
    return _infer_from_inputs(value.__call__) if callable(value) else "loss"


def _infer_from_inputs(function: Callable[..., Any]) -> str:
    """A network takes one input, and a loss or an augmentation two."""
    if len(names := _list_required_names(function)) == 1:
        return "model"
    return "augment" if names[:1] in (["images"], ["image"]) else "loss"


def _infer_from_function(function: Callable[..., Any]) -> str:
    names = _list_required_names(function)
    if names[:1] in (["images"], ["image"]):
        return "augment"
    if _DATASET_PARAMETERS & set(names):
        return "dataset"
    if not names:  # a factory of any type
        with suppress(Exception):
            return _infer_from_members(function()) or "loss"
    with suppress(Exception):  # a loss function fails on two counts
        if _infer_from_members(adapt_target("model", function)(3, 3)) == "model":
            return "model"
    is_dataset = "Dataset" in str(getattr(function, "__annotations__", {}).get("return"))
    return "dataset" if is_dataset else "loss"


def _list_required_names(function: Callable[..., Any]) -> list[str]:
    with suppress(ValueError, NameError):
        parameters = inspect.signature(function).parameters.values()
        required = (p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD)
        return [parameter.name for parameter in required if parameter.name != "self"]
    return []
