"""`bench`, its report and a later `report` must select the same candidate. A candidate is named by its `errors`."""

import csv
import json
import re
from pathlib import Path

import pytest

from rslossbench.analysis.method_runs import find_method_runs

from helpers import write_distribution
from suite_helpers import write_suite

HEADER = 'dataset = "split-images"\nmodel = "scripted"\nseed = [0, 1]\n'
HOLDOUT_OPTIONS = "--dataset single-scene --holdout half"
RANDOM_SPLIT_OPTIONS = "--dataset single-scene --split random:40 --holdout half"
TIED_CANDIDATES = ["0.1 0.2", "0.2 0.1"]


@pytest.fixture(autouse=True)
def _install_scripted_model(tmp_path):
    write_distribution(tmp_path / "site", "sweep-plugin", "sweep_helpers")


def read_ranked_rows(directory):
    with Path(directory, "leaderboard.csv").open(newline="") as file:
        return [row for row in csv.DictReader(file) if row["status"] == "finished"]


def get_ranking(rows):
    return [(row["model.errors"], row["scored_on"]) for row in rows]


def get_winner(row):
    winners = [candidate["settings"]["model.errors"] for candidate in row["candidates"] if candidate["chosen"]]
    assert len(winners) <= 1
    return winners[0] if winners else None


def read_seeds_and_errors(run_directories):
    configs = [json.loads((path / "config.json").read_text())["config"] for path in run_directories]
    return {(config["seed"], config["options"]["model"]["errors"]) for config in configs}


def get_tested_candidates():
    return {
        json.loads(path.with_name("config.json").read_text())["config"]["options"]["model"]["errors"]
        for path in Path("runs").glob("*/scenes-test.json")
    }


@pytest.fixture
def run_sweep(cli):
    """Return the sweep's row of `bench --json` and its report's rows, which a later `report` must repeat."""

    def invoke(candidates, options="", status=0, other_methods=""):
        sweep = f'[[method]]\nname = "sweep"\nset = {{ model.errors = {json.dumps(candidates)} }}'
        write_suite(other_methods + sweep, HEADER)
        [table] = json.loads(cli(f"bench s.toml --json {options}", status=status).stdout)["tables"]
        report_rows = read_ranked_rows("runs/report/s")
        cli("report")
        if "--score val" not in options or not get_tested_candidates():  # otherwise only `bench` hides test scores
            assert read_ranked_rows("report") == report_rows
        return table["rows"][-1], report_rows

    return invoke


@pytest.fixture
def score_on_test(cli):
    return lambda errors: cli("run --dataset split-images --model scripted --seed 0,1 --set", f"model.errors={errors}")


@pytest.mark.parametrize("options", ["", HOLDOUT_OPTIONS])
def test_better_candidate_with_failed_seed_wins(options, run_sweep, cli):
    row, report_rows = run_sweep(["0.3 0.3", "0.1 fail"], options, status=1)
    assert get_winner(row) == "0.1 fail"
    assert get_ranking(report_rows) == [("0.1 fail", "test")]
    assert get_tested_candidates() == {"0.1 fail"}
    assert (row["miou"], len(row["runs"])) == (float(report_rows[0]["miou"]), 1)
    assert [(run["seed"], run["status"]) for run in row["unfinished"]] == [(1, "failed")]
    stdout = cli(f"bench s.toml {options}", status=1).stdout
    assert "0.1 fail, the best of 2 on validation. This candidate has no result for seed 1" in stdout
    assert "Failed sweep with model.errors 0.1 fail, seed 1: " in stdout


def test_candidates_are_compared_on_common_seeds_only(run_sweep):
    row, report_rows = run_sweep(["0.2 fail", "0.1 0.45"], status=1)
    assert (get_winner(row), len(row["runs"])) == ("0.1 0.45", 2)
    assert get_ranking(report_rows) == [("0.1 0.45", "test")]
    markdown = Path("report/leaderboard.md").read_text().partition("selected on validation")[2]
    assert all(f"| {candidate['val_miou']:.3f} |" in markdown for candidate in row["candidates"])


