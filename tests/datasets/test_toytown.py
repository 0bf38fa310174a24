import numpy as np
import pytest

from rslossbench.datasets import toytown


@pytest.fixture(autouse=True)
def _reduce_scene_counts(monkeypatch):
    monkeypatch.setattr(toytown, "_SCENE_COUNTS", {"train": 2, "val": 2, "test": 1})


def test_toytown_imagery_is_determined_by_seed():
    images = [toytown.toytown(seed).sources[0].scenes[0].images["rgb"] for seed in (0, 0, 1)]
    assert np.array_equal(images[0], images[1])
    assert not np.array_equal(images[0], images[2])


def test_toytown_training_sources_annotate_one_class_and_test_source_both():
    dataset = toytown.toytown()
    sources = [*dataset.get_sources("train"), *dataset.get_sources("test")]
    annotated = [dataset.get_label_table(source).annotated.tolist() for source in sources]
    assert annotated == [[True, True, False], [True, False, True], [True, True, True]]
