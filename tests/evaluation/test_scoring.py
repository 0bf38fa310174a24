import io

import numpy as np
import pytest
from PIL import Image

from rslossbench import Dataset, Scene, Source
from rslossbench.data.loading import LoadedDataset
from rslossbench.evaluation.boundary import BoundaryIoU
from rslossbench.evaluation.scoring import make_prediction_input, score_split
from rslossbench.methods.base import HostChunk
from rslossbench.metrics import NO_PREDICTION, Truth
from rslossbench.visualization.colors import ERROR_COLOR
from rslossbench.visualization.previews import get_preview_files

from helpers import CLASSES, FULL_LABELS, make_block_mask

BUILDING_LABELS = {0: "background", 1: "building", 9: "ignore"}
ROAD_LABELS = {0: "background", 1: "road", 9: "ignore"}


class RecordingMetric:
    def __init__(self):
        self.calls = []

    def add(self, prediction, truth):
        self.calls.append((prediction, truth))


def make_scene(prediction, mask, name="scene"):
    """Return a scene whose only band holds the classes that `predict_from_band` predicts."""
    return Scene(name, {"rgb": np.array(prediction, np.uint8)[..., None]}, np.array(mask, np.uint8))


def predict_from_band(images, rows_per_chunk):
    for scenes in images:
        imagery, _ = make_prediction_input(scenes)
        class_map, height = imagery[:, :][..., 0].astype(np.uint8), imagery.shape[0]
        row_slices = [slice(top, min(top + rows_per_chunk, height)) for top in range(0, height, rows_per_chunk)]
        yield (HostChunk(rows, class_map[rows]) for rows in row_slices)


def score_sources(*sources, rows_per_chunk=1, preview_count=0, on_image=lambda done, total: None, **options):
    training_source = Source("train", "train", [make_scene([[2, 0, 1]], [[0, 1, 2]])], FULL_LABELS)
    data = LoadedDataset(Dataset(CLASSES, [training_source, *sources]), ["rgb"])
    split = sources[0].split
    return score_split(
        data.dataset,
        split,
        data.get_decoded_scenes(split),
        lambda images: predict_from_band(images, rows_per_chunk),
        on_image,
        preview_count,
        **options,
    )


def make_overlapping_sources(split):
    prediction = [[0, 1, 2, 2, 1]]
    return (
        Source("buildings", split, [make_scene(prediction, [[0, 1, 0, 0, 9]])], BUILDING_LABELS),
        Source("roads", split, [make_scene(prediction, [[0, 0, 1, 0, 9]])], ROAD_LABELS),
    )


def test_score_split_on_test_intersects_sources_of_one_image():
    score = score_sources(*make_overlapping_sources("test"))

    assert score.metrics["confusion"] == [[1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 1, 0]]
    assert score.scenes == [
        {"source": "buildings+roads", "scene": "scene", "image": 0}
        | {"positives": [2, 1, 1], "intersection": [1, 1, 1], "union": [2, 1, 2], "hits": [1, 1, 1]}
    ]


def test_score_split_on_val_scores_sources_of_one_image_separately():
    score = score_sources(*make_overlapping_sources("val"))

    assert (score.metrics["pixels"], score.metrics["exact_share"]) == (8, 2 / 8)
    assert [(scene["source"], scene["image"], scene["union"]) for scene in score.scenes] == [
        ("buildings", 0, [0, 1, 0]),
        ("roads", 0, [0, 0, 2]),
    ]


def test_score_split_passes_metric_plugins_no_prediction_for_unlabelled_pixels():
    metric = RecordingMetric()

    score_sources(*make_overlapping_sources("test"), metric_plugins=[metric])

    [(prediction, truth)] = metric.calls
    assert prediction.tolist() == [[0, 1, 2, 2, NO_PREDICTION]]
    assert truth.positive(2).tolist() == [[False, False, True, False, False]]
    assert truth.negative(2).tolist() == [[True, True, False, True, False]]


