"""Losses and networks for testing graph replay. Most of them cannot be replayed correctly."""

import random
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

import rslossbench
from rslossbench import LabelSetLoss


def compute_cross_entropy(logits, target):
    return F.cross_entropy(logits, target.labels, reduction="none").mean()


class Stateless(LabelSetLoss):
    def compute(self, logits, target):
        return compute_cross_entropy(logits, target)


class HostRead(LabelSetLoss):
    def compute(self, logits, target):
        loss = compute_cross_entropy(logits, target)
        return loss / (1 + loss.item())


class MaskIndex(LabelSetLoss):
    def compute(self, logits, target):
        return F.cross_entropy(logits.movedim(1, -1)[target.labelled], target.labels[target.labelled])


class StepWeight(LabelSetLoss):
    """Scales the loss by a Python value that depends on the step."""

    weights = (1.0,)

    def prepare(self, images, target, state):
        type(self).weights = (1 + state.step / state.steps,)
        return images, target

    def compute(self, logits, target):
        return self.weights[0] * compute_cross_entropy(logits, target)


class LateSwitch(LabelSetLoss):
    """Changes the images in the last quarter of the run, long after a capture."""

    def prepare(self, images, target, state):
        return (images / 2 if state.step >= 0.75 * state.steps else images), target

    compute = Stateless.compute


class PhasedSwitch(LateSwitch):
    def get_phase(self, state):
        return state.step >= 0.75 * state.steps


class WrongPhase(LateSwitch):
    def get_phase(self, state):
        return state.step >= 0.5 * state.steps


class CallCounter(LabelSetLoss):
    def __init__(self):
        super().__init__()
        self.call_count = 0

    def compute(self, logits, target):
        self.call_count += 1
        return (1 + (self.call_count > 15)) * compute_cross_entropy(logits, target)


class HelperCounter(LabelSetLoss):
    def __init__(self):
        super().__init__()
        self.statistics = SimpleNamespace(call_count=0)

    def compute(self, logits, target):
        self.statistics.call_count += 1
        return (1 + (self.statistics.call_count > 1000)) * compute_cross_entropy(logits, target)


class HostRandom(LabelSetLoss):
    def compute(self, logits, target):
        return (0.5 + torch.rand(())) * compute_cross_entropy(logits, target)


class RunningMean(LabelSetLoss):
    """Stores its state in a buffer, and updates it in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(()))

    def compute(self, logits, target):
        loss = compute_cross_entropy(logits, target)
        self.mean.lerp_(loss.detach(), 0.5)
        return loss / self.mean.clone()


class LogitMemory(LabelSetLoss):
    """Stores the previous step's logits."""

    previous = None

    def compute(self, logits, target):
        previous, self.previous = self.previous, logits.detach()
        return compute_cross_entropy(logits, target) + (0 if previous is None else (logits - previous).square().mean())


class Freezing(LabelSetLoss):
    """Freezes the network's first weight halfway through the run."""

    def prepare(self, images, target, state):
        if state.step >= state.steps / 2:
            next(state.network.parameters()).requires_grad_(False)
        return images, target

    compute = Stateless.compute


class Resizing(LabelSetLoss):
    """Drops a sample at every third step."""

    def prepare(self, images, target, state):
        if state.step % 3:
            return images, target
        return images[1:], rslossbench.LabelSets.from_labels(target.labels[1:], target.num_classes)

    compute = Stateless.compute


class PixelNetwork(nn.Sequential):
    def __init__(self, bands, classes):
        super().__init__(nn.Conv2d(bands, 8, 1), nn.BatchNorm2d(8), nn.Dropout(0.2), nn.Conv2d(8, classes, 1))


class PythonRandomNetwork(PixelNetwork):
    def forward(self, images):
        return super().forward(images * (1 + random.random()))


LOSSES = {
    "stateless": Stateless,
    "host-read": HostRead,
    "mask-index": MaskIndex,
    "step-weight": StepWeight,
    "late-switch": LateSwitch,
    "phased-switch": PhasedSwitch,
    "wrong-phase": WrongPhase,
    "call-counter": CallCounter,
    "helper-counter": HelperCounter,
    "host-random": HostRandom,
    "running-mean": RunningMean,
    "logit-memory": LogitMemory,
    "freezing": Freezing,
    "resizing": Resizing,
}


def register_with_and_without_declaration(register, component_classes):
    for name, component_class in component_classes.items():
        register(name, component_class)
        register(f"declared-{name}", type(component_class.__name__, (component_class,), {"capturable": True}))


@rslossbench.hookimpl
def register_losses(register):
    register_with_and_without_declaration(register, LOSSES)


@rslossbench.hookimpl
def register_models(register):
    register_with_and_without_declaration(register, {"network": PixelNetwork, "python-random": PythonRandomNetwork})
