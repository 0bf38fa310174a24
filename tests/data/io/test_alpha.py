import numpy as np
import pytest
from scipy.ndimage import distance_transform_edt

from rslossbench.data.fingerprint import hash_dataset

from declaration_helpers import make_image_source, write_tagged_raster
from helpers import FULL_LABELS, load_dataset, load_single_scene, make_georeference, read_raster, write_raster

SHAPE = (48, 56)
RANDOM_VALUES = np.random.default_rng(0).integers(20, 200, (*SHAPE, 6))
RGB, NIR = RANDOM_VALUES[..., :3].astype(np.uint8), RANDOM_VALUES[..., 3].astype(np.uint8)
FOOTPRINT = np.hypot(*(np.indices(SHAPE) - 22)) < 21
OPAQUE, TRANSPARENT = np.full(SHAPE, 255, np.uint8), np.zeros(SHAPE, np.uint8)


def write_with_alpha(path, image, alpha, **profile):
    colors = ["gray", *["undefined"] * (image.shape[2] - 1), "alpha"]
    write_tagged_raster(path, np.dstack([image, alpha.astype(image.dtype)]), {"colorinterp": colors}, **profile)


def write_tiles(name, fourth_bands):
    for index, band in enumerate(fourth_bands):
        write_raster(f"{name}/img/{index}.tif", np.dstack([RGB, band]), **make_georeference(1000 * index))
        write_raster(f"{name}/gt/{index}.png", np.ones(SHAPE, np.uint8))
    files = {"images": f"{name}/img/*.tif", "masks": f"{name}/gt/*.png"}
    return {"name": name, "split": "train", "labels": FULL_LABELS, **files}


@pytest.mark.parametrize(
    ("band_count", "dtype", "opaque_value"),
    [
        (3, "uint8", 255),
        (3, "uint8", 1),
        (1, "uint8", 255),
        (3, "uint16", 65535),
        (5, "uint16", 255),
        (5, "f4", 255),
        (6, "f4", 1),
    ],
)
def test_alpha_mask_of_any_layout_marks_nodata(band_count, dtype, opaque_value):
    image = RANDOM_VALUES[..., :band_count].astype(dtype)
    write_with_alpha("a.tif", image, FOOTPRINT * opaque_value)
    pixels, labels = load_single_scene(make_image_source("a.tif", SHAPE))
    assert np.array_equal(pixels[FOOTPRINT], image[FOOTPRINT])
    assert np.array_equal(labels == 1, FOOTPRINT)


@pytest.mark.parametrize("feather_width", [2, 6, 14])
def test_alpha_mask_with_feathered_edge_marks_only_transparent_pixels(feather_width):
    write_with_alpha("a.tif", RGB, (distance_transform_edt(FOOTPRINT) / feather_width).clip(0, 1) * 255)
    pixels, labels = load_single_scene(make_image_source("a.tif", SHAPE))
    assert pixels.shape[2] == 3
    assert np.array_equal(labels == 1, FOOTPRINT)


@pytest.mark.parametrize("quality", [40, 75, 95])
def test_alpha_mask_with_jpeg_artifacts_marks_original_footprint(quality):
    write_raster("a.tif", np.dstack([RGB, FOOTPRINT * OPAQUE]), compress="jpeg", jpeg_quality=quality)
    assert read_raster("a.tif")[3][~FOOTPRINT].any()
    assert np.array_equal(load_single_scene(make_image_source("a.tif", SHAPE))[1] == 1, FOOTPRINT)


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
@pytest.mark.parametrize("band", [NIR, NIR * ~FOOTPRINT, NIR // 30, np.where(np.tri(*SHAPE, 20), 255, NIR)])
def test_infrared_tagged_as_alpha_is_imagery(name, band):
    write_raster(name, image := np.dstack([RGB, band]).astype(np.uint8))
    options = {"alpha": False} if name == "a.png" and band.max() < 30 else {}
    assert np.array_equal(load_single_scene(make_image_source(name, SHAPE, **options))[0], image)


@pytest.mark.parametrize(
    ("fourth_bands", "band_count", "labelled_counts"),
    [
        ([TRANSPARENT, OPAQUE, FOOTPRINT * OPAQUE], 3, [0, OPAQUE.size, FOOTPRINT.sum()]),
        ([TRANSPARENT, OPAQUE, NIR], 4, [OPAQUE.size] * 3),
        ([TRANSPARENT] * 40 + [OPAQUE], 3, [0] * 40 + [OPAQUE.size]),
    ],
)
def test_alpha_decision_is_shared_by_tiles_of_source(fourth_bands, band_count, labelled_counts):
    scenes = load_dataset(write_tiles("a", fourth_bands)).get_decoded_scenes("train").values()
    assert {scene.imagery.bands["image"] for scene in scenes} == {band_count}
    assert sorted(scene.labelled_count_by_row.sum() for scene in scenes) == sorted(labelled_counts)


def test_alpha_mask_outside_sampled_rows_is_found():
    image = np.full((4000, 8, 4), 90, np.uint8)
    image[..., 3] = 0
    image[100:120, :, 3] = 255
    write_raster("a.tif", image)
    assert (load_single_scene(make_image_source("a.tif", (4000, 8)))[1] == 1).sum() == 160


@pytest.mark.parametrize(
    ("options", "band_count", "is_masked"),
    [({"alpha": False}, 4, False), ({"bands": [4, 1]}, 2, False), ({"bands": [3, 1]}, 2, True)],
)
def test_alpha_and_bands_options_override_alpha_mask(options, band_count, is_masked):
    write_raster("a.tif", np.dstack([RGB, FOOTPRINT * OPAQUE]))
    pixels, _ = load_single_scene(make_image_source("a.tif", SHAPE, **options))
    assert (pixels.shape[2], np.isnan(pixels).any()) == (band_count, is_masked)


def test_dataset_hash_depends_on_alpha_tag_only_if_band_is_mask():
    def hash_with_tag(band, **profile):
        write_raster("a.tif", np.dstack([RGB, band]), **profile)
        return hash_dataset(load_dataset({"split": "train", **make_image_source("a.tif", SHAPE)}).dataset, ["image"])

    assert hash_with_tag(NIR) == hash_with_tag(NIR, photometric="MINISBLACK")
    assert hash_with_tag(OPAQUE) != hash_with_tag(OPAQUE, photometric="MINISBLACK")


@pytest.mark.parametrize("levels", [(40, 255, 120), (255, 255, 60)])
def test_fourth_band_with_uniform_levels_above_zero_is_imagery(levels):
    image = np.dstack([RGB, np.array(levels, np.uint8)[np.indices(SHAPE)[0] // 16]])
    write_raster("a.tif", image)
    assert np.array_equal(load_single_scene(make_image_source("a.tif", SHAPE))[0], image)
