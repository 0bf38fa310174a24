import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from pyproj import CRS

from declaration_helpers import make_calibration_tags, write_oriented_image, write_tagged_raster
from helpers import FULL_LABELS, UTM, make_separable_scene, read_raster, write_dataset_file, write_raster

TRAINING_SCENE, NEW_SCENE = (make_separable_scene("", np.random.default_rng(seed)) for seed in (0, 1))
IMAGE, MASK = NEW_SCENE.images["rgb"], NEW_SCENE.mask
IS_VALID = np.tri(*MASK.shape, 10, dtype=bool)
ALPHA = IS_VALID * np.uint8(255)
SHIFT_TAGS, SCALE_TAGS = make_calibration_tags(1e-4, -0.1), make_calibration_tags(1e-4)
RGB_NAMES = {"descriptions": ["red", "green", "blue"]}


def convert_to_counts(image, shift=0):
    """Return 16-bit values in which the classes differ only in brightness, so that a wrong offset confuses them."""
    return (image[..., [0, 0, 0]] * np.uint16(4) + image[..., [1, 1, 1]] * np.uint16(8) + shift).astype(np.uint16)


def remove_declaration_fields(run_directory):
    config_path = Path(run_directory, "config.json")
    config = json.loads(config_path.read_text())
    del config["inputs"]["uses_declarations"], config["inputs"]["band_names"], config["checksums"]
    config_path.write_text(json.dumps(config))


COUNTS, SHIFTED_COUNTS = convert_to_counts(IMAGE), convert_to_counts(IMAGE, 1000)


@pytest.fixture
def train_run(run_json):
    """Return a function that trains on the converted training image, and returns the run's directory."""

    def invoke(convert=lambda image: image, attributes=None, **options):
        write_tagged_raster("a.tif", convert(TRAINING_SCENE.images["rgb"]), attributes)
        write_raster("m.png", TRAINING_SCENE.mask)
        source = {"images": "a.tif", "masks": "m.png", "labels": FULL_LABELS, "split": "train", **options}
        return run_json("--model nearest-mean --dataset", write_dataset_file(source))[0]["path"]

    return invoke


@pytest.fixture
def predict(cli):
    """Return a function that returns the class map of an image, or the error message if `status` is 1."""

    def invoke(run_directory, pixels, attributes=None, options="", status=0):
        if pixels is not None:
            write_tagged_raster("new.tif", pixels, attributes)
        result = cli(f"predict {options} --overwrite -o map.tif", run_directory, "new.tif", status=status)
        return result.stderr if status else read_raster("map.tif")

    return invoke


def test_predict_rgb_run_masks_transparent_area(train_run, predict):
    run_directory = train_run(lambda image: image[..., ::-1], bands=[3, 2, 1])
    assert np.array_equal(predict(run_directory, np.dstack([IMAGE[..., ::-1], ALPHA])), np.where(IS_VALID, MASK, 255))
    assert (predict(run_directory, np.dstack([IMAGE, ALPHA * 0])) == 255).all()


def test_predict_infrared_run_reads_fourth_band_and_rejects_alpha_mask(train_run, predict):
    run_directory = train_run(lambda image: image[..., [0, 1, 1, 2]])
    assert np.array_equal(predict(run_directory, IMAGE[..., [0, 1, 1, 2]]), MASK)
    assert (predict(run_directory, np.dstack([IMAGE, ALPHA * 0])) != 255).all()
    assert "--no-alpha" in predict(run_directory, np.dstack([IMAGE, ALPHA]), status=1)
    assert (predict(run_directory, np.dstack([IMAGE, ALPHA]), options="--no-alpha") != 255).all()


@pytest.mark.parametrize(
    ("attributes", "options"),
    [({}, {}), ({}, {"scale": 1e-4}), ({}, {"scale": 0.1}), (SCALE_TAGS, {}), (SCALE_TAGS, {"scale": 1e-4})],
)
def test_predict_same_reflectance_in_any_encoding_gives_same_map(train_run, predict, attributes, options):
    run_directory = train_run(convert_to_counts, attributes, **options)
    expected = predict(run_directory, COUNTS, attributes)
    assert (expected == MASK).mean() > 0.8
    encodings = [(COUNTS, {}), (COUNTS, SCALE_TAGS), (SHIFTED_COUNTS, SHIFT_TAGS)]
    if attributes or options.get("scale") == 1e-4:
        encodings += [(COUNTS * 2, make_calibration_tags(5e-5)), (COUNTS * np.float32(1e-4), {})]
    for pixels, tags in encodings:
        assert np.array_equal(predict(run_directory, pixels, tags), expected)


def test_predict_untagged_image_with_doubtful_offset_requires_options(train_run, predict):
    run_directory = train_run(lambda image: convert_to_counts(image, 1000), SHIFT_TAGS)
    expected = predict(run_directory, SHIFTED_COUNTS, SHIFT_TAGS)
    assert np.array_equal(predict(run_directory, SHIFTED_COUNTS), expected)
    assert "--scale 0.0001 --offset 0" in predict(run_directory, convert_to_counts(IMAGE, 2500), status=1)
    assert np.array_equal(predict(run_directory, COUNTS), expected)  # the offset would make it negative
    assert np.array_equal(predict(run_directory, COUNTS, options="--scale 0.0001 --offset 0"), expected)


