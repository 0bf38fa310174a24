"""Wrappers that give functions, third-party losses and weighted sums the interface of `LabelSetLoss`."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rslossbench.errors import UserError, format_error
from rslossbench.labels.label_sets import LabelSets
from rslossbench.labels.table import IGNORE_INDEX
from rslossbench.losses.base import LabelSetLoss, TrainingState, get_phase, prepare_batch

type _TargetFormat = Literal["label sets", "class indices", "one-hot targets"]

_TENSOR_FORMATS: tuple[_TargetFormat, ...] = ("class indices", "one-hot targets")
_SATURATED_LOGIT = 30.0  # saturates both a softmax and a sigmoid in float32


class FunctionLoss(nn.Module):
    """A module that calls `function(logits, target, **options)`."""

    def __init__(self, function: Callable[..., Tensor], options: Mapping[str, Any]) -> None:
        super().__init__()
        self.function = function
        self.options = options

    def forward(self, logits: Tensor, target: Any) -> Tensor:
        """Call the function, with its tensor options on the device of `logits`."""
        options = {
            name: value.to(logits.device) if torch.is_tensor(value) else value for name, value in self.options.items()
        }
        return self.function(logits, target, **options)


def adapt_loss(loss: nn.Module) -> nn.Module:
    """Make any loss accept label sets.

    Args:
        loss: A module that is called as `loss(logits, target)`, where `target` is a `LabelSets` object, class indices
            of shape `[N, H, W]` or a one-hot tensor of shape `[N, C, H, W]`.

    Returns:
        `loss` if it is a `LabelSetLoss`, or else a wrapper that detects the target format at its first call.
    """
    return loss if isinstance(loss, LabelSetLoss) else _LossAdapter(loss)


class _LossAdapter(LabelSetLoss):
    """Converts label sets to the format that `loss` accepts, and hides the ignored pixels from it."""

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.loss = loss
        self._target_format: _TargetFormat | None = None
        self._depends_on_layout = False

    def get_phase(self, state: TrainingState) -> Hashable:
        return get_phase(self.loss, state)

    def prepare(self, images: Tensor, target: LabelSets, state: TrainingState) -> tuple[Tensor, LabelSets]:
        return prepare_batch(self.loss, images, target, state)

    def compute(self, logits: Tensor, target: LabelSets) -> Tensor:
        if self._target_format in (None, "label sets"):
            try:
                value: Tensor = self.loss(logits, target)
            except Exception as error:
                if self._target_format or isinstance(error, UserError | MemoryError | torch.OutOfMemoryError):
                    raise
                self._target_format, self._depends_on_layout = _detect_target_format(self.loss, logits, error)
            else:
                self._target_format = "label sets"
                return value
        return self._compute_from_labels(logits, target.labels)

    def _compute_from_labels(self, logits: Tensor, labels: Tensor) -> Tensor:
        valid_mask = labels != IGNORE_INDEX
        if not valid_mask.any():
            return logits.sum() * 0
        supports_ignore_index = (
            self._target_format == "class indices" and getattr(self.loss, "ignore_index", None) == IGNORE_INDEX
        )
        if not (supports_ignore_index or valid_mask.all()):
            hide_pixels = _saturate_ignored_pixels if self._depends_on_layout else _remove_ignored_pixels
            logits, labels = hide_pixels(logits, labels)
        return _call_loss(self.loss, logits, labels, self._target_format)


def _detect_target_format(loss: nn.Module, logits: Tensor, label_sets_error: Exception) -> tuple[_TargetFormat, bool]:
    """Return the tensor format that `loss` accepts, and whether its value depends on the arrangement of the pixels."""
    probe_logits, probe_labels = _make_probe_batch(logits)
    messages = {"label sets": format_error(label_sets_error)}
    for target_format in _TENSOR_FORMATS:
        try:
            # On a copy, because a call may change the state of the loss.
            value = _call_loss(copy.deepcopy(loss), probe_logits, probe_labels, target_format)
        except Exception as error:
            messages[target_format] = format_error(error)
            continue
        try:
            column_batch = _remove_ignored_pixels(probe_logits, probe_labels)
            column_value = _call_loss(copy.deepcopy(loss), *column_batch, target_format)
            return target_format, not torch.allclose(value, column_value, rtol=1e-5, atol=0)
        except Exception:  # the loss requires the shape of an image
            return target_format, True
    # Messages that differ at most in the target's type indicate a bug in the loss, not an unsupported format.
    if len({message.replace("LabelSets", "Tensor") for message in messages.values()}) == 1:
        raise label_sets_error
    raise TypeError(". ".join(f"With {name}: {message}" for name, message in messages.items())) from label_sets_error


def _make_probe_batch(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return random logits and labels with the classes, spatial shape and device of `logits`."""
    rng = torch.Generator().manual_seed(0)  # the global generator would change the run's dropout
    num_classes, *spatial_shape = logits.shape[1:]
    # With a batch size of 1 or num_classes, class indices would broadcast in a loss that expects one-hot targets.
    batch_size = 3 if num_classes == 2 else 2
    probe_logits = 3 * torch.randn(batch_size, num_classes, *spatial_shape, generator=rng)
    probe_labels = torch.randint(num_classes, (batch_size, *spatial_shape), generator=rng)
    return probe_logits.to(logits), probe_labels.to(logits.device)


