"""The trainer, including the code paths of a GPU, which run on the CPU too."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from rslossbench import get_loss
from rslossbench.config import RunConfig
from rslossbench.data.sampling import CropSampler
from rslossbench.training.batches import BatchLoader
from rslossbench.training.device import DeviceConfig
from rslossbench.training.graphs import GraphUsage
from rslossbench.training.normalized_network import NormalizedNetwork
from rslossbench.training.trainer import Trainer
from rslossbench.training.transfers import Download

from helpers import BUILT_IN_LOSSES, parametrize_devices, read_environment
from toy_plugin import pixel
from training_helpers import load_train_sources, make_mask_loader


class HostReadCounter(TorchDispatchMode):
    """Counts the operations whose result the host needs, each of which would synchronize with a GPU."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.index.Tensor:  # tagged for any index, though only a boolean mask needs the host
            self.count += any(index is not None and index.dtype == torch.bool for index in args[1])
        elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags):
            self.count += 1
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("loss", BUILT_IN_LOSSES)
def test_step_never_reads_from_device(loss, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # disables CPU fast paths, which read values at no cost
    loader, device_config = make_mask_loader(), DeviceConfig.select("cpu")
    network = NormalizedNetwork(pixel(1, 3), 1).move_to(device_config)
    trainer = Trainer(network, get_loss(loss), device_config, RunConfig(steps=10, lr=0.1))
    with HostReadCounter() as reads:
        losses = [trainer.step(*loader[step]) for step in range(5)]
        assert reads.count == 0
        losses[-1].item()
        assert reads.count == 1


class MixedLayoutNetwork(nn.Module):
    """Has channels-last, transposed, scalar and unused parameters."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 5, 3, padding=1), nn.Conv2d(5, 4, 1)
        self.projection = nn.Parameter(torch.randn(3, 4).T)
        self.scale, self.unused = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.ones(2))

    def forward(self, images):
        # The contiguous copies give the weights' incoming gradients other strides than the weights have.
        features = nn.functional.conv2d(images.contiguous(), self.first.weight.contiguous(), self.first.bias, padding=1)
        return (self.last(features).movedim(1, -1) @ self.projection.contiguous()).movedim(-1, 1) * self.scale


@parametrize_devices
@pytest.mark.parametrize(("scope", "replayed_steps"), [("none", 0), ("step", 3)])
@pytest.mark.parametrize("optimizer_name", ["adamw", "sgd"])
def test_step_matches_unfused_optimizer(device, optimizer_name, scope, replayed_steps, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    torch.manual_seed(0)
    device_config, loss, graphs = DeviceConfig.select(device, "float32"), get_loss("ce"), GraphUsage(scope)
    network = NormalizedNetwork(MixedLayoutNetwork(), 3).move_to(device_config)
    network.std.fill_(100)
    expected, initial_weight = copy.deepcopy(network), network.network.first.weight.detach().clone()
    config = RunConfig(optimizer=optimizer_name, lr=0.01, weight_decay=0.5, schedule="constant")
    trainer = Trainer(network, loss, device_config, config, graphs=graphs)
    create_optimizer = torch.optim.AdamW if optimizer_name == "adamw" else partial(torch.optim.SGD, momentum=0.9)
    optimizer = create_optimizer(expected.parameters(), 0.01, weight_decay=0.5, foreach=False, fused=False)
    loader = BatchLoader(CropSampler(load_train_sources(), 2, 8, 0, 0), 0, device_config)
    with device_config.enable_fast_kernels():
        for images, target in loader.iter_batches(range(5)):
            trainer.step(images, target)
            optimizer.zero_grad()
            loss(expected(images), target).backward()
            optimizer.step()
            for weight in (network.network.first.weight, expected.network.first.weight):
                if scope == "none":  # a module may replace its weight's storage, unless it is captured
                    weight.data = weight.data.clamp(max=0.1)
    assert graphs.replayed_steps == replayed_steps
    assert not initial_weight.is_contiguous()
    assert not torch.equal(network.network.first.weight, initial_weight)
    tolerance = {"rtol": 0, "atol": 1e-3} if device == "cuda" else {}  # TF32 amplifies rounding differences
    torch.testing.assert_close(network.state_dict(), expected.state_dict(), **tolerance)


@parametrize_devices
def test_step_in_float16_scales_small_gradients_and_skips_overflows(device):
    def train_one_step(loss_factor):
        """Return whether the weights changed, and the loss scale."""
        torch.manual_seed(0)
        device_config, loss = DeviceConfig.select(device, "float16"), get_loss("ce")
        loss.register_forward_hook(lambda module, inputs, output: output * loss_factor)
        network = NormalizedNetwork(pixel(3, 3), 3).move_to(device_config)
        network.std.fill_(100)
        initial_weight = network.network[0].weight.clone()
        trainer = Trainer(network, loss, device_config, RunConfig(schedule="constant", weight_decay=0))
        trainer.step(*BatchLoader(CropSampler(load_train_sources(), 4, 16, 0, 0), 0, device_config)[0])
        return not torch.equal(network.network[0].weight, initial_weight), trainer.scaler.get_scale()

    assert train_one_step(1e-6) == (True, 2**16)  # unscaled, these gradients would round to 0
    assert train_one_step(1e6) == (False, 2**15)


def test_train_on_slow_device_reports_points_in_order_before_checkpoint(monkeypatch):
    monkeypatch.setattr(DeviceConfig, "is_asynchronous", True)
    monkeypatch.setattr(Download, "is_ready", False)
    device_config, events = DeviceConfig.select("cpu", "float32"), []
    network = NormalizedNetwork(pixel(3, 3), 3).move_to(device_config)
    trainer = Trainer(network, get_loss("ce"), device_config, RunConfig(steps=95))
    checkpoints = SimpleNamespace(
        load_next=lambda device_config: None,
        is_due=lambda is_last_step: trainer.scheduler.last_epoch == 75,
        save=lambda state: events.append(("saved", state["step"], len(state["curve"]), len(state["unlogged_losses"]))),
    )

    def record_point(step, point):
        events.append((point["step"], trainer.scheduler.last_epoch))

    loader = BatchLoader(CropSampler(load_train_sources(), 2, 8, 0, 0), 0, device_config)
    trainer.train(loader, None, record_point, checkpoints)
    assert events == [
        *[(10, 60), (20, 70), *((step, 75) for step in range(30, 80, 10))],
        ("saved", 75, 7, 5),
        *[(80, 95), (90, 95), (95, 95)],
    ]


@parametrize_devices
@pytest.mark.parametrize("options", ["--compile on", "--precision float16", "--precision float32"])
def test_run_converges_with_device_options(device, options, run_json):
    [result] = run_json(f"--dataset tiny --labels disjoint --steps 80 --device {device} {options}")
    assert result["metrics"]["miou"] > 0.9
    assert read_environment(result)["device"] == device


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["unet --crop 32 --compile on", "cocnn", "cascaded-attention", "profile-net"])
def test_run_on_gpu_preserves_global_settings(model, run_json):
    expected = torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark
    [result] = run_json(f"--dataset fields --device cuda --steps 200 --lr 0.005 --checkpoint-seconds 1 --model {model}")
    assert result["metrics"]["oa"] > 0.6
    assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark) == expected
