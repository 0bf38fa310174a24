import csv
import json
import pickle
import re
import shutil
from pathlib import Path

import pytest
import torch

import rslossbench
from rslossbench.reporting.report import Report
from rslossbench.runs import runner
from rslossbench.suites.study import Study

import tuning_helpers
from helpers import run_cli_process, write_distribution
from suite_helpers import write_suite

HEADER = 'dataset = "split-images"\nmodel = "peaked"\nseed = [0, 1]\n'
PEAKED_SUITE = """
trials = 6
tune = { model.position = "0:8" }
method = [{ name = "near" }, { name = "far", set = { model.optimum = 9 } }]
"""
RANDOM_SPLIT_OPTIONS = "--dataset single-scene --split random:200 --holdout half"
NETWORK_OPTIONS = "--dataset tiny --loss ce --seed 0 --tune lr=1e-4:1e2:log --trials 8"


@pytest.fixture(autouse=True)
def _install_peaked_model(tmp_path, monkeypatch, request):
    if "report" not in request.node.name:  # its figures take longer than the trials
        monkeypatch.setattr(Report, "write", lambda report, directory, *_: directory / "index.html")
    write_distribution(tmp_path / "site", "tuning-plugin", "tuning_helpers")
    tuning_helpers.FITS.clear()
    write_suite(PEAKED_SUITE, HEADER)


@pytest.fixture
def bench_rows(cli):
    def invoke(options, status=0):
        [table] = json.loads(cli(f"bench --json {options}", status=status).stdout)["tables"]
        return table["rows"]

    return invoke


def get_positions(row):
    return [trial["settings"]["model.position"] for trial in row["tuning"]["trials"]]


def read_leaderboard(directory):
    return list(csv.DictReader(Path(directory, "leaderboard.csv").read_text().splitlines()))


def test_bench_tunes_each_method_on_validation_and_reports_only_winners(bench_rows, cli):
    near, far = bench_rows("s.toml")
    assert get_positions(near) == get_positions(far) == [4, 6, 2, 3, 7, 5]
    assert [(row["tuning"]["chosen"], row["tuning"]["edges"]) for row in (near, far)] == [
        ({"model.position": 3}, {}),
        ({"model.position": 7}, {"model.position": "upper"}),
    ]
    assert tuning_helpers.FITS[12:] == [(3, 1), (7, 1)]  # seed 0 is the trial's run
    assert len(list(Path("runs").glob("*/scenes-test.json"))) == 4
    assert not list(Path("runs/tuning-trials").rglob("*test*"))

    output = cli("bench s.toml").stdout
    assert len(tuning_helpers.FITS) == 14
    assert "Each method was tuned on validation data, with a budget of 6 trials." in output
    assert "far: the chosen model.position, 7.0, is at the upper edge of its range (0 to 8)." in output
    assert re.search(r"near +model.position +0 to 8 +3.0 +6 +6 +0 +0", output)

    cli("report")
    records = read_leaderboard("report")
    assert records == read_leaderboard("runs/report/s")
    assert {record["method"]: (record["chosen_model.position"], record["seeds"]) for record in records} == {
        "near": ("3.0", "2"),
        "far": ("7.0", "2"),
    }
    for name in ("index.html", "leaderboard.md"):
        assert "7.0 (upper edge)" in Path("report", name).read_text()
    assert near["tuning"]["metric"] == "miou"


def test_bench_raised_budget_keeps_trials_and_matches_fresh_search(bench_rows):
    options = "s.toml --method near --seed 0"
    bench_rows(f"{options} --trials 9")
    [raised] = bench_rows(f"{options} --trials 11")
    assert len(tuning_helpers.FITS) == 11
    [fresh] = bench_rows(f"{options} --trials 11 --out fresh")
    assert raised["tuning"] == fresh["tuning"]
    [lowered] = bench_rows(f"{options} --trials 2")
    assert (get_positions(lowered), lowered["tuning"]["chosen"]) == ([4, 6], {"model.position": 4})


