"""Detection of the target format of a loss that is not a `LabelSetLoss`."""

import pytest
import torch
from torch.nn import functional as F

from rslossbench.losses.adapter import FunctionLoss, adapt_loss

LOGITS = torch.zeros(1, 3, 2, 2)
LABELS = torch.tensor([[[0, 1], [2, -100]]])


@pytest.mark.parametrize(
    ("function", "error_type", "message"),
    [
        (lambda logits, target: logits.sum(dim=7), IndexError, "Dimension out of range"),
        (lambda logits, target: target.lables, AttributeError, "'LabelSets' object has no attribute 'lables'"),
    ],
)
def test_adapter_reraises_error_common_to_all_formats(function, error_type, message):
    with pytest.raises(error_type, match=message) as exc_info:
        adapt_loss(FunctionLoss(function, {}))(LOGITS, LABELS)
    assert str(exc_info.value).count(message) == 1
    assert exc_info.traceback[-1].name == "<lambda>"


def test_adapter_lists_error_of_each_format_if_errors_differ():
    loss = adapt_loss(FunctionLoss(lambda logits, target: F.cross_entropy(logits[:, :, 0], target), {}))
    with pytest.raises(TypeError, match=r"With label sets: .*With class indices: .*With one-hot targets: "):
        loss(LOGITS, LABELS)
