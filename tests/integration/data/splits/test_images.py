import itertools

import numpy as np
import pytest
from rasterio import Affine
from scipy import ndimage

from rslossbench.data.io.grid import reproject
from rslossbench.data.spec import SPLITS

from helpers import (
    EAST,
    FAST_RUN_OPTIONS,
    FULL_LABELS,
    NORTH,
    UTM,
    load_dataset,
    make_georeference,
    write_dataset_file,
    write_raster,
    write_separable_source,
)
from split_helpers import BUILDING_LABELS, ROAD_LABELS, compute_coverage, get_scene_names, make_noise_image, write_tiles


def test_run_scores_pixel_labelled_by_two_test_sources_once(run_json):
    train = write_separable_source("a", [0], "train", lambda image: image[..., :1])
    test = write_separable_source("b", [1], "test", lambda image: image[..., :1])
    [expected] = run_json(FAST_RUN_OPTIONS, "--dataset", write_dataset_file(train, test))
    partial_sources = {**test, "labels": BUILDING_LABELS}, {**test, "name": "c", "labels": ROAD_LABELS}
    [actual] = run_json(FAST_RUN_OPTIONS, "--dataset", write_dataset_file(train, *partial_sources))
    assert 0 < expected["metrics"]["miou"] < 1
    assert actual["metrics"] | {"sources": None} == expected["metrics"] | {"sources": None}


def test_run_warns_about_classes_missing_from_split(cli):
    source = write_separable_source("a", [0])
    dataset_file = write_dataset_file(
        {**source, "labels": BUILDING_LABELS, "split": "train"}, {**source, "name": "b", "labels": ROAD_LABELS}
    )
    message = cli(f"run {FAST_RUN_OPTIONS} --dataset {dataset_file}").stderr
    assert "The test split has no pixel of 'building' or 'road'" in message


@pytest.mark.parametrize("case", ["same files", "other files", "no georeference"])
def test_assign_splits_is_consistent_across_sources_with_same_images(case):
    first_source = second_source = write_separable_source("a", range(10))
    if case != "same files":
        profile = {"crs": None, "transform": None} if case == "no georeference" else {}
        second_source = write_separable_source("b", range(3, 10), convert=lambda image: image // 2, **profile)
    data = load_dataset(
        {**first_source, "labels": BUILDING_LABELS}, {**second_source, "name": "b", "labels": ROAD_LABELS}
    )
    assert sum(len(get_scene_names(data, split)) for split in SPLITS) == 10
    assert all(len(data.get_labelled_sources(split)) == 2 for split in SPLITS)


@pytest.mark.parametrize("layout", ["one scene", "overlapping tiles", "two CRSs"])
def test_assign_splits_separates_blocks_by_buffer(layout):
    if layout == "overlapping tiles":
        sources = [write_tiles("a", make_noise_image(0), itertools.product(range(0, 121, 40), repeat=2), 80)]
    else:
        sources = [write_tiles("a", make_noise_image(0), [(0, 0)], 200)]
    if layout == "two CRSs":
        (west, north), (east, south) = reproject([(EAST + 20, NORTH - 20), (EAST + 180, NORTH - 180)], UTM, "EPSG:4326")
        transform = Affine((east - west) / 200, 0, west, 0, (south - north) / 200, north)
        write_raster("b.tif", make_noise_image(1), crs="EPSG:4326", transform=transform)
        sources.append({"images": "b.tif", "masks": "a/0_0.png", "labels": FULL_LABELS})
    data = load_dataset(*sources)
    train, val, test = (compute_coverage(data, split, (200, 200)) for split in SPLITS)
    for coverage, other_coverage in itertools.combinations((train, val, test), 2):
        assert ndimage.distance_transform_edt(coverage == 0)[other_coverage > 0].min() >= 5
    assert (train > 0).mean() > 0.45
    assert min((val > 0).mean(), (test > 0).mean()) > 0.12
    if layout != "two CRSs":
        assert test.max() == 1


def test_assign_splits_separates_overlapping_tiles_without_crs():
    image = make_noise_image(0)
    for left in range(0, 151, 15):
        write_raster(f"a/{left}.tif", image[:50, left : left + 50], transform=make_georeference(left)["transform"])
        write_raster(f"a/{left}.png", np.ones((50, 50), np.uint8))
    data = load_dataset({"images": "a/*.tif", "masks": "a/*.png", "labels": FULL_LABELS})
    masks = [compute_coverage(data, split, (50, 200)) > 0 for split in SPLITS]
    assert sum(masks).max() == 1
    assert all(mask.any() for mask in masks)