def test_predict_tagged_image_with_run_on_undeclared_shift_requires_options(train_run, predict):
    run_directory = train_run(lambda image: convert_to_counts(image, 1000))
    assert "--offset 0" in predict(run_directory, SHIFTED_COUNTS, SHIFT_TAGS, status=1)
    actual = predict(run_directory, SHIFTED_COUNTS, SHIFT_TAGS, "--offset 0")
    assert np.array_equal(actual, predict(run_directory, SHIFTED_COUNTS))


def test_predict_matches_bands_by_name(train_run, predict):
    run_directory = train_run(lambda image: image[..., ::-1], {"descriptions": ["B", "G", "R"]}, bands=[3, 2, 1])
    assert np.array_equal(predict(run_directory, IMAGE, RGB_NAMES), MASK)
    five_names = {"descriptions": ["nir", "blue", "red", "red edge", "green"]}
    assert np.array_equal(predict(run_directory, IMAGE[..., [1, 2, 0, 0, 1]], five_names), MASK)
    other_names = {"descriptions": ["red", "green", "nir"]}
    assert "--bands" in predict(run_directory, IMAGE, other_names, status=1)
    assert np.array_equal(predict(run_directory, IMAGE, other_names, "--bands red,green,nir"), MASK)


def test_predict_run_with_default_tags_reorders_bgr_and_applies_orientation(train_run, predict):
    run_directory = train_run()
    assert np.array_equal(predict(run_directory, IMAGE[..., ::-1], {"colorinterp": ["blue", "green", "red"]}), MASK)
    assert "--bands" in predict(run_directory, IMAGE, {"descriptions": ["nir", "red", "green"]}, status=1)
    write_oriented_image("new.tif", np.rot90(IMAGE), 6)
    assert np.array_equal(predict(run_directory, None), MASK)
    assert np.array_equal(predict(run_directory, None, options="--orientation ignore"), np.rot90(MASK))


def test_predict_tagged_jpeg_requires_orientation_option(train_run, cli):
    run_directory = train_run()
    write_oriented_image("new.jpg", np.rot90(IMAGE), 6, quality=100, subsampling=0)
    assert "--orientation" in cli("predict -o map.tif", run_directory, "new.jpg", status=1).stderr
    cli("predict -o map.tif --orientation apply", run_directory, "new.jpg")
    assert np.array_equal(read_raster("map.tif"), MASK)


def test_predict_run_without_declarations_field_reads_stored_values(train_run, predict):
    run_directory = train_run(attributes=RGB_NAMES)
    remove_declaration_fields(run_directory)
    tags = {"scales": [9, 1, 1], "offsets": [0, 500, 0], "descriptions": ["blue", "green", "red"]}
    assert np.array_equal(predict(run_directory, IMAGE, tags), MASK)
    assert "has 4 bands" in predict(run_directory, np.dstack([IMAGE, ALPHA]), status=1)
    write_oriented_image("new.tif", IMAGE, 3)
    assert np.array_equal(predict(run_directory, None), MASK)


def test_predict_run_without_declarations_field_ignores_hdf5_scale_and_projection_file(run_json, cli):
    write_raster("a.tif", TRAINING_SCENE.images["rgb"])
    write_raster("m.png", TRAINING_SCENE.mask)
    source = {"images": "a.tif", "masks": "m.png", "labels": FULL_LABELS, "split": "train", "pixel_size_m": 2}
    run_directory = run_json("--model nearest-mean --dataset", write_dataset_file(source, resolution_m=2))[0]["path"]
    remove_declaration_fields(run_directory)
    with h5py.File("new.h5", "w") as file:
        file.create_dataset("image", data=IMAGE.transpose(2, 0, 1)).attrs["scale_factor"] = 1e-4
    write_raster("new.png", IMAGE)
    Path("new.pgw").write_text("0.3\n0\n0\n-0.3\n500000\n4000000\n")
    Path("new.prj").write_text(CRS(UTM).to_wkt("WKT1_ESRI"))
    for filename in ("new.h5", "new.png"):
        cli("predict --overwrite -o map.tif", run_directory, filename)
        assert np.array_equal(read_raster("map.tif"), MASK)


def test_predict_landsat_scale_is_converted_to_reflectance_times_10000(train_run, predict):
    run_directory = train_run(convert_to_counts)
    pixels = ((COUNTS * 1e-4 + 0.2) / 2.75e-5).round().astype(np.uint16)
    actual = predict(run_directory, pixels, make_calibration_tags(2.75e-5, -0.2))
    assert np.array_equal(actual, predict(run_directory, COUNTS))


@pytest.mark.parametrize(
    ("training_names", "names", "is_reordered"),
    [
        (["665 nm", "560 nm", "490 nm"], ["490 nm", "560 nm", "665 nm"], True),
        (["B4", "B3", "B2"], ["blue", "green", "red"], False),
        (["ndvi", "slope", "dem"], ["dsm", "slope", "ndvi"], False),
    ],
)
def test_predict_reversed_bands_are_reordered_or_rejected(train_run, predict, training_names, names, is_reordered):
    run_directory = train_run(np.uint16, {"descriptions": training_names})
    result = predict(run_directory, np.uint16(IMAGE[..., ::-1]), {"descriptions": names}, status=int(not is_reordered))
    assert np.array_equal(result, MASK) if is_reordered else "--bands" in result
