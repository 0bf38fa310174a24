from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from rslossbench.data.io.gdal import GdalFile, open_gdal_dataset
from rslossbench.data.io.masks import count_values

from helpers import FULL_LABELS, load_dataset, load_single_scene, make_block_mask, make_georeference, write_raster
from io_helpers import get_load_error

SHAPE = (32, 48)
CLASS_MAP = make_block_mask(np.random.default_rng(0), SHAPE, size=8)
BUILDINGS = (CLASS_MAP == 1).astype(np.uint8)
IS_VALID = np.tri(*SHAPE, 10, dtype=bool)
PARTIAL_LABELS = np.where(IS_VALID, CLASS_MAP.astype(int), -100)


@pytest.fixture(autouse=True)
def _write_image(_isolate_test):
    write_raster("a.tif", np.ones((*SHAPE, 3), np.uint8), **make_georeference())


def make_source(mask, labels):
    return {"images": "a.tif", "masks": mask, "labels": labels}


def load_labels(mask, labels):
    return load_single_scene(make_source(mask, labels))[1]


@pytest.mark.parametrize("is_internal", [True, False])
def test_mask_pixels_outside_gdal_mask_are_unlabelled(is_internal, monkeypatch):
    monkeypatch.setenv("GDAL_TIFF_INTERNAL_MASK", "YES" if is_internal else "NO")
    write_raster("m.tif", CLASS_MAP * IS_VALID, **make_georeference())
    with open_gdal_dataset(Path("m.tif"), "r+") as file:
        file.write_mask(IS_VALID)
    assert Path("m.tif.msk").exists() != is_internal
    assert np.array_equal(load_labels("m.tif", FULL_LABELS), PARTIAL_LABELS)


@pytest.mark.parametrize(("name", "band_count"), [("m.png", 1), ("m.png", 3), ("m.tif", 1), ("m.tif", 3)])
@pytest.mark.parametrize("hidden_value", [0, 77])
def test_transparent_mask_pixels_beside_opaque_background_are_unlabelled(name, band_count, hidden_value):
    values = np.where(IS_VALID, CLASS_MAP, hidden_value)
    write_raster(name, np.dstack([values] * band_count + [IS_VALID * np.uint8(200)]), alpha="YES")
    assert np.array_equal(load_labels(name, FULL_LABELS), PARTIAL_LABELS)
    assert count_values(GdalFile(Path(name)), by_color=False)["transparent"] == (~IS_VALID).sum()


@pytest.mark.parametrize("labels", [{"#000000": "background", "#FF0000": "building"}, {"#FF0000": "building"}])
def test_overlay_without_opaque_background_requires_transparent_key(labels):
    write_raster("m.png", BUILDINGS[..., None] * np.array([255, 0, 0, 255], np.uint8))
    assert "transparent = 'background'" in get_load_error(make_source("m.png", labels))
    assert np.array_equal(load_labels("m.png", labels | {"transparent": "background"}), BUILDINGS)
    assert np.array_equal(load_labels("m.png", labels | {"transparent": "ignore"}) == -100, BUILDINGS == 0)


def test_transparent_tile_follows_other_masks_of_source():
    for index, is_valid in enumerate([np.zeros(SHAPE, bool), IS_VALID]):
        write_raster(f"img/{index}.tif", np.ones((*SHAPE, 3), np.uint8), **make_georeference(1000 * index))
        write_raster(f"gt/{index}.png", np.dstack([CLASS_MAP * is_valid, is_valid * np.uint8(255)]))
    data = load_dataset({"images": "img/*.tif", "masks": "gt/*.png", "labels": FULL_LABELS, "split": "train"})
    counts = [scene.labelled_count_by_row.sum() for scene in data.get_decoded_scenes("train").values()]
    assert counts == [0, IS_VALID.sum()]


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("uint8", 255), ("int16", -9999), ("float32", np.nan), ("float32", -3.4028234663852886e38)]
)
@pytest.mark.parametrize(
    "labels",
    [FULL_LABELS, {"<1": "background", 1: "building", ">1": "road"}, {1: "building", 2: "road", "*": "background"}],
)
def test_mask_nodata_without_exact_key_is_unlabelled(dtype, nodata, labels):
    write_raster("m.tif", np.where(IS_VALID, CLASS_MAP.astype(dtype), nodata), nodata=nodata)
    assert np.array_equal(load_labels("m.tif", labels), PARTIAL_LABELS)


@pytest.mark.parametrize("key", ["-3.4028235e+38", "-3.4028234663852886E38", "nodata"])
def test_mask_nodata_with_exact_key_keeps_label(key):
    nodata = np.finfo(np.float32).min
    write_raster("m.tif", np.where(BUILDINGS, np.float32(1), nodata), nodata=float(nodata))
    assert np.array_equal(load_labels("m.tif", {key: "background", 1: "building"}), BUILDINGS)


def test_mask_nodata_that_holds_whole_range_requires_nodata_key():
    soft_mask = gaussian_filter(np.pad(np.full((12, 28), 255, np.uint8), 10), 1)
    write_raster("m.tif", soft_mask, nodata=0)
    labels = {"<128": "background", ">=128": "building"}
    assert "nodata = 'background'" in get_load_error(make_source("m.tif", labels))
    assert np.array_equal(load_labels("m.tif", labels | {"nodata": "background"}), soft_mask >= 128)


@pytest.mark.parametrize("labels", [{0: "background", 1: "building"}, {"#000000": "background", "#FF0000": "building"}])
def test_transparent_palette_entry_that_labels_name_keeps_label(labels):
    mask = Image.fromarray(BUILDINGS)
    mask.putpalette([0, 0, 0, 255, 0, 0, 0, 0, 0])
    mask.save("m.png", transparency=0)
    assert np.array_equal(load_labels("m.png", labels), BUILDINGS)


def test_transparent_palette_entries_with_color_of_opaque_entry_are_unlabelled():
    mask = Image.fromarray(np.where(IS_VALID, CLASS_MAP, 3 + BUILDINGS))
    mask.putpalette([0, 0, 0, 255, 0, 0, 0, 0, 255, 0, 0, 0, 9, 9, 9])
    mask.save("m.png", transparency=bytes([255, 255, 255, 0, 0]))
    labels = {"#000000": "background", "#FF0000": "building", "#0000FF": "road"}
    assert np.array_equal(load_labels("m.png", labels), PARTIAL_LABELS)


def test_transparent_color_of_rgb_png_is_nodata_in_image_and_mask():
    colors = np.array([(0, 0, 0), (255, 0, 0), (0, 0, 255), (255, 0, 255)], np.uint8)
    write_raster("m.png", colors[np.where(IS_VALID, CLASS_MAP, 3)], transparency=(255, 0, 255))
    labels = {"#FF0000": "building", "#0000FF": "road", "*": "background"}
    Path("b.png").write_bytes(Path("m.png").read_bytes())
    pixels, _ = load_single_scene(make_source("m.png", labels) | {"images": "b.png"})
    assert np.array_equal(np.isnan(pixels[..., 0]), ~IS_VALID)
    assert np.array_equal(load_labels("m.png", labels), PARTIAL_LABELS)


@pytest.mark.parametrize("band_count", [2, 4])
def test_one_hot_mask_has_no_alpha_band(band_count):
    write_raster("m.tif", np.eye(band_count, dtype=np.uint8)[BUILDINGS], nodata=0)
    assert np.array_equal(load_labels("m.tif", FULL_LABELS), BUILDINGS)
