import hashlib
import shutil
from pathlib import Path

import pytest
from torchgeo.datasets import Potsdam2D, Vaihingen2D

from dataset_helpers import make_striped_mask, summarize_dataset, write_random_image
from helpers import write_dataset_file, write_raster

# Building, impervious, an inexact color for car, an unknown color, and tree.
MASK = make_striped_mask([(0, 0, 255), (255, 255, 255), (252, 255, 0), (90, 90, 9), (0, 255, 0)])


@pytest.mark.parametrize(
    ("name", "dataset_class", "image_format", "mask_format", "band_count"),
    [
        pytest.param("potsdam", Potsdam2D, "4_Ortho_RGBIR/{}_RGBIR.tif", "{}_label.tif", 4, id="potsdam"),
        pytest.param("vaihingen", Vaihingen2D, "top/{}", "{}", 3, id="vaihingen"),
    ],
)
def test_isprs_decodes_colors_and_splits(cli, inspect, name, dataset_class, image_format, mask_format, band_count):
    tiles = [*dataset_class.splits["train"][:4], *dataset_class.splits["test"][:2]]
    for tile in tiles:
        write_random_image(f"data/{name}/{image_format.format(tile)}", band_count)
        write_raster(f"data/{name}/{mask_format.format(tile)}", MASK)
    row_counts, splits = summarize_dataset(cli, name)
    assert row_counts == {"building": 1, "impervious": 2, "car": 3, "ignore": 4, "tree": 6}
    assert splits == {"train": (4, ["train", "val"]), "test": (2, ["test"])}

    row_counts, _ = summarize_dataset(cli, write_dataset_file({"dataset": name}))
    assert row_counts == {"building": 1, "background+road": 5, "ignore": 4, "background": 6}
    assert "no modality in common" in inspect({"dataset": name}, {"dataset": "tiny"}, status=1)
    assert inspect({"dataset": name, "bands": [1, 2, 3]}, {"dataset": "tiny"})["sources"][0]["modalities"] == {"rgb": 3}

    mask_name = mask_format.format(tiles[-1])
    Path("data", name, mask_name).unlink()
    assert f"{mask_name} is missing" in cli(f"data inspect {name}", status=1).stderr


def test_potsdam_extracts_archives_despite_malformed_checksum(cli, monkeypatch):
    assert "4_Ortho_RGBIR.zip and 5_Labels_all.zip" in cli("data fetch potsdam", status=1).stderr
    for tile in (Potsdam2D.splits["train"][0], Potsdam2D.splits["test"][0]):
        write_random_image(f"images/4_Ortho_RGBIR/{tile}_RGBIR.tif", 4)
        write_raster(f"labels/{tile}_label.tif", MASK)
    image_archive = Path(shutil.make_archive("data/potsdam/4_Ortho_RGBIR", "zip", "images"))
    shutil.make_archive("data/potsdam/5_Labels_all", "zip", "labels")
    monkeypatch.setattr(Potsdam2D, "md5s", (hashlib.md5(image_archive.read_bytes()).hexdigest(), Potsdam2D.md5s[1]))
    assert "2 images" in cli("data fetch potsdam").stdout
