import csv
import html
import json
import re
from pathlib import Path
from statistics import fmean

import pytest

import rslossbench
from rslossbench.suites.planning import plan_rows
from rslossbench.suites.sampling import propose_settings
from rslossbench.suites.suite import Suite

from dataset_helpers import write_duke
from helpers import FULL_LABELS, write_dataset_file, write_separable_source
from scene_helpers import write_trento
from suite_helpers import FAST_ESTIMATOR_OPTIONS

MODEL_OPTIONS = "--model pixel --crop 16 --batch-size 4 --lr 0.1"
IMAGE_OPTIONS = f"--dataset tiny --set dataset.rows=16 --set dataset.columns=16 {MODEL_OPTIONS}"
SCENE_OPTIONS = f"--dataset trento --modalities lidar --batch-size 8 {FAST_ESTIMATOR_OPTIONS}"
TABLE2_METHODS = [
    "separate",
    "pl",
    "ca",
    "ce",
    "marginal",
    "focal",
    "bce",
    "dice",
    "tversky",
    "lovasz",
    "leaf-dice",
    "exclusion",
    "infill",
]
TABLE2_OPTIONS = f"{IMAGE_OPTIONS} --trials 0 --method {','.join(TABLE2_METHODS)}"
"""It omits frozen-vit, which would download its weights."""
TABLE2_ROWS = [(labels, method) for labels in ("shared", "disjoint") for method in TABLE2_METHODS]
INDIAN_PINES_METHODS = ["nearest-label", "svm", "svm with context", "elm", "cocnn", "cascaded-attention", "profile-net"]
INDIAN_PINES_METHODS += ["smoothed svm", "smoothed elm", "default"]
HOUSTON_METHODS = ["svm", "elm", "profile-net", "nearest-label"]


@pytest.mark.parametrize(
    ("suite", "options", "expected_rows", "baseline", "finding_count"),
    [
        ("table2", TABLE2_OPTIONS, [*TABLE2_ROWS, ("full", "ce"), ("full", "infill")], "ca", 4),
        ("dubai-5", f"{IMAGE_OPTIONS} --method ca,infill", [("disjoint", "ca"), ("disjoint", "infill")], "ca", 0),
        ("indian-pines", SCENE_OPTIONS, [("full", method) for method in INDIAN_PINES_METHODS], "svm", 3),
        ("houston2013-pixels", SCENE_OPTIONS, [("full", method) for method in HOUSTON_METHODS], "svm", 0),
    ],
    ids=["table2", "dubai-5", "indian-pines", "houston2013-pixels"],
)
def test_built_in_suite_rows_match_runs_and_report(suite, options, expected_rows, baseline, finding_count, cli):
    write_trento(shape=(32, 48), bands=4)
    command = f"bench {suite} {options} --steps 2 --seed 0"
    comparison = json.loads(cli(f"{command} --json").stdout)
    [table], metric = comparison["tables"], "oa" if options == SCENE_OPTIONS else "miou"
    rows = {(row["labels"], row["method"]): row for row in table["rows"]}
    assert (list(rows), len(table["findings"]), comparison["rank_by"]) == (expected_rows, finding_count, metric)
    assert table["rows"][0]["baseline"] == baseline
    assert len({row[metric] for row in rows.values()}) > 1
    for (labels, method), row in rows.items():
        [run] = row["runs"]
        [path] = Path("runs").glob(f"*_{run['id']}/metrics.json")
        assert row[metric] == json.loads(path.read_text())["test"][metric]
        assert row["miou"] == pytest.approx(fmean(iou for iou in row["iou"].values() if iou is not None))
        assert row["unfinished"] == []
        if method != row["baseline"]:
            assert row["difference"]["mean"] == pytest.approx(row[metric] - rows[labels, row["baseline"]][metric])

    with Path(comparison["report"]).with_name("leaderboard.csv").open(newline="") as file:
        report_scores = {(row["labels"], row["method"]): float(row[metric]) for row in csv.DictReader(file)}
    assert report_scores == {key: row[metric] for key, row in rows.items()}
    assert all(f">{method}<" in Path(comparison["report"]).read_text() for _, method in rows)

    stdout = cli(command).stdout
    assert f"Measured on {options.split()[1]}" in stdout
    assert all(
        (f"{100 * row['oa']:.2f}" if metric == "oa" else f"{row['miou']:.3f}") in stdout for row in rows.values()
    )
    if metric == "oa":
        assert "profile-net" in stdout.partition("Accuracy by class")[2]


