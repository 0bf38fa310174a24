import csv
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import rslossbench

from export_helpers import write_special_character_runs
from report_helpers import SPECIAL_CHARACTER_NAMES


@pytest.fixture(autouse=True)
def _write_report(cli):
    write_special_character_runs(dataset=f"{SPECIAL_CHARACTER_NAMES[3]}.toml")
    cli("report --title", SPECIAL_CHARACTER_NAMES[4])


def test_markdown_with_special_characters_parses_as_plain_text():
    tokens = MarkdownIt("commonmark").enable("table").parse(Path("report/leaderboard.md").read_text(encoding="utf-8"))
    inlines = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inlines for child in children} == {"text", "strong_open", "strong_close"}
    bold_texts = ["".join(child.content for child in children) for children in inlines if len(children) > 1]
    assert all(text.replace(".", "").isdigit() for text in bold_texts)
    texts = {"".join(child.content for child in children) for children in inlines}
    assert {" ".join(name.split()) for name in SPECIAL_CHARACTER_NAMES} <= texts
    assert [token.type for token in tokens].count("table_open") == 2


def test_csv_matches_data_frame_except_for_escaped_formulas():
    with Path("report/leaderboard.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    dataframe = rslossbench.report()
    assert dataframe.method.tolist() == SPECIAL_CHARACTER_NAMES
    expected_names = [f"'{name}" if name[0] in "=@" else name for name in SPECIAL_CHARACTER_NAMES]
    assert [row["method"] for row in rows] == expected_names
    assert list(rows[0]) == list(dataframe.columns)
    assert [float(row["difference"]) for row in rows[1:]] == dataframe.difference[1:].tolist()
