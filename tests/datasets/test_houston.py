from pathlib import Path

import numpy as np

from rslossbench.data.loading import LoadedDataset
from rslossbench.data.splits.splitter import DatasetSplitter
from rslossbench.datasets.houston import houston_pixels

from dataset_helpers import write_houston_tables
from scene_helpers import write_mat

ROOT = Path("data/houston2013-pixels")


def test_houston_pixels_scatters_table_rows_to_mask_pixels():
    scene = write_houston_tables(ROOT)
    data = LoadedDataset(DatasetSplitter(houston_pixels(ROOT)).split_dataset(), ["hsi"])
    expected = np.where(scene["train"][..., None] > 0, scene["hsi"], np.nan)
    np.testing.assert_array_equal(data.get_labelled_sources("test")[0].scenes[0].imagery[:, :], expected)


def test_houston_pixels_rejects_row_count_mismatch(cli):
    scene = write_houston_tables(ROOT)
    write_mat(ROOT / "mask_TRLabel.mat", "TRLabel", scene["train"] * (np.arange(32) > 3))
    assert "rows, but" in cli("run --dataset houston2013-pixels", status=1).stderr
