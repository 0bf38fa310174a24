"""The `infill` loss and its mean teacher."""

import copy
from collections.abc import Mapping, Sequence
from itertools import chain

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from rslossbench.errors import UserError
from rslossbench.labels.label_sets import LabelSets
from rslossbench.losses.base import LabelSetLoss, TrainingState, compute_exclusion_bias, safe_divide, validate_minimum
from rslossbench.losses.linear_probes import LinearProbes
from rslossbench.losses.marginal import compute_set_nll
from rslossbench.losses.overlap import compute_soft_counts

_TEACHER_TEMPERATURE = 0.25
_PROBE_TEMPERATURE = 0.15
_EMA_HORIZONS_PER_RUN = 15


class Infill(LabelSetLoss):
    """`marginal`, plus a Dice term on each source's annotated classes and pseudo-labels for the other classes.

    For each pixel whose label set has several classes, the pseudo-label is a sharpened distribution within that set.
    With a frozen encoder, as in `frozen-vit`, it comes from linear probes that are self-trained on the encoder's
    features. With any other network it comes from a teacher, an exponential moving average of the network.

    Args:
        dice: The weight of the Dice term.
        boost: The maximum weight of a foreground pixel in `marginal`. The weight is 1 / the Dice score of its class.
        teacher: The weight of the teacher's pseudo-labels. 0 disables the teacher.
        start: The fraction of the training steps after which the teacher starts.
        probes: The weight of the probes' pseudo-labels. With 0, a frozen encoder uses the teacher too.
    """

    def __init__(
        self, dice: float = 3.0, boost: float = 3.0, teacher: float = 1.0, start: float = 0.3, probes: float = 3.0
    ) -> None:
        super().__init__()
        self.dice_weight = validate_minimum("dice", dice, 0)
        self.teacher_weight = validate_minimum("teacher", teacher, 0)
        self.probe_weight = validate_minimum("probes", probes, 0)
        self.boost = validate_minimum("boost", boost, 1)
        if not 0 <= start <= 1:
            raise UserError(f"The loss option start must be a fraction of the steps, from 0 to 1, not {start}.")
        self.start = start
        self._teacher: EmaTeacher | None = None
        self._probes: LinearProbes | None = None
        self._checkpoint_weights: dict[str, Tensor] = {}
        self._prepared_target: LabelSets | None = None
        self._teacher_logits: Tensor | None = None

    def fit_features(self, batches: Sequence[tuple[Tensor, LabelSets]]) -> None:
        """Fit the probes to [N, rows, columns, features] tokens and their labels. `prepare` then receives tokens."""
        if self.probe_weight > 0:
            self._probes = LinearProbes.fit(batches)

    def get_phase(self, state: TrainingState) -> bool:
        """Return whether the teacher is active."""
        return self._uses_teacher(state) and state.step >= self.start * state.steps

    def _uses_teacher(self, state: TrainingState) -> bool:
        return self.teacher_weight > 0 and not state.fully_labelled and self._probes is None

    def prepare(self, images: Tensor, target: LabelSets, state: TrainingState) -> tuple[Tensor, LabelSets]:
        """Update the teacher and store its logits for the next call of `compute`. The batch is not changed."""
        if self._probes:
            scores = self._probes.predict_scores(images, target)
            self._prepared_target, self._teacher_logits = target, scores * (_TEACHER_TEMPERATURE / _PROBE_TEMPERATURE)
        if not self._uses_teacher(state):
            return images, target
        # Stored before the teacher starts too, so that a wrong order of terms fails at the first step.
        self._prepared_target = target
        if not self.get_phase(state):
            self._teacher, self._teacher_logits = None, None
            return images, target
        if self._teacher is None or self._teacher.student is not state.network:
            self._teacher = EmaTeacher(state.network, horizon=state.steps / _EMA_HORIZONS_PER_RUN)
            if self._checkpoint_weights:
                self._teacher.load_state_dict(self._checkpoint_weights)
                self._checkpoint_weights = {}
        self._teacher.update_ema()
        self._teacher_logits = self._teacher.predict_logits(images)
        return images, target

    def get_extra_state(self) -> dict[str, Tensor]:
        """Return the teacher's weights, which torch includes in `state_dict`."""
        return self._teacher.state_dict() if self._teacher else {}

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        """Store the teacher's weights until `prepare` receives the network and can create the teacher."""
        self._checkpoint_weights = state

    def compute(self, logits: Tensor, target: LabelSets) -> Tensor:
        """Return the sum of the terms. The pseudo-label term requires a preceding call of `prepare`."""
        logits = logits.contiguous()
        dice_scores, is_scored = _compute_dice_scores(logits, target)
        # A hard class is predicted less often than is optimal for IoU, and the teacher would propagate that bias.
        class_weights = torch.where(is_scored, 1 / dice_scores.detach().clamp(min=1 / self.boost), 1)
        pixel_weights = target.lookup(1 + (target.positive * (class_weights - 1)).sum(dim=2))
        total = (compute_set_nll(logits, target) * pixel_weights).sum()
        if (teacher_logits := self._pop_teacher_logits(target)) is not None:
            weight = self.probe_weight if self._probes else self.teacher_weight
            total = total + weight * _compute_distillation_loss(logits, teacher_logits, target)
        dice_loss = safe_divide(((1 - dice_scores) * is_scored).sum(), is_scored.sum())
        return safe_divide(total, target.labelled.count_nonzero()) + self.dice_weight * dice_loss

    def _pop_teacher_logits(self, target: LabelSets) -> Tensor | None:
        """Return the teacher's logits once. They are invalid for later calls, such as on a validation batch."""
        prepared_target, teacher_logits = self._prepared_target, self._teacher_logits
        self._prepared_target, self._teacher_logits = None, None
        if prepared_target is not None and prepared_target is not target:
            raise UserError("The labels changed after infill prepared the batch. Put infill last in the sum.")
        return teacher_logits


