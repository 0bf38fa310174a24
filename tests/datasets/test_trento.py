import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from rslossbench.datasets.trento import DOWNLOADS

from dataset_helpers import assert_trento_matches_generated_scene
from helpers import write_raster
from scene_helpers import generate_scene, write_mat, write_trento

ROOT = Path("data/trento")


def write_mat_v73(path, variable, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w", userblock_size=512) as file:
        file[variable] = array.T
        file[variable].attrs["MATLAB_class"] = np.bytes_({"float32": "single"}.get(array.dtype.name, array.dtype.name))
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


@pytest.mark.parametrize(
    "names",
    [
        "Italy_hsi:data Italy_lidar:data allgrd:mask_test TRLabel:TRLabel",
        "HSI:HSI LiDAR:LiDAR TSLabel:TSLabel TRLabel:TRLabel",
        "Trento/HSI_Trento:hsi_trento Trento/Lidar1_Trento:Lidar1_Trento Trento/GT_Trento:gt_trento trlabel:TRLabel",
        "Trento-HSI:HSI Trento-Lidar:Lidar Trento-GT:GT TRLabel:TRLabel",
    ],
)
@pytest.mark.parametrize("write_file", [write_mat, write_mat_v73])
def test_trento_reads_mat_distributions(names, write_file):
    for name, array in zip(names.split(), generate_scene().values(), strict=True):
        stem, variable = name.split(":")
        write_file(ROOT / f"{stem}.mat", variable, array)
    assert_trento_matches_generated_scene(ROOT)


def test_trento_reads_tiff_distribution_and_removes_training_pixels_from_test_mask():
    scene = generate_scene()
    write_raster(ROOT / "hyper_Italy.tif", scene["hsi"])
    write_raster(ROOT / "LiDAR_Italy.tif", np.dstack([scene["lidar"]] * 2))
    write_mat(ROOT / "TNsecSUBS_Train.mat", "mask_train", scene["train"].astype(float))
    write_mat(ROOT / "TNsecSUBS_Test.mat", "mask_test", scene["all"].astype(float))
    assert_trento_matches_generated_scene(ROOT)


def test_trento_reads_unextracted_archive():
    write_trento("staging/Trento-main")
    shutil.make_archive(ROOT / "Trento-main", "zip", "staging")
    assert_trento_matches_generated_scene(ROOT)


def test_trento_missing_offline_lists_each_absent_file_with_its_source(cli):
    write_mat(ROOT / "HSI.mat", "HSI", generate_scene()["hsi"])
    header, *lines, _ = cli("bench trento", status=1).stderr.splitlines()
    assert f"{ROOT.absolute()}, and RSLOSSBENCH_OFFLINE forbids" in header
    assert [line.split()[-1] for line in lines] == [DOWNLOADS[role].url for role in ("lidar", "train", "test")]
