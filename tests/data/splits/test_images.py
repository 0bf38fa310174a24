import itertools
from dataclasses import replace

import numpy as np
import pytest
import shapely

from rslossbench.data.spec import SPLITS, Dataset, Scene, Source
from rslossbench.data.splits.images import assign_splits

from helpers import CLASSES, FULL_LABELS, load_dataset, write_separable_source
from split_helpers import BUILDING_LABELS, ROAD_LABELS, compute_coverage, get_scene_names, make_noise_image, write_tiles


@pytest.mark.parametrize(("image_count", "expected_sizes"), [(4, [2, 1, 1]), (10, [6, 2, 2])])
def test_assign_splits_puts_each_image_in_one_split(image_count, expected_sizes):
    data = load_dataset(write_separable_source("a", range(image_count)))
    names = [get_scene_names(data, split) for split in SPLITS]
    assert list(map(len, names)) == expected_sizes
    assert len(set.union(*names)) == image_count


def test_assign_splits_is_determined_by_split_seed():
    source = write_separable_source("a", range(10))
    names = [get_scene_names(load_dataset(source, split_seed=seed), "test") for seed in (0, 0, 1)]
    assert names[0] == names[1] != names[2]


def test_assign_splits_does_not_divide_adjacent_tiles():
    data = load_dataset(write_tiles("a", make_noise_image(0), itertools.product((0, 50, 100), repeat=2), 50))
    assert (sum(compute_coverage(data, split, (150, 150)) for split in SPLITS) == 1).all()


def test_assign_splits_masks_held_out_blocks_in_training_imagery():
    data = load_dataset(write_tiles("a", make_noise_image(0), [(0, 0)], 200))
    [train], [test] = (data.get_labelled_sources(split)[0].scenes for split in ("train", "test"))
    assert np.isnan(train.imagery[:, :][test.codes > 0]).all()
    assert np.isfinite(train.imagery[:, :][train.codes > 0]).all()


@pytest.mark.parametrize(("test_labels", "expected_names"), [(FULL_LABELS, ["c"]), (BUILDING_LABELS, ["c", "b:test"])])
def test_assign_splits_holds_out_only_classes_that_test_sources_lack(test_labels, expected_names):
    data = load_dataset(
        {**write_separable_source("a", range(5)), "labels": BUILDING_LABELS},
        {**write_separable_source("b", range(5, 10)), "labels": ROAD_LABELS},
        {**write_separable_source("c", [10], "test"), "labels": test_labels},
    )
    assert [source.name for source in data.get_labelled_sources("test")] == expected_names


def test_assign_splits_of_five_images_differs_for_each_seed():
    dataset = Dataset(CLASSES, [make_source(5, 8)])
    splits = [assign_splits(replace(dataset, split_seed=seed)) for seed in range(20)]
    names = [
        tuple(scene.name for split in ("test", "val") for scene in data.get_sources(split)[0].scenes) for data in splits
    ]
    assert len(set(names)) == 20
    assert len({test_name for test_name, _ in names[:5]}) == 5


def test_assign_splits_of_one_scene_gives_each_seed_other_test_blocks_of_similar_area():
    dataset = Dataset(CLASSES, [make_source(1, 300)])
    zones = [
        assign_splits(replace(dataset, split_seed=seed)).get_sources("test")[0].scenes[0].zone for seed in range(30)
    ]
    assert len(set(zones)) == 30
    assert all(0.13 < shapely.from_wkb(zone).area / 300**2 < 0.2 for zone in zones)


def make_source(image_count, size):
    scenes = [Scene(str(index), {"rgb": make_noise_image(index, size)}) for index in range(image_count)]
    return Source("a", None, scenes, FULL_LABELS)
