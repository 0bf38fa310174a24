import hashlib
import json
from dataclasses import replace
from pathlib import Path

import pytest

from rslossbench.datasets import trento

from dataset_helpers import assert_trento_matches_generated_scene
from scene_helpers import write_mat, write_trento

ROOT = Path("data/trento")
RUN_OPTIONS = "--dataset trento --model nearest-label"


def compute_checksum(path):
    return f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"


@pytest.fixture
def served_directory(server, monkeypatch):
    """The directory from which the dataset downloads its files, through the loopback server."""
    write_trento(server.directory)
    for role, download in trento.DOWNLOADS.items():
        url, checksum = f"{server.url}/{download.name}", compute_checksum(server.directory / download.name)
        monkeypatch.setitem(trento.DOWNLOADS, role, replace(download, url=url, checksum=checksum))
    return server.directory


def test_trento_downloads_only_requested_modalities(served_directory, run_json, cli):
    [first_result] = run_json(f"{RUN_OPTIONS} --modalities lidar")
    assert {path.name for path in ROOT.iterdir()} == {"Italy_lidar.mat", "TRLabel.mat", "TSLabel.mat"}
    cli("data fetch trento")
    assert_trento_matches_generated_scene(ROOT)
    [second_result] = run_json(f"{RUN_OPTIONS} --modalities lidar")
    assert (second_result["id"], second_result["status"]) == (first_result["id"], "cached")


@pytest.mark.parametrize(
    ("corrupt_file", "expected_message"), [(Path.unlink, "404"), (lambda path: path.write_text("x"), "checksum")]
)
def test_trento_failed_cube_download_skips_only_hsi_runs(
    corrupt_file, expected_message, served_directory, run_json, cli
):
    corrupt_file(served_directory / "Italy_hsi.mat")
    hsi, lidar = run_json(f"{RUN_OPTIONS} --modalities hsi,lidar")
    assert (hsi["status"], lidar["status"]) == ("skipped", "finished")
    assert expected_message in hsi["reason"]
    assert not (ROOT / "Italy_hsi.mat").exists()
    assert expected_message in cli("data fetch trento", status=1).stderr


def test_trento_rejects_standard_test_mask_without_training_mask(served_directory, cli):
    (served_directory / "TRLabel.mat").unlink()
    for command in ("data fetch trento", "run --dataset trento --split random"):
        assert "TRLabel.mat" in cli(command, status=1).stderr


def test_trento_corrupt_cube_fails_only_hsi_runs(cli):
    write_trento()
    (ROOT / "Italy_hsi.mat").write_text("<html>")
    cli(f"run {RUN_OPTIONS} --modalities lidar")
    assert "Italy_hsi.mat" in cli(f"run {RUN_OPTIONS}", status=1).stderr


def test_trento_without_training_mask_supports_only_random_splits(cli, run_json):
    scene = write_trento()
    for name in ("TRLabel.mat", "TSLabel.mat"):
        (ROOT / name).unlink()
    write_mat(ROOT / "GT_Trento.mat", "GT_Trento", scene["all"])
    message = cli(f"run {RUN_OPTIONS}", status=1).stderr
    assert "TRLabel.mat" in message
    assert "--split blocks" in message
    [result] = run_json(f"{RUN_OPTIONS} --split random:2")
    assert result["metrics"]["pixels"] == 40 * 56 - 12


def test_trento_real_files_have_published_counts(real_data, run_json, cli):
    root = real_data("trento")
    for download in trento.DOWNLOADS.values():
        if (root / download.name).exists():
            assert download.checksum == compute_checksum(root / download.name)
    data_options = ["--modalities", "lidar", "--data-dir", root.parent]
    train, test = json.loads(cli("data inspect trento --json", *data_options).stdout)["sources"]
    assert [train["pixels"][name] for name in trento.CLASSES] == [129, 125, 105, 154, 184, 122]
    assert [test["pixels"][name] for name in trento.CLASSES] == [3905, 2778, 374, 8969, 10317, 3052]
    standard_result, random_result = run_json(f"{RUN_OPTIONS} --split standard,random:136", *data_options)
    assert standard_result["metrics"]["oa"] == pytest.approx(0.711, abs=0.001)
    assert random_result["metrics"]["oa"] > 0.96
