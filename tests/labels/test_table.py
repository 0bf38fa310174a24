import numpy as np

from rslossbench.labels.table import (
    IGNORE_INDEX,
    compute_exact_classes,
    compute_negative_mask,
    compute_positive_mask,
    intersect_label_sets,
)


def make_members(*label_sets):
    return np.array([[index in label_set for index in range(3)] for label_set in label_sets])


def test_masks_of_empty_exact_and_coarse_labels_follow_definitions():
    members = make_members([], [1], [0, 2])
    assert np.array_equal(compute_positive_mask(members), make_members([], [1], []))
    assert np.array_equal(compute_negative_mask(members), make_members([], [0, 2], [1]))
    assert compute_exact_classes(members).tolist() == [IGNORE_INDEX, 1, IGNORE_INDEX]


def test_intersect_label_sets_keeps_single_labels_and_empties_conflicts():
    building_labels, road_labels = make_members([], [1], [0, 2]), make_members([], [2], [0, 1])
    building_codes = np.array([[0, 0, 1], [2, 2, 1]], np.uint8)
    road_codes = np.array([[0, 2, 0], [1, 2, 1]], np.uint8)

    members, codes = intersect_label_sets(building_labels, building_codes, road_labels, road_codes)

    assert codes.shape == (2, 3)
    assert np.array_equal(members[codes.ravel()], make_members([], [0, 1], [1], [2], [0], []))
