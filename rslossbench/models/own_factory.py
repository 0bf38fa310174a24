"""Turns a user's model class or function into a model factory. Importing it does not import torch."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

from rslossbench._utils.signatures import list_parameters, set_signature, unwrap_partial
from rslossbench.config import NAMED_WEIGHTS, normalize_weights
from rslossbench.errors import UserError, format_error

# Matched against a parameter's name in lowercase and without underscores. An earlier pattern takes precedence.
_BAND_PATTERNS = (
    r"(n|num)?(in|input|img|image)(c|ch|chs|nc|chans?|channels?|bands)",
    r"(n|num)?bands|(n|num)(chans?|channels?)|(band|channel)(count|num)|(c|ch|channels)in",
    r"(in|input)(dim|features|planes)|nin",
)
_CLASS_PATTERNS = (
    r"(n|num|nb|out|output)?(class|classes|cls)|class(es)?(count|num)|(n|num)labels",
    r"(n|num)?(out|output)(c|ch|chs|nc|chans?|channels?)|(c|ch|channels)out",
    r"(out|output)(dim|features|planes)|nout",
)
_COUNT_HINT = re.compile(r"chan|band|class|^.{1,2}$")


def make_model_factory(target: Any) -> Callable[..., Any]:
    """Wrap a model in a factory that follows the plugin contract, and whose signature lists the model's options.

    Args:
        target: A network's class, a function that returns a network or a classifier, or a classifier or its class.

    Raises:
        UserError: If `target` is an instance of a network, or none of the above.
    """
    inner = unwrap_partial(target)
    if hasattr(inner, "forward") and not inspect.isclass(inner):
        raise UserError(
            "A network that is already created would give every seed the same initial weights. Pass its class, or a "
            f"function such as `lambda in_channels, num_classes: {type(inner).__name__}(...)`."
        )
    if _is_classifier(inner):
        from rslossbench.models.estimators.own import make_estimator_factory

        return make_estimator_factory(target)
    if not callable(target):
        raise UserError(f"A model must be a class or a function, not a {type(target).__name__}.")
    parameters = list_parameters(target)
    count_names = find_count_parameters(parameters)
    if not any(count_names) and not inspect.isclass(inner) and _returns_classifier(target, parameters):
        from rslossbench.models.estimators.own import make_estimator_factory

        return make_estimator_factory(target)
    return _make_network_factory(target, parameters, count_names)


def find_count_parameters(parameters: Sequence[Parameter]) -> tuple[str | None, str | None]:
    """Return the names of the parameters that take the band count and the class count, or None for a missing one."""
    names = [_match_parameter(parameters, patterns) for patterns in (_BAND_PATTERNS, _CLASS_PATTERNS)]
    required = [p.name for p in parameters if p.default is p.empty and p.name not in _list_injected_names(parameters)]
    if not any(names) and len(required) >= 2:
        return required[0], required[1]
    hinted = (name for name in required if name not in names and _COUNT_HINT.search(name))
    return names[0] or next(hinted, None), names[1] or next(hinted, None)


def _match_parameter(parameters: Sequence[Parameter], patterns: Sequence[str]) -> str | None:
    # A list such as out_channels=(64, 128) holds the widths of layers.
    names = [parameter.name for parameter in parameters if not isinstance(parameter.default, list | tuple)]
    matches = (name for pattern in patterns for name in names if re.fullmatch(pattern, name.lower().replace("_", "")))
    return next(matches, None)


def _list_injected_names(parameters: Sequence[Parameter]) -> list[str]:
    """Return the parameters that receive run options. `weights=None` or `encoder=module` is the model's own."""

    def is_injected(parameter: Parameter) -> bool:
        name, default = parameter.name, parameter.default
        if name in ("encoder", "weights") and default is not parameter.empty:
            return isinstance(default, str) and (name == "encoder" or normalize_weights(default) in NAMED_WEIGHTS)
        return name in ("encoder", "weights", "crop", "modalities")

    return [parameter.name for parameter in parameters if is_injected(parameter)]


def _is_classifier(value: Any) -> bool:
    return hasattr(value, "fit") and hasattr(value, "predict") and not hasattr(value, "forward")


def _returns_classifier(function: Callable[..., Any], parameters: Sequence[Parameter]) -> bool:
    if any(parameter.default is parameter.empty for parameter in parameters):
        return False
    try:
        return _is_classifier(function())
    except Exception:  # the preflight check reports it
        return False


def _make_network_factory(
    target: Callable[..., Any], parameters: Sequence[Parameter], count_names: Sequence[str | None]
) -> Callable[..., Any]:
    def create_network(*counts: int, **options: Any) -> Any:
        arguments = {name: count for name, count in zip(count_names, counts, strict=True) if name}
        positional = [arguments.pop(p.name) for p in parameters if p.kind is p.POSITIONAL_ONLY and p.name in arguments]
        try:
            network = target(*positional, **arguments, **options)
        except TypeError as error:
            if all(count_names):
                raise
            raise UserError(
                f"The network cannot be created ({format_error(error)}). Name a function of `in_channels` and "
                "`num_classes` that creates it."
            ) from error
        if hasattr(network, "register_forward_hook"):
            network.register_forward_hook(_select_logits)
        return network

    injected_names = _list_injected_names(parameters)
    counts = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in ("_band_count", "_class_count")]
    options = [parameter for parameter in parameters if parameter.name not in count_names]
    set_signature(create_network, target, [*counts, *(p.replace(kind=p.KEYWORD_ONLY) for p in options)])
    # Otherwise the default of --encoder would silently replace the one in the signature.
    defaults = {p.name: p.default for p in options if p.name in injected_names and isinstance(p.default, str)}
    budget = defaults | dict(getattr(unwrap_partial(target), "budget", {}))
    vars(create_network).update(budget=budget, injected_names=injected_names)
    return create_network


def _select_logits(network: object, inputs: object, output: Any) -> Any:
    """Unwrap the dictionary that the segmentation networks of torchvision and transformers return."""
    if isinstance(output, Mapping):
        return next((output[key] for key in ("out", "logits") if key in output), output)
    return output