def test_score_split_skips_unlabelled_images():
    scenes = [make_scene([[1, 1]], [[9, 9]], "unlabelled"), make_scene([[0, 1]], [[1, 1]], "labelled")]
    progress = []

    score = score_sources(Source("a", "test", scenes, BUILDING_LABELS), on_image=lambda *step: progress.append(step))

    assert [scene["scene"] for scene in score.scenes] == ["labelled"]
    assert progress == [(1, 1)]


@pytest.mark.parametrize("rows_per_chunk", [7, 100, 600])
def test_score_split_with_any_chunk_size_previews_window_around_foreground(rows_per_chunk):
    mask = np.zeros((600, 4), np.uint8)
    mask[300] = 1
    prediction = np.random.default_rng(0).integers(3, size=mask.shape)
    source = Source("a", "test", [make_scene(prediction, mask)], FULL_LABELS)

    score = score_sources(source, rows_per_chunk=rows_per_chunk, preview_count=3)

    assert score.metrics["oa"] == (prediction == mask).mean()
    panel_paths = [f"pictures/panels/test-1-{name}.png" for name in ("image", "labels", "prediction", "errors")]
    files = get_preview_files("test", score.previews)
    assert list(files) == ["pictures/test-1.png", *panel_paths]
    errors = np.asarray(Image.open(io.BytesIO(files[panel_paths[-1]])).convert("RGB"))
    assert np.array_equal((errors == ERROR_COLOR).all(axis=2), (prediction != mask)[300 - 192 : 300 + 192])


@pytest.mark.parametrize("split", ["val", "test"])
def test_score_split_with_sources_of_one_image_scores_each_and_has_no_unchecked_class(split):
    buildings, roads = score_sources(*make_overlapping_sources(split)).sources

    assert (buildings.source, buildings.split, buildings.pixels) == ("buildings", split, 4)
    assert (buildings.miou, roads.miou) == (1, 0.5)
    assert roads.predicted == {"background": 0.25, "building": 0.25, "road": 0.5}
    assert roads.labelled == {"background": None, "building": None, "road": 0.25}
    assert buildings.unchecked == roads.unchecked == []


def test_score_split_with_coarse_label_bounds_class_fractions():
    labels = {0: "background", 1: ["building", "road"], 2: "road"}

    [source] = score_sources(Source("a", "val", [make_scene([[0, 1, 1, 2]], [[0, 1, 1, 2]])], labels)).sources

    assert source.labelled == {"background": 0.25, "building": None, "road": 0.25}
    assert source.allowed == {"background": 0.25, "building": 0.5, "road": 0.75}
    assert source.unchecked == ["building"]


@pytest.mark.parametrize(("image_counts", "expected_count"), [([9], 3), ([20, 1], 3), ([1] * 5, 5), ([1] * 15, 12)])
def test_score_split_previews_every_source_up_to_limit(image_counts, expected_count):
    sources = [
        Source(
            f"s{row}",
            "val",
            [
                make_scene([[0, 1]] * (row + 1) + [[1, 1]] * index, [[0, 1]] * (row + 1 + index), str(index))
                for index in range(count)
            ],
            FULL_LABELS,
        )
        for row, count in enumerate(image_counts)
    ]

    previews = score_sources(*sources, preview_count=3).previews

    assert len(previews) == expected_count
    assert len({preview.source_name for preview in previews}) == min(len(sources), 12)


@pytest.mark.parametrize("rows_per_chunk", [1, 4, 30])
def test_score_split_computes_boundary_iou_of_whole_image_on_intersected_labels(rows_per_chunk):
    rng = np.random.default_rng(0)
    class_map = make_block_mask(rng, (30, 20), size=6)
    prediction = np.roll(class_map, 1, axis=0)
    sources = [
        Source("buildings", "test", [make_scene(prediction, class_map == 1)], BUILDING_LABELS),
        Source("roads", "test", [make_scene(prediction, class_map == 2)], ROAD_LABELS),
    ]
    metric, expected = BoundaryIoU(CLASSES, 2), BoundaryIoU(CLASSES, 2)
    expected.add(prediction, Truth(np.eye(3, dtype=bool), class_map))

    score_sources(*sources, rows_per_chunk=rows_per_chunk, boundary_iou=metric)

    assert metric.compute_class_values() == expected.compute_class_values()
    assert 0 < metric.value() < 1
