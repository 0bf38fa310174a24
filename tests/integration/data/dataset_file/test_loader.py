from pathlib import Path

import numpy as np

from helpers import FAST_RUN_OPTIONS, write_dataset_file, write_raster, write_separable_source


def test_run_rejects_unreadable_or_untrainable_dataset_file(cli):
    assert "d.toml: Cannot read the file" in cli("run --dataset d.toml", status=1).stderr
    Path("d.toml").write_text('classes = ["background", "road"]', encoding="utf-16")
    assert "Save it as UTF-8" in cli("run --dataset d.toml", status=1).stderr
    assert (
        "no source to train on"
        in cli("run --dataset", write_dataset_file(write_separable_source("a", [0], "test")), status=1).stderr
    )
    assert "data init" in cli("run --dataset a", status=1).stderr


def test_run_rejects_invalid_test_mask_before_training(cli):
    sources = write_separable_source("a", [0], "train"), write_separable_source("b", [1], "test")
    write_raster("b/gt/1.png", np.full((40, 48), 9, np.uint8))
    assert (
        "1.png contains 9 (1,920 pixels)"
        in cli(f"run {FAST_RUN_OPTIONS} --dataset", write_dataset_file(*sources), status=1).stderr
    )
    assert not Path("runs").exists()


def test_run_id_depends_on_dataset_content_and_not_location(run_json, tmp_path):
    source = write_separable_source("a", range(5))
    [first] = run_json(FAST_RUN_OPTIONS, "--dataset", write_dataset_file(source))
    Path("moved").mkdir()
    for name in ("a", "d.toml"):
        Path(name).rename(f"moved/{name}")
    assert run_json(FAST_RUN_OPTIONS, "--dataset", "moved/d.toml")[0]["status"] == "cached"
    Path("moved/d.toml").write_text(Path("moved/d.toml").read_text() + "\nbands = [3, 2, 1]")
    assert run_json(FAST_RUN_OPTIONS, "--dataset", "moved/d.toml")[0]["id"] != first["id"]


def test_run_requires_only_selected_modalities(cli, run_json):
    source = write_separable_source("a", range(5))
    path = write_dataset_file({**source, "images": {"hsi": "absent/*.tif", "rgb": source["images"]}})
    assert run_json(FAST_RUN_OPTIONS, "--dataset", path, "--modalities", "rgb")[0]["metrics"]["miou"] == 1
    assert "'absent/*.tif' matches no file" in cli("run --dataset", path, status=1).stderr
