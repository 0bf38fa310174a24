"""`bench trento` on a generated scene in the real files' layout. The scores are meaningless."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import rslossbench

from scene_helpers import write_trento
from suite_helpers import FAST_ESTIMATOR_OPTIONS, FAST_ESTIMATOR_SETTINGS

PAPER_METHODS = ["svm", "elm", "cocnn", "cascaded-attention as written"]


def test_trento_suite_prints_all_rows_and_published_results(cli):
    write_trento(shape=(24, 32))
    command = f"bench trento --seed 0 --steps 3 --batch-size 8 {FAST_ESTIMATOR_OPTIONS}"
    [table] = json.loads(cli(f"{command} --json").stdout)["tables"]
    rows = {(row["method"], row["modalities"]): row for row in table["rows"]}
    expected_rows = {
        (name, inputs) for name in [*PAPER_METHODS, "profile-net"] for inputs in ("hsi", "lidar", "hsi+lidar")
    }
    assert rows.keys() >= {*expected_rows, ("nearest-label", "none")}
    assert all(row["aa"] == pytest.approx(np.mean(list(row["accuracy"].values()))) for row in rows.values())
    assert rows["cascaded-attention", "hsi+lidar"]["steps"] == 9
    assert Image.open(table["maps"]).height > 5 * 24

    published = cli(command).stdout.partition("Published and measured")[2]
    [(line, next_line)] = [pair for pair in pairwise(published.splitlines()) if "97.54" in pair[0]]
    assert line.split()[-3:] == ["97.54", "94.89", "96.72"]
    row = rows[PAPER_METHODS[-1], "hsi+lidar"]
    expected_scores = [
        f"{100 * score:.2f}" for score in (*row["accuracy"].values(), row["oa"], row["aa"], row["kappa"])
    ]
    assert next_line.partition("measured on trento")[2].split()[:9] == expected_scores
    assert "swapped" in published


def test_trento_suite_without_cube_explains_skipped_rows(cli):
    write_trento(shape=(24, 32))
    Path("data/trento/Italy_hsi.mat").unlink()
    result = cli("bench trento --seed 0,1 --method svm,nearest-label --set model.c=10 --set model.gamma=0.1")
    stdout = result.stdout
    assert "Italy_hsi.mat into" in result.stderr.partition("started")[0]
    assert "None of these rows has a measured result." in stdout
    measured = [line.split() for line in stdout.partition("Scores in percent")[0].splitlines()]
    assert [tokens[0] for tokens in measured if tokens[2:4] == ["not", "run"]] == ["hsi", "hsi+lidar"]
    assert [tokens[1] for tokens in measured if "±" in tokens] == ["svm", "nearest-label"]
    [reason] = [line for line in stdout.splitlines() if line.startswith("Not run")]
    assert all(text in reason for text in ("RSLOSSBENCH_OFFLINE", "Italy_hsi.mat", "data/trento"))


def test_bench_pools_seeds_of_random_split():
    write_trento(shape=(24, 32))
    options = {"modalities": "lidar", "split": "random:4,random:8", "seed": [0, 1], "progress": False}
    options["set"] = FAST_ESTIMATOR_SETTINGS
    dataframe = rslossbench.bench("trento", method=["svm", "elm"], **options)
    runs = rslossbench.run(dataset="trento", model="svm,elm", **options)
    assert set(runs.status) == {"cached"}
    assert dataframe[["split", "method", "seeds"]].to_numpy().tolist() == [
        [split, method, 2] for split in ("random:4", "random:8") for method in ("svm", "elm")
    ]
    assert dataframe.oa.tolist() == pytest.approx(runs.groupby(["split", "model"], sort=False).oa.mean().tolist())
    assert dataframe.difference[1] == pytest.approx(dataframe.oa[1] - dataframe.oa[0])


def test_sweep_on_single_scene_selects_on_holdout(cli):
    write_trento(shape=(24, 32))
    text = 'dataset = "trento"\nrank_by = "OA"\nseed = 0\n'
    text += 'method = { model = "profile-net", steps = 30, lr = [1e-9, 0.01] }'
    Path("s.toml").write_text(text)
    assert "holdout" in cli("bench s.toml", status=1).stderr
    assert "lr 0.01, the best of 2 on validation" in cli("bench s.toml --holdout regions").stdout


def test_dry_run_estimates_patch_networks(cli, monkeypatch):
    monkeypatch.setattr("rslossbench.suites.estimates._TIMING_SECONDS", 0.01)
    write_trento(shape=(24, 32))
    options = "--dry-run --json --seed 0 --modalities hsi+lidar --method cocnn,cascaded-attention,profile-net"
    assert [run["seconds"] > 0 for run in json.loads(cli(f"bench trento {options}").stdout)] == [True] * 3
