import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import Image

from helpers import (
    EAST,
    NORTH,
    make_block_mask,
    make_box,
    make_georeference,
    make_separable_scene,
    write_dataset_file,
    write_raster,
    write_separable_source,
    write_vectors,
)


def enumerate_scenes(scene_count):
    return enumerate(make_separable_scene("", np.random.default_rng(seed)) for seed in range(scene_count))


def complete_and_inspect(cli, *names):
    """Replace the placeholders of the generated file with `names`, in order, and return the inspected sources."""
    path = Path("project/dataset.toml")
    text = path.read_text().replace('["background"]', '["background", "building", "road"]')
    for name in names:
        text = text.replace('"?"', f'"{name}"', 1)
    path.write_text(text)
    return json.loads(cli("data inspect --json", path).stdout)["sources"]


def test_inspect_counts_and_renders_labels(cli, inspect):
    mask = make_block_mask(np.random.default_rng(0), (48, 48))
    write_raster("a.png", np.zeros((48, 48, 3), np.uint8))
    write_raster("m.png", mask)
    source_config = {
        "name": "[bold]a",
        "images": "a.png",
        "masks": "m.png",
        "labels": {0: "background", 1: "road", 2: "ignore"},
    }
    [source] = inspect(source_config)["sources"]
    counts = np.bincount(mask.ravel()).tolist()
    assert (source["name"], source["images"], source["bands"]) == ("[bold]a", 1, 3)
    assert source["annotates"] == ["background", "road"]
    assert source["pixels"] == dict(zip(("background", "road", "ignore"), counts, strict=True))
    panel = np.asarray(Image.open("d-sheet.png"))[24:408:8, 8:392:8]
    assert np.array_equal((panel == (43, 90, 116)).all(axis=2), mask == 1)
    text = cli("data inspect", write_dataset_file(source_config)).stdout
    assert "[bold]a" in text
    assert "No pixel is labelled 'building'" in text


def test_inspect_with_different_band_counts_requires_bands_option(inspect):
    four_band_source = write_separable_source("b", [1], convert=lambda image: image[..., [0, 1, 2, 0]])
    assert "bands = [1, 2, 3]" in inspect(write_separable_source("a", [0]), four_band_source, status=1)
    assert (
        inspect(write_separable_source("a", [0]), {**four_band_source, "bands": [1, 2, 3]})["sources"][1]["bands"] == 3
    )


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("img/{}.tif", "gt/{}.png"),
        ("{}_sat.jpg", "{}_mask.png"),
        ("t{}.tif", "t{}_label.tif"),
        ("Tile {}/images/a.jpg", "Tile {}/masks/a.png"),
    ],
)
@pytest.mark.parametrize("scene_count", [1, 3, 12])
def test_init_finds_images_and_masks(cli, image, mask, scene_count):
    building_pixel_count = 0
    for index, scene in enumerate_scenes(scene_count):
        write_raster(f"project/{image.format(index)}", scene.images["rgb"])
        write_raster(f"project/{mask.format(index)}", (scene.mask == 1) * np.uint8(255))
        building_pixel_count += (scene.mask == 1).sum()
    assert f'255 = "?"  # {building_pixel_count:,} pixels' in cli("data init project").stdout
    [source] = complete_and_inspect(cli, "building")
    assert (source["images"], source["pixels"]["building"]) == (scene_count, building_pixel_count)


def test_init_detects_splits_colors_and_geopackage(cli):
    colors = np.array([(0, 0, 0), (0, 0, 255), (255, 0, 0)], np.uint8)
    for index, scene in enumerate_scenes(2):
        write_raster(f'project/Test/im "a"/{index}.png', scene.images["rgb"])
        write_raster(f"project/Test/labels/{index}.png", colors[scene.mask])
        write_raster(f"project/streets/{index}.tif", scene.images["rgb"][::-1], **make_georeference(48 * index))
    write_vectors(
        "project/map.gpkg", [shapely.LineString([(EAST - 9, NORTH - 20), (EAST + 200, NORTH - 20)])], layer="roads"
    )
    write_vectors("project/far.geojson", [make_box(9000, 0, 9001, 1)])
    text = cli("data init project").stdout
    assert "No georeferenced image overlaps far.geojson" in text
    assert list(tomllib.loads(text)["source"][0]["labels"]) == ["#000000", "#0000FF", "#FF0000"]
    test, streets = complete_and_inspect(cli, "background", "building", "road", "road")
    assert list(test["splits"]) == ["test"]
    assert streets["pixels"]["road"] == 6 * 96


