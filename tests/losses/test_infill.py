"""The teacher of `infill`."""

from dataclasses import replace
from math import log

import pytest
import torch
from torch import nn

from rslossbench import LabelSets, TrainingState, UserError, get_loss

# A source that annotates only buildings, with a background pixel, a building pixel and an ignored pixel.
TARGET = LabelSets.from_annotated(torch.tensor([[[0, 1, -100]]]), torch.tensor([[True, True, False]]))
IMAGES = torch.zeros(1, 1, 1, 3)


def make_constant_network(*odds):
    network = nn.Conv2d(1, 3, 1)
    network.bias.data = torch.tensor(odds).log()
    return network


def compute_teacher_term(loss, network, step=10, steps=30, fully_labelled=False):
    """Return the teacher's term for a student that predicts the odds 1 : 2 : 3."""
    logits = make_constant_network(1.0, 2.0, 3.0)(IMAGES)
    loss.prepare(IMAGES, TARGET, TrainingState(network, step, steps, fully_labelled))
    with_teacher = loss(logits, TARGET)
    without_teacher = loss(logits, TARGET)  # the first call consumed the teacher's logits
    return (with_teacher - without_teacher).item()


def compute_expected_term(road_odds):
    """Return the term for a teacher with the given odds of road to background, which are sharpened by a power of 4."""
    road_probability = road_odds**4 / (1 + road_odds**4)
    return pytest.approx(-(road_probability * log(3 / 4) + (1 - road_probability) * log(1 / 4)) / 2, rel=1e-4)


def test_teacher_predicts_only_within_label_set():
    network = make_constant_network(1.0, 1000.0, 1.5)
    assert compute_teacher_term(get_loss("infill"), network) == compute_expected_term(1.5)


def test_teacher_is_moving_average_and_does_not_modify_network():
    loss, network = get_loss("infill"), make_constant_network(1.0, 1.0, 1.0)
    assert compute_teacher_term(loss, network) == compute_expected_term(1)
    network.bias.data[2] = log(4)
    assert compute_teacher_term(loss, network) == compute_expected_term(2)
    assert network.training
    assert network.bias.requires_grad
    assert not list(loss.parameters())


def test_teacher_is_recreated_for_new_network():
    loss = get_loss("infill")
    compute_teacher_term(loss, make_constant_network(1.0, 1.0, 9.0))
    assert compute_teacher_term(loss, make_constant_network(1.0, 1.0, 0.5)) == compute_expected_term(0.5)


@pytest.mark.parametrize(
    ("options", "state"), [({}, {"step": 8}), ({}, {"fully_labelled": True}), ({"teacher": 0}, {})]
)
def test_inactive_teacher_does_not_use_network(options, state):
    assert compute_teacher_term(get_loss("infill", **options), network=None, **state) == 0


def test_infill_rejects_labels_changed_after_prepare_at_first_step():
    loss = get_loss("infill")
    loss.prepare(IMAGES, TARGET, TrainingState(None, 0, 30))
    with pytest.raises(UserError, match="Put infill last"):
        loss(torch.zeros(1, 3, 1, 3), replace(TARGET, codes=TARGET.codes.flip(2)))
