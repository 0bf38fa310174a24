"""Saves and restores the state that a training step may change, and compares a replayed step with an eager one."""

from collections import deque
from collections.abc import Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rslossbench.training.device import DeviceConfig
from rslossbench.training.recording import CaptureError, Outputs

# Forward passes differ only in the order of float32 sums. Backward kernels add with atomics, also in half precision.
_VALUE_TOLERANCE = 1e-4
_GRADIENT_TOLERANCE = 5e-2

_MISSING = object()


class Snapshot:
    """The generator states, and the tensors and attributes of `roots`, their submodules and their helper objects."""

    def __init__(self, roots: Sequence[nn.Module], device_config: DeviceConfig) -> None:
        self._device_config = device_config
        self._rng_state = device_config.get_rng_state()
        modules = [module for root in roots for module in root.modules()]
        helpers = [value for module in modules for value in vars(module).values() if _is_helper_object(value)]
        self._attributes = [
            (vars(owner), {name: _copy_container(value) for name, value in vars(owner).items()}, type(owner).__name__)
            for owner in (*modules, *helpers)
        ]
        leaves = tree_leaves([root.state_dict() for root in roots])  # with extra state, such as a teacher's weights
        for _, saved, _ in self._attributes:
            leaves += [item for value in saved.values() for item in _list_items(value)]
        tensors = {(leaf.data_ptr(), leaf.shape): leaf.detach() for leaf in leaves if isinstance(leaf, Tensor)}
        self.tensors = [tensor for tensor in tensors.values() if tensor.numel()]
        self._saved_tensors = copy_tensors(self.tensors)

    def restore(self) -> None:
        """Undo all changes since the snapshot. Tensors are overwritten in place."""
        for current, saved, _ in self._attributes:
            for name in _find_changed_names(saved, current):
                if name in saved:
                    current[name] = _copy_container(saved[name])
                else:
                    del current[name]
        for tensor, value in zip(self.tensors, self._saved_tensors, strict=True):
            tensor.copy_(value)
        self._device_config.set_rng_state(self._rng_state)

    def check_host_state(self) -> None:
        """Raise `CaptureError` if state on the host has changed, since a replay would not repeat that."""
        for current, saved, class_name in self._attributes:
            if changed_names := _find_changed_names(saved, current):
                raise CaptureError(
                    f"A step changes the Python attribute {class_name}.{changed_names[0]}. "
                    "Keep such state in a buffer, and update it in place."
                )
        if self._device_config.is_cuda and not torch.equal(torch.get_rng_state(), self._rng_state["cpu"]):
            raise CaptureError("A step generates random numbers on the CPU. Generate them on the device of its inputs.")


def _is_helper_object(value: Any) -> bool:
    is_instance = isinstance(getattr(value, "__dict__", None), dict)
    return is_instance and not isinstance(value, Tensor | dict | ModuleType | FunctionType | MethodType)


def _find_changed_names(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    return [
        name
        for name in {**saved, **current}
        if not _is_unchanged(saved.get(name, _MISSING), current.get(name, _MISSING))
    ]


def _copy_container(value: Any) -> Any:
    return value.copy() if type(value) in (dict, list, deque) else value


def _list_items(value: Any) -> Sequence[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple | deque) else [value]


def _is_unchanged(saved: Any, current: Any) -> bool:
    if saved is current:
        return True
    old_items, new_items = _list_items(saved), _list_items(current)
    return len(old_items) == len(new_items) and all(
        old is new or (isinstance(old, int | float | str) and type(old) is type(new) and old == new)
        for old, new in zip(old_items, new_items, strict=True)
    )


def copy_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return detached clones of `tensors`."""
    return [tensor.detach().clone() for tensor in tensors]


def check_values(description: str, replayed: Sequence[Tensor], eager: Sequence[Tensor]) -> None:
    """Raise `CaptureError` if any tensor of `replayed` differs from its counterpart in `eager`."""
    if eager:
        errors, norms = _compute_norms(replayed, eager)
        _check_error(description, (errors / norms).nan_to_num(0, torch.inf).max(), _VALUE_TOLERANCE)


def check_gradients(replayed: Outputs, eager: Outputs) -> None:
    """Raise `CaptureError` if the gradients differ, taken as one vector."""
    if [gradient is None for gradient in replayed] != [gradient is None for gradient in eager]:
        raise CaptureError("The replay and the eager step compute gradients for different parameters.")
    errors, norms = _compute_norms(
        [gradient for gradient in replayed if gradient is not None],
        [gradient for gradient in eager if gradient is not None],
    )
    _check_error("gradient", (errors.norm() / norms.norm()).nan_to_num(0, torch.inf), _GRADIENT_TOLERANCE)


def _compute_norms(replayed: Sequence[Tensor], eager: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the norm of each difference, infinite where only one operand is finite, and of each eager tensor."""
    replayed = [tensor.detach().float() for tensor in replayed]
    eager = [tensor.detach().float() for tensor in eager]
    errors = _stack_on_host(torch._foreach_norm(torch._foreach_sub(replayed, eager)))
    replayed_norms = _stack_on_host(torch._foreach_norm(replayed))
    norms = _stack_on_host(torch._foreach_norm(eager))
    is_finite = norms.isfinite()  # a float16 gradient overflows until the loss scale has adapted
    errors = errors.where(is_finite, 0).masked_fill(is_finite != replayed_norms.isfinite(), torch.inf)
    return errors, norms.where(is_finite, 0)


def _stack_on_host(scalars: Sequence[Tensor]) -> Tensor:
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).cpu()


def _check_error(description: str, relative_error: Tensor, tolerance: float) -> None:
    if relative_error > tolerance:
        raise CaptureError(
            f"The replay's {description} differs from the eager step's by a relative error of {relative_error:.2g}."
        )
