"""The contract of a metric, checked on a perfect prediction of a small random mask."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench.contracts import CLASS_NAMES, Checks
from rslossbench.errors import UserError
from rslossbench.metrics import NO_PREDICTION, Truth
from rslossbench.registry.component import Component


def build_metric_checks(component: Component, options: Mapping[str, Any]) -> Checks:
    """Return the checks of a metric that is created with `options`."""
    num_classes = len(CLASS_NAMES)
    members = np.eye(num_classes + 1, num_classes, k=-1, dtype=np.bool_)  # code 0 is empty, and code k is class k - 1
    codes = np.random.default_rng(0).integers(len(members), size=(6, 5)).repeat(4, axis=0).repeat(4, axis=1)
    perfect_prediction = np.where(codes > 0, codes - 1, NO_PREDICTION).astype(np.uint8)
    labelled_image = perfect_prediction, codes
    unlabelled_image = np.full_like(perfect_prediction, NO_PREDICTION), np.zeros_like(codes)

    def compute_metric(*images: tuple[NDArray[np.uint8], NDArray[Any]]) -> Any:
        metric = component.create(options=options, class_names=CLASS_NAMES)
        for prediction, image_codes in images:
            metric.add(prediction, Truth(members, image_codes))
        return metric.value()

    def check_shape() -> None:
        value = compute_metric(labelled_image)
        if not isinstance(value, Real) or not np.isfinite(float(value)):
            raise UserError(f"value() must return a finite number for a perfect prediction, not {value!r}.")

    def check_ignored_pixels() -> None:
        if compute_metric(labelled_image, unlabelled_image) != compute_metric(labelled_image):
            raise UserError("Adding an image without labels must not change value().")

    return {"shape": check_shape, "ignored pixels": check_ignored_pixels}
