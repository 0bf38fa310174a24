"""Implements `--networks per-class`: a binary network for each class, like the separate models of Kong et al."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rslossbench.data.scenes import LabelledSource, TrainingData
from rslossbench.labels.table import LabelTable
from rslossbench.methods.base import HostChunk, MethodState, PredictionChunk, PredictionInput
from rslossbench.methods.ensemble import merge_states, select_state, sum_parameter_counts
from rslossbench.methods.network import NetworkMethod
from rslossbench.metrics import NO_PREDICTION, ParameterCounts
from rslossbench.training.trainer import CurvePoint


def make_binary_tasks(data: TrainingData) -> dict[int, TrainingData]:
    """Return one-vs-rest data by class index, for each foreground class that a training source annotates."""
    tasks = {}
    for index, name in enumerate(data.classes):
        if index != data.background and (train_sources := _binarize_sources(data.train, index)):
            tasks[index] = TrainingData(["rest", name], 0, train_sources, _binarize_sources(data.val, index))
    return tasks


def _binarize_sources(sources: Sequence[LabelledSource], class_index: int) -> list[LabelledSource]:
    """Return the sources that annotate a class, with that class mapped to 1 and all others to 0."""
    binary_sources = []
    for source in sources:
        if source.label_table.annotated[class_index]:
            members = source.label_table.members[1:]  # code 0 is unlabelled in every table
            label_sets = [{int(index == class_index) for index in np.flatnonzero(row)} for row in members]
            binary_sources.append(replace(source, label_table=LabelTable.from_label_sets(label_sets, 2, 0)))
    return binary_sources


@dataclass
class OneVsRestMethod:
    """A `Method` that trains one binary network per foreground class, each for all of `config.steps`.

    Attributes:
        template: An unfitted two-class method, which is copied for each class.
        num_classes: The number of classes of the dataset.
        background: The index of the background class, if there is one.
        curve: The learning curves of all networks, with a "class" column.
    """

    template: NetworkMethod
    num_classes: int
    background: int | None
    curve: list[CurvePoint] = field(default_factory=list)
    _binary_methods: dict[int, NetworkMethod] = field(default_factory=dict)

    @property
    def receptive_radius(self) -> float:
        """The maximum receptive-field radius of the networks."""
        return max(method.receptive_radius for method in self._binary_methods.values())

    @property
    def total_steps(self) -> int:
        """The training steps of all networks, including those that `fit` has not built yet."""
        return len(self._binary_methods) * next(iter(self._binary_methods.values())).total_steps

    def describe_environment(self) -> dict[str, Any]:
        """Return the fields of environment.json, which all networks share."""
        return self.template.describe_environment()

    def count_parameters(self) -> ParameterCounts | None:
        """Return the sums over all networks."""
        return sum_parameter_counts(self._binary_methods.values())

    def fit(self, data: TrainingData, seed: int) -> None:
        """Train the networks sequentially, all with the same `seed`."""
        tasks = make_binary_tasks(data)
        self._binary_methods = {index: replace(self.template) for index in tasks}
        for index, method in self._binary_methods.items():
            method.fit(tasks[index], seed)
            self.curve += [{"class": index, **point} for point in method.curve]

    def predict_chunks(self, scenes: Sequence[PredictionInput], tta: bool = False) -> Iterator[PredictionChunk]:
        """Yield chunks that have each network's mask, and the class with the highest probability."""
        streams = [method.predict_chunks(scenes, tta) for method in self._binary_methods.values()]
        for chunks in zip(*streams, strict=True):
            is_valid = chunks[0].classes != NO_PREDICTION
            scores = np.zeros((self.num_classes, *is_valid.shape), dtype=np.float32)
            masks = np.zeros(scores.shape, dtype=np.bool_)
            for index, chunk in zip(self._binary_methods, chunks, strict=True):
                assert chunk.scores is not None
                total = chunk.scores.sum(axis=0)
                np.divide(chunk.scores[1], total, out=scores[index], where=total > 0)
                masks[index] = chunk.classes == 1
            if self.background is not None:
                scores[self.background] = 1 - scores.max(axis=0)
                masks[self.background] = is_valid & ~masks.any(axis=0)
            classes = np.where(is_valid, scores.argmax(axis=0), NO_PREDICTION).astype(np.uint8)
            yield HostChunk(chunks[0].rows, classes, scores, masks)

    def state(self) -> MethodState:
        """Return the weights of all networks, with the class index as a prefix of each name."""
        return merge_states(self._binary_methods)

    def restore(self, state: MethodState) -> None:
        """Build and load a network for each class that has weights in `state`."""
        for index in range(self.num_classes):
            if class_state := select_state(state, index):
                self._binary_methods[index] = replace(self.template)
                self._binary_methods[index].restore(class_state)