def test_init_assigns_layer_only_to_images_that_it_covers(cli):
    for (index, scene), name in zip(enumerate_scenes(2), "ab", strict=True):
        write_raster(f"project/{name}.tif", scene.images["rgb"], **make_georeference(5000 * index))
        write_vectors(f"project/{name}.geojson", [make_box(5000 * index, 0, 5000 * index + 5, 5)])
    cli("data init project")
    assert [source["annotates"][1:] for source in complete_and_inspect(cli, "building", "road")] == [
        ["building"],
        ["road"],
    ]


def test_init_offers_thresholds_for_jpeg_masks(cli):
    for index, scene in enumerate_scenes(2):
        write_raster(f"project/images/{index}.png", scene.images["rgb"])
        write_raster(
            f"project/masks/{index}.jpg",
            (make_block_mask(np.random.default_rng(index), (40, 48), size=13) == 1) * np.uint8(255),
        )
    assert '">=128" = "?"' in cli("data init project").stdout
    assert complete_and_inspect(cli, "road")[0]["pixels"]["road"] > 0


def test_init_offers_tolerances_for_color_jpeg_masks(cli):
    colors = np.array([(0, 0, 0), (0, 0, 255), (255, 0, 0)], np.uint8)
    class_map = make_block_mask(np.random.default_rng(0), (40, 48), size=13)
    write_raster("project/image.png", make_separable_scene("", np.random.default_rng(0)).images["rgb"])
    write_raster("project/mask.jpg", colors[class_map], quality=100, subsampling=0)
    text = cli("data init project").stdout
    assert "different values to list, as compression or soft edges give." in text
    wildcard_key, *color_keys = tomllib.loads(text)["source"][0]["labels"]
    assert (wildcard_key, [key[-3:] for key in color_keys]) == ("*", ["~20"] * 3)
    [source] = complete_and_inspect(cli, "background", "building", "road")
    assert source["pixels"]["road"] == (class_map == 2).sum()


def test_init_rejects_existing_file_and_unlabelled_directory(cli):
    write_separable_source("project", [0, 1])
    Path("project/dataset.toml").write_text("original")
    assert "already exists" in cli("data init project", status=1).stderr
    assert Path("project/dataset.toml").read_text() == "original"
    assert "No labels were found" in cli("data init project/img", status=1).stderr


@pytest.mark.parametrize(("images", "masks"), [("images/{}", "masks/{}"), ("{}_images", "{}_labels")])
def test_init_pairs_directories_with_same_filenames_by_split(cli, images, masks):
    for split in ("train", "val", "test"):
        for index, scene in enumerate_scenes(2):
            write_raster(f"project/{images.format(split)}/{index}.png", scene.images["rgb"])
            write_raster(f"project/{masks.format(split)}/{index}.png", scene.mask)
    sources = tomllib.loads(cli("data init project").stdout)["source"]
    assert {(source["split"], source["images"], source["masks"]) for source in sources} == {
        (split, f"{images.format(split)}/*.png", f"{masks.format(split)}/*.png") for split in ("train", "val", "test")
    }


def test_init_with_only_train_directory_omits_split(cli):
    write_separable_source("project/train", [0, 1])
    assert "split" not in tomllib.loads(cli("data init project").stdout)["source"][0]


def test_init_writes_comments_for_counts_attributes_and_warnings(cli):
    for index, scene in enumerate_scenes(3):
        write_raster(f"project/img/{index}.tif", scene.images["rgb"], **make_georeference())
        write_raster(f"project/gt/{index}.png", np.eye(40, 48, dtype=np.uint8))
    line = shapely.LineString([(EAST, NORTH - 9), (EAST + 20, NORTH - 20)])
    write_vectors("project/roads.geojson", [line] * 4, surface=["paved", 'a "b"\nc'] * 2)
    write_vectors("project/far.geojson", [make_box(9000, 0, 9001, 1)])
    expected = r"""# Replace each '?' with a class or 'ignore', and list the classes here.
classes = ["background"]

[[source]]
name = "images"
images = "img/*.tif"  # files: 3, bands: 3, uint8
masks = "gt/*.png"

[source.labels]
0 = "background"  # 5,640 pixels, 97.9%
1 = "?"  # 120 pixels, 2.1%

[[source]]
name = "images-2"
images = "img/*.tif"  # files: 3, bands: 3, uint8

[[source.vectors]]
path = "roads.geojson"
label = "?"  # features: 4
width_m = 6  # a guess: how wide its lines and points are
# Or replace label with field and labels, to label by one of these attributes:
#   surface: "a \"b\"\nc", "paved"

# No georeferenced image overlaps far.geojson.
"""
    cli("data init project")
    assert Path("project/dataset.toml").read_text() == expected
