from pathlib import Path

import pytest
import torch

import rslossbench
from rslossbench.runs.request import GridRequest

SOURCE = """
from torch.nn import functional as F

def loss(logits, labels):
    return 2 * F.cross_entropy(logits, labels, reduction="sum") / (labels >= 0).sum().clamp(min=1)

def identity(images, target):
    return images, target
"""


@pytest.fixture(autouse=True)
def _write_files():
    for filename in ("mine.py", "a+b,c.py"):
        Path(filename).write_text(SOURCE)


@pytest.mark.parametrize(
    ("name", "factor"), [("mine.py:loss+ce", 3), ("mine.py:loss+0.5*mine.py:loss+ce", 4), ("a+b,c.py:loss", 2)]
)
def test_get_loss_with_file_as_first_term_adds_all_terms(name, factor):
    generator = torch.Generator().manual_seed(0)
    logits, labels = torch.randn(2, 3, 4, 4, generator=generator), torch.randint(3, (2, 4, 4), generator=generator)
    expected = factor * torch.nn.functional.cross_entropy(logits, labels)
    torch.testing.assert_close(rslossbench.get_loss(name)(logits, labels), expected)


@pytest.mark.parametrize(
    ("option", "text", "value_count"),
    [("loss", "mine.py:loss+dice,ce", 2), ("loss", "a+b,c.py:loss", 1), ("augment", "mine.py:identity+flips", 1)],
)
def test_request_with_file_as_first_term_splits_only_lists(option, text, value_count):
    assert len(GridRequest.parse(**{option: text}).axes[option]) == value_count
