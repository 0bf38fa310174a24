"""A plugin whose model has a prescribed error rate for each seed, for tests of sweep selection."""

import numpy as np

import rslossbench
from rslossbench import Dataset, Scene, Source

from helpers import CLASSES, FULL_LABELS, make_separable_scene

_TEST_SHAPE = (24, 16)


def make_split_dataset():
    """Each split has one image. The test image is recognizable by its shape."""
    rng = np.random.default_rng(0)
    shapes = {"train": (16, 16), "val": (20, 20), "test": _TEST_SHAPE}
    sources = [
        Source(split, split, [make_separable_scene(split, rng, shape)], FULL_LABELS) for split, shape in shapes.items()
    ]
    return Dataset(CLASSES, sources, synthetic=True)


def make_single_scene_dataset():
    """One image, whose pixels can be split randomly."""
    scene = make_separable_scene("scene", np.random.default_rng(0), (32, 32))
    is_train = np.arange(32)[:, None] < 16
    masks = {"train": np.where(is_train, scene.mask, 255), "test": np.where(is_train, 255, scene.mask)}
    labels = FULL_LABELS | {255: "ignore"}
    sources = [Source(split, split, [Scene("scene", scene.images, mask)], labels) for split, mask in masks.items()]
    return Dataset(CLASSES, sources, synthetic=True)


class ScriptedModel:
    """`errors` has one token for each seed: a validation error rate, or "fail" to raise in `fit`.

    The test error rate is 0.5 minus the validation error rate, so selecting on test scores gives the opposite order.
    """

    def __init__(self, errors: str = "0", fails_on_test: bool = False):
        self.errors, self.fails_on_test = errors.split(), fails_on_test

    def fit(self, data, seed):
        if self.errors[seed] == "fail":
            raise RuntimeError("scripted training failure")
        self.arrays = {"error_rate": np.array([float(self.errors[seed])])}

    def predict(self, imagery):
        truth, [error_rate] = imagery[:, :].argmax(axis=-1), self.arrays["error_rate"]
        if truth.shape == _TEST_SHAPE:
            if self.fails_on_test:
                raise RuntimeError("scripted test failure")
            error_rate = 0.5 - error_rate
        is_wrong = np.random.default_rng(0).random(truth.shape) < error_rate
        return (truth + is_wrong) % len(CLASSES)

    def state(self):
        return self.arrays

    def restore(self, state):
        self.arrays = state


@rslossbench.hookimpl
def register_models(register):
    register("scripted", ScriptedModel)


@rslossbench.hookimpl
def register_datasets(register):
    register("split-images", make_split_dataset)
    register("single-scene", make_single_scene_dataset)