class EmaTeacher:
    """A frozen copy of a network whose weights are an exponential moving average of the network's.

    It is not an `nn.Module`, so that the loss's `parameters()` and `train()` do not include it.

    Args:
        student: The network being trained.
        horizon: The time constant of the average, in steps.
    """

    def __init__(self, student: nn.Module, horizon: float) -> None:
        self.student = student
        # AveragedModel.update_parameters reads n_averaged on the host, so a CUDA graph cannot capture it.
        self._network = copy.deepcopy(student).eval().requires_grad_(False)
        self._ema_function = get_ema_multi_avg_fn(decay=1 - 1 / max(horizon, 1))

    def state_dict(self) -> dict[str, Tensor]:
        """Return the averaged parameters and buffers."""
        return self._network.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Overwrite the averaged parameters and buffers in place."""
        self._network.load_state_dict(state)

    def update_ema(self) -> None:
        """Move the floating-point parameters and buffers toward the student's, in place."""
        self._ema_function(_list_float_tensors(self._network), _list_float_tensors(self.student), None)

    @torch.no_grad()
    def predict_logits(self, images: Tensor) -> Tensor:
        """Return contiguous float32 logits of shape `[N, C, H, W]`."""
        logits: Tensor = self._network(images)
        return logits.to(torch.float32, memory_format=torch.contiguous_format)


def _list_float_tensors(network: nn.Module) -> list[Tensor]:
    return [tensor for tensor in chain(network.parameters(), network.buffers()) if tensor.is_floating_point()]


def _compute_dice_scores(logits: Tensor, target: LabelSets) -> tuple[Tensor, Tensor]:
    """Return each class's soft Dice score, and whether it is a foreground class that occurs in the batch."""
    # A source that does not annotate a class has only negatives of it. Counting those would teach the network that the
    # class never occurs in that source's imagery.
    negative = target.negative & target.annotated[:, None]
    true_positives, false_positives, positive_counts = compute_soft_counts(logits, target, negative)
    is_scored = positive_counts > 0
    if target.background is not None:
        is_scored &= torch.arange(target.num_classes, device=logits.device) != target.background
    return 2 * true_positives / (positive_counts + true_positives + false_positives).clamp(min=1), is_scored


def _compute_distillation_loss(logits: Tensor, teacher_logits: Tensor, target: LabelSets) -> Tensor:
    """Return the summed cross-entropy with the teacher, within each label set so that it never contradicts a label."""
    bias = target.lookup(compute_exclusion_bias(target.members, logits.dtype))
    soft_targets = (teacher_logits / _TEACHER_TEMPERATURE + bias).softmax(dim=1)
    return -((soft_targets * (logits + bias).log_softmax(dim=1)).sum(dim=1) * target.labelled).sum()
