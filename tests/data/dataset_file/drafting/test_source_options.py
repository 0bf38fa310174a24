import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image

from draft_helpers import GeneratedDataset, make_pair
from helpers import make_box, make_georeference, write_raster, write_vectors


def write_source(name, convert, band_names=None, seeds=(0, 1), scale=None):
    """Write synthetic pairs whose 8-bit RGB images have passed through `convert`."""
    for seed in seeds:
        image, mask = make_pair(seed)
        write_raster(path := f"project/{name}/img/{seed}.tif", convert(image), **make_georeference(1000 * seed))
        write_raster(f"project/{name}/gt/{seed}.png", mask)
        with rasterio.open(path, "r+") as dataset:
            dataset.descriptions = band_names or dataset.descriptions
            dataset.scales = [scale or 1] * dataset.count


def make_converter(factor=1.0, dtype="float32", indices=(0, 1, 2)):
    return lambda image: (image[..., list(indices)] * float(factor)).astype(dtype)


@pytest.mark.parametrize(
    ("train_names", "test_names", "expected_bands"),
    [
        ("blue green red nir", "red green rededge nir", [["green", "red", "nir"]] * 2),
        ("B01 B02 B03 B04", "B04 B03 B02", [["b4", "b3", "b2"]] * 2),
        ("coastal blue green red", "", [None, ["red", "green", "blue"]]),
    ],
)
def test_init_with_different_band_names_selects_common_bands(cli, train_names, test_names, expected_bands):
    for name, band_names, seeds in (("train", train_names.split(), (0, 1)), ("test", test_names.split(), (2, 3))):
        write_source(name, make_converter(4, "uint16", [0] * (len(band_names) or 3)), band_names, seeds)
    actual_bands = [source.get("bands") for source in GeneratedDataset(cli).sources]
    assert [bands and sorted(bands) for bands in actual_bands] == [bands and sorted(bands) for bands in expected_bands]
    assert len({tuple(bands) for bands in actual_bands if bands}) == 1


@pytest.mark.parametrize(
    ("train_converter", "declared_scale", "test_converter", "expected_scale"),
    [
        (make_converter(1 / 255), None, make_converter(0.8), 1 / 255),
        (make_converter(1, "uint8"), None, make_converter(0.7 / 255), 255),
        (make_converter(10, "uint16"), 1e-4, make_converter(1e-3), None),
        (make_converter(10, "uint16"), None, make_converter(7, "int16"), None),
    ],
)
def test_init_drafts_scale_only_for_other_units(cli, train_converter, declared_scale, test_converter, expected_scale):
    write_source("train", train_converter, scale=declared_scale)
    write_source("test", test_converter, seeds=(2, 3))
    assert GeneratedDataset(cli).sources[0].get("scale") == (expected_scale and pytest.approx(expected_scale, rel=1e-5))


@pytest.mark.parametrize("name", ["a", "b"])
def test_init_with_decibels_and_linear_values_omits_decibels(cli, name):
    write_source("a", make_converter(1 / 1000), seeds=(0, 1, 2))
    write_source(name, lambda image: 10 * np.log10(image / np.float32(1000) + 0.001), seeds=[3])
    generated = GeneratedDataset(cli)
    assert (generated.image_count, f"{name}/img/3.tif." in generated.text) == (3, True)


def test_init_with_undeclared_fill_value_drafts_nodata(cli):
    write_source("a", lambda image: np.where(np.arange(20)[:, None, None] < 2, np.int16(-9999), image))
    assert GeneratedDataset(cli).summaries[0]["pixels"]["ignore"] == 2 * 2 * 24


@pytest.mark.parametrize("expected_mode", ["apply", "ignore"])
@pytest.mark.parametrize(("tag", "rotation_count"), [(3, 2), (6, 1)])
def test_init_with_tagged_jpeg_drafts_orientation_that_fits_masks(cli, tag, rotation_count, expected_mode):
    exif = Image.Exif()
    exif[0x0112] = tag
    mask = np.zeros((24, 32), np.uint8)
    mask[2:10, 3:12] = 255
    image = np.random.default_rng(0).integers(100, size=(24, 32, 3), dtype=np.uint8) + mask[..., None] // 3
    write_raster("project/img/a.jpg", np.rot90(image, rotation_count * (expected_mode == "apply")), exif=exif)
    write_raster("project/gt/a.png", mask)
    assert GeneratedDataset(cli).sources[0]["orientation"] == expected_mode


def test_init_with_world_file_without_prj_drafts_crs_of_vectors(cli):
    write_raster("project/ortho.png", make_pair(0)[0])
    transform = make_georeference()["transform"]
    Path("project/ortho.pgw").write_text(f"1\n0\n0\n-1\n{transform.c + 0.5}\n{transform.f - 0.5}\n")
    write_vectors("project/roofs.gpkg", [make_box(2, 2, 6, 6)])
    assert GeneratedDataset(cli).object_pixel_count == 16


def test_init_with_layer_in_other_utm_zone_keeps_its_crs(cli):
    write_raster("project/ortho.tif", make_pair(0)[0], **make_georeference())
    write_vectors("project/roofs.gpkg", [make_box(2, 2, 6, 6)], crs="EPSG:32610")
    assert "No georeferenced image overlaps roofs.gpkg" in cli("data init project", status=1).stderr


def test_init_with_study_area_drafts_surveyed(cli):
    write_raster("project/ortho.tif", make_pair(0)[0], **make_georeference())
    write_vectors("project/roofs.gpkg", [make_box(2, 2, 6, 6)])
    write_vectors("project/study_area.gpkg", [make_box(0, 0, 20, 10)])
    assert GeneratedDataset(cli).summaries[0]["pixels"] == {"background": 184, "object": 16, "ignore": 280}


def test_init_with_excerpt_of_coco_file_skips_it(cli):
    for index in range(3):
        write_raster(f"project/images/{index}.png", make_pair(index)[0])
    for name, count in (("annotation", 3), ("annotation-small", 1)):
        document = {
            "images": [{"id": index, "file_name": f"{index}.png"} for index in range(count)],
            "annotations": [
                {"id": index, "image_id": index, "category_id": 1, "segmentation": [[0, 0, 4, 0, 4, 4, 0, 4]]}
                for index in range(count)
            ],
            "categories": [{"id": 1, "name": "roof"}],
        }
        Path(f"project/{name}.json").write_text(json.dumps(document))
    assert GeneratedDataset(cli).object_pixel_count == 3 * 16
