import numpy as np
import pytest
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

import rslossbench
from rslossbench.datasets.toytown import toytown_full


def get_pixels(dataset, split):
    [source] = dataset.get_sources(split)
    values = np.concatenate([scene.images["rgb"].reshape(-1, 3) for scene in source.scenes])
    return values.astype(float), np.concatenate([scene.mask.ravel() for scene in source.scenes])


def test_package_satisfies_contract():
    rslossbench.check("rslossbench-max-likelihood")


@pytest.mark.slow
def test_restored_model_matches_scikit_learn_qda(tmp_path):
    dataset = toytown_full()
    expected = QuadraticDiscriminantAnalysis().fit(*get_pixels(dataset, "train")).score(*get_pixels(dataset, "test"))
    settings = {"model.pixels": 10**7, "model.ridge": 1e-9}
    options = {"model": "max-likelihood", "dataset": "toytown-full", "set": settings, "out": tmp_path}
    rslossbench.run(**options, score="val")
    [actual] = rslossbench.run(**options)["oa"]  # restores the first run and scores it on the test split
    assert actual == pytest.approx(expected, abs=1e-4)
