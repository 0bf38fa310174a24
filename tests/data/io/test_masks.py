import numpy as np
import pytest
from PIL import Image, ImageFilter

from helpers import FULL_LABELS, UTM, load_single_scene, make_block_mask, make_georeference, write_raster
from io_helpers import get_load_error

CLASS_MAP = make_block_mask(np.random.default_rng(0), (32, 48), size=16)
BUILDINGS = (CLASS_MAP == 1).astype(np.uint8)
COLORS = np.array([(132, 41, 246), (60, 16, 152), (110, 193, 228)], np.uint8)
COLOR_LABELS = {"#8429F6": "background", "#3c1098": "building", "110, 193, 228": "road"}


@pytest.fixture(autouse=True)
def _write_image(_isolate_test):
    write_raster("a.tif", np.ones((32, 48, 3), np.uint8), **make_georeference())


def load_labels(mask, labels):
    return load_single_scene({"images": "a.tif", "masks": mask, "labels": labels})[1]


@pytest.mark.parametrize(("label", "expected_value"), [("building", 1), ("ignore", -100)])
def test_mask_value_tagged_as_nodata_follows_labels(label, expected_value):
    write_raster("m.tif", BUILDINGS * 255, nodata=255)
    assert np.array_equal(load_labels("m.tif", {0: "background", 255: label}), BUILDINGS.astype(int) * expected_value)


@pytest.mark.parametrize(
    ("pixels", "labels", "unknown_value"),
    [
        (CLASS_MAP, {0: "background", 1: "building"}, "2"),
        (COLORS[CLASS_MAP], dict(list(COLOR_LABELS.items())[:2]), "#6EC1E4"),
    ],
)
def test_unknown_mask_value_is_reported_with_total_pixel_count(monkeypatch, pixels, labels, unknown_value):
    monkeypatch.setattr("rslossbench.data.io.grid.VALUES_PER_CHUNK", 200)
    write_raster("m.png", pixels)
    message = get_load_error({"images": "a.tif", "masks": "m.png", "labels": labels})
    assert f"m.png contains {unknown_value} ({(CLASS_MAP == 2).sum():,} pixels)" in message


@pytest.mark.parametrize("labels", [FULL_LABELS, COLOR_LABELS])
def test_palette_mask_is_decoded_by_index_or_color(labels):
    mask = Image.fromarray(CLASS_MAP).convert("P")
    mask.putpalette(COLORS.ravel().tolist())
    mask.save("m.png")
    assert np.array_equal(load_labels("m.png", labels), CLASS_MAP)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "I;16"])
def test_grayscale_mask_is_decoded_in_any_image_mode(mode):
    Image.fromarray(CLASS_MAP).convert(mode).save("m.png")
    assert np.array_equal(load_labels("m.png", FULL_LABELS), CLASS_MAP)


def test_color_mask_with_numeric_keys_is_rejected():
    write_raster("m.png", COLORS[CLASS_MAP])
    assert "#RRGGBB" in get_load_error({"images": "a.tif", "masks": "m.png", "labels": FULL_LABELS})


@pytest.mark.parametrize("keys", [("<128", ">=128"), ("0-127", "128-255"), ("*", "> 127"), ("<=127", "128..255")])
@pytest.mark.parametrize("name", ["m.jpg", "m.png"])
def test_antialiased_mask_requires_range_keys(name, keys):
    Image.fromarray(BUILDINGS * 255).filter(ImageFilter.GaussianBlur(0.5)).save(name)
    assert "'>=128'" in get_load_error({"images": "a.tif", "masks": name, "labels": {0: "background", 255: "building"}})
    assert np.array_equal(load_labels(name, dict(zip(keys, ("background", "building"), strict=True))), BUILDINGS)


def test_color_jpeg_mask_is_decoded_with_tolerances():
    write_raster("m.jpg", COLORS[CLASS_MAP], subsampling=0)
    labels = {"#8429F6~20": "background", "#3C1098~20": "building", "#6EC1E4~20": "road"}
    assert np.array_equal(load_labels("m.jpg", labels), CLASS_MAP)


def test_mask_keys_match_float_and_negative_values():
    write_raster("m.tif", np.array([-9999, 0.5, np.nan], np.float32)[CLASS_MAP])
    assert np.array_equal(load_labels("m.tif", {"<0.5": "background", "0.5": "building", "nan": "road"}), CLASS_MAP)
    write_raster("m.tif", np.array([-9999, 300, 7], np.int16)[CLASS_MAP])
    assert np.array_equal(load_labels("m.tif", {-9999: "background", 300: "building", "-5-7": "road"}), CLASS_MAP)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({">0": "building", 128: "ignore"}, "overlap"),
        ({"#000000": "background", 1: "building"}, "mix numbers and colors"),
        ({"white": "building"}, "the key 'white' is not"),
    ],
)
def test_invalid_mask_keys_are_rejected(labels, message):
    write_raster("m.png", CLASS_MAP)
    assert message in get_load_error({"images": "a.tif", "masks": "m.png", "labels": labels})


def test_mask_on_other_grid_is_aligned_and_uncovered_pixels_are_ignored(monkeypatch):
    monkeypatch.setattr("rslossbench.data.io.grid.VALUES_PER_CHUNK", 200)
    write_raster("m.tif", CLASS_MAP[::2, 8::2], **make_georeference(left=8, size=2))
    labels = load_labels("m.tif", FULL_LABELS)
    assert np.array_equal(labels[:, 8:], CLASS_MAP[:, 8:])
    assert (labels[:, :8] == -100).all()


def test_shifted_mask_of_same_size_is_aligned():
    write_raster("m.tif", np.roll(CLASS_MAP, -5, axis=0), **make_georeference(top=5))
    assert np.array_equal(load_labels("m.tif", FULL_LABELS)[5:], CLASS_MAP[5:])


def test_mask_in_other_crs_is_reprojected():
    from rasterio import Affine
    from rasterio.warp import reproject, transform_bounds

    west, south, east, north = transform_bounds("EPSG:32633", "EPSG:4326", 500_000, 4_999_968, 500_048, 5_000_000)
    target = {"crs": "EPSG:4326", "transform": Affine((east - west) / 400, 0, west, 0, (south - north) / 400, north)}
    warped = np.zeros((400, 400), np.uint8)
    source_transform = make_georeference()["transform"]
    reproject(
        CLASS_MAP, warped, source_transform, src_crs=UTM, dst_transform=target["transform"], dst_crs=target["crs"]
    )
    write_raster("m.tif", warped, **target)
    assert np.array_equal(load_labels("m.tif", FULL_LABELS), CLASS_MAP)


@pytest.mark.parametrize(
    ("profile", "message"), [({}, "cannot be aligned"), (make_georeference(left=900), "x 500900 to 500924")]
)
def test_mask_that_cannot_be_aligned_is_rejected(profile, message):
    write_raster("m.tif", CLASS_MAP[::2, ::2], **profile)
    assert message in get_load_error({"images": "a.tif", "masks": "m.tif", "labels": FULL_LABELS})