def test_bench_trial_error_fails_command_and_is_retried(bench_rows, monkeypatch):
    monkeypatch.setenv("FAILING_POSITION", "3.0")
    [row] = bench_rows("s.toml --method near", status=1)
    assert (row["tuning"]["failed"], row["tuning"]["completed"], len(row["runs"])) == (1, 5, 2)
    monkeypatch.delenv("FAILING_POSITION")
    [row] = bench_rows("s.toml --method near")
    assert (row["tuning"]["failed"], row["tuning"]["chosen"]) == (0, {"model.position": 3})


def test_bench_ranges_follow_precedence_and_lists_share_budget(bench_rows, cli):
    methods = """method = [
        { name = "fixed", set = { model.position = 1 } },
        { name = "own", tune = { model.position = [2, 3] } },
        { name = "shared", set = { model.count = [1, 2] } },
    ]"""
    write_suite(f'tune = {{ model.position = "0:8" }}\n{methods}', HEADER)
    options = "s.toml --seed 0 --trials 3 --tune model.position=0:4"
    fixed, own, shared = bench_rows(options)
    assert fixed["tuning"] is None
    assert sorted(get_positions(own)) == [2, 3]
    assert shared["tuning"]["ranges"]["model.count"]["choices"] == [1, 2]
    assert (shared["tuning"]["ranges"]["model.position"]["high"], shared["tuning"]["completed"]) == (4, 3)
    output = cli(f"bench {options}").stdout
    assert "Unequal tuning budgets: 3 trials (own, shared); not tuned (fixed)." in output
    assert "own: its 2 trials cover all combinations of its ranges." in output


@pytest.mark.parametrize(
    ("options", "expected_budgets"),
    [
        ("--trials 0", [None, None]),
        ("--profile untuned", [None, None]),
        ("--set model.position=1", [None, None]),
        ("--profile untuned --trials 1", [1, 1]),
        ("--profile untuned --tune model.position=1,2", [20, 20]),
    ],
)
def test_bench_zero_trials_or_command_value_disables_ranges(options, expected_budgets, bench_rows):
    text = """trials = 2
        tune = { model.position = "0:8" }
        method = [{ name = "shared" }, { name = "own", tune = { model.position = [2, 3] } }]
        profile.untuned.trials = 0"""
    write_suite(text, HEADER)
    rows = bench_rows(f"s.toml --seed 0 {options}")
    assert [row["tuning"] and row["tuning"]["budget"] for row in rows] == expected_budgets


def test_bench_without_suite_returns_tuning_columns():
    options = {"dataset": "split-images", "model": "peaked,nearest-mean", "seed": 0, "trials": 3, "progress": False}
    options["tune"] = {"model.position": (0, 1), "model.count": (1, 9)}
    assert rslossbench.bench(**options, dry_run=True)["trial"].fillna(0).tolist() == [1, 2, 3, 0, 0]
    assert not tuning_helpers.FITS
    peaked, untuned = rslossbench.bench(**options).to_dict("records")
    assert (peaked["chosen_model.position"], peaked["chosen_model.count"], peaked["tuning_budget"]) == (0.75, 3, 3)
    assert (untuned["method"], untuned["baseline"]) == ("nearest-mean", "peaked")


def test_bench_fixed_test_pixels_with_holdout_have_one_search(bench_rows):
    [row] = bench_rows("s.toml --method near --trials 2 --dataset single-scene --holdout half")
    assert (row["tuning"]["partitions"], tuning_helpers.FITS) == ({}, [(4, 0), (6, 0), (4, 1)])


def test_bench_each_fold_has_own_search_in_dry_run_and_execution(bench_rows, cli):
    options = "s.toml --method near --trials 2 --dataset tiny --split kfold:3"
    assert "Trial runs: 6, of which 6 are" in cli(f"bench {options} --dry-run").stdout
    [row] = bench_rows(options)
    assert {name: len(search["trials"]) for name, search in row["tuning"]["partitions"].items()} == {
        f"fold {fold}": 2 for fold in (1, 2, 3)
    }
    assert ([seed for _, seed in tuning_helpers.FITS], len(row["runs"])) == ([0] * 6 + [1] * 3, 6)


