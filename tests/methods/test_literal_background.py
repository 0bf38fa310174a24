from pathlib import Path

import numpy as np
import pytest

from rslossbench import Dataset, Source
from rslossbench.config import RunConfig
from rslossbench.data.loading import LoadedDataset
from rslossbench.methods.factory import build_method
from rslossbench.methods.literal_background import takes_background_literally

from helpers import BUILT_IN_LOSSES, CLASSES, FULL_LABELS, make_separable_scene

PARTIAL_LABELS = [FULL_LABELS | {2: "background"}, FULL_LABELS | {1: "background"}]
USER_LOSSES = """
import torch
from torch.nn import functional as F
from rslossbench import get_loss

def plain(logits, target):
    return 1e-4 * F.cross_entropy(logits, target.labels)

def indices(logits, labels):
    return F.cross_entropy(logits, labels)

def one_hot(logits, labels):
    return F.binary_cross_entropy_with_logits(logits, labels)

def mixed(logits, target):
    return get_loss("marginal")(logits, target) + 0.1 * F.cross_entropy(logits, target.labels)

def foreground(logits, target):
    return F.cross_entropy(logits, target.labels.masked_fill(target.labels == 0, -100))

def noisy_marginal(logits, target):
    return get_loss("marginal")(logits, target) + torch.rand(())

def failing(logits, target):
    raise RuntimeError("unsupported batch")
"""


def is_literal(labels=PARTIAL_LABELS, **options):
    rng = np.random.default_rng(0)
    sources = [Source(str(table), "train", [make_separable_scene("scene", rng)], table) for table in labels]
    data = LoadedDataset(Dataset(CLASSES, sources), ["rgb"]).training_data
    config = RunConfig(**{"model": "pixel", **options})
    method = build_method(config, data.bands, data.classes, data.background, "cpu")
    if not config.is_network:
        method.fit(data, seed=0)
    return takes_background_literally(method, data)


@pytest.mark.parametrize("labels", [PARTIAL_LABELS, [PARTIAL_LABELS[0], FULL_LABELS]], ids=["disjoint", "one-full"])
def test_literal_background_among_built_in_losses_is_only_ce(labels):
    assert [loss for loss in BUILT_IN_LOSSES if is_literal(labels, loss=loss)] == ["ce"]


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("infill+0.001*ce", True),
        ("marginal+dice+2*exclusion", False),
        ("torch.nn:CrossEntropyLoss", True),
        ("marginal+user.py:indices", True),
        ("user.py:plain", True),
        ("user.py:one_hot", True),
        ("user.py:mixed", True),
        ("user.py:foreground", False),
        ("user.py:noisy_marginal", False),
        ("user.py:failing", False),
    ],
)
def test_literal_background_of_user_loss_follows_its_penalty(loss, expected):
    Path("user.py").write_text(USER_LOSSES)
    assert is_literal(loss=loss) is expected


def test_literal_background_without_partial_background_label_is_false():
    assert not is_literal([FULL_LABELS], loss="ce")
    assert not is_literal([FULL_LABELS | {3: ["road", "background"]}], loss="ce")
    assert not is_literal([FULL_LABELS], model="nearest-mean")
    assert not is_literal(loss="ce", networks="per-class")


def test_literal_background_of_estimator_depends_on_labels_that_it_reads():
    assert is_literal(model="nearest-mean")
    assert not is_literal(model="elm", options={"model": {"pixels": 60, "hidden": 20}})
