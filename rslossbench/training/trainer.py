"""The training loop."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from rslossbench._utils.scheduling import read_clock
from rslossbench.config import RunConfig
from rslossbench.errors import UserError, format_error
from rslossbench.labels.label_sets import LabelSets
from rslossbench.losses.base import TrainingState
from rslossbench.training.batches import BatchLoader
from rslossbench.training.checkpoints import CheckpointManager
from rslossbench.training.device import DeviceConfig
from rslossbench.training.divergence import DivergenceError
from rslossbench.training.graphs import GraphUsage, NetworkGraph, StepGraph
from rslossbench.training.intervals import get_log_interval, get_validation_interval
from rslossbench.training.normalized_network import NormalizedNetwork
from rslossbench.training.optimization import create_optimizer, create_scheduler
from rslossbench.training.selection import CheckpointSelector
from rslossbench.training.step import HeadsFunction, StepFunction
from rslossbench.training.token_batches import TokenBatches
from rslossbench.training.transfers import Download
from rslossbench.training.validation import Validator

_MAX_QUEUED_STEPS = 50  # enough to keep the device busy while another run holds the host lock

type CurvePoint = dict[str, float | str | None]
"""A row of curves.csv."""
type StepCallback = Callable[[int, Mapping[str, Any] | None], None]
"""Receives the number of completed steps, and any new curve point, which also has "val_crops_iou" by class.

