from dataclasses import replace

import numpy as np
import pytest

from rslossbench.data.sampling import CropSampler

from helpers import make_training_data


def make_coordinate_image(height, width):
    """Return an image whose two bands are each pixel's row and column."""
    return np.stack(np.indices((height, width)), axis=-1).astype(np.int16)


@pytest.mark.parametrize("seed", range(12))
def test_sample_crops_aligns_labels_and_leaves_padding_unlabelled(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 60, size=2)
    output_size, margin = int(rng.integers(1, 40)), int(rng.integers(5))
    mask = rng.integers(1, 3, size=shape) * (rng.random(shape) < 0.02)
    mask[-1, -1] = 1
    data = make_training_data(make_coordinate_image(*shape), mask, {0: "ignore", 1: "building", 2: "road"})
    crops = CropSampler(data.train, 8, output_size + 2 * margin, margin, seed).sample_crops(0)
    for image, codes in zip(crops.images, crops.codes, strict=True):
        top, left = image[margin, margin].astype(int)
        mask_window = mask[top : top + output_size, left : left + output_size]
        assert mask_window.any()
        assert np.array_equal(codes, np.pad(mask_window, [(0, output_size - length) for length in mask_window.shape]))
        padded_image = np.pad(make_coordinate_image(*shape), [(50, 50), (50, 50), (0, 0)], mode="symmetric")
        expected = padded_image[50 + top - margin :, 50 + left - margin :][: len(image), : len(image)]
        assert np.array_equal(image, expected)


def test_sample_crops_is_uniform_over_labelled_pixels():
    mask = np.zeros((30, 30), np.uint8)
    mask[0, :3] = mask[29, 29] = 1
    data = make_training_data(make_coordinate_image(30, 30), mask, {0: "ignore", 1: "road"})
    crops = CropSampler(data.train, 2000, 1, 0, 0).sample_crops(0)
    coordinates, counts = np.unique(crops.images[:, 0, 0], axis=0, return_counts=True)
    assert coordinates.tolist() == [[0, 0], [0, 1], [0, 2], [29, 29]]
    assert counts.min() > 430


@pytest.mark.parametrize(("batch_size", "weights"), [(16, (1, 1)), (1, (1, 1)), (5, (3, 1, 0.1))])
def test_sample_crops_allocates_batch_by_source_weight(batch_size, weights):
    [source] = make_training_data(make_coordinate_image(8, 8), np.ones((8, 8), np.uint8)).train
    sampler = CropSampler([replace(source, weight=weight) for weight in weights], batch_size, 2, 0, 0)
    counts = np.array([np.bincount(sampler.sample_crops(step).sources, minlength=len(weights)) for step in range(200)])
    expected = batch_size * np.array(weights) / sum(weights)
    assert (abs(counts - expected) < 1).all()
    assert counts.mean(axis=0) == pytest.approx(expected, abs=0.02)


def test_sample_pixels_returns_distinct_labelled_pixels_with_classes():
    mask = np.random.default_rng(0).integers(4, size=(20, 30))
    data = make_training_data(
        make_coordinate_image(20, 30), mask, {0: "ignore", 1: "building", 2: "road", 3: ["road", "background"]}
    )
    values, labels = data.sample_pixels(10**6)
    assert values.tolist() == np.argwhere(mask).tolist()
    assert labels.tolist() == [-100 if value == 3 else value for value in mask[mask > 0]]
    assert len(np.unique(data.sample_pixels(50)[0], axis=0)) == 50


def test_sample_crops_alternating_uses_one_source_per_batch():
    [source] = make_training_data(make_coordinate_image(8, 8), np.ones((8, 8), np.uint8)).train
    sampler = CropSampler([source] * 2, 5, 4, 0, seed=0, alternating=True, applies_symmetries=False)
    assert [set(sampler.sample_crops(step).sources) for step in range(6)] == [{0}, {1}] * 3
    assert not sampler.sample_crops(0).symmetries.any()
    weighted_sampler = replace(sampler, sources=[source, replace(source, weight=3 * source.weight)])
    assert np.mean([weighted_sampler.sample_crops(step).sources[0] for step in range(200)]) == pytest.approx(
        0.75, abs=0.02
    )
