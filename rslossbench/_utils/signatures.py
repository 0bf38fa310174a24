"""Reads and sets the signatures of the factories that wrap a user's classes and functions."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rslossbench.errors import UserError, format_error


def unwrap_partial(value: Any) -> Any:
    """Return the callable inside a `functools.partial`. Any other value is returned unchanged."""
    return unwrap_partial(value.func) if isinstance(value, partial) else value


def list_parameters(target: Callable[..., Any], includes_variadic: bool = False) -> list[inspect.Parameter]:
    """Return the parameters of `target`, by default without `*args` and `**kwargs`.

    Raises:
        UserError: If `target` has no signature, as some functions of extension modules do.
    """
    try:
        parameters = inspect.signature(target).parameters.values()
    except (ValueError, NameError) as error:
        raise UserError(f"Its parameters cannot be read ({format_error(error)}). Wrap it in a function.") from error
    return [p for p in parameters if includes_variadic or p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def set_signature(factory: Callable[..., Any], target: Any, parameters: Sequence[inspect.Parameter]) -> None:
    """Give `factory` these parameters, and the docstring, module and declarations of the `target` that it wraps."""
    inner = unwrap_partial(target)
    factory.__module__, factory.__doc__ = getattr(inner, "__module__", None) or "builtins", inner.__doc__
    vars(factory).update(
        __signature__=inspect.Signature(parameters),
        capturable=getattr(inner, "capturable", False),
        excluded_options=getattr(inner, "excluded_options", ()),
    )
