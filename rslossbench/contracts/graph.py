"""The contract of a component with `capturable = True`: replaying a trace of one step must reproduce eager steps."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor, nn

from rslossbench.contracts import CLASS_NAMES
from rslossbench.errors import UserError
from rslossbench.labels.label_sets import LabelSets
from rslossbench.losses.adapter import adapt_loss
from rslossbench.losses.base import TrainingState, WatchedState
from rslossbench.losses.cross_entropy import CrossEntropy
from rslossbench.models.patch.base import DescribingNetwork, PatchNetwork
from rslossbench.training.device import DeviceConfig
from rslossbench.training.graphs import GraphUsage, StepGraph
from rslossbench.training.normalized_network import NormalizedNetwork
from rslossbench.training.step import StepFunction

type _Batch = tuple[Tensor, LabelSets]

_DEVICE_CONFIG = DeviceConfig(torch.device("cpu"), "float32")
_BAND_COUNT = 3
_NUM_CLASSES = len(CLASS_NAMES)
_STEP_COUNT = 100_000
# Geometric spacing covers schedules that are defined in steps, and linear spacing those defined as a fraction of a run.
_LOSS_STEPS = sorted({*map(int, np.geomspace(1, _STEP_COUNT - 1, 20)), *range(0, _STEP_COUNT, _STEP_COUNT // 20)})
_NETWORK_STEPS = range(5)


def check_loss_replay(make_loss: Callable[[], nn.Module], make_target: Callable[[], LabelSets]) -> None:
    """Raise `UserError` unless replays match eager steps throughout a run, on full and on partial labels."""

    def make_batch() -> _Batch:
        target = make_target()
        return torch.randn(*target.codes.shape, _BAND_COUNT), target

    for fully_labelled in (False, True):
        network = NormalizedNetwork(nn.Conv2d(_BAND_COUNT, _NUM_CLASSES, 1), _BAND_COUNT)
        loss = make_loss()
        state_reads: set[str] = set()
        states = (WatchedState(network, step, _STEP_COUNT, fully_labelled, state_reads) for step in _LOSS_STEPS)
        _check_replay(network, adapt_loss(loss), make_batch, states)
        if "step" in state_reads and not hasattr(loss, "get_phase"):
            raise UserError(
                "The loss reads state.step, which is constant in a replay. Define get_phase, or remove capturable."
            )


def check_network_replay(network: NormalizedNetwork, crop: int, margin: int) -> None:
    """Raise `UserError` unless replays match eager steps in each training stage of the network."""
    model, output_size = network.network, crop - 2 * margin
    if isinstance(model, DescribingNetwork):  # only its head is trained
        with torch.no_grad():
            features = model.describe(network.normalize(torch.randn(1, crop, crop, len(network.mean))))
        network, crop, output_size = NormalizedNetwork(model.head, features.shape[1]), 1, 1

    def make_batch() -> _Batch:
        labels = torch.randint(_NUM_CLASSES, (2, output_size, output_size))
        return torch.randn(2, crop, crop, len(network.mean)), LabelSets.from_labels(labels, _NUM_CLASSES)

    stages = model.stages if isinstance(model, PatchNetwork) else PatchNetwork.stages
    for stage in stages:
        if isinstance(model, PatchNetwork):
            model.stage = stage
        states = (TrainingState(network, step, _STEP_COUNT) for step in _NETWORK_STEPS)
        _check_replay(network, CrossEntropy(), make_batch, states)


def _check_replay(
    network: NormalizedNetwork, loss: nn.Module, make_batch: Callable[[], _Batch], states: Iterable[TrainingState]
) -> None:
    usage = GraphUsage("step")
    graph = StepGraph(StepFunction(network.train(), loss, _DEVICE_CONFIG), usage, verifies_every_step=True)
    for state in states:
        graph(*make_batch(), state)
        if usage.reason:
            raise UserError(usage.reason)
