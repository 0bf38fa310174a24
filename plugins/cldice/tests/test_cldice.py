import numpy as np
import pytest
import torch
from rslossbench_cldice.metric import ClDice
from torch.nn import functional as F

import rslossbench

ROAD = np.zeros((21, 40), np.uint8)
ROAD[8:13] = 1
ROAD_WITH_GAP = ROAD.copy()
ROAD_WITH_GAP[:, 16:24] = 0
NARROW_ROAD = ROAD.copy()
NARROW_ROAD[8] = 0  # as many false negatives as ROAD_WITH_GAP


def compute_metric(prediction, members=((0, 0), (1, 0), (0, 1))):
    metric = ClDice(["background", "road"])
    metric.add(prediction, rslossbench.Truth(np.array(members, bool), ROAD + 1))
    return metric.value()


def compute_loss(prediction, annotates_roads=True):
    logits = 40 * F.one_hot(torch.tensor(prediction[None]).long(), 2).movedim(-1, 1).float()
    labels = torch.tensor(ROAD[None]) * annotates_roads
    target = rslossbench.LabelSets.from_annotated(labels, torch.tensor([[True, annotates_roads]]))
    return rslossbench.get_loss("cldice", of=1)(logits, target).item()


@pytest.mark.slow
def test_package_with_default_options_satisfies_contracts():
    rslossbench.check("rslossbench-cldice")


def test_metric_satisfies_contract():
    rslossbench.check("rslossbench_cldice.metric:ClDice")


def test_cldice_penalizes_gap_but_not_narrow_road():
    assert (compute_metric(ROAD), compute_metric(NARROW_ROAD), compute_metric(np.zeros_like(ROAD))) == (1, 1, 0)
    assert compute_metric(ROAD_WITH_GAP) == pytest.approx(2 * 0.8 / 1.8, abs=0.02)
    assert [compute_loss(ROAD), compute_loss(NARROW_ROAD)] == pytest.approx([0, 0], abs=1e-5)
    assert compute_loss(ROAD_WITH_GAP) == pytest.approx(1 - 2 * (33 / 41) / (1 + 33 / 41), abs=1e-4)


def test_cldice_ignores_extra_road_where_label_set_allows_it():
    two_roads = ROAD.copy()
    two_roads[1:4] = 1
    assert compute_metric(two_roads) < 0.7
    assert compute_metric(two_roads, members=((0, 0), (1, 1), (0, 1))) == 1
    assert compute_loss(two_roads) > 0.3
    assert compute_loss(two_roads, annotates_roads=False) == 0


@pytest.mark.slow
def test_run_with_unknown_class_lists_valid_classes(tmp_path):
    with pytest.raises(rslossbench.UserError, match=r"one of background, building, road with --set loss\.of"):
        rslossbench.run(loss="ce+cldice", set={"loss.of": "river"}, out=tmp_path)
