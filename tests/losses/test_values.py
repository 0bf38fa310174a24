"""Compares each loss with manually derived values."""

from math import log

import pytest
import torch
from torch.nn import functional as F

from rslossbench import LabelSets, UserError, get_loss

# Two samples of three pixels. The logits are logarithms, so a softmax is a ratio and sigmoid(log x) = x / (1 + x).
ODDS = torch.tensor([[[1.0, 2, 3], [1, 4, 3], [9, 9, 1]], [[2, 1, 5], [5, 3, 2], [1, 1, 2]]])
LOGITS = ODDS.log().permute(0, 2, 1)[:, :, None]
LABELS = torch.tensor([[[0, 1, -100]], [[2, 0, 2]]])
TARGET = LabelSets.from_annotated(LABELS, torch.tensor([[True, True, False], [True, False, True]]))

PL = -log(1 / 3 * 4 / 5 * 5 / 7 * 5 / 7 * 2 / 3) / 5
PENALTY = (3 / 4 + 1 / 2 + 1 / 2) / 5
SET_PROBABILITIES = (4 / 6, 4 / 8, 5 / 8, 8 / 10, 2 / 4)
MARGINAL = -sum(map(log, SET_PROBABILITIES)) / 5

# Soft counts over the known positives and negatives: four pixels for each class. Background has no known positive.
BUILDING = {"tp": 4 / 8, "fn": 4 / 8, "fp": 2 / 6 + 1 / 8 + 1 / 4}
ROAD = {"tp": 5 / 8 + 2 / 4, "fn": 3 / 8 + 2 / 4, "fp": 3 / 8 + 2 / 10}


def compute_tversky_loss(alpha, beta):
    scores = (counts["tp"] / (counts["tp"] + alpha * counts["fp"] + beta * counts["fn"]) for counts in (BUILDING, ROAD))
    return sum(1 - score for score in scores) / 3


# The errors in descending order, times their increments of the Jaccard loss. Road has two equal errors of 3/8.
LOVASZ = (1 / 2 * 1 + (1 / 2 * 1 / 2 + 3 / 8 * 1 / 2)) / 2
LEAF_DICE = 1 - (2 * 4 / 8 / (1 + 1 / 9 + 1 / 4) + 2 * 9 / 8 / (2 + 25 / 64 + 1 / 25 + 1 / 4)) / 6
EXCLUSION = sum(log(1 + p) for p in (2 / 6, 1 / 8, 3 / 8, 2 / 8, 1 / 8, 2 / 10, 1 / 4, 1 / 4)) / 5 + 2 / 3 * (
    (1 / 8 + 2 / 8 + 1 / 4) / (3 + 1 / 6 + 1 / 8 + 2 / 8 + 5 / 10 + 1 / 4)
    + BUILDING["fp"] / (3 + 2 / 6 + 4 / 8 + 1 / 8 + 3 / 10 + 1 / 4)
    + ROAD["fp"] / (2 + 3 / 6 + 3 / 8 + 5 / 8 + 2 / 10 + 2 / 4)
)
INFILL_DICE = (2 * 4 / 8 / (1 + 4 / 8 + 2 / 6), 2 * 9 / 8 / (2 + 9 / 8 + 2 / 10))
BCE = -log((1 / 3) * (4 / 5 * 1 / 4) * (2 / 3 * 5 / 7) * (5 / 7) * (1 / 2 * 2 / 3)) / 8


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("ce", {}, -log(1 / 6 * 4 / 8 * 5 / 8 * 5 / 10 * 2 / 4) / 5),
        ("ce", {"class_weights": [1, 2, 3]}, -(log(1 / 6 * 5 / 10) + 2 * log(4 / 8) + 3 * log(5 / 8 * 2 / 4)) / 10),
        ("pl", {}, PL),
        ("ca", {}, PL + PENALTY),
        ("ca", {"weight": 0.5}, PL + PENALTY / 2),
        ("marginal", {}, MARGINAL),
        ("focal", {}, -sum((1 - p) ** 2 * log(p) for p in SET_PROBABILITIES) / 5),
        ("infill", {"boost": 1}, MARGINAL + 3 * (1 - sum(INFILL_DICE) / 2)),
        (
            "infill",
            {"dice": 0},
            -(log(4 / 6 * 8 / 10) + log(4 / 8) / INFILL_DICE[0] + log(5 / 8 * 2 / 4) / INFILL_DICE[1]) / 5,
        ),
        ("bce", {}, BCE),
        ("dice", {}, compute_tversky_loss(0.5, 0.5)),
        ("tversky", {}, compute_tversky_loss(0.3, 0.7)),
        ("lovasz", {}, LOVASZ),
        ("leaf-dice", {}, LEAF_DICE),
        ("exclusion", {}, EXCLUSION),
        ("marginal+0.5*dice", {}, MARGINAL + compute_tversky_loss(0.5, 0.5) / 2),
        (" 2e+0 * CA + Tversky ", {"weight": 0.5, "tversky.alpha": 1}, 2 * PL + PENALTY + compute_tversky_loss(1, 0.7)),
    ],
)
def test_loss_on_mixed_sources_matches_expected_value(name, options, expected):
    assert get_loss(name, **options)(LOGITS, TARGET).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("ce", -log(2 / 6)), ("pl", -log(2 / 3)), ("ca", -log(2 / 3) + 3 / 4), ("marginal", -log(2 / 6 * 4 / 8) / 2)],
)
def test_loss_on_coarse_labels_matches_expected_value(name, expected):
    target = LabelSets.from_coarse(torch.tensor([[[1, 2, -100]]]), [0, 1, [0, 2]], num_classes=3)
    assert get_loss(name)(LOGITS[:1], target).item() == pytest.approx(expected)


