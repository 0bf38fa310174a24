import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from rslossbench.datasets import indian_pines

from scene_helpers import generate_scene, write_mat

RUN_OPTIONS = "--dataset indian-pines --model nearest-label"


@pytest.fixture
def served_directory(server, monkeypatch):
    """The directory from which the dataset downloads its files, through the loopback server."""
    scene = generate_scene((64, 64), bands=20, classes=16)
    write_mat(server.directory / "Indian_pines_corrected.mat", "indian_pines_corrected", scene["hsi"].astype(np.uint16))
    write_mat(server.directory / "Indian_pines_gt.mat", "indian_pines_gt", scene["all"])
    downloads = [replace(download, url=f"{server.url}/{download.name}") for download in indian_pines.DOWNLOADS]
    monkeypatch.setattr(indian_pines, "DOWNLOADS", downloads)
    return server.directory


def test_indian_pines_splits_by_blocks_and_reports_excluded_classes(served_directory, run_json, cli):
    [result] = run_json(RUN_OPTIONS)
    assert result["config"]["split"] == "blocks:16:0.25:4"
    assert result["left_out"] == [name for name, value in result["metrics"]["accuracy"].items() if value is None] != []
    assert ", ".join(result["left_out"]) in cli(f"run {RUN_OPTIONS}").stdout
    assert "no standard split" in cli(f"run {RUN_OPTIONS} --split standard", status=1).stderr


def test_indian_pines_discards_downloaded_error_page(served_directory, cli):
    (served_directory / "Indian_pines_corrected.mat").write_text("<html>Moved</html>")
    assert "not a readable MAT file" in cli(f"run {RUN_OPTIONS}", status=1).stderr
    assert [path.name for path in Path("data/indian-pines").rglob("*.mat")] == ["Indian_pines_gt.mat"]


def test_indian_pines_real_files_have_published_counts(real_data, cli):
    summary = json.loads(cli("data inspect indian-pines --json --data-dir", real_data("indian-pines").parent).stdout)
    [source] = summary["sources"]
    assert (source["bands"], source["pixels"]["oats"], source["pixels"]["soybean-mintill"]) == (200, 20, 2455)
    assert "blocks:16:0.25:4" in " ".join(summary["notes"])
