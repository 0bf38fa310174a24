import numpy as np
import pytest
import torch

from rslossbench import Imagery
from rslossbench.config import RunConfig
from rslossbench.methods.network import NetworkMethod
from rslossbench.training.device import DeviceConfig


@pytest.mark.parametrize("shape", [(1, 1), (64, 65), (509, 544), (1100, 40), (513, 1025)])
@pytest.mark.parametrize("margin", [0, 2])
def test_large_tiles_match_single_pass_and_stay_within_receptive_radius(shape, margin):
    network = torch.nn.Conv2d(2, 3, 2 * margin + 1)
    network.prediction_tile = 500
    method = NetworkMethod(lambda _: network, None, 2, 3, DeviceConfig.select("cpu", "float32"), RunConfig(crop=40))
    method.build_network(seed=0, for_training=False)
    imagery = Imagery({"rgb": np.random.default_rng(0).normal(size=(*shape, 2)).astype(np.float32)})
    scores = np.concatenate([chunk.scores for chunk in method.predict_chunks([(imagery, lambda *_: True)])], axis=1)
    expected = method.predict_probabilities(imagery.read_window(-margin, -margin, *np.add(shape, 2 * margin))[None])[0]
    np.testing.assert_allclose(scores / scores.sum(axis=0), expected, atol=1e-5)
    for length, tile_size in zip(shape, method.get_tiling(shape).tile_shape, strict=True):
        assert (tile_size + 2 * margin - 40) % 32 == 0
        assert min(length, 250) <= tile_size <= method.receptive_radius + 1 - margin
