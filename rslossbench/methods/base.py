"""The `Method` protocol that runs and inference use, and its implementation for estimators. This needs no torch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import batched, groupby
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.grid import VALUES_PER_CHUNK, iter_row_slices
from rslossbench.data.scenes import Imagery, TrainingData
from rslossbench.labels.table import LabelTable
from rslossbench.metrics import NO_PREDICTION, ConfusionCounts, ParameterCounts

type MethodState = Mapping[str, NDArray[Any]]
"""The arrays of weights.safetensors, by name."""
type RegionFilter = Callable[[slice, slice], bool]
"""Returns whether any pixel in the given rows and columns needs a prediction."""
type PredictionInput = tuple[Imagery, RegionFilter]

_MAX_SCENES_PER_BATCH = 32  # `predict` keeps the files of a batch open
_PROBABILITIES_METHOD = "predict_probabilities"


class PredictionChunk(Protocol):
    """Consecutive rows of a scene's prediction."""

    @property
    def rows(self) -> slice:
        """The rows of the scene that the chunk covers."""

    @property
    def classes(self) -> NDArray[np.uint8]:
        """[rows, W] class indices, with `NO_PREDICTION` for nodata."""

    @property
    def scores(self) -> NDArray[np.float32] | None:
        """[C, rows, W] values proportional to each pixel's probabilities, if the method has any."""

    def count_pixels(self, members: NDArray[np.bool_], codes: NDArray[Any]) -> ConfusionCounts:
        """Compare the prediction with [rows, W] `codes`, which index the [K, C] label sets `members`."""


@dataclass(frozen=True, eq=False)
class HostChunk:
    """A `PredictionChunk` of NumPy arrays."""

    rows: slice
    classes: NDArray[np.uint8]
    scores: NDArray[np.float32] | None = None
    masks: NDArray[np.bool_] | None = None
    """[C, rows, W] masks of a method that predicts each class separately. They may overlap, and determine the IoU."""

    def count_pixels(self, members: NDArray[np.bool_], codes: NDArray[Any]) -> ConfusionCounts:
        """Compare the prediction with [rows, W] `codes`, which index the [K, C] label sets `members`."""
        return ConfusionCounts.from_prediction(members, codes, self.classes, self.masks)


def compute_probabilities(chunk: PredictionChunk, class_count: int) -> NDArray[np.float32]:
    """Return [C, rows, W] probabilities, with NaN where there is no prediction. Without scores, they are one-hot."""
    scores = chunk.scores
    if scores is None:
        scores = (np.arange(class_count)[:, None, None] == chunk.classes).astype(np.float32)
    total = scores.sum(axis=0)
    return np.asarray(scores / np.where((chunk.classes == NO_PREDICTION) | (total == 0), np.float32(np.nan), total))


class ScenePredictor(Protocol):
    """The part of a fitted method that scoring and inference use."""

    @property
    def receptive_radius(self) -> float:
        """The maximum distance, in pixels, at which an input pixel affects a prediction."""

    def predict_chunks(self, scenes: Sequence[PredictionInput], tta: bool = False) -> Iterator[PredictionChunk]:
        """Predict scenes of equal shape.

        Args:
            scenes: The imagery of each scene, and a filter. Pixels that the filter excludes may get any value.
            tta: Whether a network averages the eight flips and rotations of the imagery.

        Yields:
            The chunks of each scene in order, from top to bottom.
        """


class Method(ScenePredictor, Protocol):
    """A model with its fitting procedure: a network and a loss, one such pair per class, or an estimator."""

    @property
    def curve(self) -> Sequence[Mapping[str, Any]]:
        """The rows of the learning curve, if the method has one."""

    @property
    def total_steps(self) -> int | None:
        """The training steps over all networks and stages, or None for an estimator."""

    def describe_environment(self) -> dict[str, Any]:
        """Return the fields that the method adds to environment.json."""

    def count_parameters(self) -> ParameterCounts | None:
        """Return the size of the fitted model, or None if it is unknown."""

    def fit(self, data: TrainingData, seed: int) -> None:
        """Fit the model to `data.train`. All randomness derives from `seed`."""

    def state(self) -> MethodState:
        """Return the fitted arrays."""

    def restore(self, state: MethodState) -> None:
        """Load a result of `state()`, instead of calling `fit`."""


