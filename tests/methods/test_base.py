import numpy as np
import pytest

from rslossbench.labels.table import LabelTable
from rslossbench.methods.base import HostChunk


def test_host_chunk_scores_overlapping_masks_per_class():
    members, codes = LabelTable.from_label_sets([[0], [1], [2]], 3, 0).members, np.array([[1, 2, 3, 3]])
    masks = np.array([[[1, 0, 0, 0]], [[0, 1, 1, 0]], [[0, 1, 1, 1]]], dtype=bool)
    chunk = HostChunk(slice(0, 1), np.array([[0, 1, 1, 2]], dtype=np.uint8), masks=masks)
    metrics = chunk.count_pixels(members, codes).compute_metrics("abc", 0)
    assert metrics["iou"] == pytest.approx({"a": 1, "b": 1 / 2, "c": 2 / 3})
