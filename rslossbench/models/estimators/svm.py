"""The `svm` model. scikit-learn is imported only for fitting."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from pydantic import Field

from rslossbench._utils.resources import count_usable_cores
from rslossbench.models.estimators.base import (
    ClassificationTask,
    FeatureArray,
    IndexArray,
    PixelClassifier,
    PixelCount,
    StateDict,
    WindowSizes,
)

if TYPE_CHECKING:
    from sklearn.svm import SVC

# In order of decreasing regularization, so that a tie selects the smoother model.
_GAMMAS = (1 / 128, 1 / 32, 1 / 8, 1 / 2, 2, 8)  # divided by the number of features
_C_VALUES = (0.1, 1, 10, 100, 1000, 10_000)
_MAX_ITERATIONS_PER_PIXEL = 50  # a large C on overlapping classes would take minutes, and not be selected
_MAX_THREADS = 8

PositiveFloat = Annotated[float, Field(gt=0)]


class Svm(PixelClassifier):
    """scikit-learn's support vector machine with an RBF kernel, on standardized bands.

    Unless set, `c` and `gamma` are selected by 4-fold cross-validation on the training pixels, with adjacent pixels
    of a class in the same fold. A `neighbourhood` such as 9 or [5,15] adds each band's mean over windows of those
    sizes. At most `pixels` training pixels are used.
    """

    trained_arrays = ("weights", "offsets")
    fixed_arrays = ("vectors",)
    score_scale = 0.3

    def __init__(
        self,
        neighbourhood: WindowSizes = 1,
        pixels: PixelCount = 4000,
        c: PositiveFloat | None = None,
        gamma: PositiveFloat | None = None,
    ) -> None:
        super().__init__(pixels, neighbourhood)
        self._c_values = [c] if c else _C_VALUES
        self._gamma = gamma

    def fit_task(self, task: ClassificationTask, rng: Generator) -> tuple[int, StateDict]:
        """Search over gamma and C, refit, and export the SVM as arrays."""
        from sklearn.exceptions import ConvergenceWarning

        features = task.features.astype(np.float64)
        squared_distances = _compute_squared_distances(features, features)
        gammas = [self._gamma] if self._gamma else [gamma / features.shape[1] for gamma in _GAMMAS]
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            # GridSearchCV cannot scale max_iter with the size of each fold, so it selects other hyperparameters.
            correct_counts = [self._cross_validate(task, np.exp(-gamma * squared_distances)) for gamma in gammas]
            gamma_index, c_index = divmod(int(np.argmax(correct_counts)), len(self._c_values))
            gamma, c = gammas[gamma_index], self._c_values[c_index]
            svc = _fit_svc(np.exp(-gamma * squared_distances), task.labels, c)
        return int(np.max(correct_counts)), {
            "c": np.array(float(c)),
            "gamma": np.array(gamma),
            "vectors": task.features[svc.support_],
            **_export_one_vs_one_weights(svc),
        }

    def compute_scores(self, parameters: StateDict, features: FeatureArray) -> NDArray[Any]:
        """Return the one-vs-one votes. A term of less than half a vote breaks ties and gives a binary task a margin."""
        kernel = _compute_squared_distances(features, parameters["vectors"])
        kernel *= -float(parameters["gamma"])
        # Clipping avoids subnormal numbers, which are many times slower to multiply.
        np.exp(kernel.clip(min=-60, out=kernel), out=kernel)
        margins = kernel @ parameters["weights"] + parameters["offsets"]
        pair_signs = parameters["sides"]
        margin_sums = margins @ pair_signs
        scores: NDArray[Any] = np.sign(margins) @ pair_signs + margin_sums / (abs(margin_sums) + 1) / 2
        return scores

    def _cross_validate(self, task: ClassificationTask, kernel: NDArray[np.float64]) -> NDArray[np.intp]:
        """Return, for each value of C, the number of correctly classified validation pixels over all folds."""

        def evaluate_split(split: tuple[IndexArray, IndexArray]) -> list[int]:
            train_indices, val_indices = split
            train_kernel = kernel[np.ix_(train_indices, train_indices)]
            val_kernel = kernel[np.ix_(val_indices, train_indices)]
            svcs = (_fit_svc(train_kernel, task.labels[train_indices], c) for c in self._c_values)
            return [int((svc.predict(val_kernel) == task.labels[val_indices]).sum()) for svc in svcs]

        correct_counts = np.zeros(len(self._c_values), dtype=np.intp)
        with ThreadPoolExecutor(min(count_usable_cores(), _MAX_THREADS)) as pool:
            for split_counts in pool.map(evaluate_split, task.iter_splits()):
                correct_counts += split_counts
        return correct_counts


def _compute_squared_distances(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """Return the [n, m] squared Euclidean distances between the rows of `first` and `second`."""
    distances: NDArray[Any] = first @ (-2 * second.T)
    distances += np.square(first).sum(axis=1, keepdims=True)
    distances += np.square(second).sum(axis=1)
    return distances


def _fit_svc(kernel: NDArray[np.float64], labels: IndexArray, c: float) -> "SVC":
    from sklearn.svm import SVC

    return SVC(C=c, kernel="precomputed", max_iter=_MAX_ITERATIONS_PER_PIXEL * len(labels)).fit(kernel, labels)


def _export_one_vs_one_weights(svc: "SVC") -> StateDict:
    """Convert libsvm's classifier for each pair of classes to arrays, because a run directory holds no pickles.

    Returns:
        `weights` [support vectors, pairs] and `offsets` [pairs], which give the margins, and `sides` [pairs, classes],
        which is 1 for the class that a positive margin votes for and -1 for the other class of the pair.
    """
    num_classes = len(svc.classes_)
    vector_classes = np.repeat(np.arange(num_classes), svc.n_support_)
    pairs = list(combinations(range(num_classes), 2))
    weights = np.zeros((len(vector_classes), len(pairs)), dtype=np.float32)
    pair_signs = np.zeros((len(pairs), num_classes), dtype=np.float32)
    for pair_index, (first, second) in enumerate(pairs):
        weights[vector_classes == first, pair_index] = svc.dual_coef_[second - 1, vector_classes == first]
        weights[vector_classes == second, pair_index] = svc.dual_coef_[first, vector_classes == second]
        # With two classes scikit-learn negates the coefficients, so that a positive margin means the second class.
        pair_signs[pair_index, [first, second]] = (-1, 1) if num_classes == 2 else (1, -1)
    return {"weights": weights, "offsets": svc.intercept_.astype(np.float32), "sides": pair_signs}
