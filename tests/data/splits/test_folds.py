from collections import Counter

import numpy as np
import pytest
from scipy import ndimage

from rslossbench import Dataset, Scene, Source
from rslossbench.data.loading import LoadedDataset
from rslossbench.data.resolve import open_dataset
from rslossbench.data.spec import SPLITS
from rslossbench.data.splits.splitter import DatasetSplitter
from rslossbench.errors import Unsuitable
from rslossbench.split_spec import expand_folds

from chip_helpers import ChipWriter, make_grid_boxes, make_terrain
from helpers import CLASSES, FULL_LABELS, write_dataset_file
from split_helpers import BUILDING_LABELS, ROAD_LABELS, compute_coverage, get_scene_names, make_noise_image, write_tiles


def load_folds(dataset, fold_count):
    splitter = DatasetSplitter(dataset)
    splits = expand_folds(f"kfold:{fold_count}")
    return [LoadedDataset(splitter.split_dataset(split), dataset.modalities) for split in splits]


def make_scenes(indices, get_group=lambda index: "", size=6):
    mask = np.ones((size, size), np.uint8)
    return [Scene(f"scene{index}", {"rgb": make_noise_image(index, size)}, mask, get_group(index)) for index in indices]


def get_labelled_mask(data, split):
    return sum(scene.codes[:, :] > 0 for scene in data.get_decoded_scenes(split).values())


def assert_separated(coverages, min_distance):
    """`coverages` has the training, validation and test pixel counts."""
    train, val, test = (coverage > 0 for coverage in coverages)
    for first, second in ((train, val), (train, test), (val, test)):
        assert ndimage.distance_transform_cdt(~first)[second].min() > min_distance


@pytest.mark.parametrize(("fold_count", "shape"), [(2, (120, 130)), (3, (61, 400)), (5, (145, 145)), (10, (200, 170))])
def test_folds_of_single_scene_test_each_labelled_pixel_once_behind_buffer(fold_count, shape):
    rng = np.random.default_rng(fold_count)
    mask = rng.integers(4, size=shape, dtype=np.uint8)
    images, labels = {"rgb": rng.integers(256, size=shape, dtype=np.uint8)}, dict(enumerate(["ignore", *CLASSES]))
    masks = {"train": mask * (rng.random(shape) < 0.1), "test": mask}  # the second includes the first
    sources = [Source(split, split, [Scene("scene", images, codes)], labels) for split, codes in masks.items()]

    folds = load_folds(Dataset(CLASSES, sources), fold_count)

    np.testing.assert_array_equal(sum(get_labelled_mask(data, "test") for data in folds), mask > 0)
    for data in folds:
        coverages = [get_labelled_mask(data, split) for split in SPLITS]
        assert_separated(coverages, min_distance=4)
        assert coverages[2].sum() / np.count_nonzero(mask) == pytest.approx(1 / fold_count, rel=0.25)
        assert coverages[0].sum() > coverages[1].sum()
        [training_scene] = data.get_decoded_scenes("train").values()
        assert np.isnan(training_scene.imagery[:, :][(coverages[1] + coverages[2]) > 0]).all()


def test_folds_of_overlapping_georeferenced_tiles_test_each_square_meter_once():
    corners = [(top, left) for top in (0, 60, 120) for left in (0, 60, 120)]
    dataset = open_dataset(write_dataset_file(write_tiles("a", make_noise_image(0), corners, 80)), {}, None)
    coverages = [[compute_coverage(data, split, (200, 200)) for split in SPLITS] for data in load_folds(dataset, 3)]
    assert (sum(test for _, _, test in coverages) == 1).all()
    for fold_coverages in coverages:
        assert_separated(fold_coverages, min_distance=6)


def test_folds_of_overlapping_chips_without_georeference_test_each_pixel_once():
    writer = ChipWriter()
    source = writer.write_source("a", make_terrain(0), make_grid_boxes(160, 64, 48))
    folds = load_folds(open_dataset(write_dataset_file(source), {}, None), 3)
    coverages = [[writer.compute_coverage(data, split) for split in SPLITS] for data in folds]
    assert (sum(test for _, _, test in coverages) == 1).all()
    for fold_coverages in coverages:
        assert_separated(fold_coverages, min_distance=4)


