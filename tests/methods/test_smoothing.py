import tracemalloc
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

from rslossbench.data.normalization import ValueRange
from rslossbench.data.scenes import Imagery
from rslossbench.methods import smoothing
from rslossbench.methods.base import EstimatorMethod, HostChunk, predict_scenes
from rslossbench.methods.smoothing import SmoothedPredictor
from rslossbench.methods.smoothing_filters import apply_gaussian_filter, apply_guided_filter

from helpers import CLASSES

VALUE_RANGES = {"rgb": [ValueRange(["float32"], 1, [0.5] * 3, [0.25] * 3)]}


@dataclass
class BandPredictor:
    """Its scores are the bands, which are not normalized. It skips each row that is not requested."""

    chunk_height: int = 7
    has_masks: bool = False
    receptive_radius: Any = 2

    def predict_chunks(self, scenes, tta=False):
        for imagery, needs_prediction in scenes:
            for top in range(0, imagery.shape[0], self.chunk_height):
                rows = slice(top, min(top + self.chunk_height, imagery.shape[0]))
                scores = imagery[rows].transpose(2, 0, 1) * needs_prediction(rows, slice(None))
                classes = np.where(np.isnan(scores[0]), 255, scores.argmax(axis=0)).astype(np.uint8)
                yield HostChunk(rows, classes, scores, scores > 0.5 if self.has_masks else None)


def make_imagery(shape, seed=0):
    rng = np.random.default_rng(seed)
    return Imagery({"rgb": rng.random((*shape, 3), np.float32)}, [rng.random(shape) > 0.1])


def make_predictor(option, method=None):
    return SmoothedPredictor(method or BandPredictor(), option, CLASSES, 0, VALUE_RANGES)


def predict_scene(predictor, imagery, region_filter=lambda *_: True, field="scores"):
    chunks = predictor.predict_chunks([(imagery, region_filter)])
    return np.concatenate([getattr(chunk, field) for chunk in chunks], axis=-2)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(smoothing, "_MIN_BLOCK_HEIGHT", 8)
    monkeypatch.setattr(smoothing, "_BLOCK_WIDTH", 16)


@pytest.mark.parametrize("seed", range(12))
def test_smoothed_chunks_match_filter_of_entire_scene(small_blocks, seed):
    rng = np.random.default_rng(seed)
    radius, chunk_height, *shape = rng.integers(1, (20 if seed < 3 else 6, 40, 70, 50)).tolist()
    scenes = [(make_imagery(shape, index), lambda *_: True) for index in range(2)]
    predictor = make_predictor(f"{'guided' if seed % 2 else 'gaussian'}:{radius}", BandPredictor(chunk_height))
    for (imagery, _), chunks in zip(scenes, predict_scenes(predictor, scenes), strict=True):
        bands, [valid_mask], chunks = imagery[:].transpose(2, 0, 1), imagery.masks, list(chunks)
        arguments = bands / bands.sum(axis=0), valid_mask, radius
        expected = apply_guided_filter(*arguments, 4 * bands - 2) if seed % 2 else apply_gaussian_filter(*arguments)
        np.testing.assert_allclose(np.concatenate([chunk.scores for chunk in chunks], axis=1), expected, atol=1e-5)
        classes = np.vstack([chunk.classes for chunk in chunks])
        assert np.array_equal(classes, np.where(valid_mask, expected.argmax(axis=0), 255))
    assert predictor.receptive_radius == 2 + radius


def test_smoothing_with_region_filter_predicts_surroundings_of_region(small_blocks):
    imagery, is_needed = make_imagery((60, 40)), np.zeros((60, 40), bool)
    is_needed[30, 20] = True
    predictor = make_predictor("guided:5", BandPredictor(chunk_height=1))
    scores = predict_scene(predictor, imagery, lambda rows, columns: is_needed[rows, columns].any())
    np.testing.assert_allclose(scores[:, 30, 20], predict_scene(predictor, imagery)[:, 30, 20], atol=1e-6)
    assert scores[:, 30, 20].all()
    assert not scores[:, :20].any()


