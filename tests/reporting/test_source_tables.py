"""Scores by source and the marks of rows, through every command and format."""

import csv
import html
import json
import re
from pathlib import Path

import numpy as np
import pytest

import rslossbench

from helpers import (
    FULL_LABELS,
    read_raster,
    write_dataset_file,
    write_distribution,
    write_raster,
    write_separable_source,
)

MODEL_SOURCE = '''
import numpy as np
import rslossbench

class Brightest:
    """Predicts the true class. From `flooding_seed` on, it predicts background as road, which costs no IoU here."""

    def __init__(self, flooding_seed: int = 9):
        self.flooding_seed = flooding_seed

    def fit(self, data, seed):
        assert data.train[0].label_table.members.any()
        self.arrays = {"floods": np.array([seed >= self.flooding_seed])}

    def predict(self, imagery):
        classes = imagery[:, :].argmax(axis=-1)
        return np.where(classes == 0, 2 * self.arrays["floods"][0], classes)

    def state(self):
        return self.arrays

    def restore(self, state):
        self.arrays = state

@rslossbench.hookimpl
def register_models(register):
    register("brightest", Brightest)
'''
RUN_COMMAND = "run --dataset d.toml --model brightest"
SUITE = """dataset = "d.toml"
requires_heterogeneous_labels = true
seed = [0, 1]
method = [
    { name = "sound", model = "brightest" },
    { name = "flooding", model = "brightest", set = { model.flooding_seed = 1 } },
    { name = "plain", model = "nearest-mean" },
]
"""
ROOFS, STREETS = "<b>roofs", "streets"


@pytest.fixture(autouse=True)
def _write_dataset(_isolate_test):
    """Each source labels one class. Only the roofs are scored."""
    write_distribution(Path("site"), "brightest", "brightest_plugin", MODEL_SOURCE)
    roof_labels, street_labels = FULL_LABELS | {2: "background"}, FULL_LABELS | {1: "background"}
    write_dataset_file(
        write_separable_source("a", [0], "train") | {"name": "roofs-train", "labels": roof_labels},
        write_separable_source("b", [1], "train") | {"name": STREETS, "labels": street_labels},
        write_separable_source("c", [2], "val") | {"name": "roofs-val", "labels": roof_labels},
        write_separable_source("d", [3], "test") | {"name": ROOFS, "labels": roof_labels},
    )


def get_true_fractions():
    mask = read_raster("d/gt/3.png")
    return np.bincount(mask.ravel()) / mask.size


def find_line(text, *words):
    [line] = [" ".join(line.split()) for line in text.splitlines() if set(words) <= set(line.split())]
    return line


def test_run_shows_fractions_by_source_and_unchecked_pairs(cli):
    stdout = cli(RUN_COMMAND).stdout
    background, building, road = (f"{100 * fraction:.1f}" for fraction in get_true_fractions())
    assert find_line(stdout, ROOFS, "test").endswith(
        f"1.000 1.000 - {background} / - {building} / {building} {road} / ?"
    )
    assert f"road in {ROOFS}; road in roofs-val; road in roofs-train; building in {STREETS}." in stdout
    assert "collapsed" not in stdout.lower()
    assert "literal" not in stdout.lower()
    [row] = rslossbench.run(dataset="d.toml", model="brightest").to_dict("records")
    assert row[f"test/{ROOFS}/predicted_road"] == pytest.approx(get_true_fractions()[2])
    assert f"test/{ROOFS}/labelled_road" not in row
    assert (row["collapsed"], row["literal_background"]) == (False, False)


def test_run_of_large_grid_marks_each_row_and_limits_notes(cli):
    stdout = cli(f"{RUN_COMMAND} --set model.flooding_seed=1 --seed 0,1,2,3,4,5,6").stdout
    rows = [line.split() for line in stdout.splitlines() if line.startswith("brightest")]
    assert [row[-1] == "collapsed" for row in rows] == [False] + 6 * [True]
    assert stdout.count("Collapsed: ") == 5
    assert "By source" not in stdout


def test_run_on_one_fully_labelled_source_shows_no_source_table(cli):
    stdout = cli("run --dataset tiny --model nearest-mean").stdout
    assert not re.search("source|literal|collapse", stdout, re.IGNORECASE)
    assert not [column for column in rslossbench.report().columns if "/" in column or "area" in column]


def test_evaluate_of_map_without_background_warns(cli):
    write_raster("maps/3.png", np.where(read_raster("d/gt/3.png") == 1, 1, 2).astype(np.uint8))
    stdout = cli("evaluate --dataset d.toml --predictions maps").stdout
    assert "mIoU 1.000" in stdout
    assert "Warning: the map has collapsed" in stdout
    assert find_line(stdout, ROOFS, "test").endswith(f"{100 * (1 - get_true_fractions()[1]):.1f} / ? collapsed")


