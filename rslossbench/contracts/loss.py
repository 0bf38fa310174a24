"""The contract of a loss, checked on a batch with full, partial, coarse and ignored labels."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rslossbench.contracts import CLASS_NAMES, Checks
from rslossbench.contracts.graph import check_loss_replay
from rslossbench.errors import UserError
from rslossbench.labels.label_sets import LabelSets
from rslossbench.labels.table import IGNORE_INDEX
from rslossbench.losses.adapter import adapt_loss
from rslossbench.registry.component import Component

type _LossFactory = Callable[[], nn.Module]


def build_loss_checks(component: Component, options: Mapping[str, Any]) -> Checks:
    """Return the checks of a loss that is created with `options`."""
    make_loss = partial(component.create, options=options, class_names=CLASS_NAMES)
    checks: Checks = {
        "shape": partial(_check_shape, make_loss),
        "finite gradients": partial(_check_finite_gradients, make_loss),
        "ignored pixels": partial(_check_ignored_pixels, make_loss),
        "all ignored batch": partial(_check_all_ignored_batch, make_loss),
        "half precision": partial(_check_half_precision, make_loss),
    }
    if component.is_declared_capturable:
        checks["graph replay"] = partial(check_loss_replay, make_loss, lambda: _make_batch()[1])
    return checks


def _make_batch(height: int = 24, width: int = 16) -> tuple[Tensor, LabelSets]:
    """Return random logits and labels for one fully labelled, two partially labelled and one coarse sample."""
    annotated = torch.tensor([[True, True, True], [True, True, False], [True, False, True]])
    labels = torch.multinomial(annotated.float(), height * width, replacement=True).view(3, height, width)
    labels[torch.rand(labels.shape) < 0.2] = IGNORE_INDEX
    coarse = LabelSets.from_coarse(torch.randint(3, (1, height, width)), sets=[0, 1, [1, 2]], num_classes=3)
    return 3 * torch.randn(4, 3, height, width), LabelSets.cat([LabelSets.from_annotated(labels, annotated), coarse])


def _evaluate_loss(make_loss: _LossFactory, logits: Tensor, target: LabelSets) -> tuple[Tensor, Tensor]:
    """Return the loss and its gradient with respect to `logits`."""
    logits = logits.clone().requires_grad_()
    # A new instance, and the random state is restored, because a loss may have parameters or use random numbers.
    with torch.random.fork_rng(devices=[]):
        loss = make_loss()
        try:
            value = loss(logits, target)  # as in a custom training loop, where no adapter casts the logits
        except Exception:
            value = adapt_loss(loss)(logits, target)
    if not isinstance(value, Tensor) or value.ndim or not value.requires_grad:
        raise UserError("The loss must return a scalar tensor that is differentiable with respect to the logits.")
    return value.detach(), torch.autograd.grad(value, logits)[0]


def _check_shape(make_loss: _LossFactory) -> None:
    logits, target = _make_batch()
    _evaluate_loss(make_loss, logits.contiguous(memory_format=torch.channels_last), target)


def _check_finite_gradients(make_loss: _LossFactory) -> None:
    logits, target = _make_batch()
    for scale, description in ((1, "moderate"), (0, "all-zero"), (50, "very large")):
        value, gradient = _evaluate_loss(make_loss, scale * logits, target)
        if not (value.isfinite() and gradient.isfinite().all()):
            raise UserError(f"The loss or its gradient is not finite for {description} logits.")
        if scale == 1 and not gradient.any():
            raise UserError("The gradient of the loss is 0 for all logits.")


def _check_ignored_pixels(make_loss: _LossFactory) -> None:
    logits, target = _make_batch()
    is_ignored = ~target.labelled[:, None].expand_as(logits)
    perturbed_logits = torch.where(is_ignored, 10 * torch.randn_like(logits), logits)
    value, gradient = _evaluate_loss(make_loss, logits, target)
    perturbed_value, _ = _evaluate_loss(make_loss, perturbed_logits, target)
    if gradient[is_ignored].any() or not torch.allclose(perturbed_value, value):
        raise UserError("The loss depends on the logits of ignored pixels. Multiply by target.labelled.")


def _check_all_ignored_batch(make_loss: _LossFactory) -> None:
    logits, target = _make_batch()
    value, gradient = _evaluate_loss(make_loss, logits, replace(target, codes=torch.zeros_like(target.codes)))
    if value != 0 or gradient.any():
        raise UserError(f"For a batch without labels, the loss and its gradient must be 0. The loss is {value:g}.")


def _check_half_precision(make_loss: _LossFactory) -> None:
    logits, target = _make_batch(256, 256)  # enough pixels to overflow a float16 sum
    for dtype in (torch.float16, torch.bfloat16):
        value, gradient = _evaluate_loss(make_loss, logits.to(dtype), target)
        expected, _ = _evaluate_loss(make_loss, logits.to(dtype).float(), target)
        if not (torch.allclose(value.float(), expected, rtol=1e-3) and gradient.isfinite().all()):
            raise UserError(f"The loss is {value:g} in {dtype} and {expected:g} in float32. Compute it in float32.")
