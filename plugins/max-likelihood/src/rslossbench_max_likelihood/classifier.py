"""A non-neural model in plain NumPy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench import Imagery, TrainingData, UserError

_VALUES_PER_CHUNK = 2**22


class MaximumLikelihood:
    """The classic remote-sensing baseline: fits a Gaussian per class, and assigns each pixel to the most probable one.

    Background is treated as an exact label.

    Args:
        pixels: The maximum number of training pixels.
        ridge: The fraction of each band's variance that is added to the diagonal of every covariance matrix, so that it
            is invertible for a class with few pixels too.
    """

    def __init__(self, pixels: int = 100_000, ridge: float = 1e-3) -> None:
        if pixels < 1 or ridge <= 0:
            raise UserError(f"pixels and ridge must be greater than 0, not {pixels} and {ridge}.")
        self.max_pixels = pixels
        self.ridge = ridge
        self._arrays: dict[str, NDArray[Any]] = {}

    def fit(self, data: TrainingData, seed: int) -> None:
        """Estimate each class's prior, mean and covariance from the training pixels that `seed` selects."""
        values, labels = data.sample_pixels(self.max_pixels, seed)
        band_variances = values.var(axis=0, dtype=np.float64)
        regularizer = np.diag(self.ridge * np.where(band_variances > 0, band_variances, 1))
        # Pixels with a coarse label have a negative class index.
        classes, pixel_counts = np.unique(labels[labels >= 0], return_counts=True)
        class_samples = [values[labels == class_index].astype(np.float64) for class_index in classes]
        covariances = [np.cov(sample, rowvar=False, bias=True) + regularizer for sample in class_samples]
        cholesky_factors = np.linalg.cholesky(covariances)
        half_log_determinants = np.log(cholesky_factors.diagonal(axis1=1, axis2=2)).sum(axis=1)
        self._arrays = {
            "classes": classes,
            "means": np.array([sample.mean(axis=0) for sample in class_samples]),
            "whiteners": np.linalg.inv(cholesky_factors),
            "offsets": np.log(pixel_counts) - half_log_determinants,
        }

    def predict(self, imagery: Imagery) -> NDArray[np.uint8]:
        """Return class indices of shape `[H, W]`. Rows are read in chunks to limit memory use."""
        height, width = imagery.shape
        band_count = self._arrays["means"].shape[1]
        rows_per_chunk = max(1, _VALUES_PER_CHUNK // (width * band_count))
        chunks = (imagery[top : top + rows_per_chunk] for top in range(0, height, rows_per_chunk))
        return np.concatenate([self._classify_pixels(chunk) for chunk in chunks])

    def _classify_pixels(self, values: NDArray[np.float32]) -> NDArray[np.uint8]:
        arrays = self._arrays
        log_posteriors = []
        for mean, whitener, offset in zip(arrays["means"], arrays["whiteners"], arrays["offsets"], strict=True):
            squared_distances = (((values - mean) @ whitener.T) ** 2).sum(axis=-1)
            log_posteriors.append(offset - squared_distances / 2)
        prediction: NDArray[np.uint8] = arrays["classes"].astype(np.uint8)[np.argmax(log_posteriors, axis=0)]
        return prediction

    def state(self) -> dict[str, NDArray[Any]]:
        """Return the fitted parameters, which rslossbench stores in the run directory."""
        return self._arrays

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        """Load the parameters that `state()` returned, instead of fitting."""
        self._arrays = dict(state)