def test_candidate_whose_seeds_all_fail_is_excluded(run_sweep):
    row, report_rows = run_sweep(["fail fail", "0.3 0.3", "0.1 0.1"], status=1)
    assert get_winner(row) == "0.1 0.1"
    assert [candidate["val_miou"] is None for candidate in row["candidates"]] == [True, False, False]
    assert get_ranking(report_rows) == [("0.1 0.1", "test")]


def test_sweep_whose_runs_all_fail_has_no_winner(run_sweep):
    row, report_rows = run_sweep(["fail fail", "fail fail fail"], status=1)
    assert (get_winner(row), row["miou"], report_rows) == (None, None, [])


def test_no_common_seed_on_fixed_split_compares_all_seeds(run_sweep):
    row, report_rows = run_sweep(["0.3 fail", "fail 0.1"], status=1)
    assert get_winner(row) == "fail 0.1"
    assert get_ranking(report_rows) == [("fail 0.1", "test")]


def test_no_common_seed_with_random_holdout_has_no_winner(run_sweep, cli):
    row, report_rows = run_sweep(["0.3 fail", "fail 0.1"], HOLDOUT_OPTIONS, status=1)
    assert (get_winner(row), row["runs"], get_tested_candidates()) == (None, [], set())
    assert get_ranking(report_rows) == [("0.3 fail", "val"), ("fail 0.1", "val")]
    assert report_rows[0]["board"] != report_rows[1]["board"]
    assert "sweep: no candidate was selected" in cli(f"bench s.toml {HOLDOUT_OPTIONS}", status=1).stdout


def test_random_split_tests_each_seed_with_own_winner(run_sweep, cli):
    row, [report_row] = run_sweep(["0.1 0.4", "0.3 0.2"], RANDOM_SPLIT_OPTIONS)
    expected = {(0, "0.1 0.4"), (1, "0.3 0.2")}
    assert read_seeds_and_errors(path.parent for path in Path("runs").glob("*/scenes-test.json")) == expected
    assert [(item["partition"], item["settings"]["model.errors"]) for item in row["candidates"] if item["chosen"]] == [
        ("seed 0", "0.1 0.4"),
        ("seed 1", "0.3 0.2"),
    ]
    assert (float(report_row["miou"]), report_row["model.errors"]) == (row["miou"], "per seed")
    assert [("--seed 0" in command, "0.1 0.4" in command) for command in report_row["command"].split(" && ")] == [
        (True, True),
        (False, False),
    ]
    output = cli(f"bench s.toml {RANDOM_SPLIT_OPTIONS}").stdout
    assert "sweep: model.errors 0.1 0.4 (seed 0); model.errors 0.3 0.2 (seed 1)." in output
    for method in ("sweep", "best"):
        assert read_seeds_and_errors(find_method_runs([Path("runs")], method)[1]) == expected


def test_random_split_winner_shared_with_another_method_is_in_both_rows(run_sweep):
    default_method = '[[method]]\nname = "default"\nset = { model.errors = "0.1 0.4" }\n'
    row, report_rows = run_sweep(["0.1 0.4", "0.3 0.2"], RANDOM_SPLIT_OPTIONS, other_methods=default_method)
    assert [(item["method"], item["seeds"]) for item in report_rows] == [("sweep", "2"), ("default", "2")]
    assert float(report_rows[0]["miou"]) == row["miou"]


def test_paper_table_lists_nested_sweep_in_suite_order(run_sweep):
    first_method = '[[method]]\nname = "first"\nset = { model.errors = "0.4 0.4" }\n'
    run_sweep(["0.1 0.4", "0.3 0.2"], RANDOM_SPLIT_OPTIONS, other_methods=first_method)
    [path] = Path("report").glob("table-*.tex")
    assert re.findall(r"^(first|sweep) +&", path.read_text(), re.MULTILINE) == ["first", "sweep"]


