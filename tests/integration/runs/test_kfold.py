import json
import shlex
from pathlib import Path
from statistics import fmean, stdev

import pytest

import rslossbench

from helpers import FAST_RUN_OPTIONS, write_dataset_file, write_separable_source
from suite_helpers import write_suite


def test_run_with_kfold_executes_each_fold_and_seed_and_report_pools_them(cli, run_json):
    options = "--dataset fields --model nearest-label --split kfold:3 --seed 0,1"

    results = run_json(options)

    keys = [(result["config"]["split"], result["config"]["seed"]) for result in results]
    assert sorted(keys) == [(f"kfold:3:{fold}", seed) for fold in (1, 2, 3) for seed in (0, 1)]
    assert sum(result["metrics"]["pixels"] for result in results) == 2 * (50 * 70 - 16)  # 16 pixels have no data
    assert "pools the dataset's test split" in results[0]["warnings"][0]
    scores = [result["metrics"]["oa"] for result in results]
    assert f"{fmean(scores):.3f} ± {stdev(scores):.3f}" in cli(f"run {options}").stdout
    [row] = rslossbench.report().itertuples()
    assert (row.split, row.folds, row.seeds, row.oa) == ("kfold:3", 3, 2, pytest.approx(fmean(scores)))
    assert row.low < row.oa < row.high
    assert [result["status"] for result in run_json("", *shlex.split(row.command)[2:])] == ["cached"] * 6


def test_run_with_kfold_has_other_id_under_other_split_seed(run_json):
    source, run_ids = write_separable_source("a", range(5), shape=(12, 12)), set()
    for split_seed in (0, 1):
        write_dataset_file(source, split_seed=split_seed)
        [result] = run_json("--dataset d.toml --model nearest-mean --split kfold:5:2")
        run_ids.add(result["id"])
    assert len(run_ids) == 2
    assert "_seed0_fold2_" in result["path"]


def test_bench_with_kfold_selects_winner_of_each_fold_and_pairs_folds(cli):
    write_suite(
        """
        baseline = "nearest-label"
        method = [{ model = "nearest-label" }, { model = "elm", set = { "model.hidden" = [1, 20] } }]
        """,
        header='dataset = "fields"\nsplit = "kfold:3"\nseed = 0\n',
    )

    [table] = json.loads(cli("bench s.toml --json --set model.pixels=100").stdout)["tables"]

    baseline, elm = table["rows"]
    assert (table["settings"]["split"], elm["folds"], elm["settings"]["model.hidden"]) == ("kfold:3", [1, 2, 3], 20)
    assert [candidate["chosen"] for candidate in elm["candidates"]] == [False, True] * 3
    gains = [run["miou"] - other["miou"] for run, other in zip(elm["runs"], baseline["runs"], strict=True)]
    assert elm["difference"]["mean"] == pytest.approx(fmean(gains))
    t_quantile = 4.302653  # of 97.5%, with 2 degrees of freedom
    half_width = t_quantile * stdev(gains) * (1 / 3 + 1 / 2) ** 0.5
    assert elm["difference"]["high"] == pytest.approx(fmean(gains) + half_width)
    report = rslossbench.report()
    assert (report.miou.tolist(), report.board.nunique()) == (pytest.approx([elm["miou"], baseline["miou"]]), 1)
    assert len(list(Path("runs").glob("*/scenes-test.json"))) == 6  # the rejected candidate is never tested


def test_run_with_kfold_and_hidden_labels_trains_network(run_json):
    [result] = run_json(f"--dataset tiny --labels shared --loss marginal --split kfold:4:4 {FAST_RUN_OPTIONS}")
    assert result["metrics"]["pixels"] == 3 * 40 * 48
    assert result["metrics"]["miou"] > 0.9
