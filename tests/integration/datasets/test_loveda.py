from dataset_helpers import make_striped_mask, summarize_dataset, write_random_image
from helpers import write_dataset_file, write_raster


def test_loveda_decodes_classes_and_tests_on_official_validation_set(cli):
    for index, directory in enumerate(["Train/Urban", "Train/Rural"] * 2 + ["Val/Urban", "Val/Rural"]):
        write_random_image(f"data/loveda/{directory}/images_png/{index}.png")
        write_raster(f"data/loveda/{directory}/masks_png/{index}.png", make_striped_mask([0, 2, 3, 4, 1]))
    row_counts, splits = summarize_dataset(cli, "loveda")
    assert row_counts == {"ignore": 1, "building": 2, "road": 3, "water": 4, "background": 6}
    assert splits == {"train": (4, ["train", "val"]), "val": (2, ["test"])}
    row_counts, _ = summarize_dataset(cli, write_dataset_file({"dataset": "loveda"}))
    assert row_counts == {"ignore": 1, "building": 2, "road": 3, "background": 10}
