import numpy as np
import pytest

from rslossbench.runs.pruning import Pruner
from rslossbench.suites.study import compute_thresholds

STEPS = (10, 20, 30, 40)
EARLY_CURVES = [(0.5, 0.6, 0.6, 0.6), (0.6, 0.7, 0.7, 0.7), (0.7, 0.75, 0.8, 0.8)]


def find_pruning_reason(curves, mious):
    thresholds = compute_thresholds([dict(zip(STEPS, curve, strict=True)) for curve in curves], STEPS[-1])
    return Pruner(thresholds).find_reason(zip(STEPS, mious, strict=True))


def test_pruner_low_curve_is_pruned_at_half_of_steps():
    reason = find_pruning_reason(EARLY_CURVES, (0.1, 0.2, 0.9, 0.9))
    assert reason == "Pruned at step 20: the mIoU on validation crops is 0.200, below 0.700."


@pytest.mark.parametrize("mious", [(0.1, 0.7, 0.7, 0.1), (0.72, 0.1, 0.1, 0.1)])
def test_pruner_best_value_at_median_is_not_pruned(mious):
    assert find_pruning_reason(EARLY_CURVES, mious) is None


def test_pruner_late_gain_of_another_trial_protects_slow_start():
    assert find_pruning_reason([*EARLY_CURVES, (0.1, 0.1, 0.2, 0.78)], (0.1, 0.25, 0.3, 0.9)) is None


def test_pruner_best_trial_is_never_pruned():
    for curves in np.sort(np.random.default_rng(0).random((200, 5, 4)), axis=2):
        assert find_pruning_reason(curves, curves[curves[:, -1].argmax()]) is None