def _call_loss(loss: nn.Module, logits: Tensor, labels: Tensor, target_format: _TargetFormat | None) -> Tensor:
    target = _encode_one_hot(labels, logits) if target_format == "one-hot targets" else labels
    value: Tensor = loss(logits.contiguous(), target.contiguous())
    return value


def _encode_one_hot(labels: Tensor, logits: Tensor) -> Tensor:
    """Return `labels` as a one-hot tensor with the shape and dtype of `logits`."""
    return F.one_hot(labels, logits.shape[1]).movedim(-1, 1).to(logits.dtype)


def _remove_ignored_pixels(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the P labelled pixels as an image of one column: `[1, C, P, 1]` logits and `[1, P, 1]` labels."""
    valid_mask = labels != IGNORE_INDEX
    return logits.movedim(1, -1)[valid_mask].T[None, ..., None], labels[valid_mask][None, :, None]


def _saturate_ignored_pixels(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Label and predict the ignored pixels as class 0, so that they contribute no error and no gradient."""
    valid_mask = labels != IGNORE_INDEX
    labels = labels.clamp(min=0)
    saturated_logits = (2 * _encode_one_hot(labels, logits) - 1) * _SATURATED_LOGIT
    return torch.where(valid_mask[:, None], logits, saturated_logits), labels


class WeightedSum(LabelSetLoss):
    """A weighted sum of losses.

    `--set loss.OPTION` applies to every term that has the option, and `--set loss.NAME.OPTION` to one term.
    """

    def __init__(self, terms: Sequence[tuple[float, nn.Module]]) -> None:
        super().__init__()
        self.weights = [weight for weight, _ in terms]
        self.losses = nn.ModuleList(adapt_loss(loss) for _, loss in terms)

    def get_phase(self, state: TrainingState) -> Hashable:
        """Return the phases of all terms."""
        return tuple(get_phase(loss, state) for loss in self.losses)

    def prepare(self, images: Tensor, target: LabelSets, state: TrainingState) -> tuple[Tensor, LabelSets]:
        """Pass the batch through the `prepare` method of each term, from left to right."""
        for loss in self.losses:
            images, target = prepare_batch(loss, images, target, state)
        return images, target

    def compute(self, logits: Tensor, target: LabelSets) -> Tensor:
        """Evaluate every term on the same batch and return the weighted sum."""
        terms = [weight * loss(logits, target) for weight, loss in zip(self.weights, self.losses, strict=True)]
        return torch.stack(terms).sum()
