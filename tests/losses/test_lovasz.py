"""The histograms of a large float32 batch against the sorted errors of the same batch in float64."""

import pytest
import torch
from torch.nn import functional as F

from rslossbench import LabelSets, get_loss

SHAPE = (4, 128, 128)


def make_target():
    """Return partial labels with ignored pixels, in which class 3 has no positive."""
    annotated = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 1, 0]]).bool()
    labels = torch.randint(3, SHAPE)
    labels *= annotated.gather(1, labels.flatten(1)).view(SHAPE)
    labels[:, :9] = -100
    return LabelSets.from_annotated(labels, annotated)


@pytest.mark.parametrize(("noise", "confidence"), [(0.3, 0), (2, 4), (4, 15)])
def test_lovasz_large_batch_matches_sorted_errors(noise, confidence):
    torch.manual_seed(0)
    target = make_target()
    one_hot = F.one_hot(target.labels.clamp(min=0), 4).movedim(-1, 1)
    logits = (noise * torch.randn(one_hot.shape) + confidence * one_hot).requires_grad_()
    actual, expected = (get_loss("lovasz")(logits.to(dtype), target) for dtype in (torch.float32, torch.float64))
    actual_gradient, expected_gradient = (torch.autograd.grad(loss, logits)[0] for loss in (actual, expected))
    assert actual.item() == pytest.approx(expected.item(), abs=1e-6)
    assert (actual_gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()
    assert not actual_gradient[:, :, :9].any()


def test_lovasz_large_batch_without_labels_is_zero():
    assert get_loss("lovasz")(torch.randn(4, 3, 128, 128), torch.full(SHAPE, -100)).item() == 0


def test_lovasz_large_batch_with_nan_logit_is_nan():
    logits = torch.randn(4, 3, 128, 128)
    logits[0, 0, 0, 0] = torch.nan
    assert get_loss("lovasz")(logits, torch.randint(3, SHAPE)).isnan()
