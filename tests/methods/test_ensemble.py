from itertools import pairwise

import numpy as np
import pytest

from rslossbench.methods.base import HostChunk
from rslossbench.methods.ensemble import average_chunks
from rslossbench.metrics import NO_PREDICTION


@pytest.mark.parametrize("weight_scale", [1e-300, 1, 1e300])
@pytest.mark.parametrize("seed", range(3))
def test_average_chunks_with_any_row_division_is_weighted_mean(seed, weight_scale):
    rng = np.random.default_rng(seed)
    scores = rng.uniform(0.1, 5, (3, 4, 20, 6)).astype(np.float32)
    weights, is_missing = rng.uniform(0.5, 2, 3), rng.random((3, 20, 6)) < 0.05
    classes = np.where(is_missing, NO_PREDICTION, scores.argmax(axis=1)).astype(np.uint8)

    def iter_chunks(index):
        for top, bottom in pairwise(np.unique([0, 20, *rng.integers(20, size=4)])):
            yield HostChunk(slice(top, bottom), classes[index, top:bottom], scores[index, :, top:bottom])

    chunks = list(average_chunks(list(map(iter_chunks, range(3))), ["abcd"] * 3, (weight_scale * weights).tolist()))
    expected = np.average(scores / scores.sum(axis=1, keepdims=True), axis=0, weights=weights)
    expected_classes = np.where(is_missing.any(axis=0), NO_PREDICTION, expected.argmax(axis=0))
    expected[:, is_missing.any(axis=0)] = np.nan
    assert [row for chunk in chunks for row in range(chunk.rows.start, chunk.rows.stop)] == list(range(20))
    np.testing.assert_allclose(np.concatenate([chunk.scores for chunk in chunks], axis=1), expected, rtol=1e-5)
    np.testing.assert_array_equal(np.concatenate([chunk.classes for chunk in chunks]), expected_classes)
