"""A plugin whose model has a known optimum, for tests of tuning."""

import os

import numpy as np

import rslossbench

from sweep_helpers import ScriptedModel, make_single_scene_dataset, make_split_dataset

FITS = []
"""The `position` and seed of each fit in this process."""


class PeakedModel(ScriptedModel):
    """Its validation error is lowest where `position` is `optimum`, and its test error is highest there.

    For seed 0, `seed_0_shift` is added to `optimum`.
    The fit at the position in the environment variable FAILING_POSITION raises an error.
    """

    def __init__(self, position: float = 0, optimum: float = 3, count: int = 1, seed_0_shift: float = 0):
        super().__init__()
        self.position, self.optimum, self.seed_0_shift = position, optimum, seed_0_shift

    def fit(self, data, seed):
        if str(self.position) == os.environ.get("FAILING_POSITION"):
            raise OSError("scripted training failure")
        FITS.append((self.position, seed))
        optimum = self.optimum + (0 if seed else self.seed_0_shift)
        self.arrays = {"error_rate": np.array([min(0.02 + abs(self.position - optimum) / 25, 0.5)])}


@rslossbench.hookimpl
def register_models(register):
    register("peaked", PeakedModel)


@rslossbench.hookimpl
def register_datasets(register):
    register("split-images", make_split_dataset)
    register("single-scene", make_single_scene_dataset)
