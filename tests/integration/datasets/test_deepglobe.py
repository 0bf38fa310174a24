from dataset_helpers import make_striped_mask, summarize_dataset, write_random_image
from helpers import write_dataset_file, write_raster


def test_deepglobe_decodes_colors_and_maps_urban_to_coarse_label(cli):
    mask = make_striped_mask([(0, 255, 255), (0, 0, 0), (90, 90, 9), (0, 255, 0)])
    for index, directory in enumerate(["training_data"] * 4 + ["test_data"]):
        write_random_image(f"data/deepglobe/data/{directory}/images/{index}_sat.jpg")
        write_raster(f"data/deepglobe/data/{directory}/masks/{index}_mask.png", mask)
    row_counts, _ = summarize_dataset(cli, "deepglobe")
    assert row_counts == {"urban": 1, "ignore": 5, "forest": 10}
    row_counts, _ = summarize_dataset(cli, write_dataset_file({"dataset": "deepglobe"}))
    assert row_counts == {"background+building": 1, "ignore": 5, "background": 10}