def test_table2_shows_claims_and_published_rows_in_every_format(cli):
    command = f"bench table2 {IMAGE_OPTIONS} --steps 5 --seed 0,1 --method separate,pl,ca,ce --trials 0"
    measured, published = cli(command).stdout.split("Published and measured: Kong et al.")
    [tokens] = [line.split() for line in measured.splitlines() if line.split()[:2] == ["shared", "separate"]]
    assert tokens[8] == "10"  # the steps of two networks
    verdicts = [line for line in published.splitlines() if line.startswith("The paper's ordering")]
    assert [line.partition(" < ce on full labels) under ")[2].split()[0] for line in verdicts] == ["shared", "disjoint"]
    expected_rows = r"published 0.540 0.203 0.372 separate shared measured on tiny.*? data\) " + " ".join(tokens[2:7])
    cli("report")
    paths = [Path("report", name) for name in ("index.html", "leaderboard.md", "leaderboard.tex")]
    for text in [published, *(path.read_text() for path in paths)]:
        words = " ".join(html.unescape(re.sub(r"</?\w[^<>]*>|[|&]|\\\\", " ", text.replace("&#39;", "'"))).split())
        assert re.search(expected_rows.replace("±", r"\D+"), words)
        assert all(verdict.partition(") ")[2] in words for verdict in verdicts)


def test_table2_first_trial_has_defaults():
    write_duke("data/duke")
    suite = Suite.open("table2", dataset="duke", labels="shared", seed=0)
    untuned_suite = Suite.open("table2", dataset="duke", labels="shared", seed=0, trials=0)
    rows, untuned_rows = (plan_rows(item, lambda *progress: None) for item in (suite, untuned_suite))
    for row, untuned_row in zip(rows, untuned_rows, strict=True):
        [settings] = propose_settings(row.space.ranges, [], [], 1)
        assert row.space.plan_runs(settings)[0].config == untuned_row.initial_runs[0].config


def test_table2_tuned_rows_share_one_line_for_each_method_and_option(cli):
    command = "bench table2 --dataset tiny --model pixel --crop 16 --steps 2 --seed 0 --method pl,ca --trials 1"
    section = cli(command).stdout.partition("Tuned on validation data")[2].partition("The budget is")[0]
    lines = [line.split() for line in section.rpartition("─\n")[2].strip().splitlines()]
    assert [tokens[:2] for tokens in lines] == [["pl", "lr"], ["ca", "lr"], ["ca", "loss.weight"]]
    assert lines[0][-4:] == ["1", "2", "0", "0"]  # one trial on shared labels, and one on disjoint labels


def test_table2_on_one_training_tile_reports_skipped_disjoint_rows_once(cli):
    write_duke("data/duke")
    result = cli(f"bench table2 --dataset duke {MODEL_OPTIONS} --steps 1 --seed 0 --method pl,ca --trials 0")
    assert result.stderr.startswith("Skipping 2 of 4 rows: --labels disjoint")
    assert [line.split()[1] for line in result.stdout.splitlines() if line.startswith("disjoint")] == ["all"]
    assert result.stdout.count("too few images") == result.stdout.count("Not run (2 rows on disjoint labels)") == 1


def test_table2_damaged_test_tile_is_reported_before_tuning():
    write_duke("data/duke")
    path = Path("data/duke/Arlington_03.tif")
    path.write_bytes(path.read_bytes()[:8000])
    with pytest.raises(rslossbench.UserError, match=r"Arlington_03\.tif"):
        rslossbench.bench("table2", dataset="duke", labels="shared", model="pixel", method="pl", steps=1)
    assert not Path("runs").exists()


def test_table2_does_not_treat_partial_labels_as_full(cli):
    command = f"bench table2 {MODEL_OPTIONS} --steps 1 --seed 0,1 --method ce,infill --json"
    [masked_table] = json.loads(cli(f"{command} --dataset tiny --labels disjoint").stdout)["tables"]
    assert [finding.count("under disjoint") for finding in masked_table["findings"]] == [0, 1]
    partial_source = write_separable_source("a", [0], "train") | {"labels": FULL_LABELS | {2: "background"}}
    write_dataset_file(
        partial_source, write_separable_source("c", [2], "train"), write_separable_source("b", [1], "test")
    )
    [partial_table] = json.loads(cli(f"{command} --dataset d.toml --labels full").stdout)["tables"]
    assert {row["labels"] for row in partial_table["rows"]} == {"partial"}
    assert all("not evaluated" in finding for finding in partial_table["findings"])


def test_table2_paper_profile_trains_with_scaled_steps(cli):
    write_dataset_file(write_separable_source("a", [0], "train"), write_separable_source("b", [1], "test"))
    options = "--profile paper --dataset d.toml --steps 4 --seed 0 --batch-size 1 --set model.width=1 --json"
    [table] = json.loads(cli(f"bench table2 {options}").stdout)["tables"]
    assert [(row["method"], row["labels"], row["steps"]) for row in table["rows"]] == [
        ("separate", "shared", 4),
        ("pl", "shared", 4),
        ("ca", "shared", 4),
        ("ce", "full", 2),
    ]
    assert (table["settings"]["crop"], table["settings"]["batches"]) == (572, "alternating")
    assert ",0.0001," in next(Path("runs").glob("*_ca_*/curves.csv")).read_text()
