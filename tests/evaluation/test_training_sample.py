import math

import numpy as np
import pytest

from rslossbench import Dataset, Scene, Source
from rslossbench.data.label_masking import hide_labels
from rslossbench.data.loading import LoadedDataset
from rslossbench.evaluation.training_sample import predict_training_sample
from rslossbench.methods.base import EstimatorMethod

from helpers import CLASSES, FULL_LABELS


class BandEstimator:
    """Predicts the class index that the only band holds, and counts the pixels."""

    def __init__(self, reach=0):
        self.reach, self.pixel_count = reach, 0

    def predict(self, imagery):
        self.pixel_count += math.prod(imagery.shape)
        return imagery.rasters["rgb"][..., 0]


def make_source(name, labels, shape=(16, 16), seed=0):
    """Return a training source whose rows are half background, a quarter building and a quarter road."""
    mask = np.resize(np.array([0, 0, 1, 2], np.uint8), shape[0]).repeat(shape[1]).reshape(shape)
    mask = np.random.default_rng(seed).permuted(mask.reshape(-1, 4 * shape[1]), axis=1).reshape(shape)
    return Source(name, "train", [Scene(name, {"rgb": mask[..., None]}, mask, is_built_in=True)], labels)


def predict_sample(*sources, estimator=None, labels="full"):
    data = LoadedDataset(hide_labels(Dataset(CLASSES, sources), labels), ["rgb"])
    return predict_training_sample(data, EstimatorMethod(estimator or BandEstimator(), 3), lambda *_: None)


BUILDING_LABELS = {**FULL_LABELS, 2: "background"}


def test_predict_training_sample_with_large_scene_predicts_eight_windows():
    estimator = BandEstimator()

    sample = predict_sample(make_source("roofs", BUILDING_LABELS, (2048, 700)), estimator=estimator)

    [source] = sample.sources
    assert source.pixels == estimator.pixel_count == 8 * 256**2
    assert (source.source, source.split, source.miou, source.iou) == ("roofs", "train", None, {})
    assert source.predicted == pytest.approx({"background": 0.5, "building": 0.25, "road": 0.25}, abs=0.01)
    assert source.labelled == {"background": None, "building": source.predicted["building"], "road": None}
    assert (source.labelled_overall["building"], source.unchecked) == (0.25, ["road"])


def test_predict_training_sample_without_new_information_is_empty():
    assert predict_sample(make_source("full", FULL_LABELS)).sources == []
    assert predict_sample(make_source("full", FULL_LABELS), labels="shared").sources == []
    assert predict_sample(make_source("roofs", BUILDING_LABELS), estimator=BandEstimator(math.inf)).sources == []


def test_predict_training_sample_with_many_sources_limits_only_previews():
    sample = predict_sample(*(make_source(f"city{index}", FULL_LABELS, seed=index) for index in range(14)))

    assert [source.source for source in sample.sources] == [f"city{index}" for index in range(14)]
    assert len({preview.source_name for preview in sample.previews}) == len(sample.previews) == 12
