import numpy as np
import pytest
import torch

from rslossbench.data.scenes import TrainingPixels
from rslossbench.training.normalized_network import NormalizedNetwork


def test_fit_statistics_normalizes_bands_of_any_range():
    rng = np.random.default_rng(0)
    pixels = np.stack([rng.normal(40_000, 5000, 500), np.full(500, 0.1), rng.normal(0, 1e-4, 500)], axis=1)
    network = NormalizedNetwork(torch.nn.Identity(), 3)
    network.fit_statistics(TrainingPixels(pixels.astype(np.float32), labels=None, positions=None))
    normalized = network(torch.tensor(pixels, dtype=torch.float32)[None, None])[0, :, 0]
    assert normalized.mean(dim=1).tolist() == pytest.approx([0, 0, 0], abs=1e-3)
    assert normalized.std(dim=1).tolist() == pytest.approx([1, 0, 1], abs=1e-2)
    assert not network(torch.full((1, 1, 1, 3), torch.nan)).any()
