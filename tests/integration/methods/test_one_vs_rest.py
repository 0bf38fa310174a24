import json
from pathlib import Path

import numpy as np

from helpers import make_separable_scene, read_raster, write_raster
from toy_plugin import SEEN

PER_CLASS_OPTIONS = "--dataset tiny --labels disjoint --networks per-class"


def test_one_vs_rest_trains_binary_network_on_each_source(run_json):
    SEEN.clear()
    [result] = run_json(f"{PER_CLASS_OPTIONS} --loss spy")
    assert result["metrics"]["miou"] > 0.95
    assert {logits.shape[1] for logits, _ in SEEN} == {2}
    # A crop of the other source would have no positive pixel.
    assert all((labels == 1).flatten(1).any(dim=1).float().mean() > 0.7 for _, labels in SEEN[-80:])
    assert json.loads(Path(result["path"], "config.json").read_text())["total_steps"] == 80


def test_one_vs_rest_after_restore_scores_and_predicts_same(run_json, cli):
    run_json(f"{PER_CLASS_OPTIONS} --score val")
    [restored], [expected] = run_json(PER_CLASS_OPTIONS), run_json(f"{PER_CLASS_OPTIONS} --out other")
    assert restored["metrics"] == expected["metrics"]
    scene = make_separable_scene("", np.random.default_rng(9))
    write_raster("scene.tif", scene.images["rgb"])
    cli("predict", restored["path"], "scene.tif", "-o", "map.tif")
    assert (read_raster("map.tif") == scene.mask).mean() > 0.95
