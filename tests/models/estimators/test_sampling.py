import numpy as np
import pytest
from scipy import ndimage

from rslossbench.models.estimators.sampling import FOLD_COUNT, PixelSample

from helpers import make_training_data


def test_adjacent_pixels_share_a_fold_unless_their_class_has_one_region():
    mask = np.zeros((40, 60), np.uint8)
    mask[:8, :8] = 1
    mask[20:24] = 2 * (np.arange(60) % 10 < 5)
    data = make_training_data(mask, mask, {0: "ignore", 1: "a", 2: "b"}, ["a", "b"])
    sample = PixelSample.from_training_data(data, 1000, np.random.default_rng(0))
    folds = np.full(mask.shape, -1)
    folds[tuple(np.array([position[1:] for position in sample.positions]).T)] = sample.folds
    regions, region_count = ndimage.label(mask == 2)
    assert not ndimage.variance(folds, regions, range(1, region_count + 1)).any()
    assert set(folds[mask == 2]) == set(folds[mask == 1]) == set(range(FOLD_COUNT))


def test_sample_of_dense_labels_oversamples_rare_class():
    mask = (np.arange(40_000).reshape(200, 200) % 100 == 0).astype(np.uint8)
    sample = PixelSample.from_training_data(make_training_data(mask, mask), 1000, np.random.default_rng(0))
    assert len(set(sample.positions)) == 1000
    assert sample.members[:, 1].mean() == pytest.approx(1 / 11, abs=0.035)