On CUDA it is called only with a point.
"""


@dataclass(frozen=True)
class _PendingPoint:
    """A curve point whose values the device may not have computed yet."""

    step: int
    lr: float
    prediction: Download | None
    mean_loss: Download


@dataclass
class Trainer:
    """Optimizes the parameters of a network, and those of its loss.

    Attributes:
        network: The network, on the device.
        loss: A module that takes [N, C, H, W] logits and `LabelSets`, on the device.
        device_config: The device and the precision.
        config: The options of the run. Read a new training option as `self.config.NAME`.
        fully_labelled: Whether every training label is a single class.
        graphs: Which part of a step is replayed as a CUDA graph. The trainer updates it.
        heads_function: The network's forward pass, which may be compiled.
    """

    network: NormalizedNetwork
    loss: nn.Module
    device_config: DeviceConfig
    config: RunConfig
    fully_labelled: bool = False
    graphs: GraphUsage = field(default_factory=lambda: GraphUsage("none"))
    heads_function: HeadsFunction = NormalizedNetwork.heads

    def __post_init__(self) -> None:
        if self.config.freeze == "encoder":
            self.network.freeze_encoder()
        self.scaler = torch.GradScaler(
            self.device_config.device.type, enabled=self.device_config.precision == "float16"
        )
        function = StepFunction(self.network, self.loss, self.device_config, self.scaler.scale, self.heads_function)
        graph_class = NetworkGraph if self.graphs.scope == "network" else StepGraph
        self._compute_gradients = graph_class(function, self.graphs)
        self._parameters = function.parameters
        self.optimizer = create_optimizer(self._parameters, self.network.get_encoder(), self.config)
        self.scheduler = create_scheduler(self.optimizer, self.config)
        self._selector = CheckpointSelector(self.network, self.config) if self.config.selects_checkpoint else None
        self.curve: list[CurvePoint] = []
        self._unlogged_losses: list[Tensor] = []

    def step(self, images: Tensor, target: LabelSets) -> Tensor:
        """Update the parameters once. This waits for the device only to verify a new graph.

        Args:
            images: [N, H, W, bands] pixel values.
            target: The labels of the network's output pixels.

        Returns:
            The detached scalar loss, on the device.
        """
        state = TrainingState(self.network, self.scheduler.last_epoch, self.config.steps, self.fully_labelled)
        result = self._compute_gradients(images, target, state)
        for parameter, gradient in zip(self._parameters, result.gradients, strict=True):
            parameter.grad = gradient
        # The update stays outside the graph: one-cycle also changes Adam's beta1, which the kernel takes as a scalar.
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        # The gradients may be a graph's static buffers, into which a later eager step must not accumulate.
        self.optimizer.zero_grad(set_to_none=True)
        return result.loss

    def train(
        self,
        batches: BatchLoader | TokenBatches,
        validator: Validator | None,
        on_step: StepCallback,
        checkpoints: CheckpointManager | None,
    ) -> list[CurvePoint]:
        """Train up to step `config.steps` or an early stop, from the latest checkpoint if there is one.

        Args:
            batches: The training batches.
            validator: Computes the validation score, if there is validation data. Checkpoint selection needs it.
            on_step: Receives the progress.
            checkpoints: Loads and saves the training state, if given.

        Returns:
            The learning curve. With checkpoint selection, its column "kept" is 1 at the step of the final weights.

        Raises:
            DivergenceError: If the loss or the network's output is not finite.
            UserError: If the checkpoint does not match the network or the loss.
        """
        selector = self._selector
        log_interval, validation_interval = get_log_interval(self.config), get_validation_interval(self.config)
        start_step, start_time = 0, read_clock()
        if checkpoints and (state := self._resume_training(checkpoints)):
            start_step = state["step"]
            start_time -= state["seconds"]
            on_step(start_step, None)
        self.network.train()
        pending_points: deque[_PendingPoint] = deque()
        steps = range(start_step, start_step if selector and selector.should_stop else self.config.steps)
        for step, batch in enumerate(batches.iter_batches(steps), start=start_step + 1):
            is_last_step = step == self.config.steps
            should_validate = step % validation_interval == 0 or is_last_step
            lr = float(self.scheduler.get_last_lr()[0])
            self._unlogged_losses.append(self.step(*batch))
            if step % log_interval == 0 or should_validate:
                pending_points.append(self._enqueue_point(step, lr, validator if should_validate else None))
            elif not self.device_config.is_asynchronous:
                on_step(step, None)
            should_save = checkpoints is not None and checkpoints.is_due(is_last_step)
            # Selection needs the score before the next step changes the weights.
            max_lag = 0 if is_last_step or should_save or (selector and should_validate) else _MAX_QUEUED_STEPS
            while pending_points and (step - pending_points[0].step >= max_lag or pending_points[0].mean_loss.is_ready):
                pending_point = pending_points.popleft()
                on_step(pending_point.step, self._resolve_point(pending_point, validator, start_time))
            is_last_step |= selector is not None and selector.should_stop
            # The last step may have become due while the host waited for the device.
            if checkpoints and (should_save or (is_last_step and checkpoints.is_due(is_last_step))):
                checkpoints.save(self._get_state(step, read_clock() - start_time))
            if is_last_step:
                break
        if selector is None:
            return self.curve
        kept_step = selector.restore_kept_weights()
        return [{**point, "kept": int(point["step"] == kept_step)} for point in self.curve]

    def _enqueue_point(self, step: int, lr: float, validator: Validator | None) -> _PendingPoint:
        """Queue the device work for a curve point, without waiting for it."""
        prediction = None
        if validator:
            self.network.eval()
            prediction = validator.predict_crops()
            self.network.train()
        losses, self._unlogged_losses = self._unlogged_losses, []
        return _PendingPoint(step, lr, prediction, Download(torch.stack(losses).mean()))

    def _resolve_point(self, point: _PendingPoint, validator: Validator | None, start_time: float) -> dict[str, Any]:
        """Wait for the values of a point, and add it to the curve and the selector. Return it for `StepCallback`."""
        loss = point.mean_loss.wait()[0].item()
        if not math.isfinite(loss):
            raise DivergenceError(f"the loss is {loss} at step {point.step}")
        metrics = validator.compute_metrics(point.prediction) if validator and point.prediction else {}
        miou = metrics.get("miou")
        if self._selector and miou is not None:
            self._selector.add_score(point.step, miou)
        seconds = round(read_clock() - start_time, 3)
        self.curve.append(
            {"step": point.step, "seconds": seconds, "lr": point.lr, "loss": loss, "val_crops_miou": miou}
        )
        return {**self.curve[-1], "val_crops_iou": metrics.get("iou")}

    @property
    def _stateful_objects(self) -> dict[str, Any]:
        objects = {name: getattr(self, name) for name in ("network", "loss", "optimizer", "scheduler", "scaler")}
        return objects | ({"selector": self._selector} if self._selector else {})

    def _get_state(self, step: int, seconds: float) -> dict[str, Any]:
        """Return everything that the next step depends on. The batches are a function of the step."""
        return {
            "step": step,
            "seconds": seconds,
            "curve": self.curve,
            "unlogged_losses": self._unlogged_losses,
            "rng_state": self.device_config.get_rng_state(),
            **{name: stateful.state_dict() for name, stateful in self._stateful_objects.items()},
        }

    def _resume_training(self, checkpoints: CheckpointManager) -> Mapping[str, Any] | None:
        """Restore and return the saved state, if there is one."""
        state = checkpoints.load_next(self.device_config)
        if state is None:
            return None
        try:
            for name, stateful in self._stateful_objects.items():
                stateful.load_state_dict(state[name])
            self.device_config.set_rng_state(state["rng_state"])
            self.curve = state["curve"]
            self._unlogged_losses = [loss.to(self.device_config.device) for loss in state["unlogged_losses"]]
        except Exception as error:  # for example, a plugin that adds modules during training
            checkpoints.remove_all()
            raise UserError(
                f"The checkpoint does not match the network or the loss ({format_error(error)}), and was deleted. "
                "Repeat the command to train from step 0."
            ) from error
        return state
