"""Computes the loss and gradients of a batch. Eager steps and graph captures run this same code."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from rslossbench.augmentations.mixing import MixedLabelSets
from rslossbench.labels.label_sets import LabelSets
from rslossbench.losses.base import TrainingState, prepare_batch
from rslossbench.training.device import DeviceConfig
from rslossbench.training.normalized_network import NormalizedNetwork
from rslossbench.training.recording import Outputs

type Heads = list[tuple[float, Tensor]]
"""The weight and the [N, C, h, w] logits of each head that the loss is applied to."""
type HeadsFunction = Callable[[NormalizedNetwork, Tensor], Heads]


@dataclass(frozen=True)
class StepResult:
    """The result of a forward and a backward pass.

    Attributes:
        loss: The detached scalar loss.
        gradients: The gradient or None for each of `StepFunction.parameters`. They may be a graph's static buffers,
            which the next replay overwrites.
    """

    loss: Tensor
    gradients: Outputs


@dataclass
class StepFunction:
    """A training step without the parameter update.

    Attributes:
        network: The network.
        loss: A module that takes [N, C, h, w] logits and `LabelSets`.
        device_config: The precision of the forward pass.
        scale_loss: Applied to the loss before the backward pass, such as `GradScaler.scale`.
        heads_function: The network's forward pass, which may be compiled.
    """

    network: NormalizedNetwork
    loss: nn.Module
    device_config: DeviceConfig
    scale_loss: Callable[[Tensor], Tensor] = lambda loss: loss
    heads_function: HeadsFunction = NormalizedNetwork.heads

    @cached_property
    def parameters(self) -> list[nn.Parameter]:
        """The distinct parameters of the network and the loss."""
        return list(dict.fromkeys([*self.network.parameters(), *self.loss.parameters()]))

    def compute_heads(self, images: Tensor) -> Heads:
        """Run the network on [N, H, W, bands] `images` under autocast."""
        with self.device_config.autocast():
            return self.heads_function(self.network, images)

    def __call__(
        self,
        images: Tensor,
        target: LabelSets,
        state: TrainingState,
        compute_heads: Callable[[Tensor], Heads] | None = None,
    ) -> StepResult:
        """Run `prepare`, the network, the loss and the backward pass.

        Every parameter's `grad` must be None before the call, and is None after it.

        Args:
            images: [N, H, W, bands] pixel values.
            target: The labels of the network's output pixels.
            state: The argument of the loss's `prepare`.
            compute_heads: Overrides `self.compute_heads`.
        """
        mixing = None
        if isinstance(target, MixedLabelSets):  # the loss, and any teacher in it, receives the unmixed samples
            mixing, target = target, target.get_label_sets()
        # A separate autocast block, or the network would reuse cached weight casts that were made without gradients.
        with self.device_config.autocast():
            images, target = prepare_batch(self.loss, images, target, state)
        heads = (compute_heads or self.compute_heads)(mixing.mix_images(images) if mixing else images)
        if mixing:
            heads = [(weight, mixing.unmix_logits(logits)) for weight, logits in heads]
        (weight, logits), *other_heads = heads
        loss: Tensor = weight * self.loss(logits.float(), target)
        for weight, logits in other_heads:
            loss = loss + weight * self.loss(logits.float(), target)
        try:
            torch.autograd.backward(self.scale_loss(loss))
            return StepResult(loss.detach(), [parameter.grad for parameter in self.parameters])
        finally:
            for parameter in self.parameters:
                parameter.grad = None
