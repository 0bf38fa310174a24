import numpy as np
import pytest
from scipy import stats

from rslossbench.analysis.statistics import RunKey, compute_paired_difference


def make_counts(intersections, union=1000):
    """Return the counts of one class, given its intersections with shape [seeds, images]."""
    return {
        RunKey(seed): {
            ("", str(image)): np.array([[union], [intersection], [union]]) for image, intersection in enumerate(row)
        }
        for seed, row in enumerate(intersections)
    }


def get_bounds(difference):
    return difference.low, difference.high


def test_difference_on_one_image_has_paired_t_interval_over_seeds():
    candidate, baseline = np.array([600, 640, 615]), np.array([570, 590, 600])
    expected = stats.ttest_rel(candidate / 1000, baseline / 1000).confidence_interval()
    assert get_bounds(
        compute_paired_difference(make_counts(candidate[:, None]), make_counts(baseline[:, None]))
    ) == pytest.approx(expected)


def test_difference_with_equal_seeds_has_paired_t_interval_over_images():
    candidate, baseline = np.random.default_rng(0).integers(400, 800, (2, 12))
    expected = stats.ttest_rel(candidate / 1000, baseline / 1000).confidence_interval()
    assert get_bounds(
        compute_paired_difference(make_counts([candidate] * 3), make_counts([baseline] * 3))
    ) == pytest.approx(expected)


@pytest.mark.parametrize(("seed_std", "image_std"), [(20, 0), (0, 40), (10, 30)])
def test_difference_interval_has_nominal_coverage(seed_std, image_std):
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(400):
        baseline = rng.normal(500, 50, (1, 24)) + rng.normal(0, 30, (3, 1))
        gain = 15 + rng.normal(0, seed_std, (3, 1)) + rng.normal(0, image_std, (1, 24))
        candidate = baseline + gain + rng.normal(0, 5, (3, 24))
        difference = compute_paired_difference(
            make_counts(candidate.round().astype(int)), make_counts(baseline.round().astype(int))
        )
        covered_count += difference.low <= 0.015 <= difference.high
    assert 0.9 < covered_count / 400 < 0.99


@pytest.mark.parametrize(
    ("gains", "verdict"),
    [
        ([50, 52, 51], "better"),
        ([-50, -52, -51], "worse"),
        ([50, 5, 20], "no clear difference"),
        ([0, 0, 0], "no clear difference"),
        ([300], "needs 2 seeds"),
    ],
)
def test_difference_verdict_follows_interval(gains, verdict):
    difference = compute_paired_difference(
        make_counts([[500 + gain] * 4 for gain in gains]), make_counts([[500] * 4] * 3)
    )
    assert (difference.mean, difference.verdict) == (pytest.approx(np.mean(gains) / 1000), verdict)


def test_difference_one_seed_has_interval_over_images_and_no_verdict():
    gains = np.array([40, 50, 65, 45])
    difference = compute_paired_difference(make_counts([500 + gains]), make_counts([[500] * 4]))
    assert difference.image_interval == pytest.approx(stats.ttest_1samp(gains / 1000, 0).confidence_interval())
    assert (difference.low, difference.high, difference.verdict) == (None, None, "needs 2 seeds")
    assert compute_paired_difference(make_counts([[540]]), make_counts([[500]])).image_interval is None


def test_difference_handles_class_present_in_one_image():
    def make_method(intersection):
        images = {
            ("", "a"): np.array([[10, 10], [intersection, intersection], [10, 10]]),
            ("", "b"): np.array([[10, 0], [5, 0], [10, 0]]),
        }
        return {RunKey(0): images, RunKey(1): images}

    difference = compute_paired_difference(make_method(9), make_method(5))
    assert difference.mean == pytest.approx((4 / 20 + 4 / 10) / 2)
    assert difference.verdict == "no clear difference"


def test_difference_with_zero_variance_has_no_verdict():
    assert (
        compute_paired_difference(make_counts([[601]] * 3), make_counts([[501]] * 3)).verdict == "no spread to judge by"
    )


def test_difference_without_common_seed_is_none():
    assert compute_paired_difference(make_counts([[1]]), {RunKey(7): make_counts([[1]])[RunKey(0)]}) is None


def make_fold_counts(intersections):
    """Return the counts of one class, given its intersections with shape [seeds, folds]."""
    return {
        RunKey(seed, fold + 1): {("", str(fold)): np.array([[1000], [intersection], [1000]])}
        for (seed, fold), intersection in np.ndenumerate(intersections)
    }


@pytest.mark.parametrize("seed_count", [1, 4])
def test_difference_over_folds_has_corrected_t_interval_that_identical_seeds_do_not_narrow(seed_count):
    baseline, gains = np.array([300, 700, 500, 400, 600]), np.array([10, 30, 5, 25, 20])
    standard_error = np.sqrt((1 / 5 + 1 / 4) * gains.var(ddof=1))

    difference = compute_paired_difference(
        make_fold_counts([baseline + gains] * seed_count), make_fold_counts([baseline] * seed_count)
    )

    assert get_bounds(difference) == pytest.approx(
        stats.t.interval(0.95, 4, gains.mean() / 1000, standard_error / 1000)
    )


def test_difference_over_folds_includes_seed_effect_common_to_all_folds():
    gains = np.array([40, -20, 10])
    difference = compute_paired_difference(
        make_fold_counts([[500 + gain] * 5 for gain in gains]), make_fold_counts([[500] * 5] * 3)
    )
    assert get_bounds(difference) == pytest.approx(tuple(stats.ttest_1samp(gains / 1000, 0).confidence_interval()))
