"""The `elm` model."""

from typing import Annotated, Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from pydantic import Field

from rslossbench.models.estimators.base import (
    ClassificationTask,
    FeatureArray,
    PixelClassifier,
    PixelCount,
    StateDict,
    WindowSizes,
)

# In order of decreasing regularization, so that a tie selects the smoother model.
_GAINS = (0.25, 0.5, 1, 2, 4)
_RIDGE_PENALTIES = (100, 10, 1, 0.1, 0.01, 1e-3, 1e-4)


class Elm(PixelClassifier):
    """An extreme learning machine (Huang et al. 2004): a random tanh layer of `hidden` units, and ridge regression.

    The layer's gain and the ridge penalty are selected by 4-fold cross-validation on the training pixels, with
    adjacent pixels of a class in the same fold. A `neighbourhood` such as 9 or [5,15] adds each band's mean over
    windows of those sizes. At most `pixels` training pixels are used.
    """

    trained_arrays = ("outputs",)
    fixed_arrays = ("weights", "biases")
    score_scale = 2.5

    def __init__(
        self,
        neighbourhood: WindowSizes = 1,
        pixels: PixelCount = 4000,
        hidden: Annotated[int, Field(ge=1, le=10_000)] = 500,
    ) -> None:
        super().__init__(pixels, neighbourhood)
        self._hidden_size = hidden

    def fit_task(self, task: ClassificationTask, rng: Generator) -> tuple[int, StateDict]:
        """Draw the hidden layer, search over its gain and the ridge penalty, and refit the output weights."""
        feature_count = task.features.shape[1]
        weights = rng.standard_normal((feature_count, self._hidden_size), dtype=np.float32) / feature_count**0.5
        biases = rng.standard_normal(self._hidden_size, dtype=np.float32)
        layers = [{"weights": gain * weights, "biases": max(gain, 1) * biases} for gain in _GAINS]
        targets = 2 * np.eye(task.num_classes)[task.labels] - 1

        # GridSearchCV over Ridge solves once per penalty, which takes about twice as long.
        correct_counts = np.zeros((len(_GAINS), len(_RIDGE_PENALTIES)))
        for gain_index, layer in enumerate(layers):
            activations = _compute_activations(layer, task.features).astype(np.float64)
            for train_indices, val_indices in task.iter_splits():
                output_weights = _solve_ridge(activations[train_indices], targets[train_indices], _RIDGE_PENALTIES)
                predictions = (activations[val_indices] @ output_weights).argmax(axis=2)
                correct_counts[gain_index] += (predictions == task.labels[val_indices]).sum(axis=1)

        gain_index, penalty_index = divmod(int(correct_counts.argmax()), len(_RIDGE_PENALTIES))
        layer, penalty = layers[gain_index], _RIDGE_PENALTIES[penalty_index]
        activations = _compute_activations(layer, task.features).astype(np.float64)
        return int(correct_counts.max()), {
            **layer,
            "gain": np.array(float(_GAINS[gain_index])),
            "ridge": np.array(float(penalty)),
            "outputs": _solve_ridge(activations, targets, (penalty,))[0].astype(np.float32),
        }

    def compute_scores(self, parameters: StateDict, features: FeatureArray) -> NDArray[Any]:
        """Return the regression outputs, whose targets were 1 for the true class and -1 for the others."""
        scores: NDArray[Any] = _compute_activations(parameters, features) @ parameters["outputs"]
        return scores


def _compute_activations(layer: StateDict, features: FeatureArray) -> FeatureArray:
    activations: FeatureArray = features @ layer["weights"]
    activations += layer["biases"]
    return np.tanh(activations, out=activations)


def _solve_ridge(inputs: NDArray[Any], targets: NDArray[Any], penalties: tuple[float, ...]) -> NDArray[np.float64]:
    """Return the [penalties, inputs, targets] regression weights, all from one eigendecomposition."""
    eigenvalues, eigenvectors = np.linalg.eigh(inputs.T @ inputs)
    projected = eigenvectors.T @ (inputs.T @ targets)
    return np.stack([eigenvectors @ (projected / (eigenvalues + penalty)[:, None]) for penalty in penalties])