def test_bench_search_of_seed_ignores_scores_of_other_seed(bench_rows):
    options = f"s.toml --method near --trials 10 {RANDOM_SPLIT_OPTIONS}"  # the last two are TPE's
    [first], [second] = (bench_rows(f"{options} --set model.seed_0_shift={shift}") for shift in (0, 4))
    first_searches, second_searches = first["tuning"]["partitions"], second["tuning"]["partitions"]
    assert first_searches["seed 1"] == second_searches["seed 1"]
    assert first_searches["seed 0"]["chosen"] != second_searches["seed 0"]["chosen"]
    assert first_searches["seed 0"]["trials"][-1]["settings"] != second_searches["seed 0"]["trials"][-1]["settings"]


def test_report_pools_winners_of_seeds_and_omits_earlier_winners(bench_rows, cli):
    options = f"s.toml --method near {RANDOM_SPLIT_OPTIONS} --set model.seed_0_shift=4"
    bench_rows(f"{options} --trials 2")
    output = cli(f"bench {options}").stdout
    assert "seed 0: 7.0 (upper edge); seed 1: 3.0" in output
    assert "near: the chosen model.position, 7.0 (seed 0), is at the upper edge" in output
    assert len(list(Path("runs").glob("*/scenes-test.json"))) == 4
    cli("report")
    [record] = read_leaderboard("report")
    assert [record] == read_leaderboard("runs/report/s")
    assert [record[key] for key in ("model.position", "chosen_model.position", "edge_model.position")] == [
        *("per seed", "7.0 (seed 0); 3.0 (seed 1)", "upper (seed 0)")
    ]


def test_report_omits_winners_of_smaller_budget_and_other_range(bench_rows, cli):
    for options in ("0:8 --trials 2", "0:8 --trials 4", "0:2 --trials 1"):
        bench_rows(f"--dataset split-images --model peaked --seed 0 --tune model.position={options}")
    assert len(list(Path("runs").glob("*/scenes-test.json"))) == 3
    cli("report --percent")
    assert [(item["method"], item["model.position"]) for item in read_leaderboard("report")] == [("peaked", "1.0")]
    assert "Validation mIoU (%)" in Path("report/index.html").read_text()


def test_bench_pruning_is_independent_of_interruption_cache_and_serialization(bench_rows, run_json, cli, monkeypatch):
    record_trials = Study.record_trials

    def interrupt_second_round(study, trials, round_end):
        if round_end == 8:
            raise KeyboardInterrupt
        record_trials(study, trials, round_end)

    with monkeypatch.context() as patch:
        patch.setattr(Study, "record_trials", interrupt_second_round)
        assert ": pruned" in cli(f"bench {NETWORK_OPTIONS}", status=1).stderr
    result = cli(f"bench --json {NETWORK_OPTIONS}")
    assert result.stderr.count(": started") == 1  # the winner's test score
    tuning = json.loads(result.stdout)["tables"][0]["rows"][0]["tuning"]
    pruned_lrs = [trial["settings"]["lr"] for trial in tuning["trials"] if trial["status"] == "pruned"]
    assert tuning["pruned"] == len(pruned_lrs) > 0
    assert len(list(Path("runs/tuning-trials").glob("*/config.json"))) == 8 - len(pruned_lrs)
    assert not list(Path("runs").rglob("unfinished/*"))

    [run] = run_json(f"--dataset tiny --loss ce --lr {pruned_lrs[0]}")
    assert run["status"] == "finished"
    shutil.rmtree("runs/tuning-trials/studies")
    shutil.rmtree("runs/tuning-trials/pruned")
    monkeypatch.setattr(runner, "execute_job", lambda job: pickle.loads(pickle.dumps(job))())  # as in a worker
    assert bench_rows(NETWORK_OPTIONS)[0]["tuning"] == tuning
    assert len(list(Path("runs/tuning-trials").glob("*/config.json"))) == 9 - len(pruned_lrs)  # with the cached run
    assert bench_rows(f"{NETWORK_OPTIONS} --prune false")[0]["tuning"]["completed"] == 8


