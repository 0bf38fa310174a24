import pytest
import torch

from rslossbench import LabelSets, UserError


def list_pixel_sets(target):
    return [[set(pixel.nonzero().flatten().tolist()) for pixel in sample.flatten(1).T] for sample in target.mask]


def test_from_annotated_adds_unannotated_classes_to_background():
    labels = torch.tensor([[[0, 1, -100]], [[0, 2, 2]]])
    target = LabelSets.from_annotated(labels, torch.tensor([[True, True, False], [False, False, True]]))
    assert list_pixel_sets(target) == [[{0, 2}, {1}, set()], [{0, 1}, {2}, {2}]]
    assert torch.equal(target.labels, labels)
    assert target.annotated.tolist() == [[True, True, False], [True, False, True]]
    assert target.labelled.flatten().tolist() == [True, True, False, True, True, True]


@pytest.mark.parametrize(("background", "expected"), [(None, [{0}, {2}]), (2, [{0}, {1, 2}])])
def test_from_annotated_accepts_any_background_index_or_none(background, expected):
    target = LabelSets.from_annotated(torch.tensor([[[0, 2]]]), torch.tensor([[True, False, True]]), background)
    assert list_pixel_sets(target) == [expected]


def test_from_coarse_maps_values_to_class_sets():
    target = LabelSets.from_coarse(torch.tensor([[[0, 1, 2, -100]]]), [0, 1, [0, 2]], num_classes=4)
    assert list_pixel_sets(target) == [[{0, 3}, {1}, {0, 2, 3}, set()]]
    assert target.labels.flatten().tolist() == [0, 1, -100, -100]
    assert target.annotated.tolist() == [[True, True, False, False]]


def test_cat_joins_batches_from_different_constructors():
    coarse = LabelSets.from_coarse(torch.tensor([[[0, 1]]]), [[1, 2], 0], num_classes=3)
    full = LabelSets.from_labels(torch.tensor([[[2, 0]]], dtype=torch.uint8), 3)
    assert list_pixel_sets(LabelSets.cat([coarse, full])) == [[{1, 2}, {0}], [{2}, {0}]]


@pytest.mark.parametrize(
    ("labels", "annotated", "message"),
    [
        ([[[0, 2]]], [[True, True, False]], "Sample 0 has pixels of class 2"),
        ([[[0, 255]]], [[True, True, True]], "value 255"),
        ([[[0, -1]]], [[True, True, True]], "value -1"),
        ([[[0.0, 1.0]]], [[True, True, True]], "integer class indices"),
        ([[[0, 1]]], [True, True, True], r"must be \[N, C\]"),
    ],
)
def test_from_annotated_rejects_invalid_arguments(labels, annotated, message):
    with pytest.raises(UserError, match=message):
        LabelSets.from_annotated(torch.tensor(labels), torch.tensor(annotated))