def test_plain_grid_on_random_split_selects_for_each_seed(cli):
    options = f"run {RANDOM_SPLIT_OPTIONS} --model scripted --seed 0,1 --json --set"
    tuning = json.loads(cli(options, "model.errors=0.1 0.4,0.3 0.2").stdout)[0]["tuning"]
    assert {name: search["chosen"]["model.errors"] for name, search in tuning["partitions"].items()} == {
        "seed 0": "0.1 0.4",
        "seed 1": "0.3 0.2",
    }


def test_tie_has_same_winner_on_every_rerun(run_sweep):
    row, report_rows = run_sweep(TIED_CANDIDATES, "--score val")
    winner = get_winner(row)
    assert row["candidates"][0]["val_miou"] == row["candidates"][1]["val_miou"]
    assert get_ranking(report_rows)[0] == (winner, "val")
    for candidates in (TIED_CANDIDATES, TIED_CANDIDATES[::-1]):
        row, report_rows = run_sweep(candidates)
        assert (get_winner(row), get_ranking(report_rows)) == (winner, [(winner, "test")])
    assert get_tested_candidates() == {winner}


@pytest.mark.parametrize("tested_candidate", TIED_CANDIDATES)
def test_tie_prefers_candidate_with_stored_test_score(tested_candidate, run_sweep, score_on_test):
    score_on_test(tested_candidate)
    for split in ("val", "test"):
        row, report_rows = run_sweep(TIED_CANDIDATES, f"--score {split}")
        assert (get_winner(row), get_ranking(report_rows)[0]) == (tested_candidate, (tested_candidate, split))
        assert get_ranking(read_ranked_rows("report")) == [(tested_candidate, "test")]

    score_on_test(TIED_CANDIDATES[0])
    score_on_test(TIED_CANDIDATES[1])
    row, report_rows = run_sweep(TIED_CANDIDATES)
    assert get_ranking(report_rows) == [(get_winner(row), "test")]


def test_better_test_score_of_rejected_candidate_is_ignored(run_sweep, score_on_test):
    score_on_test("0.4 0.4")
    row, report_rows = run_sweep(["0.4 0.4", "0.1 0.1"])
    assert (get_winner(row), get_ranking(report_rows)) == ("0.1 0.1", [("0.1 0.1", "test")])


@pytest.mark.parametrize("options", ["--score val", "--set model.fails_on_test=true"])
def test_winner_without_test_score_leads_validation_leaderboard(options, run_sweep):
    row, report_rows = run_sweep(["0.2 fail", "0.1 0.45"], options, status=1)
    assert (get_winner(row), get_tested_candidates()) == ("0.1 0.45", set())
    assert get_ranking(report_rows) == [("0.1 0.45", "val"), ("0.2 fail", "val")]
    assert [report_row["rank"] for report_row in report_rows] == ["1", "2"]
    assert float(report_rows[0]["miou"]) < float(report_rows[1]["miou"])
    assert "better on the seeds that they share" in Path("report/leaderboard.md").read_text()
    if options == "--score val":
        assert row["miou"] == float(report_rows[0]["miou"])
    else:
        assert row["miou"] is None
        assert sum("scripted test failure" in run["reason"] for run in row["unfinished"]) == 2


@pytest.mark.parametrize(
    ("default_errors", "expected"),
    [("0.1 0.1", {("default", "0.1 0.1")}), ("0.3 0.3", {("default", "0.3 0.3"), ("sweep", "0.1 0.1")})],
)
def test_candidate_shared_with_another_method_keeps_winner(default_errors, expected, run_sweep):
    default_method = f'[[method]]\nname = "default"\nset = {{ model.errors = "{default_errors}" }}\n'
    row, report_rows = run_sweep(["0.3 0.3", "0.1 0.1"], other_methods=default_method)
    assert get_winner(row) == "0.1 0.1"
    assert {(report_row["method"], report_row["model.errors"]) for report_row in report_rows} == expected
