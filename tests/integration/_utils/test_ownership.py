"""Tests of the figures and the report that `data inspect` and `bench` write."""

import json
import shutil
import subprocess
from pathlib import Path

from PIL import Image, PngImagePlugin

from helpers import require_executable, write_dataset_file, write_separable_source
from suite_helpers import write_suite


def edit_png(path):
    """Change one pixel and keep the text chunks, as an image editor does."""
    with Image.open(path) as image:
        text_chunks = PngImagePlugin.PngInfo()
        for key, value in image.text.items():
            text_chunks.add_text(key, value)
        image.putpixel((0, 0), (1, 2, 3))
        image.save(path, pnginfo=text_chunks)
    return Path(path).read_bytes()


def test_inspect_replaces_only_unchanged_sheet_of_same_dataset(cli):
    def get_sheet(*arguments):
        return json.loads(cli("data inspect --json", *arguments).stdout)["sheet"]

    dataset_file = write_dataset_file(write_separable_source("a", [0], "train"))
    assert get_sheet(dataset_file) == get_sheet(dataset_file) == "d-sheet.png"
    shutil.copy(dataset_file, "other.toml")
    assert "another dataset" in cli("data inspect other.toml --sheet d-sheet.png", status=1).stderr
    edited_bytes = edit_png("d-sheet.png")
    assert get_sheet(dataset_file) is None
    assert Path("d-sheet.png").read_bytes() == edited_bytes
    assert get_sheet(dataset_file, "--overwrite") == "d-sheet.png"
    assert Path("d-sheet.png").read_bytes() != edited_bytes


def test_bench_with_edited_report_and_maps_keeps_them_and_prints_results(cli):
    suite = write_suite('rank_by = "oa"\nmethod = [{ model = "nearest-mean" }]', header='dataset = "fields"\n')
    cli("bench", suite)
    assert json.loads(cli("bench --json --seed 1", suite).stdout)["report"]
    table_path, maps_path = Path("runs/report/s/leaderboard.md"), Path("runs/s-maps.png")
    table_path.write_text("edited")
    edited_bytes = edit_png(maps_path)
    result = cli("bench --seed 2", suite)
    assert "nearest-mean" in result.stdout
    assert result.stderr.count("was not overwritten: it was modified") == 2
    assert (table_path.read_text(), maps_path.read_bytes()) == ("edited", edited_bytes)
    cli("bench --seed 2 --overwrite", suite)
    assert "nearest-mean" in table_path.read_text(encoding="utf-8")
    assert maps_path.read_bytes() != edited_bytes


def test_bench_keeps_current_and_edited_pdf_of_maps(cli):
    suite = write_suite('rank_by = "oa"\nmethod = [{ model = "nearest-mean" }]', header='dataset = "fields"\n')
    cli("bench", suite)
    paths = [Path("runs/s-maps.pdf"), Path("runs/s-maps.png")]
    assert 'href="../../s-maps.pdf"' in Path("runs/report/s/index.html").read_text(encoding="utf-8")
    inodes = [path.stat().st_ino for path in paths]
    cli("bench", suite)
    assert [path.stat().st_ino for path in paths] == inodes
    pdftotext = subprocess.run([require_executable("pdftotext"), paths[0], "-"], capture_output=True, text=True)
    assert (pdftotext.stderr, "Synthetic data." in pdftotext.stdout) == ("", True)
    paths[0].write_bytes(edited_bytes := paths[0].read_bytes() + b"%note\n")
    assert "s-maps.pdf was not overwritten: it was modified" in cli("bench", suite).stderr
    assert paths[0].read_bytes() == edited_bytes