def batch_by_shape[Item](
    items: Iterable[Item], get_shape: Callable[[Item], tuple[int, int]], band_count: int
) -> Iterator[list[Item]]:
    """Group consecutive scenes of equal shape for one `predict_chunks` call, so that small ones share batches."""
    for (height, width), group in groupby(items, get_shape):
        batch_size = min(_MAX_SCENES_PER_BATCH, max(1, VALUES_PER_CHUNK // (height * width * band_count)))
        yield from map(list, batched(group, batch_size))


def predict_scenes(
    method: ScenePredictor, scenes: Sequence[PredictionInput], tta: bool = False
) -> Iterator[Iterator[PredictionChunk]]:
    """Return an iterator of chunks for each scene. Each must be exhausted before the next one is requested."""
    scene_index = -1

    def get_scene_index(chunk: PredictionChunk) -> int:
        nonlocal scene_index
        if chunk.rows.start == 0:
            scene_index += 1
        return scene_index

    return (chunks for _, chunks in groupby(method.predict_chunks(scenes, tta), get_scene_index))


@runtime_checkable
class Estimator(Protocol):
    """A model that implements its own fitting, such as an SVM.

    It may also define `predict_probabilities(imagery)`, which is then called instead of `predict`. That returns
    [H, W, classes] non-negative values, which smoothing and averaging use. Omitted trailing classes count as 0.
    """

    def fit(self, data: TrainingData, seed: int) -> None:
        """Fit to `data.train`, and select any hyperparameters on `data.val`."""

    def predict(self, imagery: Imagery) -> NDArray[np.integer[Any]]:
        """Return [H, W] class indices.

        A large scene is passed in chunks of rows. If the estimator has a `context` attribute, each chunk has that many
        extra rows above and below.
        """

    def state(self) -> MethodState:
        """Return everything that `fit` learned, as arrays, so that opening a run never unpickles anything."""

    def restore(self, state: MethodState) -> None:
        """Load a result of `state()`, instead of calling `fit`."""


@dataclass(frozen=True, eq=False)
class _WatchedLabelTable(LabelTable):
    """A label table that adds the name of each accessed attribute to `reads`."""

    reads: set[str] = field(default_factory=set)

    def __getattribute__(self, name: str) -> Any:
        super().__getattribute__("__dict__").get("reads", set()).add(name)  # empty while it is unpickled
        return super().__getattribute__(name)


class EstimatorMethod:
    """Adapts an `Estimator` to the `Method` protocol, and validates its predictions.

    Attributes:
        reads_label_sets: Whether `fit` read more of the training labels than their plain class indices.
    """

    curve = ()
    total_steps = None

    def __init__(self, estimator: Estimator, num_classes: int) -> None:
        self._estimator = estimator
        self._num_classes = num_classes
        self.reads_label_sets = False

    @property
    def has_probabilities(self) -> bool:
        """Whether the estimator defines the optional `predict_probabilities`."""
        return hasattr(self._estimator, _PROBABILITIES_METHOD)

    @property
    def _context(self) -> int:
        return getattr(self._estimator, "context", 0)

    @property
    def receptive_radius(self) -> float:
        """The estimator's `reach` if it has one, or else its `context`."""
        return getattr(self._estimator, "reach", self._context)

    def describe_environment(self) -> dict[str, Any]:
        """Return no fields, since an estimator has no device settings."""
        return {}

    def count_parameters(self) -> ParameterCounts | None:
        """Return the (total, trainable) result of the estimator's optional `count_parameters()`."""
        count_parameters = getattr(self._estimator, "count_parameters", None)
        return ParameterCounts(*map(int, count_parameters())) if count_parameters else None

    def fit(self, data: TrainingData, seed: int) -> None:
        """Delegate to `Estimator.fit`."""
        reads: set[str] = set()
        sources = [
            replace(source, label_table=_WatchedLabelTable(**asdict(source.label_table), reads=reads))
            for source in data.train
        ]
        self._estimator.fit(replace(data, train=sources), seed)
        self.reads_label_sets = not reads.isdisjoint({"members", "annotated"})

    def state(self) -> MethodState:
        """Delegate to `Estimator.state`."""
        return self._estimator.state()

    def restore(self, state: MethodState) -> None:
        """Delegate to `Estimator.restore`."""
        self._estimator.restore(state)

    def predict_chunks(self, scenes: Sequence[PredictionInput], tta: bool = False) -> Iterator[PredictionChunk]:
        """Yield the chunks of each scene, with scores if the estimator has probabilities. `tta` has no effect."""
        for imagery, needs_prediction in scenes:
            yield from self._predict_scene(imagery, needs_prediction)

    def _predict_scene(self, imagery: Imagery, needs_prediction: RegionFilter) -> Iterator[PredictionChunk]:
        height, width = imagery.shape
        # With few rows per chunk, a wide cube would spend most of its time rereading the context rows.
        for rows in iter_row_slices(height, width * sum(imagery.bands.values()), min_rows=4 * self._context):
            classes = np.full((rows.stop - rows.start, width), NO_PREDICTION, dtype=np.uint8)
            scores = np.zeros((self._num_classes, *classes.shape), np.float32) if self.has_probabilities else None
            if needs_prediction(rows, slice(None)):
                top_context = min(self._context, rows.start)
                chunk_imagery = imagery.read_rows(slice(rows.start - top_context, rows.stop + self._context))
                interior = slice(top_context, top_context + len(classes))
                if scores is None:
                    classes[:] = self._predict_classes(chunk_imagery)[interior]
                else:
                    probabilities = self._predict_probabilities(chunk_imagery)[interior]
                    scores[: probabilities.shape[2]] = probabilities.transpose(2, 0, 1)
                    classes[:] = np.where(scores.any(axis=0), probabilities.argmax(axis=2), NO_PREDICTION)
            yield HostChunk(rows, classes, scores)

    def _predict_probabilities(self, imagery: Imagery) -> NDArray[Any]:
        """Return the estimator's validated [H, W, classes] probabilities, with 0 for nodata."""
        values = np.asarray(getattr(self._estimator, _PROBABILITIES_METHOD)(imagery))
        if values.shape[:-1] != imagery.shape or not 0 < values.shape[-1] <= self._num_classes:
            expected_shape = (*imagery.shape, self._num_classes)
            raise ValueError(f"{_PROBABILITIES_METHOD} must return the shape {expected_shape}, not {values.shape}.")
        if (nodata_mask := imagery.get_nodata_mask(...)) is not None:
            values = np.where(nodata_mask[..., None], 0, values)
        if not 0 <= values.min() <= values.max() < np.inf:
            raise ValueError(f"{_PROBABILITIES_METHOD} must return finite values of 0 or more.")
        return values

    def _predict_classes(self, imagery: Imagery) -> NDArray[Any]:
        """Return the estimator's validated prediction, with `NO_PREDICTION` for nodata."""
        classes = np.asarray(self._estimator.predict(imagery))
        if classes.shape != imagery.shape or classes.dtype.kind not in "iu":
            raise ValueError(
                f"predict must return integers of shape {imagery.shape}, not {classes.dtype} {classes.shape}."
            )
        if (nodata_mask := imagery.get_nodata_mask(...)) is not None:
            classes = np.where(nodata_mask, np.uint8(NO_PREDICTION), classes)
        if (((classes < 0) | (classes >= self._num_classes)) & (classes != NO_PREDICTION)).any():
            raise ValueError(f"predict must return classes 0 to {self._num_classes - 1}, or {NO_PREDICTION} for none.")
        return classes