def test_bench_tunes_option_of_loss_object():
    def scaled_loss(logits, target, sign: float = 1):
        return sign * torch.nn.functional.cross_entropy(logits, target.labels)

    options = {"dataset": "tiny", "seed": 0, "steps": 20, "progress": False}
    results = rslossbench.bench(loss=scaled_loss, tune={"loss.sign": [-1, 2]}, **options)
    assert results["chosen_loss.sign"].tolist() == [2]


def test_bench_diverged_trial_counts_against_budget_without_failing(bench_rows):
    [row] = bench_rows("--dataset tiny --loss ce --seed 0 --tune lr=0.1,1e30")
    assert sorted(trial["status"] for trial in row["tuning"]["trials"]) == ["completed", "diverged"]
    assert (row["tuning"]["failed"], row["unfinished"]) == (1, [])
    [row] = bench_rows("--dataset tiny --loss ce --seed 0 --tune lr=1e29,1e30", status=1)
    assert (row["tuning"]["chosen"], row["runs"]) == ({}, [])


def test_bench_finished_search_imports_neither_torch_nor_optuna(cli, tmp_path):
    shutil.rmtree(tmp_path / "site")  # the plugins import torch
    options = "bench --dataset toytown-full --model elm --seed 0 --score val --set model.pixels=60 --trials 2"
    cli(f"{options} --tune model.hidden=5:20")
    process = run_cli_process(*options.split(), "--tune", "model.hidden=5:20", python_options=["-X", "importtime"])
    assert "budget of 2 trials" in process.stdout
    assert not re.search(r"\| +(torch|optuna)$", process.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("s.toml --trials -1", "--trials takes a whole number from 0 to 1,000, not '-1'."),
        ("s.toml --trials 0 --tune model.count=1:3", "--trials 0 disables tuning"),
        ("s.toml --tune lr=0.1:1", "lr has no effect on the runs of peaked"),
        ("s.toml --tune model.positon=0:1", "Did you mean 'position'"),
        ("s.toml --tune model.count=0.5:3", "cannot be 0.5"),
        ("s.toml --tune model.count=1:3 --set model.count=2", "model.count has both a value and a range"),
        ("s.toml --dataset single-scene", "has no validation split to tune on"),
        ("--dataset tiny --loss ce --trials 3", "There is nothing to tune"),
        ("--dataset tiny --loss ca --tune loss.weight=-1:3", "weight must be a finite number of 0 or more"),
        ("--dataset tiny", "Name a suite"),
    ],
)
def test_bench_invalid_tuning_is_rejected_before_any_trial(options, message, cli):
    assert message in cli(f"bench {options}", status=1).stderr
    assert not Path("runs").exists()


def test_plain_grid_reports_edges_and_unequal_budgets(cli, run_json):
    options = "--dataset split-images --model peaked,nearest-mean --set model.position=0.5,1,2"
    notes = ["the chosen model.position, 2.0, is at the upper edge of its range (0.5, 1.0, 2.0)."]
    notes.append("Unequal tuning budgets: 3 candidates (peaked); not tuned (nearest-mean).")
    outputs = [cli(f"run {options}").stdout]
    assert run_json(options)[0]["tuning"]["edges"] == {"model.position": "upper"}
    cli("report")
    outputs += [Path("report/index.html").read_text(), cli(f"bench {options} --seed 0").stdout]
    assert all(note in output for note in notes for output in outputs)


def test_plain_grid_failed_neighbor_is_not_an_edge(run_json, monkeypatch):
    monkeypatch.setenv("FAILING_POSITION", "4.0")
    tuning = run_json("--dataset split-images --model peaked --set model.position=1,2,4", status=1)[0]["tuning"]
    assert (tuning["chosen"], tuning["edges"], tuning["failed"]) == ({"model.position": 2}, {}, 1)


def test_documented_suite_runs(cli):
    text = (Path(__file__).parents[3] / "docs/guide/tuning.md").read_text(encoding="utf-8")
    write_suite(re.search(r"```toml\n(.*?)```", text, re.DOTALL)[1], header="")
    output = cli("bench s.toml --dataset tiny --steps 2 --seed 0 --trials 1").stdout
    assert re.search(r"ca +loss.weight +0.1 to 10 \(log\)", output)
