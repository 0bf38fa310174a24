from dataclasses import replace

import numpy as np
import pytest

from rslossbench import Unsuitable
from rslossbench.data.label_masking import hide_labels
from rslossbench.data.loading import LoadedDataset

from toy_plugin import fields, tiny


@pytest.mark.parametrize(("mode", "scene_count"), [("shared", 4), ("disjoint", 2)])
@pytest.mark.parametrize("split", ["train", "val"])
def test_hide_labels_maps_other_classes_to_background(mode, scene_count, split):
    dataset = hide_labels(tiny(None), mode)
    sources = LoadedDataset(dataset, ["rgb"]).get_labelled_sources(split)
    for class_index, source, source_spec in zip((1, 2), sources, dataset.get_sources(split), strict=True):
        assert source.label_table.annotated.tolist() == [True, class_index == 1, class_index == 2]
        assert len(source.scenes) == scene_count
        for scene, scene_spec in zip(source.scenes, source_spec.scenes, strict=True):
            assert np.array_equal(scene.codes, 1 + (scene_spec.mask == class_index))
    building_images, road_images = ({scene.imagery[:, :].tobytes() for scene in source.scenes} for source in sources)
    assert building_images == road_images if mode == "shared" else building_images.isdisjoint(road_images)


@pytest.mark.parametrize("mode", ["shared", "disjoint"])
def test_hide_labels_preserves_test_sources(mode):
    dataset = tiny(None)
    assert hide_labels(dataset, mode).get_sources("test") == dataset.get_sources("test")


def test_hide_labels_rejects_partial_labels():
    with pytest.raises(Unsuitable, match="already partial"):
        hide_labels(hide_labels(tiny(None), "shared"), "shared")


def test_hide_labels_rejects_dataset_without_background():
    with pytest.raises(Unsuitable, match="'background' class"):
        hide_labels(fields(), "shared")


def test_hide_labels_rejects_class_without_training_image():
    dataset = tiny(None)
    [train] = dataset.get_sources("train")
    with pytest.raises(Unsuitable, match="no training image for 'road'"):
        hide_labels(replace(dataset, sources=[replace(train, scenes=train.scenes[:1])]), "disjoint")
