import hashlib
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from rslossbench.data.spec import PIXEL_RECIPE
from rslossbench.datasets import houston

from dataset_helpers import write_houston_tables
from scene_helpers import generate_scene, write_mat


def test_houston_downloads_archive_and_trains(server, monkeypatch, run_json):
    scene = generate_scene(bands=144, classes=15)
    scene["all"] -= scene["train"]
    for name, array in zip(("HSI", "LiDAR", "TSLabel", "TRLabel"), scene.values(), strict=True):
        write_mat(f"staging/houston2013/{name}.mat", name, array)
    archive_path = Path(shutil.make_archive(str(server.directory / "houston2013-mmr"), "zip", "staging"))
    checksum = f"sha256:{hashlib.sha256(archive_path.read_bytes()).hexdigest()}"
    download = replace(houston.DOWNLOAD, url=f"{server.url}/{archive_path.name}", checksum=checksum)
    monkeypatch.setattr(houston, "DOWNLOAD", download)
    [result] = run_json("--dataset houston2013 --steps 60")
    assert result["config"]["model"] == PIXEL_RECIPE.model
    assert result["metrics"]["pixels"] == np.count_nonzero(scene["all"])
    assert result["metrics"]["oa"] > 0.8


def test_houston_pixels_skips_models_that_need_context(run_json):
    write_houston_tables("data/houston2013-pixels")
    options = "--model svm,profile-net,cocnn --set model.neighbourhood=1,3 --steps 200"
    svm, svm_with_context, profile_net, cocnn = run_json(f"--dataset houston2013-pixels {options}")
    assert min(svm["metrics"]["oa"], profile_net["metrics"]["oa"]) > 0.9
    assert "without their surroundings" in svm_with_context["reason"]
    assert "without their surroundings" in cocnn["reason"]