def test_smoothing_of_per_class_networks_keeps_overlapping_masks():
    values = np.full((9, 9, 3), (0.1, 0.9, 0.8), np.float32)
    values[4, 4] = (0.9, 0.1, 0.1)
    predictor = make_predictor("gaussian:2", BandPredictor(has_masks=True))
    masks = predict_scene(predictor, Imagery({"rgb": values}), field="masks")
    assert masks.sum(axis=(1, 2)).tolist() == [0, 81, 81]


def test_smoothing_of_per_class_networks_without_background_keeps_pixel_whose_scores_are_clipped():
    class MaskPredictor:
        def predict_chunks(self, scenes, tta):
            scores = np.tile(np.float32([1e-6, 1e-6, 1e-6, 1]), (3, 1, 1))
            yield HostChunk(slice(0, 1), np.zeros((1, 4), np.uint8), scores, scores > 0.5)

    ramp = np.tile(np.float32([0, 1, 2, 3])[:, None], (1, 1, 3))  # the linear fit is negative at its start
    predictor = SmoothedPredictor(MaskPredictor(), "guided:8", CLASSES, None, VALUE_RANGES)
    assert predict_scene(predictor, Imagery({"rgb": ramp}), field="classes").tolist() == [[0, 0, 0, 0]]


def test_smoothing_of_estimator_without_probabilities_averages_one_hot_map():
    class Classifier:
        def predict(self, imagery):
            return np.array([[1, 2, 1]])

    predictor = make_predictor("gaussian:1", EstimatorMethod(Classifier(), 3))
    scores = predict_scene(predictor, Imagery({"rgb": np.zeros((1, 3, 3))}))
    np.testing.assert_allclose(scores[:, 0], [[0, 0, 0], [1 / 2, 2 / 3, 1 / 2], [1 / 2, 1 / 3, 1 / 2]], atol=1e-6)


class ProbabilityEstimator:
    def __init__(self, probabilities):
        self.predict_probabilities = lambda imagery: np.array(probabilities)


def test_smoothing_of_estimator_with_probabilities_weights_pixels_by_confidence():
    method = EstimatorMethod(ProbabilityEstimator([[(0.6, 0.4), (0, 1), (0.6, 0.4), (np.nan, np.nan)]]), 3)
    imagery = Imagery({"rgb": np.zeros((1, 4, 3))}, [np.array([[True, True, True, False]])])
    assert predict_scene(method, imagery, field="classes").tolist() == [[0, 1, 0, 255]]
    assert predict_scene(make_predictor("gaussian:1", method), imagery, field="classes").tolist() == [[1, 1, 1, 255]]


@pytest.mark.parametrize(
    ("probabilities", "message"),
    [([[0.5]], "shape"), ([[[0.25] * 4]], "shape"), ([[(-1, 2)]], "0 or more"), ([[(np.nan, 1)]], "finite")],
)
def test_estimator_with_invalid_probabilities_raises_error(probabilities, message):
    with pytest.raises(ValueError, match=message):
        predict_scene(EstimatorMethod(ProbabilityEstimator(probabilities), 3), Imagery({"rgb": np.zeros((1, 1, 3))}))


def test_smoothing_memory_does_not_grow_with_scene_height():
    peak_bytes = []
    for height in (400, 400, 4000):  # the first prediction imports scipy
        imagery = make_imagery((height, 32))
        tracemalloc.start()
        for _ in make_predictor("guided:4", BandPredictor(50)).predict_chunks([(imagery, lambda *_: True)]):
            pass
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[2] < 1.3 * peak_bytes[1]


def test_list_warnings_names_only_class_that_smoothing_removes():
    classes = np.zeros((60, 60), int)
    classes[:, :20], classes[:, 40] = 1, 2
    imagery = Imagery({"rgb": np.eye(3, dtype=np.float32)[classes]})
    gaussian, guided = make_predictor("gaussian:4"), make_predictor("guided:4")
    for predictor in (gaussian, guided):
        predict_scene(predictor, imagery)
    [warning] = gaussian.list_warnings("svm")
    assert "over half of the area that svm predicts as 'road'." in warning
    assert guided.list_warnings("svm") == []