def test_bench_marks_rows_in_every_table_and_format(cli):
    Path("s.toml").write_text(SUITE)
    stdout = cli("bench s.toml").stdout
    expected_marks = {"sound": "", "flooding": "collapsed 1/2", "plain": "literal background"}
    for method, mark in expected_marks.items():
        lines = [line.rstrip() for line in stdout.splitlines() if method in line.split()[:2] and ":" not in line]
        assert len(lines) == 4  # the scores, and three sources
        assert all(line.endswith(mark) for line in lines)
    assert "1.00 (1.00 to 1.00)" in find_line(stdout, "partial", "sound")
    assert "Collapsed: flooding (partial). Seed 1: " in stdout

    Path("d.toml").unlink()
    assert "Warning: " in cli("report").stdout
    for name in ("leaderboard.md", "leaderboard.tex"):
        text = Path("report", name).read_text().replace(r"\allowbreak{}", "")
        rows = [line for line in text.splitlines() if line.startswith("|") or line.endswith(r"\\")]
        for method in ("flooding", "plain"):
            method_rows = [row for row in rows if re.search(rf"\b{method}\b(?!\\_)", row)]
            assert len(method_rows) >= 6  # the ranking, the classes, the areas and three sources
            assert all(expected_marks[method] in row for row in method_rows)
    records = {row["method"]: row for row in csv.DictReader(Path("report/leaderboard.csv").read_text().splitlines())}
    assert (records["sound"]["rank"], records["sound"]["area_ratio_building"]) == ("1", "1.0")
    assert [records["flooding"][key] for key in ("rank", "collapsed", "standing")] == ["", "True", "collapsed"]
    assert records["plain"]["literal_background"] == "True"

    page = Path("report/index.html").read_text()
    assert ROOFS not in page
    headings = [html.unescape(name) for name in re.findall(r"<h3>(.*?) <span", page)]
    assert sorted(headings) == sorted([ROOFS, "roofs-train", STREETS])
    assert re.findall(r">flooding<(?!span class=\"mark collapsed)", page) == []
    assert 'class="cross"' in page
    predictions = re.findall(
        r'<figcaption>[^<]*(sound|flooding)(?:(?!<figcaption>).)*?"prediction" src="([^"]+)"', page
    )
    assert len(predictions) == len({uri for _, uri in predictions}) == 6  # the collapsed seed differs from the first


@pytest.mark.parametrize(("flooding_seeds", "expected_chosen"), [([0, 9], [False, True]), ([0, 1], [False, False])])
def test_bench_never_selects_collapsed_candidate(flooding_seeds, expected_chosen, cli):
    method = f'model = "brightest"\nset = {{ model.flooding_seed = {flooding_seeds} }}'
    Path("s.toml").write_text(f'dataset = "d.toml"\nseed = 1\n[[method]]\n{method}')
    [table] = json.loads(cli("bench s.toml --json").stdout)["tables"]
    assert [candidate["chosen"] for candidate in table["rows"][0]["candidates"]] == expected_chosen
    has_winner = any(expected_chosen)
    assert ("Excluded as collapsed: model.flooding_seed 0." if has_winner else "all collapsed") in cli(
        "bench s.toml"
    ).stdout
    assert ("| selected |" in Path("runs/report/s/leaderboard.md").read_text()) is has_winner


def test_bench_with_many_classes_transposes_area_ratios(cli, monkeypatch):
    monkeypatch.setattr("rslossbench.reporting.suite_tables.MAX_CLASS_COLUMNS", 1)
    monkeypatch.setattr("rslossbench.reporting.score_columns.MAX_CLASS_COLUMNS", 1)
    Path("s.toml").write_text(SUITE)
    section = cli("bench s.toml --method sound,flooding").stdout.partition("IoU and area ratio by class")[2]
    header_marks, header = section.splitlines()[2:4]
    assert (header_marks.split(), header.split()) == (["collapsed", "1/2"], ["class", "sound", "flooding"])
    assert (
        find_line(section.partition("By source")[0], "building")
        == "building 1.000, 1.00 (1.00 to 1.00) 1.000, 1.00 (1.00 to 1.00)"
    )


@pytest.mark.parametrize(("max_predictions", "expected_source_count"), [(4, 4), (3, 3)])
def test_gallery_over_limit_drops_rows_before_sources(max_predictions, expected_source_count, cli, monkeypatch):
    monkeypatch.setattr("rslossbench.reporting.html._MAX_PREDICTIONS", max_predictions)
    cli(f"{RUN_COMMAND},nearest-mean")
    cli("report")
    page = Path("report/index.html").read_text()
    assert page.count("<h3>") == page.count('alt="prediction"') == expected_source_count
    assert (f"file size: {STREETS}." in page) is (expected_source_count == 3)


def test_gallery_with_more_sources_than_previews_names_omitted_source(cli, monkeypatch):
    monkeypatch.setattr("rslossbench.evaluation.training_sample.MAX_PREVIEW_COUNT", 1)
    cli(RUN_COMMAND)
    cli("report")
    page = Path("report/index.html").read_text()
    [omitted_source] = re.findall(r"file size: (.*?)\.</p>", page)
    headings = html.unescape(" ".join(re.findall(r"<h3>(.*?) <span", page))).split()
    assert sorted([*headings, omitted_source]) == sorted([ROOFS, "roofs-train", "roofs-val", STREETS])
