"""Replays a training step, or the network's part of it, as CUDA graphs that are verified against eager steps."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from rslossbench.errors import format_error
from rslossbench.labels.label_sets import LabelSets
from rslossbench.losses.base import TrainingState, WatchedState, get_phase
from rslossbench.training import recording
from rslossbench.training.recording import CaptureError, Outputs, Recording
from rslossbench.training.snapshot import Snapshot, check_gradients, check_values, copy_tensors
from rslossbench.training.step import Heads, StepFunction, StepResult


@dataclass
class GraphUsage:
    """The use of CUDA graphs in a run. All its trainings share one instance, which environment.json stores.

    Attributes:
        scope: The part of a step that is replayed. With "compiler", `torch.compile` captures the network.
        reason: Why `scope` is not "step".
        replayed_steps: The number of steps that were replayed.
    """

    scope: Literal["step", "network", "compiler", "none"]
    reason: str | None = None
    replayed_steps: int = 0

    def disable_replay(self, error: Exception) -> None:
        """Make the remaining steps eager, and record `error` as the reason."""
        self.scope = "none"
        self.reason = str(error) if isinstance(error, CaptureError) else f"The capture failed: {format_error(error)}"


class StepGraph:
    """Replays the entire step function, with one graph for each phase of the loss.

    A phase's first step is eager, which initializes kernels and lazy state. The second step captures a graph with
    the first step's inputs, and compares a replay on the new batch with the eager result. The comparison thus detects
    a step number or tensor value that the capture has frozen.

    Args:
        function: The step to capture.
        usage: Enables replays, and receives their count or the reason for disabling them.
        verifies_every_step: Whether to compare every replay with an eager step, not only the first.
    """

    def __init__(self, function: StepFunction, usage: GraphUsage, verifies_every_step: bool = False) -> None:
        self._function = function
        self._usage = usage
        self._verifies_every_step = verifies_every_step
        self._key: Hashable = None
        self._recording: Recording | None = None

    def __call__(self, images: Tensor, target: LabelSets, state: TrainingState) -> StepResult:
        """Return the loss and gradients of a batch, from a replay where possible."""
        if self._usage.scope != "step":
            return self._function(images, target, state)
        batch = _flatten_batch(images, target)
        key = (get_phase(self._function.loss, state), *(tensor.shape for tensor in batch))
        if key != self._key:
            self._key, self._recording = key, None
            self._static_inputs, self._capture_state = copy_tensors(batch), state
            return self._function(images, target, state)
        if self._recording is None or self._verifies_every_step:
            return self._verify_replay(images, target, state)
        self._usage.replayed_steps += 1
        return self._replay_graph(batch)

    def _record_graph(self, target: LabelSets) -> None:
        def run_step() -> Outputs:
            # A new LabelSets, so that its cached properties are computed inside the graph.
            static_fields: dict[str, Any] = dict(zip(target.get_tensors(), self._static_inputs[1:], strict=True))
            static_target = replace(target, **static_fields)
            result = self._function(self._static_inputs[0], static_target, self._capture_state)
            return [result.loss, *result.gradients]

        self._recording = recording.record_function(run_step, self._function.device_config)

    def _replay_graph(self, batch: Sequence[Tensor]) -> StepResult:
        assert self._recording
        for static_input, value in zip(self._static_inputs, batch, strict=True):
            static_input.copy_(value)
        self._recording.replay()
        loss, *gradients = self._recording.outputs
        assert loss is not None
        return StepResult(loss.clone(), gradients)

    def _verify_replay(self, images: Tensor, target: LabelSets, state: TrainingState) -> StepResult:
        """Replay the step and run it eagerly from the same state, and return the eager result."""
        function = self._function
        snapshot = Snapshot([function.network, function.loss], function.device_config)
        try:
            if self._recording is None:
                self._record_graph(target)
                snapshot.check_host_state()
                snapshot.restore()
            replayed = self._replay_graph(_flatten_batch(images, target))
            replayed_state = copy_tensors(snapshot.tensors)
            snapshot.restore()
            eager = function(images.clone(), target, state)
            snapshot.check_host_state()
            check_values("loss", [replayed.loss], [eager.loss])
            check_gradients(replayed.gradients, eager.gradients)
            check_values("module state", replayed_state, snapshot.tensors)
        except Exception as error:  # includes running out of memory, and errors that the step below raises again
            self._usage.disable_replay(error)
        else:
            return eager
        self._recording = None
        snapshot.restore()
        return function(images, target, state)


def _flatten_batch(images: Tensor, target: LabelSets) -> list[Tensor]:
    return [images, *target.get_tensors().values()]


class NetworkGraph:
    """Replays the network's forward and backward passes, and calls the loss eagerly, exactly once per step."""

    def __init__(self, function: StepFunction, usage: GraphUsage) -> None:
        self._function = function
        self._usage = usage
        self._graphed_network: Callable[[Tensor], Sequence[Tensor]] | None = None
        self._state_reads: set[str] = set()
        self._is_first_step = True

    def __call__(self, images: Tensor, target: LabelSets, state: TrainingState) -> StepResult:
        """Return the loss and gradients of a batch, with the network replayed where possible."""
        # An eager first step shows whether the loss uses the network.
        compute_heads = None if self._is_first_step else self._compute_heads
        self._is_first_step = False
        return self._function(images, target, WatchedState(**vars(state), reads=self._state_reads), compute_heads)

    def _compute_heads(self, images: Tensor) -> Heads:
        if self._usage.scope == "network" and "network" in self._state_reads:
            # The loss could freeze layers, add hooks or differentiate twice, none of which a replay would reproduce.
            self._usage.disable_replay(CaptureError("The loss uses state.network, and is not declared capturable."))
        if self._usage.scope == "network" and self._graphed_network is None:
            self._record_graph(images.detach())
        if self._usage.scope != "network" or self._graphed_network is None:
            self._graphed_network = None
            return self._function.compute_heads(images)
        if images.requires_grad or (images.shape, images.dtype) != self._input_signature:
            return self._function.compute_heads(images)
        self._usage.replayed_steps += 1
        # Copies, since the loss may keep logits that the next replay would overwrite.
        head_logits = [logits.clone() for logits in self._graphed_network(images)]
        return list(zip(self._head_weights, head_logits, strict=True))

    def _record_graph(self, images: Tensor) -> None:
        function = self._function
        self._input_signature = (images.shape, images.dtype)
        parameters = [parameter for parameter in function.network.parameters() if parameter.requires_grad]

        def compute_gradients(head_logits: Sequence[Tensor]) -> tuple[list[Tensor], Outputs]:
            proxy_loss = torch.stack([logits.float().square().mean() for logits in head_logits]).sum()
            return copy_tensors(head_logits), torch.autograd.grad(proxy_loss, parameters, allow_unused=True)

        snapshot = Snapshot([function.network], function.device_config)
        try:
            # Capture with the samples reversed, so that the comparison detects frozen tensor values.
            graphed_network = recording.record_module(_LogitsModule(function), images.flip(0), function.device_config)
            snapshot.check_host_state()
            snapshot.restore()
            replayed_logits, replayed_gradients = compute_gradients(graphed_network(images))
            replayed_state = copy_tensors(snapshot.tensors)
            snapshot.restore()
            self._head_weights, head_logits = zip(*function.compute_heads(images), strict=True)
            eager_logits, eager_gradients = compute_gradients(head_logits)
            check_values("output", replayed_logits, eager_logits)
            check_gradients(replayed_gradients, eager_gradients)
            check_values("module state", replayed_state, snapshot.tensors)
            self._graphed_network = graphed_network
        except Exception as error:
            self._usage.disable_replay(error)
        snapshot.restore()


class _LogitsModule(nn.Module):
    """Adapts the network to `make_graphed_callables`, which requires a module that returns only tensors."""

    def __init__(self, function: StepFunction) -> None:
        super().__init__()
        self.network = function.network
        self._compute_heads = function.compute_heads

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(logits for _, logits in self._compute_heads(images))
