from itertools import product

import numpy as np
import pytest

from rslossbench.methods.smoothing_filters import (
    GUIDED_EPSILON,
    apply_gaussian_filter,
    apply_guided_filter,
    compute_guide,
)

FILTERS = {
    "gaussian": lambda scores, valid_mask, radius, _: apply_gaussian_filter(scores, valid_mask, radius),
    "guided": apply_guided_filter,
}


def make_inputs(shape, channel_count=2, seed=0):
    rng = np.random.default_rng(seed)
    scores = rng.dirichlet([4, 4, 4], shape).transpose(2, 0, 1).astype(np.float32)
    return scores, rng.standard_normal((channel_count, *shape), np.float32)


def get_window(row, column, radius):
    return np.s_[..., max(0, row - radius) : row + radius + 1, max(0, column - radius) : column + radius + 1]


@pytest.mark.parametrize(("radius", "channel_count"), [(1, 1), (4, 3), (5, 6)])
def test_guided_filter_with_nodata_matches_ridge_regression_in_each_window(radius, channel_count):
    scores, guide = make_inputs((9, 11), channel_count)
    valid_mask = np.random.default_rng(1).random((9, 11)) > 0.2
    fits, expected = np.zeros((3, channel_count + 1, 9, 11)), np.zeros(scores.shape)
    design = np.concatenate([guide, np.ones((1, 9, 11))])
    for row, column in np.argwhere(valid_mask):
        window = get_window(row, column, (radius + 1) // 2)
        inputs, targets = design[window][:, valid_mask[window]], scores[window][:, valid_mask[window]]
        penalty = np.diag([GUIDED_EPSILON * inputs.shape[1]] * channel_count + [0])
        fits[..., row, column] = np.linalg.solve(inputs @ inputs.T + penalty, inputs @ targets.T).T
    for row, column in np.argwhere(valid_mask):
        window = get_window(row, column, radius // 2)
        expected[:, row, column] = fits[window][..., valid_mask[window]].mean(axis=-1) @ design[:, row, column]
    np.testing.assert_allclose(apply_guided_filter(scores, valid_mask, radius, guide), expected.clip(0, 1), atol=1e-4)


def test_gaussian_filter_impulse_response_approximates_gaussian():
    impulse = np.zeros((1, 41, 41), np.float32)
    impulse[0, 20, 20] = 1
    profile = np.exp(-0.5 * np.arange(-20, 21) ** 2 / 12)  # three boxes of 7 pixels have a variance of 12
    expected = np.outer(profile, profile) / profile.sum() ** 2
    actual = apply_gaussian_filter(impulse, np.ones((41, 41), bool), 9)[0]
    np.testing.assert_allclose(actual, expected, atol=0.15 * expected.max())


@pytest.mark.parametrize(("name", "radius"), list(product(FILTERS, [1, 2, 3, 4, 7])))
def test_filter_influence_ends_exactly_at_radius(name, radius):
    scores, guide = make_inputs((21, 21))
    valid_mask, changed_scores, changed_guide = np.ones((21, 21), bool), scores.copy(), guide.copy()
    changed_scores[:, 10, 10], changed_guide[:, 10, 10] = (1, 0, 0), 2
    original = FILTERS[name](scores, valid_mask, radius, guide)
    is_changed = abs(FILTERS[name](changed_scores, valid_mask, radius, changed_guide) - original).max(axis=0) > 5e-6
    assert abs(np.argwhere(is_changed) - 10).max() == radius


@pytest.mark.parametrize("name", FILTERS)
def test_filter_treats_nodata_like_scene_border(name):
    scores, guide = make_inputs((12, 15))
    valid_mask = np.ones((12, 15), bool)
    padding = ((0, 0), (3, 1), (2, 6))
    padded_scores, padded_guide = (np.pad(array, padding, constant_values=np.nan) for array in (scores, guide))
    expected = FILTERS[name](scores, valid_mask, 5, guide)
    actual = FILTERS[name](padded_scores, np.pad(valid_mask, padding[1:]), 5, padded_guide)
    np.testing.assert_allclose(actual, np.pad(expected, padding), atol=1e-5)
    np.testing.assert_allclose(expected.sum(axis=0), 1, atol=1e-4)


@pytest.mark.parametrize(("radius", "band_counts"), list(product([2, 8, 16], [[1], [3], [200, 1]])))
def test_guided_filter_keeps_one_pixel_line_and_removes_speckle(radius, band_counts):
    rng = np.random.default_rng(0)
    line = np.eye(48, dtype=bool) | (np.arange(48) == 30)
    prediction = line.copy()
    prediction[40, 5] = prediction[3, 18] = True
    values = 0.05 * rng.standard_normal((48, 48, sum(band_counts)), np.float32)
    values[line, -1] += 1.5  # only the last band has the edge
    guide = compute_guide(values, np.float32(0), np.float32(1), band_counts)
    scores, valid_mask = np.stack([~prediction, prediction]).astype(np.float32), np.ones((48, 48), bool)
    assert np.array_equal(apply_guided_filter(scores, valid_mask, radius, guide).argmax(axis=0), line)
    assert apply_gaussian_filter(scores, valid_mask, radius).argmax(axis=0).sum() < line.sum() / 4


def test_compute_guide_averages_standardized_bands_within_each_modality():
    values = (10 + 2 * np.arange(7, dtype=np.float32)).reshape(1, 1, 7)
    guide = compute_guide(values, np.full(7, 10, np.float32), np.full(7, 2, np.float32), [6, 1])
    assert guide.ravel().tolist() == [0.5, 2.5, 4.5, 6]
