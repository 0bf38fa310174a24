import json
from pathlib import Path

import numpy as np
import pytest

import rslossbench

from report_helpers import write_fake_run, write_fake_seed_runs


def get_losses_by_leaderboard():
    return sorted(rslossbench.report().groupby("board").loss.apply(list))


def test_report_pools_seeds_and_labels_significance():
    paths = write_fake_seed_runs(loss="a", test=0.9)
    write_fake_seed_runs(loss="close", test=0.898)
    write_fake_seed_runs(loss="poor", test=0.6)
    write_fake_run(loss="single-seed", test=0.5)
    table = rslossbench.report().set_index("loss")
    assert table["rank"].tolist() == [1, 2, 3, 4]
    assert table.standing.tolist() == ["best", "tied with best", "worse", "undecided"]
    scores = [json.loads((path / "metrics.json").read_text())["test"]["miou"] for path in paths]
    assert table.miou["a"] == pytest.approx(np.mean(scores))
    assert table.low["a"] < table.miou["a"] < table.high["a"]
    assert table.difference["poor"] == pytest.approx(table.miou["poor"] - table.miou.max())
    assert np.isnan(table.low["single-seed"])


@pytest.mark.parametrize(
    "overrides",
    [
        {"provenance": {"data": "other"}},
        {"split": "random:5"},
        {"labels": "disjoint"},
        {"test": None},
    ],
)
def test_report_separates_different_data_splits_and_labels(overrides):
    write_fake_run(loss="a")
    write_fake_run(loss="b", **overrides)
    assert get_losses_by_leaderboard() == [["a"], ["b"]]


def test_report_on_random_split_separates_different_seeds():
    for loss, seeds in (("a", [0, 1]), ("b", [0, 1]), ("c", [0, 2])):
        write_fake_seed_runs(seeds, loss=loss, split="random:5", test=0.9 if loss == "a" else 0.5)
    assert get_losses_by_leaderboard() == [["a", "b"], ["c"]]


def test_report_ranks_validation_winner_not_best_test_score(cli):
    write_fake_seed_runs(lr=0.1, val=0.9, test=0.6)
    write_fake_seed_runs(lr=0.2, val=0.7, test=0.99)
    [row] = rslossbench.report().itertuples()
    assert (row.lr, round(row.oa, 1)) == (0.1, 0.6)
    cli("report")
    assert "lr 0.2" in Path("report/leaderboard.md").read_text().partition("selected on validation")[2]


def test_report_does_not_substitute_test_score_of_rejected_candidate():
    write_fake_run(lr=0.1, val=0.9, test=None)
    write_fake_run(lr=0.2, val=0.7, test=0.99)
    table = rslossbench.report()
    assert table.scored_on.tolist() == ["val", "val"]
    assert table.command[0].endswith("--score val")


def test_report_separates_steps_code_and_unvalidated_candidates(cli):
    write_fake_run(steps=10, test=0.9)
    write_fake_run(steps=20, test=0.8)
    write_fake_run(steps=20, test=0.7, provenance={"loss": "edited"})
    for lr, test in ((0.1, 0.6), (0.2, 0.5)):
        write_fake_run(loss="b", lr=lr, val=None, test=test)
    cli("report")
    rows = [
        line
        for line in Path("report/leaderboard.md").read_text().partition("The commands")[0].splitlines()
        if " · " in line
    ]
    assert ["code " in row for row in rows] == [True, True, True, False, False]
    assert ["| 10 |" in rows[0], "lr 0.1" in rows[3], "lr 0.2" in rows[4]] == [True] * 3
    assert "differ in training steps" in Path("report/index.html").read_text()


def test_report_counts_copied_runs_once():
    write_fake_run(directory="local", seed=0, test=None)
    write_fake_run(directory="remote/deeper", seed=0)
    write_fake_run(directory="remote", seed=1)
    [row] = rslossbench.report(["local", "remote", "remote/deeper"]).itertuples()
    assert (row.seeds, row.scored_on) == (2, "test")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metrics.json", "{"),
        ("config.json", '{"format": 1}'),
        ("config.json", '{"format": 9}'),
        ("scenes-test.json", None),
    ],
)
def test_report_lists_damaged_directory_and_ranks_others(name, text, cli):
    valid_path, damaged_path = write_fake_seed_runs([0, 1])
    if text:
        (damaged_path / name).write_text(text)
    else:
        (damaged_path / name).unlink()
    assert damaged_path.name in cli("report").stderr
    assert rslossbench.report().status.tolist() == ["finished", "unreadable"]
    assert valid_path.exists()


def test_report_ranks_run_of_release_0_1_0():
    [row] = rslossbench.report(Path(__file__).parents[1] / "storage" / "format-1" / "release-0.1.0").itertuples()
    assert (row.method, row.split, row.synthetic) == ("unet-unpadded · ca", "standard", True)


def test_report_rejects_invalid_arguments(cli):
    assert "no directory runs" in cli("report", status=1).stderr
    Path("runs").mkdir()
    assert "no runs in runs" in cli("report", status=1).stderr
    write_fake_run()
    Path("index.html").write_text("my site")
    assert "was not overwritten" in cli("report --out .", status=1).stderr
    assert Path("index.html").read_text() == "my site"
    assert "Available: miou, oa" in cli("report --rank-by f1", status=1).stderr


def test_row_better_on_shared_seeds_is_not_labelled_tied():
    write_fake_seed_runs([0, 1], loss="a", test=0.7)
    write_fake_seed_runs([2, 3], loss="a", test=0.99)
    write_fake_seed_runs([0, 1], loss="b", test=0.8)
    assert rslossbench.report().standing.tolist() == ["best", "better on shared seeds"]