@pytest.mark.parametrize(("fold_count", "image_count"), [(2, 4), (2, 13), (3, 3), (4, 9), (5, 5), (5, 23)])
def test_folds_of_many_images_test_each_whole_image_once(fold_count, image_count):
    sources = [
        Source("a", "train", make_scenes(range(2, image_count)), FULL_LABELS),
        Source("b", "test", make_scenes(range(2)), FULL_LABELS),
    ]
    folds = load_folds(Dataset(CLASSES, sources), fold_count)

    names = [[get_scene_names(data, split) for split in SPLITS] for data in folds]
    all_names = Counter(f"scene{index}" for index in range(image_count))
    assert Counter(name for _, _, test in names for name in test) == all_names
    assert np.ptp([len(test) for _, _, test in names]) <= 1
    for fold_names in names:
        assert all(fold_names)
        assert Counter(name for split_names in fold_names for name in split_names) == all_names
    assert {source.root.name: source.weight for source in folds[0].dataset.sources} == {
        "a": 1,
        "b": 2 / (image_count - 2),
    }


def test_folds_with_fewer_images_than_folds_divide_every_image():
    dataset = Dataset(CLASSES, [Source("a", None, make_scenes(range(4), size=30), FULL_LABELS)])
    assert [len(get_scene_names(data, "test")) for data in load_folds(dataset, 5)] == [4] * 5


@pytest.mark.parametrize(("group_count", "is_group_whole"), [(6, True), (2, False)])
def test_folds_keep_named_groups_whole_unless_too_few(group_count, is_group_whole):
    scenes = make_scenes(range(18), lambda index: f"city{index % group_count}")
    for data in load_folds(Dataset(CLASSES, [Source("a", None, scenes, FULL_LABELS)]), 3):
        train, val, test = ({scene.group for scene in data.dataset.get_sources(split)[0].scenes} for split in SPLITS)
        assert (len(train) + len(val) + len(test) == group_count) == is_group_whole
        assert len(get_scene_names(data, "test")) == 6


def test_folds_keep_scenes_with_held_out_box_together_and_exclude_box():
    scenes = make_scenes(range(8))
    scenes[:2] = (scene.copy_with(held_out_box=(0, 0, 6, 2)) for scene in scenes[:2])
    folds = load_folds(Dataset(CLASSES, [Source("a", "train", scenes, FULL_LABELS)]), 5)
    assert get_scene_names(folds[0], "test") == {"scene0", "scene1"}
    assert get_labelled_mask(folds[0], "test").sum() == 2 * 6 * 4


def test_folds_spread_each_set_of_labels_over_all_splits():
    sources = [
        Source("roofs", None, make_scenes(range(5)), BUILDING_LABELS),
        Source("streets", None, make_scenes(range(5, 40)), ROAD_LABELS),
    ]
    for data in load_folds(Dataset(CLASSES, sources), 5):
        assert [len(source.scenes) for source in data.dataset.sources] == [3, 1, 1, 21, 7, 7]


def test_folds_depend_on_split_seed_and_not_on_run_seed():
    def get_test_names(split_seed, seed):
        dataset = Dataset(CLASSES, [Source("a", None, make_scenes(range(20)), FULL_LABELS)], split_seed=split_seed)
        [source] = DatasetSplitter(dataset).split_dataset("kfold:5:1", seed=seed).get_sources("test")
        return [scene.name for scene in source.scenes]

    assert get_test_names(0, seed=0) == get_test_names(0, seed=1) != get_test_names(1, seed=0)


def test_folds_with_holdout_are_unsuitable():
    splitter = DatasetSplitter(Dataset(CLASSES, [Source("a", None, make_scenes(range(5)), FULL_LABELS)]))
    with pytest.raises(Unsuitable, match="Omit --holdout half"):
        splitter.split_dataset("kfold:5:1", "half")
