"""The contracts of networks and non-neural models, checked on small random inputs."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load, save

from rslossbench.config import DEFAULT_ENCODER, RunConfig
from rslossbench.contracts import CLASS_NAMES, Checks
from rslossbench.contracts.graph import check_network_replay
from rslossbench.data.loading import LoadedDataset
from rslossbench.data.scenes import TrainingData
from rslossbench.data.spec import Dataset, Scene, Source
from rslossbench.errors import UserError
from rslossbench.methods.base import Estimator, EstimatorMethod
from rslossbench.registry.component import Component
from rslossbench.training.normalized_network import NormalizedNetwork, measure_margin

type _NetworkFactory = Callable[[], NormalizedNetwork]

_BAND_COUNT = 3
_NUM_CLASSES = len(CLASS_NAMES)


def build_model_checks(component: Component, options: Mapping[str, Any]) -> Checks:
    """Return the checks of a network or non-neural model that is created with `options`."""
    encoder = component.recommended_options.get("encoder", DEFAULT_ENCODER)
    create_model = partial(
        component.create, options=options, encoder=encoder, weights="none", modalities={"rgb": _BAND_COUNT}
    )
    if not component.is_network:
        return {"fit and restore": partial(_check_fit_and_restore, create_model)}
    crop = component.recommended_options.get("crop", RunConfig().crop)

    def make_network(num_classes: int = _NUM_CLASSES) -> NormalizedNetwork:
        return NormalizedNetwork(create_model(_BAND_COUNT, num_classes, crop=crop), _BAND_COUNT)

    checks: Checks = {
        "shape": partial(_check_shape, make_network, crop),
        "finite gradients": partial(_check_finite_gradients, make_network, crop, use_bfloat16=False),
        "half precision": partial(_check_finite_gradients, make_network, crop, use_bfloat16=True),
    }
    if component.is_declared_capturable:
        checks["graph replay"] = partial(_check_replay, make_network, crop)
    return checks


def _check_shape(make_network: Callable[[int], NormalizedNetwork], crop: int) -> None:
    for num_classes in (_NUM_CLASSES, _BAND_COUNT + 1):  # a count that differs from the bands reveals a swap
        measure_margin(make_network(num_classes), crop, num_classes)  # raises for an invalid output shape


def _check_finite_gradients(make_network: _NetworkFactory, crop: int, use_bfloat16: bool) -> None:
    network = make_network().train()
    with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
        logits = network(torch.randn(2, crop, crop, _BAND_COUNT))
    logits.float().square().mean().backward()
    gradients = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
    if not all(tensor.isfinite().all() for tensor in (logits, *gradients)):
        raise UserError("The logits or the gradients of the network are not finite.")


def _check_replay(make_network: _NetworkFactory, crop: int) -> None:
    network = make_network()
    check_network_replay(network, crop, measure_margin(network, crop, _NUM_CLASSES))


def _check_fit_and_restore(make_estimator: Callable[[], Any]) -> None:
    estimator = make_estimator()
    if not isinstance(estimator, Estimator):
        missing = [name for name in ("fit", "predict", "state", "restore") if not hasattr(estimator, name)]
        raise UserError(
            f"The model must define fit(), predict(), state() and restore(); missing: {', '.join(missing)}."
        )
    data = _make_training_data()
    fitted, restored = EstimatorMethod(estimator, _NUM_CLASSES), EstimatorMethod(make_estimator(), _NUM_CLASSES)
    fitted.fit(data, seed=0)
    # Through safetensors, as in a run directory.
    restored.restore(load(save({name: np.asarray(array, order="C") for name, array in fitted.state().items()})))
    imagery = data.train[0].scenes[0].imagery
    [expected], [actual] = (method.predict_chunks([(imagery, lambda *_: True)]) for method in (fitted, restored))
    if not np.array_equal(actual.classes, expected.classes):
        raise UserError("The model predicts different classes after restore(state()).")


def _make_training_data() -> TrainingData:
    """Return one scene with linearly separable classes and one no-data pixel."""
    rng = np.random.default_rng(0)
    mask = rng.integers(_NUM_CLASSES, size=(4, 5), dtype=np.uint8).repeat(4, axis=0).repeat(4, axis=1)
    image = (np.eye(_BAND_COUNT)[mask] + rng.random((*mask.shape, _BAND_COUNT)) / 2).astype(np.float32)
    image[0, 0] = np.nan
    source = Source("train", "train", [Scene("scene", {"rgb": image}, mask)], dict(enumerate(CLASS_NAMES)))
    return LoadedDataset(Dataset(CLASS_NAMES, [source]), ["rgb"]).training_data
