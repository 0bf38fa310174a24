"""The metrics that `--metric` names, on one split."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench.errors import format_error
from rslossbench.evaluation.boundary import BoundaryIoU
from rslossbench.metrics import Metric, Truth

BOUNDARY_METRIC = "boundary-iou"
BOUNDARY_KEYS = ("boundary_iou", "boundary_distance")
"""The scores that `boundary-iou` adds, besides its entry in `extra`."""


@dataclass
class ErrorCapturingMetric:
    """Wraps a metric plugin. Its first exception is stored in `error_message`, and later calls are skipped."""

    metric: Metric
    error_message: str | None = None

    def add(self, prediction: NDArray[np.uint8], truth: Truth) -> None:
        """Pass one image to the plugin."""
        self._try_call(lambda: self.metric.add(prediction, truth))

    def value(self) -> float | None:
        """Return the plugin's score, or None if the plugin failed or the score is not finite."""
        return self._try_call(lambda: _to_finite_float(self.metric.value()))

    def _try_call(self, function: Callable[[], float | None]) -> float | None:
        if self.error_message:
            return None
        try:
            return function()
        except Exception as error:
            self.error_message = format_error(error)
            return None


def _to_finite_float(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(float(value)) else None


class RequestedMetrics:
    """Separates the metrics by how the scorer calls them, and collects their results.

    Attributes:
        boundary_iou: Receives each image in chunks of rows.
        plugins: The other metrics, which receive whole images.
    """

    def __init__(self, metrics: Mapping[str, Metric], background: int | None) -> None:
        self._metrics = {name: ErrorCapturingMetric(metric) for name, metric in metrics.items()}
        self.boundary_iou = metric if isinstance(metric := metrics.get(BOUNDARY_METRIC), BoundaryIoU) else None
        self.plugins = [wrapper for wrapper in self._metrics.values() if wrapper.metric is not self.boundary_iou]
        if self.boundary_iou:
            self.boundary_iou.background = background

    def compute_scores(self) -> dict[str, Any]:
        """Return the values of the metrics that did not fail as `extra`, and `BOUNDARY_KEYS` if they apply."""
        values = {name: metric.value() for name, metric in self._metrics.items()}
        extra = {name: value for name, value in values.items() if not self._metrics[name].error_message}
        if (metric := self.boundary_iou) is None:
            return {"extra": extra}
        return {"boundary_iou": metric.compute_class_values(), "boundary_distance": metric.distance, "extra": extra}

    @property
    def errors(self) -> list[str]:
        """A sentence for each metric that has failed."""
        return [
            f"The metric {name!r} failed: {metric.error_message}."
            for name, metric in self._metrics.items()
            if metric.error_message
        ]
