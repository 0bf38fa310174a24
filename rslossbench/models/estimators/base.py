"""The base class of the SVM and the ELM: feature extraction, partial labels, model selection and prediction."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from pydantic import Field
from scipy.ndimage import uniform_filter
from scipy.special import softmax

from rslossbench.data.io.grid import VALUES_PER_CHUNK
from rslossbench.data.scenes import Imagery, TrainingData
from rslossbench.errors import Unsuitable, UserError
from rslossbench.limits import MAX_NEIGHBORHOOD, MAX_SAMPLED_PIXELS
from rslossbench.models.estimators.sampling import PixelPosition, PixelSample

type FeatureArray = NDArray[np.float32]
type IndexArray = NDArray[np.intp]
type StateDict = dict[str, NDArray[Any]]
# Plain assignments, because the registry inspects the annotations of options.
PixelCount = Annotated[int, Field(ge=16, le=MAX_SAMPLED_PIXELS)]
WindowSizes = int | tuple[int, ...]

_PIXELS_PER_CHUNK = 512
_MAX_DEDUPLICATED_FEATURES = 4
_MULTICLASS_TASK = "all"  # a one-vs-rest task is named by its class index


@dataclass(frozen=True, eq=False)
class ClassificationTask:
    """A multiclass or one-vs-rest problem.

    Attributes:
        features: [n, features], standardized.
        labels: [n], from 0 to `num_classes - 1`. Every value occurs.
        folds: [n], the cross-validation fold of each pixel.
    """

    features: FeatureArray
    labels: IndexArray
    folds: IndexArray

    @property
    def num_classes(self) -> int:
        """The number of distinct labels."""
        return int(self.labels.max()) + 1

    def iter_splits(self) -> Iterator[tuple[IndexArray, IndexArray]]:
        """Yield the training and validation indices of each fold whose training pixels have two or more classes."""
        for fold in np.unique(self.folds):
            if len(np.unique(self.labels[self.folds != fold])) > 1:
                yield np.flatnonzero(self.folds != fold), np.flatnonzero(self.folds == fold)


class PixelClassifier(ABC):
    """An estimator that classifies each pixel from its bands and their local means.

    Exact labels give one multiclass task, and partial labels give one binary task per class. A subclass implements
    `fit_task` and `compute_scores`. The state dict has the keys `mean`, `scale`, `classes` and `TASK.PARAMETER`.

    Args:
        pixels: The maximum number of training pixels.
        neighbourhood: The sizes of the square windows whose band means are appended to the features.

    Raises:
        UserError: If a window size is even or out of range.
    """

    trained_arrays: tuple[str, ...] = ()
    """The keys of `fit_task` that count as trained parameters."""
    fixed_arrays: tuple[str, ...] = ()
    """The keys of `fit_task` that count as other parameters."""
    score_scale: float
    """The factor that converts scores to logits. It roughly minimizes the cross-entropy on held-out regions."""

    def __init__(self, pixels: int, neighbourhood: WindowSizes) -> None:
        window_sizes = [neighbourhood] if isinstance(neighbourhood, int) else neighbourhood
        if not all(size % 2 and 1 <= size <= MAX_NEIGHBORHOOD for size in window_sizes):
            raise UserError(
                f"model.neighbourhood takes window sizes, which must be odd numbers from 1 to {MAX_NEIGHBORHOOD}, "
                f"not {neighbourhood}."
            )
        self._max_pixels = pixels
        self._window_sizes = sorted(set(window_sizes) - {1})
        self.context = max(window_sizes, default=1) // 2

    @abstractmethod
    def fit_task(self, task: ClassificationTask, rng: Generator) -> tuple[int, StateDict]:
        """Select the hyperparameters by cross-validation, and refit on all pixels of `task`.

        Returns:
            The number of correctly classified validation pixels over all folds, and the fitted parameters.
        """

    @abstractmethod
    def compute_scores(self, parameters: StateDict, features: FeatureArray) -> NDArray[Any]:
        """Return [n, task.num_classes] scores from the `parameters` of a task. The predicted class has the highest."""

    def fit(self, data: TrainingData, seed: int) -> None:
        """Fit on a sample of the training pixels, with the feature weighting that cross-validates best.

        Raises:
            Unsuitable: If the sample has only one class.
        """
        rng = np.random.default_rng(seed)
        sample = PixelSample.from_training_data(data, self._max_pixels, rng)
        features = self._read_features(sample.positions)
        mean = features.mean(axis=0, dtype=np.float64).astype(np.float32)
        std = np.where(np.ptp(features, axis=0) > 0, features.std(axis=0, dtype=np.float64), 1).astype(np.float32)
        classes, tasks = _make_tasks((features - mean) / std, sample, data.background)

        best_correct_count = -1
        for feature_weights in self._get_feature_weightings(list(data.bands.values())):
            correct_count = 0
            state: StateDict = {"mean": mean, "scale": std / feature_weights, "classes": classes}
            for task_name, task in tasks.items():
                weighted_task = replace(task, features=task.features * feature_weights)
                task_correct_count, parameters = self.fit_task(weighted_task, rng)
                correct_count += task_correct_count
                state |= {f"{task_name}.{name}": array for name, array in parameters.items()}
            if correct_count > best_correct_count:
                best_correct_count, self._state = correct_count, state

    def predict(self, imagery: Imagery) -> IndexArray:
        """Return the [H, W] class indices of `imagery`. Pixels without data get 0."""
        prediction: IndexArray = self.predict_probabilities(imagery).argmax(axis=-1)
        return prediction

    def predict_probabilities(self, imagery: Imagery) -> FeatureArray:
        """Return the [H, W, classes] softmax of the scores, up to the last trained class. It is 0 at nodata."""
        height, width = imagery.shape
        mean, scale = self._state["mean"], self._state["scale"]
        probabilities = np.zeros((height, width, self._state["classes"].max() + 1), dtype=np.float32)
        chunk_width = max(4 * self.context, VALUES_PER_CHUNK // (height * len(mean)), 1)
        for left in range(0, width, chunk_width):
            left_margin = min(left, self.context)
            window = imagery[:, left - left_margin : left + chunk_width + self.context]
            rows, columns = np.nonzero(~np.isnan(window[:, left_margin : left_margin + chunk_width, 0]))
            features, inverse = _deduplicate_rows(self._compute_features(window, rows, columns + left_margin))
            standardized = np.asarray((features - mean) / scale, dtype=np.float32)
            probabilities[rows, columns + left] = self._compute_probabilities(standardized)[inverse]
        return probabilities

    def count_parameters(self) -> tuple[int, int]:
        """Return the numbers of all and of trained parameters, summed over the tasks."""
        sizes = Counter[str]()
        for name, array in self._state.items():
            sizes[name.rpartition(".")[2]] += array.size
        trained_count = sum(sizes[name] for name in self.trained_arrays)
        return trained_count + sum(sizes[name] for name in self.fixed_arrays), trained_count

    def state(self) -> StateDict:
        """Return the fitted arrays."""
        return self._state

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        """Load the arrays that `state()` returned."""
        self._state = dict(state)

    def _get_feature_weightings(self, band_counts: list[int]) -> list[FeatureArray]:
        """Return equal weights per band, and equal weights per modality, so that 1 height counts beside 200 bands."""
        weightings: list[NDArray[Any]] = [np.ones(sum(band_counts))]
        if len(set(band_counts)) > 1:
            mean_count = sum(band_counts) / len(band_counts)
            weightings.append(np.repeat([(mean_count / count) ** 0.5 for count in band_counts], band_counts))
        return [np.tile(weights, 1 + len(self._window_sizes)).astype(np.float32) for weights in weightings]

    def _compute_features(self, window: FeatureArray, rows: IndexArray, columns: IndexArray) -> FeatureArray:
        """Return the bands and their local means at the given pixels of an [h, w, bands] window, ignoring NaN."""
        features = [window[rows, columns]]
        if self._window_sizes:
            zero_filled, valid_mask = np.nan_to_num(window), (~np.isnan(window[..., :1])).astype(np.float32)
            for size in self._window_sizes:
                valid_fraction = uniform_filter(valid_mask, size, axes=(0, 1))[rows, columns]
                features.append(uniform_filter(zero_filled, size, axes=(0, 1))[rows, columns] / valid_fraction)
        return np.hstack(features)

    def _read_features(self, positions: Sequence[PixelPosition]) -> FeatureArray:
        """Return the features at `positions`. The pixels of one tile share one read."""
        tile_size = 4 * self.context + 1
        tile_indices: dict[PixelPosition, list[int]] = defaultdict(list)
        for index, (scene, row, column) in enumerate(positions):
            tile_indices[scene, row // tile_size, column // tile_size].append(index)
        features = []
        for (scene, _, _), indices in tile_indices.items():
            coordinates = np.array([positions[index][1:] for index in indices])
            origin = coordinates.min(axis=0) - self.context
            shape = np.ptp(coordinates, axis=0) + 2 * self.context + 1
            rows, columns = (coordinates - origin).T
            features.append(self._compute_features(scene.imagery.read_window(*origin, *shape), rows, columns))
        return np.concatenate(features)[np.argsort(np.concatenate(list(tile_indices.values())))]

    def _compute_probabilities(self, features: FeatureArray) -> FeatureArray:
        """Return the probabilities, by class index, of each row of standardized `features`."""
        task_parameters: dict[str, StateDict] = defaultdict(dict)
        for key, array in self._state.items():
            task_name, separator, name = key.partition(".")
            if separator:
                task_parameters[task_name][name] = array
        classes = self._state["classes"]
        # Background has no one-vs-rest task. Its score stays 0, so it is predicted where no margin is positive.
        scores = np.zeros((len(features), len(classes)), dtype=np.float32)
        for start in range(0, len(features), _PIXELS_PER_CHUNK):
            chunk = slice(start, start + _PIXELS_PER_CHUNK)
            for task_name, parameters in task_parameters.items():
                task_scores = self.compute_scores(parameters, features[chunk])
                if task_name == _MULTICLASS_TASK:
                    scores[chunk] = task_scores
                else:
                    scores[chunk, classes.tolist().index(int(task_name))] = task_scores[:, 1] - task_scores[:, 0]
        probabilities = np.zeros((len(features), classes.max() + 1), dtype=np.float32)
        probabilities[:, classes] = softmax(self.score_scale * scores, axis=1)
        return probabilities


def _make_tasks(
    features: FeatureArray, sample: PixelSample, background: int | None
) -> tuple[NDArray[Any], dict[str, ClassificationTask]]:
    """Return the indices of the classes that can be predicted, and the tasks by name."""
    members = sample.members
    is_exact = members.sum(axis=1) == 1
    tasks = {}
    if is_exact.all():
        classes, labels = np.unique(members.argmax(axis=1), return_inverse=True)
        if len(classes) > 1:
            tasks[_MULTICLASS_TASK] = ClassificationTask(features, labels, sample.folds)
    else:
        # A pixel is a negative only if its label set excludes the class, so an unannotated class is never one.
        for class_index in range(members.shape[1]):
            is_determined = is_exact | ~members[:, class_index]
            labels = members[is_determined, class_index].astype(np.intp)
            if class_index != background and len(np.unique(labels)) > 1:
                task = ClassificationTask(features[is_determined], labels, sample.folds[is_determined])
                tasks[str(class_index)] = task
        classes = np.array([*map(int, tasks), *([] if background is None else [background])])
    if not tasks:
        raise Unsuitable("The training pixels all have the same class, but the model requires at least two classes.")
    return classes, tasks


def _deduplicate_rows(features: FeatureArray) -> tuple[FeatureArray, IndexArray]:
    """Return the unique rows and the inverse indices. An 8-bit image has far fewer colors than pixels."""
    if features.shape[1] > _MAX_DEDUPLICATED_FEATURES:
        return features, np.arange(len(features))
    # A random projection serves as a hash of each row, and sorts many times faster than np.unique(axis=0).
    projection = np.random.default_rng(0).random((features.shape[1],))
    _, unique_indices, inverse = np.unique(features @ projection, return_index=True, return_inverse=True)
    return features[unique_indices], inverse
