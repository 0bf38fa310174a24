"""Turns a user's loss class, function or instance into a loss factory. Importing it does not import torch."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from rslossbench._utils.signatures import list_parameters, set_signature, unwrap_partial
from rslossbench.errors import UserError

_SMP_PACKAGE = "segmentation_models_pytorch"
_PROBABILITY_LOSSES = ("NLLLoss", "BCELoss", "KLDivLoss", "MCCLoss", "nll_loss", "binary_cross_entropy", "kl_div")


def make_loss_factory(target: Any) -> Callable[..., Any]:
    """Wrap a loss in a factory whose signature lists the options that `--set` can pass.

    Args:
        target: A loss class or instance, a function that returns a loss, or a function of logits, labels and options.

    Returns:
        A function that takes options as keyword arguments, with lists instead of tensors, and returns the loss module.

    Raises:
        UserError: If `target` is not callable, or is a torch or smp loss that expects probabilities.
    """
    if not callable(target):
        raise UserError(f"A loss must be a torch.nn.Module, a class or a function, not a {type(target).__name__}.")
    inner = unwrap_partial(target)
    is_instance = not (inspect.isclass(inner) or inspect.isroutine(inner))
    definition = type(inner) if is_instance else inner
    package = (definition.__module__ or "").partition(".")[0]
    if package in ("torch", _SMP_PACKAGE) and definition.__name__ in _PROBABILITY_LOSSES:
        raise UserError(
            f"{definition.__name__} takes probabilities, but losses receive logits. "
            "Wrap it in a function that converts them."
        )
    parameters = [] if is_instance else list_parameters(target, includes_variadic=True)
    required_count = sum(parameter.default is parameter.empty for parameter in parameters)
    is_loss_function = inspect.isroutine(inner) and required_count >= 2
    if is_loss_function:
        parameters = parameters[2:]  # the first two are the logits and the labels
    tensor_options = {parameter.name for parameter in parameters if "Tensor" in str(parameter.annotation)}
    has_smp_mode = package == _SMP_PACKAGE and any(p.name == "mode" and p.default is p.empty for p in parameters)
    defaults: dict[str, Any] = {"mode": "multiclass"} if has_smp_mode else {}

    def create_loss(**options: Any) -> Any:
        import torch

        from rslossbench.losses.adapter import FunctionLoss

        arguments = defaults | options
        for name in tensor_options:
            if arguments.get(name) is not None:
                arguments[name] = torch.as_tensor(arguments[name], dtype=torch.float32)
        if is_loss_function:
            return FunctionLoss(target, arguments)
        loss = copy.deepcopy(target) if is_instance else target(**arguments)
        return FunctionLoss(loss, {}) if callable(loss) and not isinstance(loss, torch.nn.Module) else loss

    option_parameters = [
        parameter.replace(
            annotation=list[float] | None if parameter.name in tensor_options else parameter.annotation,
            default=defaults.get(parameter.name, parameter.default),
        )
        for parameter in parameters
    ]
    set_signature(create_loss, target, option_parameters)
    return create_loss
