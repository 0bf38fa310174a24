from dataclasses import replace

import pytest

from rslossbench.runs.planner import Planner
from rslossbench.runs.request import GridRequest

import toy_plugin


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["guided:4"]),
        ({"model": "pixel,nearest-mean"}, ["guided:4", "none"]),
        ({"smoothing": "none"}, ["none"]),
        ({"model": "nearest-mean", "smoothing": "gaussian:2"}, ["gaussian:2"]),
    ],
)
def test_recipe_smoothing_applies_only_to_its_model_unless_overridden(monkeypatch, options, expected):
    monkeypatch.setattr(toy_plugin, "RECIPE", replace(toy_plugin.RECIPE, smoothing="guided:4"))
    runs = Planner(lambda *_: None).plan_runs(GridRequest.parse(dataset="tiny", **options))
    assert [run.config.smoothing for run in runs] == expected
