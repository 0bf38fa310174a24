from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from rslossbench.data.io.gdal import GdalFile

from declaration_helpers import write_oriented_image
from helpers import FULL_LABELS, load_dataset, load_single_scene, make_block_mask, write_raster
from io_helpers import get_load_error

STORED_IMAGE = np.random.default_rng(0).integers(256, size=(12, 20, 3), dtype=np.uint8)
STORED_MASK = make_block_mask(np.random.default_rng(0), (12, 20))
SOURCE = {"images": "a.tif", "masks": "m.png", "labels": FULL_LABELS}


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.webp"])
def test_oriented_windows_match_pillow_for_all_tags(name):
    rng = np.random.default_rng(0)
    for orientation in range(1, 9):
        write_oriented_image(name, STORED_IMAGE, orientation)
        with Image.open(name) as image:
            expected = np.asarray(ImageOps.exif_transpose(image))
        raster = GdalFile(Path(name))
        assert raster.metadata.grid.shape == expected.shape[:2]
        with raster.open() as read_window:
            for _ in range(5):
                rows, columns = (slice(*sorted(rng.choice(size + 1, 2, replace=False))) for size in expected.shape[:2])
                assert np.array_equal(read_window(rows, columns)[0], expected[rows, columns])


@pytest.mark.parametrize(("name", "options"), [("a.tif", {"big_tiff": True}), ("a.png", {})])
def test_orientation_tag_of_bigtiff_and_after_png_pixels_is_read(name, options):
    write_oriented_image(name, STORED_IMAGE, 6, **options)
    if name == "a.png":
        content = Path(name).read_bytes()
        start, stop = content.index(b"eXIf") - 4, content.index(b"IDAT") - 4
        Path(name).write_bytes(content[:start] + content[stop:-12] + content[start:stop] + content[-12:])
    assert GdalFile(Path(name)).metadata.orientation == 6


def test_tagged_image_with_untagged_mask_is_rotated_with_one_warning():
    write_oriented_image("a.tif", STORED_IMAGE, 3)
    write_raster("m.png", STORED_MASK)
    assert np.array_equal(load_single_scene(SOURCE)[0], STORED_IMAGE[::-1, ::-1])
    for options, warning_count in [({}, 1), ({"orientation": "apply"}, 0)]:
        data = load_dataset({"split": "train", **SOURCE, **options})
        assert len(data.decoders) == 1
        assert sum("orientation tag" in warning for warning in data.warnings) == warning_count


@pytest.mark.parametrize(("options", "turn_count"), [({}, -1), ({"orientation": "ignore"}, 0)])
def test_orientation_option_applies_to_image_and_mask(options, turn_count):
    write_oriented_image("a.tif", STORED_IMAGE, 6)
    write_oriented_image("m.png", STORED_MASK, 6)
    pixels, labels = load_single_scene(SOURCE | options)
    assert np.array_equal(pixels, np.rot90(STORED_IMAGE, turn_count))
    assert np.array_equal(labels, np.rot90(STORED_MASK, turn_count))


def test_mask_that_fits_only_stored_pixels_is_rejected_with_key():
    write_oriented_image("a.tif", STORED_IMAGE, 8)
    write_raster("m.png", STORED_MASK)
    assert "orientation = 'ignore'" in get_load_error(SOURCE)


def test_orientation_tag_of_georeferenced_image_is_not_applied():
    write_oriented_image("a.tif", STORED_IMAGE, 3)
    Path("a.tfw").write_text("1\n0\n0\n-1\n500000\n5000000\n")
    write_raster("m.png", STORED_MASK)
    assert np.array_equal(load_single_scene(SOURCE)[0], STORED_IMAGE)


def test_tagged_jpeg_requires_orientation_option():
    write_oriented_image("a.jpg", STORED_IMAGE, 3)
    write_raster("m.png", STORED_MASK)
    source = SOURCE | {"images": "a.jpg"}
    assert "orientation = 'apply'" in get_load_error(source)
    applied, ignored = (load_single_scene(source | {"orientation": mode})[0] for mode in ("apply", "ignore"))
    assert np.array_equal(applied, ignored[::-1, ::-1])
