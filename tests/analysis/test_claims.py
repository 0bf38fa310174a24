import pytest

from rslossbench.analysis.aggregation import SeedGroup
from rslossbench.analysis.claims import evaluate_claim
from rslossbench.analysis.comparison import SuiteRow, compare_rows
from rslossbench.storage.claims import ClaimConfig
from rslossbench.storage.record import RunRecord

from report_helpers import write_fake_seed_runs


def make_row(method, accuracy, labels="full", seeds=(0, 1, 2), modalities="rgb"):
    paths = write_fake_seed_runs(seeds, loss=method, labels=labels, test=accuracy, modalities=modalities.split("+"))
    seed_group = SeedGroup(list(map(RunRecord, paths)), {"modalities": modalities, "loss": method})
    return SuiteRow(seed_group, "test", "miou", method, labels)


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        (["LOW", "high"], "(low < high) held.\n  high against low: better, +0."),
        (["high", "low"], "did not hold.\n  low against high: worse, -0."),
        (["low", "high", "equal"], "is not confirmed, and the means are in another order"),
        (["low", "absent"], "not all of its rows were run"),
        (["low", "low"], "not all of its rows were run"),
    ],
)
def test_evaluate_claim_reports_outcome(order, expected):
    rows = [make_row("low", 0.5), make_row("high", 1), make_row("equal", 1)]
    [finding] = evaluate_claim(ClaimConfig(order=order), rows)
    assert expected in finding


@pytest.mark.parametrize(
    ("order", "expected"),
    [(["low", "high"], "though the means are in that order."), (["high", "low"], "the means are in another order.")],
)
def test_evaluate_claim_one_seed_reports_means_and_labelled_interval(order, expected):
    rows = [make_row("low", 0.5, seeds=[0]), make_row("high", 1, seeds=[0])]
    [finding] = evaluate_claim(ClaimConfig(order=order), rows)
    outcome, difference, means = finding.splitlines()
    assert "is not confirmed by one seed" in outcome
    assert outcome.endswith(expected)
    assert difference.endswith("] images only")
    assert means == f"  Means, lowest first: low {rows[0].score:.3f}, high 1.000."


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ([("a", "hsi"), ("a", "LiDAR+hsi")], "The ordering (a on hsi < a on LiDAR+hsi) held."),
        ([("a", "hsi"), ("b", "hsi")], "The ordering (a < b) on hsi did not hold."),
        ([("a", "lidar"), ("b", "lidar")], "The ordering is not evaluated: not all of its rows were run."),
    ],
)
def test_evaluate_claim_with_modalities_compares_only_those_rows(order, expected):
    rows = [make_row("a", 0.7, modalities="hsi"), make_row("b", 0.4, modalities="hsi")]
    rows += [make_row("a", 0.9, modalities="hsi+lidar"), make_row("b", 1, modalities="hsi+lidar")]
    claim = ClaimConfig(order=[{"method": method, "modalities": modalities} for method, modalities in order])
    assert [finding.splitlines()[0] for finding in evaluate_claim(claim, rows)] == [expected]


def test_compare_rows_uses_first_baseline_with_same_labels():
    rows = [make_row("a", 0.5, "shared"), make_row("b", 0.7, "shared"), make_row("a", 0.9)]
    summaries = compare_rows(rows, ["b", "a"], ["background", "building", "road"], [])
    assert [(row.baseline, row.verdict) for row in summaries] == [("b", "worse"), ("b", "baseline"), ("a", "baseline")]
    assert [row.of_full for row in summaries] == [rows[0].score / rows[2].score, rows[1].score / rows[2].score, None]
    assert (list(summaries[0].iou), summaries[0].settings) == (["building", "road"], {"loss": "a"})
