import numpy as np
import pytest
import sklearn.metrics

from rslossbench.labels.table import LabelTable
from rslossbench.metrics import ConfusionCounts, Truth

from helpers import CLASSES


def compute_metrics(labels, codes, prediction, classes=CLASSES, background=0):
    members = LabelTable.from_label_sets(labels, len(classes), background).members
    counts = ConfusionCounts.from_prediction(members, np.array(codes, np.uint8), np.array(prediction, np.uint8))
    return counts.compute_metrics(classes, background)


def test_metrics_of_absent_classes_are_none_and_excluded_from_means():
    metrics = compute_metrics([[0], [1], [2], [3]], [1, 1, 2, 2], [0, 0, 0, 0], "abcd", background=None)
    assert metrics["iou"] == {"a": 0.5, "b": 0, "c": None, "d": None}
    assert (metrics["miou"], metrics["oa"], metrics["aa"], metrics["kappa"]) == (0.25, 0.5, 0.5, 0)


def test_metrics_of_buildings_only_source_ignore_roads_predicted_on_background():
    # Code 0 is unlabelled, 1 is "not a building", and 2 is a building.
    metrics = compute_metrics([[0], [1]], codes=[1, 1, 1, 2, 2, 2, 0], prediction=[2, 0, 1, 1, 1, 2, 1])
    assert metrics["iou"] == {"background": None, "building": 2 / 4, "road": None}
    assert (metrics["oa"], metrics["exact_share"], metrics["pixels"]) == (2 / 3, 0.5, 6)


def test_metrics_count_no_prediction_as_error_and_exclude_background_from_miou():
    metrics = compute_metrics([[0], [1], [2]], codes=[1, 1, 2, 2, 3], prediction=[0, 0, 1, 255, 2])
    assert metrics["iou"] == {"background": 1, "building": 0.5, "road": 1}
    assert (metrics["miou"], metrics["oa"]) == (0.75, 0.8)


def test_metrics_without_labelled_pixels_are_none():
    metrics = compute_metrics([[0], [1]], [0, 0], [1, 1])
    assert [metrics[name] for name in ("miou", "oa", "aa", "kappa")] == [None] * 4


@pytest.mark.parametrize("seed", range(10))
def test_metrics_with_full_labels_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    num_classes = int(rng.integers(2, 30))
    truth = rng.integers(num_classes, size=3000)
    prediction = np.where(rng.random(3000) < 0.6, truth, rng.integers(num_classes, size=3000))
    labels, classes = [[index] for index in range(num_classes)], list(map(str, range(num_classes)))

    metrics = compute_metrics(labels, truth + 1, prediction, classes, background=None)

    assert metrics["miou"] == pytest.approx(sklearn.metrics.jaccard_score(truth, prediction, average="macro"))
    assert metrics["oa"] == pytest.approx(sklearn.metrics.accuracy_score(truth, prediction))
    assert metrics["aa"] == pytest.approx(sklearn.metrics.balanced_accuracy_score(truth, prediction))
    assert metrics["kappa"] == pytest.approx(sklearn.metrics.cohen_kappa_score(truth, prediction))


@pytest.mark.parametrize("seed", range(10))
def test_iou_of_summed_counts_with_label_sets_matches_definition(seed):
    rng = np.random.default_rng(seed)
    labels = [[1], [2], *(rng.choice(5, rng.integers(1, 4), replace=False).tolist() for _ in range(4))]
    members = LabelTable.from_label_sets(labels, 5, background=0).members
    codes = rng.integers(len(labels) + 1, size=500, dtype=np.uint8)
    prediction = rng.integers(5, size=500, dtype=np.uint8)
    split_index = rng.integers(500)

    counts = ConfusionCounts.from_prediction(members, codes[:split_index], prediction[:split_index])
    counts += ConfusionCounts.from_prediction(members, codes[split_index:], prediction[split_index:])

    label_sets = [set(np.flatnonzero(members[code])) for code in codes]
    for index, iou in enumerate(counts.compute_metrics("abcde", 0)["iou"].values()):
        is_positive = np.array([label_set == {index} for label_set in label_sets])
        is_negative = np.array([bool(label_set) and index not in label_set for label_set in label_sets])
        is_predicted = prediction == index
        intersection, union = (is_positive & is_predicted).sum(), (is_positive | is_negative & is_predicted).sum()
        assert iou == (intersection / union if is_positive.any() else None)


def test_kappa_on_billions_of_pixels_does_not_overflow():
    confusion = np.array([[9, 1, 0], [1, 9, 0]]) * 10**10
    counts = ConfusionCounts(
        confusion, confusion.diagonal(), np.zeros(2, np.int64), 0, confusion.sum(axis=0), confusion.sum(axis=1)
    )
    assert counts.compute_metrics("ab", None)["kappa"] == pytest.approx(0.8)


@pytest.mark.parametrize("seed", range(10))
def test_f1_scores_with_full_labels_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    num_classes = int(rng.integers(4, 30))
    truth = rng.integers(num_classes - 1, size=2000)  # the last class is absent
    prediction = np.where(rng.random(2000) < 0.6, truth, rng.choice([*range(num_classes), 255], size=2000))
    prediction[prediction == 1] = 0
    labels, classes = [[index] for index in range(num_classes)], list(map(str, range(num_classes)))

    metrics = compute_metrics(labels, truth + 1, prediction, classes)

    expected = sklearn.metrics.precision_recall_fscore_support(
        truth, prediction, labels=range(num_classes - 1), average=None, zero_division=0
    )
    for key, values in zip(("precision", "recall", "f1"), expected, strict=False):
        assert list(metrics[key].values()) == pytest.approx([*values, None])
        assert metrics[f"mean_{key}"] == pytest.approx(values[1:].mean())


@pytest.mark.parametrize("seed", range(5))
def test_f1_scores_with_label_sets_and_binary_masks_match_scikit_learn_on_decided_pixels(seed):
    rng = np.random.default_rng(seed)
    members = LabelTable.from_label_sets([[0], [1], [2], [1, 3], [3]], 5, background=0).members
    truth = Truth(members, rng.integers(len(members), size=400))
    masks = rng.random((5, 400)) < 0.4

    counts = ConfusionCounts.from_prediction(members, truth.codes, masks.argmax(axis=0).astype(np.uint8), masks)

    metrics = counts.compute_metrics("abcde", 0)
    for index, name in enumerate("bcd", start=1):
        decided = truth.positive(index) | truth.negative(index)
        expected = sklearn.metrics.precision_recall_fscore_support(
            truth.positive(index)[decided], masks[index][decided], average="binary"
        )
        assert [metrics[key][name] for key in ("precision", "recall", "f1")] == pytest.approx(expected[:3])
    assert metrics["f1"]["a"] is metrics["f1"]["e"] is None
