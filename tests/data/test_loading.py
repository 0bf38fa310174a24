import numpy as np
import pytest

from rslossbench import Dataset, Scene, Source, UserError
from rslossbench.data.loading import LoadedDataset

from helpers import CLASSES, FULL_LABELS, make_separable_scene, make_training_data
from toy_plugin import fields


def test_decoded_scenes_have_stored_dtype_and_are_read_only():
    [scene] = LoadedDataset(fields(), ["hsi", "lidar"]).get_labelled_sources("train")[0].scenes
    assert [raster.dtype for raster in scene.imagery.rasters.values()] == [np.uint16, np.float32]
    assert not any(array.flags.writeable for array in (scene.codes, *scene.imagery.rasters.values()))


def test_test_split_excludes_training_pixels_and_nodata():
    data = LoadedDataset(fields(), ["hsi", "lidar"])
    [train], [test] = data.get_labelled_sources("train"), data.get_labelled_sources("test")
    assert (train.labelled_pixel_count, test.labelled_pixel_count) == (60, 50 * 70 - 60 - 16)
    assert not test.scenes[0].codes[train.scenes[0].codes > 0].any()


def test_test_split_rejects_copy_of_training_scene():
    scene, copy = (make_separable_scene(name, np.random.default_rng(0)) for name in "ab")
    dataset = Dataset(CLASSES, [Source("a", "train", [scene], FULL_LABELS), Source("b", "test", [copy], FULL_LABELS)])
    with pytest.raises(UserError, match="'b' has no labelled pixel outside the pixels of another split"):
        LoadedDataset(dataset, ["rgb"]).get_labelled_sources("test")


def test_loading_rejects_mask_shape_mismatch():
    with pytest.raises(UserError, match="4 rows by 5 columns, but its image is 5 rows by 4 columns"):
        make_training_data(np.zeros((5, 4, 3)), np.zeros((4, 5), int))


def test_loading_rejects_band_count_mismatch():
    scenes = [Scene(str(count), {"rgb": np.zeros((4, 4, count))}, np.zeros((4, 4), int)) for count in (3, 4)]
    data = LoadedDataset(Dataset(CLASSES, [Source("a", "train", scenes, FULL_LABELS)]), ["rgb"])
    with pytest.raises(UserError, match=r"has 4 bands, but .* has 3"):
        data.get_labelled_sources("train")
