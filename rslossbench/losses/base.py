"""The base class of the losses, the training state that they receive, and shared tensor operations."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from rslossbench.errors import UserError
from rslossbench.labels.label_sets import LabelSets

# Removes a class from a softmax when added to its logit. Unlike -inf, it keeps the softmax over an empty set finite.
_EXCLUSION_BIAS = -1e30


class LabelSetLoss(nn.Module):
    """Base class of losses whose target is a set of classes for each pixel.

    Subclasses implement `compute`. The base class converts class indices to `LabelSets`, validates shapes, casts the
    logits to at least float32 and disables autocast.

    A subclass may also define the following members, which the trainer uses:

    - `prepare(images, target, state)` is called before each forward pass, with `[N, H, W, bands]` images that are not
      normalized, their `LabelSets` and the `TrainingState`. It returns the `(images, target)` to train on.
      With a frozen encoder, `images` holds `[N, rows, columns, channels]` tokens instead.
    - `fit_features(batches)` is called once before a frozen encoder's decoder trains on partial labels, with pairs of
      `[N, rows, columns, features]` tokens and the `LabelSets` of their pixels.
    - `capturable = True` allows the loss to be replayed in a CUDA graph, provided that it passes `check`.
    - `get_phase(state)` returns a hashable value that changes whenever the loss runs different Python code. A
      capturable loss that reads `state.step` must define it.

    Examples:
        ```python
        class ExcludedMass(LabelSetLoss):
            def compute(self, logits, target):
                excluded_mass = (logits.softmax(dim=1) * ~target.mask).sum(dim=1)
                return (excluded_mass * target.labelled).sum() / target.labelled.sum().clamp(min=1)
        ```
    """

    def forward(self, logits: Tensor, target: Tensor | LabelSets) -> Tensor:
        """Validate the inputs and compute the loss.

        Args:
            logits: Unnormalized class scores of shape `[N, C, H, W]`, in any floating-point dtype.
            target: Label sets, or class indices of shape `[N, H, W]` with -100 for ignored pixels.

        Returns:
            The scalar that `compute` returns.

        Raises:
            UserError: If the shapes of `logits` and `target` do not match, or a class index is invalid.
        """
        if isinstance(target, Tensor):
            target = LabelSets.from_labels(target, logits.shape[1])
        batch_size, *spatial_shape = target.codes.shape
        expected_shape = [batch_size, target.num_classes, *spatial_shape]
        if list(logits.shape) != expected_shape:
            raise UserError(
                f"Labels of shape {list(target.codes.shape)} over {target.num_classes} classes need logits of "
                f"shape {expected_shape}, not {list(logits.shape)}."
            )
        # Sums over an image overflow float16, and bfloat16 represents integers exactly only up to 256.
        with torch.autocast(logits.device.type, enabled=False):
            return self.compute(logits.to(torch.promote_types(logits.dtype, torch.float32)), target)

    def compute(self, logits: Tensor, target: LabelSets) -> Tensor:
        """Compute the loss from validated inputs. Subclasses must override this method.

        Args:
            logits: Unnormalized class scores of shape `[N, C, H, W]`, in float32 or float64.
            target: Label sets with the same `N`, `C`, `H` and `W`.

        Returns:
            A scalar that is differentiable with respect to `logits`. It must not depend on pixels outside
                `target.labelled`, and must be 0 for a batch without labels.
        """
        raise NotImplementedError(f"{type(self).__name__} must define compute().")


@dataclass(frozen=True)
class TrainingState:
    """The progress of a training run, which the trainer passes to a loss's `prepare` and `get_phase` methods.

    Attributes:
        network: The network being trained. It maps `[N, H, W, bands]` images, as `prepare` receives them, to
            `[N, C, h, w]` logits.
        step: The number of completed optimizer steps, from 0 to `steps - 1`.
        steps: The total number of optimizer steps.
        fully_labelled: Whether every label in the training data, not only in this batch, is a single class.
    """

    network: nn.Module
    step: int
    steps: int
    fully_labelled: bool = False


@dataclass(frozen=True)
class WatchedState(TrainingState):
    """A training state that adds the name of each accessed attribute to `reads`."""

    reads: set[str] = field(default_factory=set)

    def __getattribute__(self, name: str) -> Any:
        super().__getattribute__("reads").add(name)
        return super().__getattribute__(name)


def get_phase(loss: nn.Module, state: TrainingState) -> Hashable:
    """Return `loss.get_phase(state)`, or None without that method. All steps of a phase run the same Python code."""
    method = getattr(loss, "get_phase", None)
    return None if method is None else method(state)


def prepare_batch(loss: nn.Module, images: Tensor, target: LabelSets, state: TrainingState) -> tuple[Tensor, LabelSets]:
    """Return `loss.prepare(images, target, state)`, or the unchanged batch without that method."""
    method = getattr(loss, "prepare", None)
    return (images, target) if method is None else method(images, target, state)


def fit_features(loss: nn.Module, batches: Sequence[tuple[Tensor, LabelSets]], feature_count: int) -> None:
    """Pass the first `feature_count` channels of all training tokens to each term that has a `fit_features` method."""
    for module in loss.modules():
        if method := getattr(module, "fit_features", None):
            method([(tokens[..., :feature_count], target) for tokens, target in batches])


def safe_divide(total: Tensor, count: Tensor) -> Tensor:
    """Return `total / count`, or `total` where `count` is 0, without synchronizing with the device."""
    return total / torch.where(count > 0, count, 1)


def compute_exclusion_bias(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the bias that restricts a softmax to the classes where `allowed` is true, when added to the logits."""
    return (~allowed).to(dtype) * _EXCLUSION_BIAS


def compute_probabilities(logits: Tensor) -> Tensor:
    """Return the softmax over the class dimension, in the contiguous memory format."""
    return logits.contiguous().softmax(dim=1)


def sum_by_code(values: Tensor, target: LabelSets) -> Tensor:
    """Sum `[N, C, H, W]` values over the pixels of each label code, which gives `[N, K, C]`."""
    batch_size, code_count, num_classes = target.members.shape
    # Rows are summed separately, because one float32 accumulator for an entire image loses precision.
    has_long_rows = values.ndim > 2 and values.shape[-1] >= code_count
    row_length = values.shape[-1] if has_long_rows else math.prod(values.shape[2:])
    rows = values.reshape(batch_size, num_classes, -1, row_length)
    index = target.codes.reshape(batch_size, 1, -1, row_length).expand_as(rows)
    return rows.new_zeros(*rows.shape[:3], code_count).scatter_add(3, index, rows).sum(dim=2).mT


def validate_minimum(name: str, value: float, minimum: float) -> float:
    """Return `value`, or raise `UserError` if the loss option `name` is below `minimum` or not finite."""
    if not minimum <= value < math.inf:
        raise UserError(f"The loss option {name} must be a finite number of {minimum} or more, not {value}.")
    return value
