"""Creates the optimizer and the learning rate schedule of a training."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR

from rslossbench.config import RunConfig


def create_optimizer(parameters: Sequence[nn.Parameter], encoder: nn.Module | None, config: RunConfig) -> Optimizer:
    """Return a fused optimizer, which `GradScaler` can step without waiting for the device.

    Args:
        parameters: The parameters of the network and the loss.
        encoder: The submodule that `config.encoder_lr` applies to, if there is one.
        config: The options of the run.
    """
    groups: list[dict[str, Any]] = [{"params": parameters}]
    if config.encoder_lr != "same" and encoder is not None:
        encoder_parameters = dict.fromkeys(encoder.parameters())
        groups = [
            {"params": [parameter for parameter in parameters if parameter not in encoder_parameters]},
            {"params": list(encoder_parameters), "lr": config.encoder_lr},
        ]
    # The fused kernels need a gradient to have its parameter's strides, which accumulation into `.grad` ensures.
    # The CPU kernel does not check this.
    if config.optimizer == "adamw":
        return AdamW(groups, config.lr, weight_decay=config.weight_decay, fused=True)
    optimizer = SGD(groups, config.lr, config.momentum, weight_decay=config.weight_decay, fused=True)
    if config.momentum:
        # Fused SGD leaves its own buffers uninitialized if a float16 overflow skips the first step, and fails if a
        # parameter gets its first gradient later than the others.
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def create_scheduler(optimizer: Optimizer, config: RunConfig) -> LRScheduler:
    """Return the schedule of `config`, which peaks at the learning rate of each of the optimizer's groups."""
    if config.schedule != "one-cycle":
        return _WarmupDecayScheduler(optimizer, config)
    peak_rates = [group["lr"] for group in optimizer.param_groups]
    # Cycling would override --momentum.
    return OneCycleLR(optimizer, peak_rates, total_steps=config.steps, cycle_momentum=config.optimizer != "sgd")


class _WarmupDecayScheduler(LRScheduler):
    """A linear warm-up, and then a constant, cosine or polynomial schedule over the remaining steps."""

    def __init__(self, optimizer: Optimizer, config: RunConfig) -> None:
        # Plain values, since a checkpoint holds all attributes and is loaded with `weights_only`.
        self._schedule, self._power = config.schedule, config.polynomial_power
        self._warmup_steps, self._decay_steps = config.warmup_steps, config.steps - config.warmup_steps
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        return [peak_rate * self._compute_factor(self.last_epoch) for peak_rate in self.base_lrs]

    def _compute_factor(self, step: int) -> float:
        if step < self._warmup_steps:
            return (step + 1) / (self._warmup_steps + 1)
        if self._schedule == "constant":
            return 1
        progress = (step - self._warmup_steps) / self._decay_steps
        if self._schedule == "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        return math.pow(1 - progress, self._power)
