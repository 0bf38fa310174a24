import numpy as np
import pytest
from scipy import ndimage

from rslossbench import Dataset, Scene, Source
from rslossbench.data.loading import LoadedDataset
from rslossbench.data.spec import SPLITS
from rslossbench.data.splits.splitter import DatasetSplitter
from rslossbench.split_spec import normalize_split

from helpers import make_block_mask
from split_helpers import SCENE_CLASSES, SCENE_LABELS


def split_masks(masks, split, holdout=None, seed=0):
    """Return the decoded train, val and test masks, with classes from 1, and the names of the excluded classes."""
    shape = next(iter(masks.values())).shape
    images = {"hsi": np.zeros((*shape, 2), np.uint8)}
    sources = [Source(str(name), name, [Scene("scene", images, mask)], SCENE_LABELS) for name, mask in masks.items()]
    dataset = DatasetSplitter(Dataset(SCENE_CLASSES, sources)).split_dataset(normalize_split(split), holdout, seed)
    data = LoadedDataset(dataset, ["hsi"])
    decoded_masks = {name: np.zeros(shape, int) for name in SPLITS}
    for name, mask in decoded_masks.items():
        for source in data.get_labelled_sources(name):
            mask += (source.label_table.plain[source.scenes[0].codes[:]] + 1).clip(0)
    return *decoded_masks.values(), dataset.left_out


def make_mask(seed):
    rng = np.random.default_rng(seed)
    return make_block_mask(rng, rng.integers(40, 70, size=2), count=6, size=5)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("holdout", ["none", "regions", "half"])
@pytest.mark.parametrize("split", ["random:20", "blocks:8:0.4:2", "regions"])
def test_resample_split_is_disjoint_and_preserves_labels(split, holdout, seed):
    mask = make_mask(seed)
    train, val, test, _ = split_masks({None: mask}, split, holdout, seed)
    assert ((train > 0).astype(int) + (val > 0) + (test > 0)).max() == 1
    assert all(np.array_equal(subset[subset > 0], mask[subset > 0]) for subset in (train, val, test))
    assert set(np.unique(train)) == set(np.unique(test)) >= set(np.unique(val))
    assert val.any() == (holdout != "none")
    train_without_holdout, _, test_without_holdout, _ = split_masks({None: mask}, split, seed=seed)
    assert np.array_equal(train + val, train_without_holdout)
    assert np.array_equal(test, test_without_holdout)
    assert not np.array_equal(train_without_holdout, split_masks({None: mask}, split, seed=seed + 1)[0])


def test_random_split_samples_n_per_class_from_all_sources_up_to_half():
    mask = make_mask(0) % 5
    mask[0, :9] = 5
    standard_train = mask * (np.arange(mask.shape[1]) < 10)
    train, _, test, _ = split_masks({"train": standard_train, "test": mask}, "random:30")
    assert np.bincount(train.ravel()).tolist()[1:] == [30, 30, 30, 30, 5]
    assert np.array_equal(train + test, mask)
    assert np.array_equal(train, split_masks({None: mask}, "random:30")[0])


@pytest.mark.parametrize("seed", range(4))
def test_block_split_trains_on_entire_blocks_and_tests_beyond_buffer(seed):
    mask = (np.indices((64, 96)).sum(axis=0) % 5 + 1).astype(np.uint8)
    train, _, test, _ = split_masks({None: mask}, "blocks", seed=seed)
    assert sorted((train > 0).reshape(4, 16, 6, 16).mean(axis=(1, 3)).ravel()) == [0] * 18 + [1] * 6
    assert np.array_equal(test > 0, ndimage.distance_transform_cdt(train == 0) > 4)


def test_region_split_assigns_entire_regions_and_excludes_single_region_class():
    mask = make_mask(1) % 5
    mask[:3, :3] = 5
    train, _, test, excluded_classes = split_masks({None: mask}, "regions")
    assert excluded_classes == ["e"]
    assert np.array_equal(train + test, mask % 5)
    for label in range(1, 5):
        region_ids, region_count = ndimage.label(mask == label, np.ones((3, 3)))
        train_fractions = ndimage.mean(train > 0, region_ids, range(1, region_count + 1))
        assert set(train_fractions) == {0, 1}
        assert train_fractions.sum() == round(region_count / 2)


def test_holdout_preserves_standard_test_pixels():
    mask = make_mask(2)
    standard_train = mask * (make_block_mask(np.random.default_rng(9), mask.shape, size=10) == 0)
    train, val, test, _ = split_masks({"train": standard_train, "test": mask}, "standard", "half")
    assert np.array_equal(test, mask - standard_train)
    assert np.array_equal(np.bincount(val.ravel())[1:], np.bincount(standard_train.ravel())[1:] // 2)
    assert np.array_equal(train + val, standard_train)


@pytest.mark.parametrize(
    ("split", "expected_counts"),
    [("random:5%", [1, 1, 2, 5, 50]), ("random:35%", [1, 10, 11, 32, 350]), ("random:99%", [1, 28, 29, 89, 990])],
)
def test_percentage_split_rounds_half_up_and_leaves_pixel_on_each_side(split, expected_counts):
    mask = np.repeat(np.arange(6, dtype=np.uint8), [49, 2, 29, 30, 90, 1000]).reshape(30, 40)
    train, _, test, _ = split_masks({None: mask}, split)
    assert np.bincount(train.ravel()).tolist()[1:] == expected_counts
    assert np.array_equal(train + test, mask)
