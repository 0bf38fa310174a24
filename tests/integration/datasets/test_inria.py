from pathlib import Path

from dataset_helpers import summarize_dataset, write_inria


def test_inria_splits_by_tile_number_when_root_contains_digits(cli):
    write_inria("disk2/inria")
    row_counts, splits = summarize_dataset(cli, "inria", "--data-dir", "disk2")
    assert row_counts == {"background": 15, "building": 1}
    assert splits == {"test": (2, ["test"]), "train": (5, ["train", "val"])}


def test_inria_rejects_missing_mask(cli):
    write_inria("data/inria")
    Path("data/inria/AerialImageDataset/train/gt/austin10.tif").unlink()
    assert "No mask for" in cli("data inspect inria", status=1).stderr
