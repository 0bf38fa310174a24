import tracemalloc

import numpy as np
import pytest
from scipy import ndimage

from rslossbench.evaluation.boundary import BoundaryIoU
from rslossbench.labels.table import LabelTable
from rslossbench.metrics import NO_PREDICTION, Truth

from helpers import make_block_mask


def find_boundary(inside, outside, distance):
    """Return the pixels of `inside` that have a pixel of `outside` within `distance` rows and columns."""
    boundary = np.zeros_like(inside)
    for row, column in np.argwhere(inside):
        top, left = max(0, row - distance), max(0, column - distance)
        boundary[row, column] = outside[top : row + distance + 1, left : column + distance + 1].any()
    return boundary


def compute_expected_score(truth, index, predicted, distance):
    positive, negative = truth.positive(index), truth.negative(index)
    true_boundary = find_boundary(positive, negative, distance)
    decided = positive | negative
    predicted_boundary = find_boundary(predicted & decided, ~predicted & decided, distance)
    if not true_boundary.any():
        return None
    return (true_boundary & predicted_boundary).sum() / (true_boundary | predicted_boundary).sum()


def make_exact_truth(class_map, num_classes=2):
    return Truth(np.eye(num_classes + 1, num_classes, k=-1, dtype=bool), class_map + 1)


@pytest.mark.parametrize("seed", range(24))
def test_boundary_iou_in_random_chunks_with_label_sets_matches_definition(seed):
    rng = np.random.default_rng(seed)
    num_classes, distance = int(rng.choice([3, 8, 11])), int(rng.choice([1, 2, 3, 5, 6, 60]))
    shape = rng.integers(1, 50, size=2)
    label_sets = [[0], *([index] for index in range(1, num_classes - 1)), [1, 2]]
    members = LabelTable.from_label_sets(label_sets, num_classes, background=0).members
    truth = Truth(members, make_block_mask(rng, shape, len(members), size=7))
    prediction = np.roll(truth.codes - np.uint8(1), rng.integers(3, size=2), axis=(0, 1))  # code 0 becomes 255
    prediction[rng.random(shape) < 0.01] = NO_PREDICTION
    class_masks = prediction == np.arange(num_classes)[:, None, None]
    has_overlapping_masks = seed % 3 == 0
    if has_overlapping_masks:
        class_masks |= np.roll(class_masks, 2, axis=2)
    metric = BoundaryIoU(list(map(str, range(num_classes))), distance)

    counter, top = metric.start_image(), 0
    while top < shape[0]:
        rows = slice(top, top := top + int(rng.integers(1, 9)))
        masks = class_masks[:, rows] if has_overlapping_masks else None
        counter.add_rows(members, truth.codes[rows], prediction[rows], masks)
    counter.finish()

    expected = [compute_expected_score(truth, index, mask, distance) for index, mask in enumerate(class_masks)]
    assert list(metric.compute_class_values().values()) == expected


def test_boundary_iou_of_interior_objects_matches_erosion_formula_of_cheng_et_al():
    rng = np.random.default_rng(0)
    masks = [np.pad(make_block_mask(rng, (40, 40), count=2, size=size), 1) for size in (10, 9)]
    true_band, predicted_band = ((mask > 0) & ~ndimage.binary_erosion(mask, np.ones((3, 3)), 3) for mask in masks)
    metric = BoundaryIoU("ab")

    metric.add(masks[1], make_exact_truth(masks[0]))

    assert metric.compute_class_values()["b"] == (true_band & predicted_band).sum() / (true_band | predicted_band).sum()


def test_boundary_iou_sums_images_and_ignores_their_borders():
    columns = np.tile(np.arange(20, dtype=np.uint8), (5, 1))
    metric = BoundaryIoU("ab", distance=3)
    metric.background = 0

    metric.add((columns >= 11).astype(np.uint8), make_exact_truth((columns >= 10).astype(np.uint8)))
    assert metric.value() == 2 / 4
    metric.add(np.ones_like(columns), make_exact_truth(np.ones_like(columns)))
    assert metric.value() == 2 / 4
    metric.add(np.zeros_like(columns), make_exact_truth((columns >= 10).astype(np.uint8)))
    assert metric.value() == 2 / 7


def test_boundary_counter_on_tall_image_uses_less_memory_than_class_map():
    truth = make_exact_truth(make_block_mask(np.random.default_rng(0), (16, 1000), count=2))
    counter, chunk_count = BoundaryIoU("ab").start_image(), 200
    tracemalloc.start()
    for _ in range(chunk_count):
        counter.add_rows(truth.members, truth.codes, truth.codes - 1)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < chunk_count * truth.codes.size / 2
