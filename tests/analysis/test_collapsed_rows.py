"""A collapsed run in leaderboards, sweeps, verdicts and claims."""

import json
from pathlib import Path

import pytest

from rslossbench.analysis.aggregation import SeedGroup
from rslossbench.analysis.claims import evaluate_claim
from rslossbench.analysis.comparison import SuiteRow, compare_rows
from rslossbench.analysis.leaderboard import build_leaderboards
from rslossbench.storage.claims import ClaimConfig
from rslossbench.storage.collection import read_run_directories
from rslossbench.storage.record import RunRecord

from helpers import CLASSES
from report_helpers import write_fake_run, write_fake_seed_runs


def write_road_fraction(path, split, road_fraction):
    """Store one fully labelled source with 10% road, of which `road_fraction` is predicted as road."""
    metrics = json.loads((path / "metrics.json").read_text())
    labelled = {"background": 0.8, "building": 0.1, "road": 0.1}
    source = {"source": "city", "split": split, "pixels": 1000, "miou": None, "iou": {}, "unchecked": []}
    source |= {"labelled": labelled, "allowed": labelled}
    source["predicted"] = {"background": 0.9 - road_fraction, "building": 0.1, "road": road_fraction}
    (metrics if split == "train" else metrics[split])["training_sources" if split == "train" else "sources"] = [source]
    (path / "metrics.json").write_text(json.dumps(metrics))


def read_rows():
    [leaderboard] = build_leaderboards(read_run_directories([Path("runs")]))
    return leaderboard.rows


def test_build_leaderboards_with_one_collapsed_seed_leaves_best_score_unranked():
    for path, road_fraction in zip(write_fake_seed_runs(loss="a", test=0.9), (0.1, 0.6, 0.2), strict=True):
        write_road_fraction(path, "test", road_fraction)
    write_fake_seed_runs(loss="b", test=0.6)

    best, collapsed = read_rows()

    assert (best.seed_group.settings["loss"], best.rank, best.significance_label) == ("b", 1, "best")
    assert (collapsed.rank, collapsed.significance_label, collapsed.collapsed_seeds) == (None, "collapsed", [1])
    assert collapsed.collapse[0].startswith("Seed 1: The map floods 'road'")
    assert collapsed.sources[0].predicted["road"] == pytest.approx(0.3)


def test_build_leaderboards_with_only_collapsed_rows_has_no_rank():
    for loss in "ab":
        write_road_fraction(write_fake_run(loss=loss), "test", 0)
    assert [(row.rank, row.difference_from_best) for row in read_rows()] == [(None, None)] * 2


@pytest.mark.parametrize(("split", "expected_lr"), [("train", 2), ("val", 2), ("test", 1)])
def test_build_leaderboards_with_collapsed_candidate_selects_without_test_data(split, expected_lr):
    write_road_fraction(write_fake_run(lr=1, val=0.9), split, 0.6)
    write_fake_run(lr=2, val=0.5)
    assert [row.seed_group.settings["lr"] for row in read_rows()] == [expected_lr]


def test_evaluate_claim_with_collapsed_highest_row_is_not_confirmed():
    rows = []
    for method, accuracy, road_fraction in (("low", 0.5, 0.1), ("high", 1, 0.6)):
        paths = write_fake_seed_runs(loss=method, test=accuracy)
        write_road_fraction(paths[0], "test", road_fraction)
        seed_group = SeedGroup(list(map(RunRecord, paths)), {"modalities": "rgb"})
        rows.append(SuiteRow(seed_group, "test", "miou", method, "full"))

    [finding] = evaluate_claim(ClaimConfig(order=["low", "high"]), rows)
    summaries = compare_rows(rows, ["low"], CLASSES, [])

    assert "is not confirmed, since a collapsed method cannot rank first." in finding
    assert finding.endswith("high has collapsed on 1 of 3 seeds.")
    assert [summary.verdict for summary in summaries] == ["baseline", "collapsed"]
    assert summaries[1].runs[0]["area_ratio"]["road"] == pytest.approx(6)
