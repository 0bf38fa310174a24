import shutil

import numpy as np
import pytest
from PIL import Image

from rslossbench import UserError
from rslossbench.data.spec import SPLITS

from chip_helpers import make_terrain
from helpers import FULL_LABELS, load_dataset, make_georeference, write_raster
from split_helpers import compute_coverage, get_scene_names, make_noise_image, write_tiles


def test_leakage_filter_prefers_explicit_test_source_to_automatic_split():
    data = load_dataset(
        write_tiles("a", make_noise_image(0), [(0, 0)], 200),
        write_tiles("b", make_noise_image(1), [(60, 70)], 80, split="test"),
    )
    train, val, test = (compute_coverage(data, split, (200, 200)) for split in SPLITS)
    assert test.sum() == 80 * 80
    assert not (train + val)[60:140, 70:150].any()


def test_leakage_filter_removes_test_pixels_in_training_tiles_of_same_image():
    image = make_noise_image(0)
    train = write_tiles("a", image, [(0, 0)], 100, split="train")
    data = load_dataset(train, write_tiles("b", image, [(50, 60)], 100, split="test"))
    assert data.get_labelled_sources("test")[0].labelled_pixel_count == 100 * 100 - 50 * 40
    with pytest.raises(UserError, match="another split"):
        load_dataset(train, write_tiles("c", image, [(10, 10)], 50, split="test")).get_labelled_sources("test")


def test_leakage_filter_only_warns_about_same_area_on_different_dates():
    data = load_dataset(
        write_tiles("a", make_noise_image(0), [(0, 0)], 100, split="train"),
        write_tiles("b", make_noise_image(1), [(0, 0)], 100, split="test"),
    )
    assert data.get_labelled_sources("test")[0].labelled_pixel_count == 100 * 100
    assert "same ground with different imagery" in data.warnings[-1]


def test_leakage_filter_detects_copy_with_different_modality_order():
    np.save("hsi.npy", make_noise_image(0))
    np.save("lidar.npy", make_noise_image(1))
    np.save("train.npy", np.tri(200, dtype=int))
    np.save("test.npy", np.ones((200, 200), int))
    labels = {0: "ignore", 1: "road"}
    data = load_dataset(
        {"images": {"hsi": "hsi.npy", "lidar": "lidar.npy"}, "masks": "train.npy", "split": "train", "labels": labels},
        {"images": {"lidar": "lidar.npy", "hsi": "hsi.npy"}, "masks": "test.npy", "split": "test", "labels": labels},
    )
    assert data.get_labelled_sources("test")[0].labelled_pixel_count == 200 * 199 // 2


def test_leakage_filter_detects_copy_in_other_file_format():
    for index in range(10):
        write_raster(f"all/{index}.png", make_noise_image(index, 20))
        write_raster(f"gt/{index}.png", np.ones((20, 20), np.uint8))
    for index, seed in enumerate([0, 1, 2, 99]):  # the last image has the same name but different content
        write_raster(f"test/{index}.tif", make_noise_image(seed, 20))
    data = load_dataset(
        {"images": "all/*.png", "masks": "gt/*.png", "labels": FULL_LABELS},
        {"images": "test/*.tif", "masks": "gt/[0-3].png", "labels": FULL_LABELS, "split": "test"},
    )
    assert get_scene_names(data, "train") | get_scene_names(data, "val") == set("3456789")


def test_leakage_filter_counts_overlapping_and_duplicate_test_images_once():
    image = make_noise_image(0)
    sources = write_tiles("a", image, [(0, 0)], 64, split="test"), write_tiles("b", image, [(40, 0)], 32, split="test")
    for suffix in ("tif", "png"):
        shutil.copy(f"a/0_0.{suffix}", f"a/copy.{suffix}")
    coverage = compute_coverage(load_dataset(*sources), "test", (72, 64))
    assert (coverage.max(), coverage.sum()) == (1, 64 * 64 + 8 * 32)


def write_zoom_level(name, image, pixel_size, split):
    write_raster(f"{name}.tif", image, **make_georeference(size=pixel_size))
    write_raster(f"{name}.png", np.ones(image.shape[:2], np.uint8))
    return {"name": name, "images": f"{name}.tif", "masks": f"{name}.png", "labels": FULL_LABELS, "split": split}


@pytest.mark.parametrize(("coarse_size", "expected_coarse_count"), [(40, 40 * 40 - 32 * 32), (32, 0)])
def test_leakage_filter_scores_ground_at_finest_zoom_level_only(coarse_size, expected_coarse_count):
    coarse = write_zoom_level("coarse", make_noise_image(0, coarse_size), 2, "test")
    data = load_dataset(coarse, write_zoom_level("fine", make_noise_image(1, 64), 1, "test"))
    counts = [scene.labelled_count_by_row.sum() for scene in data.get_decoded_scenes("test").values()]
    assert counts == [expected_coarse_count, 64 * 64]


def test_leakage_filter_removes_test_pixels_that_training_has_at_coarser_zoom_level():
    image = make_terrain(0, 96)
    coarse = write_zoom_level("coarse", np.array(Image.fromarray(image[:64, :64]).resize((16, 16))), 4, "train")
    data = load_dataset(coarse, write_zoom_level("fine", image, 1, "test"))
    assert data.get_decoded_scenes("test").popitem()[1].labelled_count_by_row.sum() == 96 * 96 - 64 * 64
