import pytest
import torch
from torch import nn

from rslossbench import TrainingState, Unsuitable, get_loss
from rslossbench.augmentations.mixing import CutMix, MixedLabelSets
from rslossbench.training.device import DeviceConfig
from rslossbench.training.normalized_network import NormalizedNetwork
from rslossbench.training.step import StepFunction

from helpers import BUILT_IN_LOSSES
from loss_helpers import make_batch


@pytest.mark.parametrize("batch_size", [2, 7])
def test_cutmix_swaps_one_rectangle_within_each_pair(batch_size):
    torch.manual_seed(0)
    indices, areas = torch.arange(batch_size)[:, None, None], []
    for _ in range(100):
        origins = CutMix(probability=1).sample_origins(torch.empty(batch_size, 32, 32, 1), None)
        assert (origins.gather(0, origins) == indices).all()
        is_pasted = origins != indices
        assert torch.equal(is_pasted, is_pasted.any(dim=1, keepdim=True) & is_pasted.any(dim=2, keepdim=True))
        areas.append(is_pasted.sum() / 32**2 / (batch_size // 2 * 2))
    assert torch.stack(areas).mean() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("name", [*BUILT_IN_LOSSES, "ca+0.5*infill", "torch.nn:CrossEntropyLoss"])
def test_mixing_leaves_loss_and_gradients_of_a_pointwise_network_unchanged(name):
    """The prediction of such a network moves with its pixel, so any difference is a label of the wrong source."""
    for seed, margin in enumerate([0, 0, 2, 2]):
        _, target = make_batch(seed, shape=(8, 8))
        size = 8 + 2 * margin
        images = torch.randn(4, size, size, 3)
        origins = CutMix(1, 1).sample_origins(images, target) if seed % 2 else torch.rand(4, size, size).argsort(dim=0)
        layers = nn.Sequential(nn.Conv2d(3, target.num_classes, 1), nn.ZeroPad2d(-margin))
        network, inputs = NormalizedNetwork(layers, 3), []
        network.register_forward_pre_hook(lambda _, arguments, inputs=inputs: inputs.append(arguments[0]))
        state = TrainingState(network, step=9, steps=10)  # infill's teacher is active
        expected, actual = (
            StepFunction(network, get_loss(name), DeviceConfig.select("cpu", "float32"))(images, step_target, state)
            for step_target in (target, MixedLabelSets(**target.get_tensors(), background=0, origins=origins))
        )
        torch.testing.assert_close(actual.loss, expected.loss)
        torch.testing.assert_close(actual.gradients, expected.gradients)
        assert not torch.equal(inputs[-1], images)
        assert torch.equal(inputs[-1], images[origins, torch.arange(size)[:, None], torch.arange(size)])


def test_mix_images_rejects_batch_that_prepare_resized():
    _, target = make_batch(0, shape=(8, 8))
    mixed_target = MixedLabelSets(**target.get_tensors(), background=0, origins=torch.zeros(4, 8, 8).long())
    with pytest.raises(Unsuitable, match="keeps the batch size"):
        mixed_target.mix_images(torch.zeros(8, 8, 8, 3))
