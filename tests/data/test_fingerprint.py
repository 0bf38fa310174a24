from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from rslossbench import Dataset, Reading, Recipe, Scene, Source
from rslossbench.data.fingerprint import hash_dataset
from rslossbench.data.loading import LoadedDataset
from rslossbench.data.resolve import open_dataset
from rslossbench.data.splits.images import assign_splits

from helpers import CLASSES, FULL_LABELS, write_dataset_file, write_separable_source

IMAGE = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
MASK = np.eye(4, dtype=np.uint8)


@dataclass(frozen=True)
class ExtendedReading(Reading):
    offset: float | None = None


def compute_hash(scene_fields=None, source_fields=None, dataset_fields=None):
    scene = replace(Scene("scene", {"rgb": IMAGE}, MASK), **scene_fields or {})
    source = replace(Source("source", "train", [scene], FULL_LABELS), **source_fields or {})
    return hash_dataset(replace(Dataset(CLASSES, [source]), **dataset_fields or {}), ["rgb"])


@pytest.mark.parametrize(
    "changes",
    [
        {"scene_fields": {"images": {"rgb": IMAGE + 1}}},
        {"scene_fields": {"mask": 1 - MASK}},
        {"scene_fields": {"name": "other"}},
        {"scene_fields": {"pixel_size_m": 0.5}},
        {"scene_fields": {"zone": b"\x01"}},
        {"scene_fields": {"readings": {"rgb": Reading(bands=(3, 2, 1))}}},
        {"scene_fields": {"readings": {"rgb": Reading(nodata=0)}}},
        {"scene_fields": {"readings": {"rgb": Reading(alpha=False)}}},
        {"scene_fields": {"readings": {"rgb": Reading(scale=1)}}},
        {"source_fields": {"split": "val"}},
        {"source_fields": {"weight": 2}},
        {"source_fields": {"labels": {0: "background", 1: "road", 2: "building"}}},
        {"source_fields": {"renamed": {"road": "background"}}},
        {"dataset_fields": {"classes": CLASSES[::-1]}},
        {"dataset_fields": {"resolution_m": 1}},
        {"dataset_fields": {"synthetic": True}},
    ],
)
def test_hash_dataset_depends_on_fields_that_affect_results(changes):
    assert compute_hash(**changes) != compute_hash()


@pytest.mark.parametrize(
    "changes",
    [
        {"scene_fields": {"readings": {"rgb": ExtendedReading()}}},
        {"scene_fields": {"images": {"rgb": IMAGE, "unused": MASK}}},
        {"source_fields": {"name": "other"}},
        {"source_fields": {"weight": 1}},
        {"source_fields": {"labels": {"2": ["road"], "1": "building", "0": "background"}}},
        {"dataset_fields": {"recipe": Recipe(steps=1)}},
    ],
)
def test_hash_dataset_ignores_fields_that_do_not_affect_results(changes):
    assert compute_hash(**changes) == compute_hash()


def test_hash_dataset_ignores_paths_and_source_names(tmp_path):
    def hash_directory(name):
        patterns = {"images": f"{tmp_path}/{name}/img/*.tif", "masks": f"{tmp_path}/{name}/gt/*.png"}
        path = Path(write_dataset_file({"name": name, "labels": FULL_LABELS, **patterns})).rename(f"{name}.toml")
        dataset = assign_splits(open_dataset(str(path), {}, None))
        return hash_dataset(dataset, dataset.modalities)

    write_separable_source("original", range(5))
    expected = hash_directory("original")
    Path("original").rename("moved")
    assert hash_directory("moved") == expected


def test_hash_dataset_depends_on_unused_modality_only_through_leakage():
    def get_hash_and_test_pixel_count(test_hsi):
        scenes = {
            "train": Scene("a", {"hsi": IMAGE, "rgb": IMAGE}, MASK),
            "test": Scene("b", {"hsi": test_hsi, "rgb": IMAGE + 1}, np.ones_like(MASK)),
        }
        labels = {0: "ignore", 1: "road"}
        dataset = Dataset(CLASSES, [Source(split, split, [scene], labels) for split, scene in scenes.items()])
        [test] = LoadedDataset(dataset, ["rgb"]).get_labelled_sources("test")
        return hash_dataset(dataset, ["rgb"]), test.labelled_pixel_count

    hashes, pixel_counts = zip(*(get_hash_and_test_pixel_count(IMAGE + offset) for offset in range(3)), strict=True)
    assert pixel_counts == (12, 16, 16)
    assert hashes[0] != hashes[1] == hashes[2]
