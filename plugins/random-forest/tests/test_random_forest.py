import numpy as np
import pytest
from rslossbench_random_forest.forest import classify_pixels, export_forest
from sklearn.ensemble import RandomForestClassifier

import rslossbench


def test_model_satisfies_contract():
    rslossbench.check("random-forest")


@pytest.mark.parametrize("seed", range(3))
def test_exported_forest_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(900, 4)).astype(np.float32)
    forest = RandomForestClassifier(7, max_depth=6, class_weight={0: 1, 2: 2, 5: 0.7}, random_state=seed)
    forest.fit(values[:300], rng.choice([0, 2, 5], 300))
    assert np.array_equal(classify_pixels(export_forest(forest), values), forest.predict(values))
