import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from rslossbench.config import RunConfig
from rslossbench.training.optimization import create_optimizer, create_scheduler

from helpers import parametrize_devices


def record_group_values(optimizer, scheduler, step_count, key="lr"):
    """Return the value of `key` in each parameter group, at each step."""
    values = []
    for _ in range(step_count):
        values += [group[key] for group in optimizer.param_groups]
        optimizer.step()
        scheduler.step()
    return values


@pytest.mark.parametrize(("warmup", "warmup_steps"), [(0, 0), (4, 4), (0.25, 5)])
@pytest.mark.parametrize("schedule", ["constant", "cosine", "polynomial"])
def test_scheduler_matches_torch_schedulers_in_each_group(schedule, warmup, warmup_steps):
    config = RunConfig(steps=20, lr=0.1, encoder_lr=0.02, schedule=schedule, warmup=warmup, polynomial_power=2)
    encoder = nn.Linear(1, 1)
    parameters = [nn.Parameter(torch.ones(1)), *encoder.parameters()]
    optimizer = create_optimizer(parameters, encoder, config)
    reference = torch.optim.SGD([{"params": parameters[:1]}, {"params": parameters[1:], "lr": 0.02}], 0.1)
    scheduler = {
        "constant": lambda: lr_scheduler.ConstantLR(reference, factor=1),
        "cosine": lambda: lr_scheduler.CosineAnnealingLR(reference, 20 - warmup_steps),
        "polynomial": lambda: lr_scheduler.PolynomialLR(reference, 20 - warmup_steps, power=2),
    }[schedule]()
    if warmup_steps:
        ramp = lr_scheduler.LinearLR(reference, 1 / (warmup_steps + 1), total_iters=warmup_steps)
        scheduler = lr_scheduler.SequentialLR(reference, [ramp, scheduler], [warmup_steps])
    expected = record_group_values(reference, scheduler, 20)
    assert record_group_values(optimizer, create_scheduler(optimizer, config), 20) == pytest.approx(expected)


def test_one_cycle_with_sgd_keeps_momentum():
    config = RunConfig(steps=10, optimizer="sgd", momentum=0.5)
    optimizer = create_optimizer([nn.Parameter(torch.ones(1))], None, config)
    assert set(record_group_values(optimizer, create_scheduler(optimizer, config), 10, "momentum")) == {0.5}


@parametrize_devices
@pytest.mark.parametrize("momentum", [0, 0.8])
def test_sgd_after_skipped_first_step_matches_unfused_sgd(device, momentum):
    """The second parameter also gets its first gradient later than the first."""
    actual, expected = ([nn.Parameter(torch.ones(64, device=device)) for _ in range(2)] for _ in range(2))
    optimizer = create_optimizer(actual, None, RunConfig(optimizer="sgd", lr=0.1, momentum=momentum, weight_decay=0.2))
    reference = torch.optim.SGD(expected, 0.1, momentum, weight_decay=0.2)
    for parameters, current_optimizer in ((actual, optimizer), (expected, reference)):
        scaler = torch.GradScaler(device)
        for factor, parameter_count in ((torch.inf, 1), (1, 1), (1, 2), (1, 2)):
            current_optimizer.zero_grad()
            scaler.scale(factor * torch.cat(parameters[:parameter_count]).square().sum()).backward()
            scaler.step(current_optimizer)
            scaler.update()
    assert all((parameter < 0.9).all() for parameter in actual)
    torch.testing.assert_close(actual, expected)
