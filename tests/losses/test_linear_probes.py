"""Tests the probes on synthetic features of two sources that differ by an offset and by the direction of a class."""

import pytest
import torch

from rslossbench import LabelSets, TrainingState, get_loss
from rslossbench.losses.linear_probes import LinearProbes

FEATURE_COUNT = 12
BUILDING, ROAD = 1, 2


def make_source(annotated_class, road_fraction, offset=0.0, road_direction=(3.0, 0.0)):
    """Return the tokens, the partial label sets and the true classes of one source."""
    classes = torch.multinomial(torch.tensor([0.85 - road_fraction, 0.15, road_fraction]), 8 * 16 * 16, True)
    classes = classes.view(8, 16, 16)
    tokens = 0.6 * torch.randn(8, 16, 16, FEATURE_COUNT)
    tokens[..., 0] += 3 * (classes == BUILDING)
    tokens[..., 1:3] += torch.tensor(road_direction) * (classes == ROAD)[..., None]
    tokens[..., 3:] += offset
    annotated = torch.isin(torch.arange(3), torch.tensor([0, annotated_class])).expand(8, -1)
    return tokens, LabelSets.from_annotated(classes * (classes == annotated_class), annotated), classes


def predict_roads(building_source):
    road_source = make_source(ROAD, road_fraction=0.3)
    probes = LinearProbes.fit([source[:2] for source in (building_source, road_source)])
    tokens, target, classes = building_source
    return (probes.predict_scores(tokens, target)[:, ROAD] > 0) & (classes != BUILDING), classes == ROAD


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("road_fraction", [0.05, 0.15, 0.45])
def test_probe_with_shifted_source_finds_its_own_area_of_the_class(seed, road_fraction):
    torch.manual_seed(seed)
    predicted, expected = predict_roads(make_source(BUILDING, road_fraction, offset=0.5, road_direction=(2.2, 2.5)))
    assert (predicted & expected).sum() / (predicted | expected).sum() > 0.8


@pytest.mark.parametrize("seed", range(3))
def test_probe_with_absent_class_labels_almost_nothing(seed):
    torch.manual_seed(seed)
    predicted, _ = predict_roads(make_source(BUILDING, road_fraction=0, offset=0.5))
    assert predicted.float().mean() < 0.03


def test_probe_with_constant_features_or_no_positive_label_scores_below_background():
    torch.manual_seed(0)
    sources = [make_source(BUILDING, 0.2), make_source(ROAD, road_fraction=0)]
    probes = LinearProbes.fit([(torch.ones_like(tokens), target) for tokens, target, _ in sources])
    scores = probes.predict_scores(*sources[0][:2])
    assert (scores[:, 0] == 0).all()
    assert (scores[:, ROAD] < 0).all()


def test_probe_without_labelled_pixels_scores_zero():
    tokens, target, classes = make_source(ROAD, road_fraction=0.2)
    unlabelled = LabelSets.from_annotated(torch.full_like(classes, -100), target.annotated)
    assert (LinearProbes.fit([(tokens, unlabelled)]).predict_scores(tokens, unlabelled) == 0).all()


def test_probe_with_coarse_labels_and_no_background_separates_the_set():
    torch.manual_seed(0)
    (exact_tokens, _, exact_classes), (tokens, _, classes) = make_source(ROAD, 0.3), make_source(ROAD, 0.2, 0.5)
    target = LabelSets.from_coarse((classes > 0).long(), [0, [BUILDING, ROAD]], 3, background=None)
    probes = LinearProbes.fit([(exact_tokens, LabelSets.from_labels(exact_classes, 3)), (tokens, target)])
    predicted = probes.predict_scores(tokens, target).masked_fill(~target.mask, -torch.inf).argmax(dim=1)
    assert (predicted == classes).float().mean() > 0.98


def test_infill_with_probes_raises_the_logit_of_unannotated_roads():
    torch.manual_seed(0)
    tokens, target, classes = make_source(BUILDING, road_fraction=0.2)
    loss = get_loss("infill")
    loss.fit_features([(tokens, target), make_source(ROAD, road_fraction=0.3)[:2]])
    logits = torch.zeros(8, 3, 16, 16, requires_grad=True)
    loss(logits, loss.prepare(tokens, target, TrainingState(torch.nn.Identity(), 0, 10))[1]).backward()
    prefers_road = logits.grad[:, ROAD] < logits.grad[:, 0]
    assert (prefers_road == (classes == ROAD))[classes != BUILDING].float().mean() > 0.97
