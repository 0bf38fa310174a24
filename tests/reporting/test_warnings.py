import csv
import html
import json
from pathlib import Path

import pytest

import rslossbench

from helpers import write_dataset_file, write_separable_source

RUN_COMMAND = "run --model elm --set model.pixels=200 --dataset d.toml"
WARNING_PHRASES = ("cover the same ground", "split has no pixel of")


@pytest.fixture(autouse=True)
def _write_dataset(_isolate_test):
    """The test source shows the training area in other imagery, and has no road."""
    train_source = write_separable_source("spring", [0, 1], "train")
    test_source = write_separable_source("<b>autumn", [0], "test", convert=lambda image: image[::-1])
    write_dataset_file(train_source, test_source | {"labels": {0: "background", 1: "building", 2: "ignore", 3: "road"}})


def has_warnings(text):
    return all(phrase in text.replace(r"\allowbreak{}", "") for phrase in WARNING_PHRASES)


def test_run_shows_stored_warnings_with_cached_scores(cli):
    assert has_warnings(cli(RUN_COMMAND).stdout)
    output = cli(RUN_COMMAND).stdout
    assert "1 of 1 cached" in output
    assert has_warnings(output)
    [result] = json.loads(cli(f"{RUN_COMMAND} --json").stdout)
    assert len(result["warnings"]) == 2
    assert has_warnings(" ".join(result["warnings"]))


def test_report_shows_warnings_once_in_every_format(cli):
    cli(f"{RUN_COMMAND} --seed 0,1")
    Path("d.toml").unlink()
    cli("report")
    for name in ("index.html", "leaderboard.md", "leaderboard.tex"):
        text = Path("report", name).read_text()
        assert [text.count(phrase) for phrase in WARNING_PHRASES] == [1, 1], name
    page = Path("report/index.html").read_text()
    assert "<b>autumn" not in page
    assert "<b>autumn" in html.unescape(page)
    [row] = csv.DictReader(Path("report/leaderboard.csv").read_text().splitlines())
    assert has_warnings(row["warnings"])
    assert has_warnings(rslossbench.report("runs")["warnings"][0])


def test_bench_shows_warnings_in_table_and_json(cli):
    Path("s.toml").write_text('dataset = "d.toml"\nseed = 0\n[[method]]\nname = "ELM"\nmodel = "elm"\n')
    assert has_warnings(cli("bench s.toml").stdout)
    [table] = json.loads(cli("bench s.toml --json").stdout)["tables"]
    assert has_warnings(" ".join(table["rows"][0]["warnings"]))
