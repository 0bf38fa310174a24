from dataclasses import replace

import numpy as np
import pytest

from rslossbench.evaluation.collapse import find_collapse_reasons
from rslossbench.metrics import SourceScores


def make_source(name, labelled, predicted, peak=None):
    """`predicted` has every foreground class, and `labelled` the annotated ones. The remainder is background."""
    unchecked = [class_name for class_name in predicted if class_name not in labelled]
    remainder = 1 - sum(labelled.values())
    return SourceScores(
        name,
        "val",
        pixels=1000,
        miou=None,
        iou={},
        predicted={"background": 1 - sum(predicted.values()), **predicted},
        labelled={"background": None if unchecked else remainder, **dict.fromkeys(unchecked), **labelled},
        allowed={**dict.fromkeys(["background", *unchecked], remainder), **labelled},
        unchecked=unchecked,
        labelled_peak=peak or {},
    )


def make_partial_sources(road_fraction, labelled_road_fraction=0.2, road_peak=0.42):
    """Return a building source with `road_fraction` predicted as road, and a road source that is mapped correctly."""
    roads = {"road": labelled_road_fraction}
    return [
        make_source("roofs", {"building": 0.06}, {"building": 0.06, "road": road_fraction}),
        make_source("streets", roads, {"building": 0.04, **roads}, {"road": road_peak}),
    ]


def find_reasons(*sources):
    return find_collapse_reasons(sources, "background")


@pytest.mark.parametrize(
    ("ratio", "expected"),
    [
        (5.7, "floods 'road': it is predicted on 51.3% of the source 'city' (val), but the labels allow 9.0%."),
        (0.08, "drops 'road': it is predicted on 0.7% of the source 'city' (val), but 9.0% is labelled as it."),
    ],
)
def test_find_collapse_reasons_with_wrong_area_on_full_labels_gives_both_fractions(ratio, expected):
    source = make_source("city", {"building": 0.13, "road": 0.09}, {"building": 0.13, "road": 0.09 * ratio})
    assert find_reasons(source) == [f"The map {expected}"]


@pytest.mark.parametrize(
    ("road_fraction", "expected"),
    [
        (0.93, ["has almost no 'background'", "floods 'road'"]),
        (0.09 * 5.7, ["floods 'road'"]),
        (0.09 * 2, []),
        (0.09 * 0.5, []),
        (0.09 * 0.08, ["drops 'road'"]),
        (0, ["drops 'road'"]),
    ],
)
def test_find_collapse_reasons_with_only_partial_sources_uses_other_source(road_fraction, expected):
    reasons = find_reasons(*make_partial_sources(road_fraction))
    assert [reason.partition(":")[0].removeprefix("The map ") for reason in reasons] == expected


def test_find_collapse_reasons_with_class_that_fills_labelled_windows_accepts_larger_fraction():
    assert find_reasons(*make_partial_sources(0.6, road_peak=1)) == []
    assert "floods 'road'" in find_reasons(*make_partial_sources(0.8, road_peak=1))[0]


@pytest.mark.parametrize("road_fraction", [0, 0.6])
def test_find_collapse_reasons_with_labels_that_confirm_prediction_ignores_other_source(road_fraction):
    fractions = {"building": 0.06, "road": road_fraction}
    assert find_reasons(*make_partial_sources(road_fraction))
    assert find_reasons(*make_partial_sources(road_fraction), make_source("check", fractions, fractions)) == []


def test_find_collapse_reasons_with_class_absent_from_one_of_two_unchecked_sources_is_empty():
    with_roads, streets = make_partial_sources(0.1)
    assert find_reasons(with_roads, streets, replace(make_partial_sources(0)[0], source="desert")) == []


@pytest.mark.parametrize("predicted_fraction", [0, 0.05])
def test_find_collapse_reasons_with_rare_class_is_empty(predicted_fraction):
    assert find_reasons(*make_partial_sources(predicted_fraction, 0.005, 0.02)) == []
    assert find_reasons(make_source("city", {"car": 0.005}, {"car": predicted_fraction})) == []


def test_find_collapse_reasons_with_classes_that_cover_scene_accepts_missing_background():
    predicted = {"field": 0.5, "forest": 0.5}
    assert find_reasons(*(make_source(name, {name: 0.48}, predicted) for name in predicted)) == []


@pytest.mark.parametrize(("retained_count", "is_collapsed"), [(14, False), (3, False), (2, True), (0, True)])
def test_find_collapse_reasons_with_many_fully_labelled_classes_needs_most_to_be_wrong(retained_count, is_collapsed):
    labelled = {f"crop-{index}": 1 / 16 for index in range(16)}
    predicted = {name: (index < retained_count) / 16 for index, name in enumerate(labelled)}
    predicted["crop-15"] = 1 - retained_count / 16
    assert bool(find_collapse_reasons([make_source("farm", labelled, predicted)], None)) is is_collapsed


def test_find_collapse_reasons_with_partial_training_labels_reports_one_dropped_class_of_five():
    labelled = dict.fromkeys("abcde", 0.1)
    predicted = labelled | {"e": 0}
    full_source = make_source("city", labelled, predicted)
    assert find_reasons(full_source) == []
    [reason] = find_reasons(full_source, make_source("roofs", {"a": 0.1}, labelled))
    assert reason.startswith("The map drops 'e'")


@pytest.mark.parametrize("road_fraction", [0, 0.4])
def test_find_collapse_reasons_with_few_labelled_pixels_is_empty(road_fraction):
    source = make_source("holdout", {"road": 0.1}, {"road": road_fraction})
    assert find_reasons(source)
    assert find_reasons(replace(source, pixels=100)) == []


def test_find_collapse_reasons_with_source_of_only_foreground_labels_ignores_its_fractions():
    points = replace(make_source("points", {"building": 1}, {"building": 0.9, "road": 0.05}), unchecked=[])
    streets = make_source("streets", {"road": 0.2}, {"building": 0.04, "road": 0.2})
    assert find_reasons(points, streets) == []


def test_find_collapse_reasons_with_area_ratios_within_factor_two_is_empty():
    rng = np.random.default_rng(0)
    for _ in range(200):
        fractions = dict(zip("abc", rng.dirichlet([0.5, 0.5, 0.5, 2])[:3] * 0.4, strict=True))
        predicted = {name: fraction * 2 ** rng.uniform(-1, 1) for name, fraction in fractions.items()}
        sources = [make_source(name, {name: fraction}, predicted) for name, fraction in fractions.items()]
        assert find_reasons(*sources, make_source("full", fractions, predicted)) == []
