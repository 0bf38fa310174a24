import math

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from rslossbench.data.io.grid import Grid
from rslossbench.evaluation import proximity
from rslossbench.evaluation.neighbors import Neighborhood
from rslossbench.evaluation.proximity import DistanceMap, ProximityCounts, pool_proximity

MEMBERS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], dtype=bool)  # unlabelled, class 0, class 1, either class


@pytest.mark.parametrize("seed", range(6))
def test_distance_map_read_in_chunks_matches_brute_force(seed, monkeypatch):
    monkeypatch.setattr(proximity, "_ROWS_PER_CHUNK", 4)
    rng = np.random.default_rng(seed)
    codes = rng.random((2, 90, 12)) < 0.003
    max_distance, row_count = rng.integers(1, 12, size=2)
    expected = cdist(np.argwhere(np.ones((90, 12))), np.argwhere(codes.any(axis=0)), "chebyshev").min(axis=1)

    distances = DistanceMap(Neighborhood(list(codes), Grid(90, 12)), max_distance)
    actual = np.concatenate([distances[top : min(top + row_count, 90)] for top in range(0, 90, row_count)]).ravel()

    assert np.array_equal(np.minimum(actual, max_distance + 1), np.minimum(expected, max_distance + 1))


def test_proximity_counts_bin_only_exactly_labelled_pixels_with_inclusive_bounds():
    counts = ProximityCounts(receptive_radius=3)
    distances, codes, prediction = np.array([[1, 1, 2, 2, 3, 64, 65], [0, 3, 1, 2, 1, 1, 2], [0, 0, 0, 0, 0, 255, 1]])

    counts.add(distances, MEMBERS, codes, prediction)

    result = counts.as_json()
    assert (result["reach"], result["within_reach"]) == (3, 3 / 5)
    assert [tuple(distance_bin.values()) for distance_bin in result["by_distance"]] == [
        (1, 2, 2, 0.5),
        (3, 4, 1, 1),
        (5, 8, 0, None),
        (9, 16, 0, None),
        (17, 32, 0, None),
        (33, 64, 1, 0),
        (65, None, 1, 1),
    ]


@pytest.mark.parametrize("receptive_radius", [0, 5, math.inf])
def test_pool_proximity_of_unequal_runs_matches_counts_of_all_pixels(receptive_radius):
    rng = np.random.default_rng(0)
    total, proximities = ProximityCounts(receptive_radius), []
    for size in (0, 30, 500):
        arguments = rng.integers(1, 80, size), MEMBERS, rng.integers(4, size=size), rng.integers(2, size=size)
        counts = ProximityCounts(receptive_radius)
        counts.add(*arguments)
        total.add(*arguments)
        proximities.append(counts.as_json())

    assert pool_proximity(proximities) == total.as_json()
