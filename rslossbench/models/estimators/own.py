"""Adapts a user's class with `fit` and `predict` to the `Estimator` protocol."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.signatures import list_parameters, set_signature, unwrap_partial
from rslossbench.data.scenes import Imagery, TrainingData
from rslossbench.errors import Unsuitable

_DEFAULT_PIXEL_COUNT = 20_000


def make_estimator_factory(target: Any) -> Callable[..., Any]:
    """Wrap a classifier, its class, or a function that returns one, in a factory of estimators."""
    inner = unwrap_partial(target)
    is_instance = hasattr(inner, "fit") and not inspect.isclass(inner)
    parameters = [] if is_instance else list_parameters(target)
    is_tabular = _is_tabular(inner if hasattr(inner, "fit") else target())
    has_pixels_option = is_tabular and all(parameter.name != "pixels" for parameter in parameters)

    def create_estimator(**options: Any) -> Any:
        pixel_count = options.pop("pixels", _DEFAULT_PIXEL_COUNT) if has_pixels_option else _DEFAULT_PIXEL_COUNT
        estimator = copy.deepcopy(target) if is_instance else target(**options)
        return TabularEstimator(estimator, pixel_count) if is_tabular else estimator

    if has_pixels_option:
        from rslossbench.models.estimators.base import PixelCount

        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters.append(inspect.Parameter("pixels", keyword, default=_DEFAULT_PIXEL_COUNT, annotation=PixelCount))
    set_signature(create_estimator, target, parameters)
    vars(create_estimator).update(fit=None, predict=None)  # by which the registry recognizes an estimator
    if is_tabular:
        vars(create_estimator)["injected_names"] = []  # scikit-learn's `weights` is not --weights
    return create_estimator


def _is_tabular(classifier: Any) -> bool:
    """Return whether `classifier` has scikit-learn's `fit(X, y)` rather than `fit(data, seed)`."""
    takes_seed = any("seed" in name for name in list(inspect.signature(classifier.fit).parameters)[:3])
    return not (takes_seed or hasattr(classifier, "restore"))


class TabularEstimator:
    """Classifies each pixel from its standardized bands, with a classifier that has `fit(X, y)` and `predict(X)`.

    A fitted classifier could only be stored as a pickle. So the state is the training sample, and `restore` fits again.

    Args:
        classifier: The unfitted classifier. Each `random_state` parameter that is None gets the run's seed.
        pixel_count: The maximum number of training pixels.
    """

    def __init__(self, classifier: Any, pixel_count: int) -> None:
        self._classifier, self._pixel_count = classifier, pixel_count

    def fit(self, data: TrainingData, seed: int) -> None:
        """Fit on a sample of the training pixels that have one class."""
        values, labels = data.sample_pixels(self._pixel_count, seed)
        if len(np.unique(labels[labels >= 0])) < 2:
            raise Unsuitable("The model requires training pixels with exact labels of at least two classes.")
        self.restore({"values": values[labels >= 0], "labels": labels[labels >= 0], "seed": np.array([seed])})

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        """Fit on the sample that `state()` returned."""
        self._state, values, seed = dict(state), state["values"], int(state["seed"][0])
        self._mean = values.mean(axis=0, dtype=np.float64)
        self._std = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0, dtype=np.float64), 1)
        if hasattr(self._classifier, "get_params"):
            unset = [key for key, value in self._classifier.get_params().items() if value is None]
            self._classifier.set_params(**{key: seed for key in unset if key.endswith("random_state")})
        generator_state = np.random.get_state()
        np.random.seed(seed)
        try:
            self._classifier.fit((values - self._mean) / self._std, state["labels"].copy())
        finally:
            np.random.set_state(generator_state)

    def state(self) -> Mapping[str, NDArray[Any]]:
        """Return the training sample and the seed."""
        return self._state

    def predict(self, imagery: Imagery) -> NDArray[np.intp]:
        """Return the [H, W] class indices of `imagery`. Pixels without data get 0."""
        values = imagery[:, :]
        valid_mask, classes = ~np.isnan(values).any(axis=-1), np.zeros(imagery.shape, np.intp)
        if valid_mask.any():
            classes[valid_mask] = self._classifier.predict((values[valid_mask] - self._mean) / self._std)
        return classes