def test_ca_without_background_penalizes_every_labelled_pixel():
    target = LabelSets.from_annotated(LABELS[:1], torch.tensor([[True, True, False]]), background=None)
    assert get_loss("ca")(LOGITS[:1], target).item() == pytest.approx((-log(1 / 3 * 4 / 5) + 3 / 4 + 3 / 4) / 2)


def test_ce_with_class_weights_matches_torch():
    weights = torch.tensor([0.0, 0.01, 0.02])
    value = get_loss("ce", class_weights=weights)(LOGITS, LABELS)
    assert value.item() == pytest.approx(F.cross_entropy(LOGITS, LABELS, weights).item())


def test_marginal_is_accurate_when_set_probability_underflows():
    logits = torch.tensor([[-500.0, 500.0, -500.0]], requires_grad=True)
    target = LabelSets.from_annotated(torch.tensor([0]), torch.tensor([[True, True, False]]))
    value = get_loss("marginal")(logits, target)
    assert value.item() == pytest.approx(1000 - log(2))
    assert torch.autograd.grad(value, logits)[0].flatten().tolist() == pytest.approx([-0.5, 1, -0.5])


@pytest.mark.parametrize("masked_logit", [-1e9, -torch.inf])
def test_marginal_is_accurate_when_member_of_set_is_masked(masked_logit):
    logits = torch.tensor([[masked_logit, log(3), 0.0]], requires_grad=True)
    target = LabelSets.from_annotated(torch.tensor([0]), torch.tensor([[True, True, False]]))
    value = get_loss("marginal")(logits, target)
    assert value.item() == pytest.approx(log(4))
    assert torch.autograd.grad(value, logits)[0].flatten().tolist() == pytest.approx([0, 3 / 4, -3 / 4])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ca", {"weight": -1}, "0 or more"),
        ("ce", {"class_weights": [1, -1, 1]}, "0 or more"),
        ("infill", {"start": 2}, "from 0 to 1"),
        ("focal", {"gamma": -1}, "0 or more"),
        ("leaf-dice", {"power": 0.5}, "1 or more"),
        ("marginal+dize", {}, "dice"),
        ("marginal+", {}, "sum"),
        ("marginal+-1*dice", {}, "above 0"),
        ("marginal+dice", {"gamma": 1}, "gamma"),
        ("marginal+0.5*focal", {"gamma": "abc"}, "'focal.gamma' .float. cannot be 'abc'"),
        ("focal", {"gamma": True}, "not a boolean"),
        ("ce", {"class_weights": [1, 2]}, "2 values for 3 classes"),
    ],
)
def test_get_loss_rejects_invalid_options(name, options, message):
    with pytest.raises(UserError, match=message):
        get_loss(name, **options)(LOGITS, TARGET)
