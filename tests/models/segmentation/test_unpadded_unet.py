import numpy as np
import torch

from rslossbench import Imagery
from rslossbench.config import RunConfig
from rslossbench.methods.network import NetworkMethod
from rslossbench.models.segmentation.unpadded_unet import UnpaddedUnet
from rslossbench.training.device import DeviceConfig


def test_unpadded_unet_has_shapes_of_original_paper():
    with torch.device("meta"):
        network = UnpaddedUnet(1, 2, 572, batch_norm=False)
        assert network(torch.empty(1, 1, 572, 572)).shape == (1, 2, 388, 388)
    convolutions = [layer for layer in network.modules() if isinstance(layer, torch.nn.modules.conv._ConvNd)]
    assert (len(convolutions), max(layer.out_channels for layer in convolutions)) == (23, 1024)


def test_unpadded_unet_rejects_crop_that_is_odd_at_a_pooling(cli):
    assert "Use --crop 572" in cli("run --dataset tiny --model unet-unpadded --crop 256", status=1).stderr


def test_prediction_tile_reduces_input_pixels_of_small_crop():
    def count_input_pixels(**options):
        network = UnpaddedUnet(1, 2, 252, width=1, **options)
        method = NetworkMethod(lambda _: network, None, 1, 2, DeviceConfig.select("cpu"), RunConfig(crop=252))
        method.build_network(seed=0, for_training=False)
        imagery = Imagery({"gray": np.zeros((300, 410, 1), np.float32)})
        chunks = method.predict_chunks([(imagery, lambda *_: True)])
        assert np.concatenate([chunk.scores for chunk in chunks], axis=1).shape == (2, *imagery.shape)
        return method.get_tiling(imagery.shape).count_input_pixels(imagery.shape)

    assert 5 * count_input_pixels(prediction_tile=572) < count_input_pixels()
