"""An ensemble: several methods that are fitted separately, and the weighted mean of their probabilities."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rslossbench.config import RunConfig
from rslossbench.data.scenes import TrainingData
from rslossbench.methods.base import (
    HostChunk,
    Method,
    MethodState,
    PredictionChunk,
    PredictionInput,
    compute_probabilities,
    predict_scenes,
)
from rslossbench.metrics import NO_PREDICTION, ParameterCounts


@dataclass
class EnsembleMethod:
    """A `Method` whose prediction is the weighted mean of its members' class probabilities.

    Attributes:
        config: The options of the run, which has `members`.
        members: The unfitted method of each of them.
        classes: The class names.
        on_member_start: Is called before each member is fitted.
    """

    config: RunConfig
    members: Sequence[Method]
    classes: Sequence[str]
    on_member_start: Callable[[], None] = lambda: None
    _started_count: int = field(default=0, init=False)

    @property
    def receptive_radius(self) -> float:
        """The maximum receptive-field radius of the members."""
        return max(member.receptive_radius for member in self.members)

    @property
    def total_steps(self) -> int | None:
        """The training steps of all networks. One that `fit` has not built yet is assumed to have a single stage."""
        pending_configs = self.config.member_configs[self._started_count :]
        step_count = sum(member.total_steps or 0 for member in self.members[: self._started_count])
        return step_count + sum(config.steps for config in pending_configs if config.is_network) or None

    @property
    def curve(self) -> list[dict[str, Any]]:
        """The learning curves of all members. The "stage" column has INDEX:MODEL, followed by the member's stage."""
        points = [
            {**point, "stage": ":".join(filter(None, (str(index), config.model, point.get("stage"))))}
            for index, (config, member) in enumerate(zip(self.config.member_configs, self.members, strict=True))
            for point in member.curve
        ]
        empty_point = dict.fromkeys(["stage", *(column for point in points for column in point)])
        return [empty_point | point for point in points]

    def describe_environment(self) -> dict[str, Any]:
        """Return the members' fields of environment.json. Where they differ, the last network's value is used."""
        return {key: value for member in self.members for key, value in member.describe_environment().items()}

    def count_parameters(self) -> ParameterCounts | None:
        """Return the sums over all members, or None if the size of one is unknown."""
        return sum_parameter_counts(self.members)

    def fit(self, data: TrainingData, seed: int) -> None:
        """Fit the members sequentially, each with the seed that `RunConfig.member_configs` derives from `seed`."""
        configs = self.config.model_copy(update={"seed": seed}).member_configs
        for index, (config, member) in enumerate(zip(configs, self.members, strict=True)):
            self.on_member_start()
            self._started_count = index + 1
            member.fit(data, config.seed)

    def predict_chunks(self, scenes: Sequence[PredictionInput], tta: bool = False) -> Iterator[PredictionChunk]:
        """Yield chunks whose scores are the mean probabilities. `tta` applies to the members that are networks."""
        weights = [member.weight for member in self.config.members]
        for streams in zip(*(predict_scenes(member, scenes, tta) for member in self.members), strict=True):
            yield from average_chunks(streams, [self.classes] * len(streams), weights)

    def state(self) -> MethodState:
        """Return the arrays of all members, with the member's index as a prefix of each name."""
        return merge_states(dict(enumerate(self.members)))

    def restore(self, state: MethodState) -> None:
        """Load a result of `state()` into the members."""
        self._started_count = len(self.members)
        for index, member in enumerate(self.members):
            member.restore(select_state(state, index))


def sum_parameter_counts(methods: Iterable[Method]) -> ParameterCounts | None:
    """Return the total size of fitted `methods`, or None if the size of one is unknown."""
    total = ParameterCounts(0, 0)
    for method in methods:
        if (counts := method.count_parameters()) is None:
            return None
        total = ParameterCounts(total.total + counts.total, total.trainable + counts.trainable)
    return total


def merge_states(methods: Mapping[int, Method]) -> MethodState:
    """Return the arrays of all `methods`, with the method's key as a prefix of each name."""
    return {f"{index}.{name}": array for index, method in methods.items() for name, array in method.state().items()}


def select_state(state: MethodState, index: int) -> MethodState:
    """Return the arrays of the method `index` in a result of `merge_states`."""
    prefix = f"{index}."
    return {name.removeprefix(prefix): array for name, array in state.items() if name.startswith(prefix)}


def average_chunks(
    streams: Sequence[Iterator[PredictionChunk]],
    class_lists: Sequence[Sequence[str]],
    weights: Sequence[float] | None = None,
) -> Iterator[PredictionChunk]:
    """Average several predictions of one scene. A pixel that any of them leaves without a class gets none.

    Args:
        streams: The chunks of each prediction, which may divide the rows differently.
        class_lists: The class names of each prediction. The result has the order of the first.
        weights: The positive weight of each prediction. By default, they are equal.

    Yields:
        Chunks whose scores are the weighted mean probabilities.
    """
    orders = [[classes.index(name) for name in class_lists[0]] for classes in class_lists]
    factors = [weight / max(weights) for weight in weights] if weights else [1.0] * len(streams)  # fit in float32
    buffers = [np.empty((0, 0, 0), np.float32)] * len(streams)
    top = 0
    while True:
        for index, (stream, order) in enumerate(zip(streams, orders, strict=True)):
            if not buffers[index].size and (chunk := next(stream, None)):
                buffers[index] = compute_probabilities(chunk, len(order))[order]
                buffers[index] *= factors[index]
        if not (row_count := min(buffer.shape[1] for buffer in buffers)):
            return
        scores = np.asarray(sum(buffer[:, :row_count] for buffer in buffers) / sum(factors))
        classes = np.where(np.isnan(scores[0]), NO_PREDICTION, scores.argmax(axis=0)).astype(np.uint8)
        yield HostChunk(slice(top, top + row_count), classes, scores)
        buffers, top = [buffer[:, row_count:] for buffer in buffers], top + row_count
