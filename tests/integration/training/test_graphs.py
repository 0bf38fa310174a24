"""Compares replayed steps with eager ones. On a CPU, a trace substitutes for the CUDA graph."""

import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.fx.experimental.proxy_tensor import make_fx

import rslossbench
from rslossbench.runs import acceleration
from rslossbench.training import recording
from rslossbench.training.device import DeviceConfig
from rslossbench.training.trainer import Trainer

from helpers import BUILT_IN_LOSSES, parametrize_devices, read_environment, read_losses, write_distribution

STEP_COUNT = 24
TINY_OPTIONS = "--dataset tiny --labels disjoint --model declared-network"


@pytest.fixture(autouse=True)
def _install_graph_components(tmp_path):
    write_distribution(tmp_path / "site", "graph-components", "graph_components")


@pytest.fixture(autouse=True)
def _limit_stack_traces(monkeypatch):
    """Halve the time of `make_fx`, which extracts the Python stack for every tensor."""
    monkeypatch.setattr(sys, "tracebacklimit", 1, raising=False)


@pytest.fixture
def run_on_device(device, run_json, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(DeviceConfig, "supports_graphs", True)
        monkeypatch.setattr(recording, "record_module", lambda module, images, _: make_fx(lambda x: module(x))(images))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    def run(options, status=0):
        common_options = f"--steps {STEP_COUNT} --batch-size 4 --lr 0.003 --score val --device {device}"
        precision = "" if "--precision" in options else "--precision float32"
        [result] = run_json(f"{common_options} {precision} {options}", status=status)
        return result

    return run


def assert_same_training(result, expected, tolerance=1e-3):
    assert read_losses(result) == pytest.approx(read_losses(expected), rel=tolerance)
    weights, expected_weights = (
        torch.cat([tensor.flatten().float() for tensor in load_file(f"{run['path']}/weights.safetensors").values()])
        for run in (result, expected)
    )
    assert (weights - expected_weights).norm() < tolerance * expected_weights.norm()


@pytest.fixture
def compare_with_eager(run_on_device):
    """Return a function that compares a run with its eager equivalent, and returns the run's `cuda_graph` record."""

    def compare(options, **tolerance):
        graphed, eager = run_on_device(options), run_on_device(f"{options} --cuda-graphs off --out eager")
        assert read_environment(eager)["cuda_graph"]["replayed_steps"] == 0
        assert_same_training(graphed, eager, **tolerance)
        return read_environment(graphed)["cuda_graph"]

    return compare


@parametrize_devices
@pytest.mark.parametrize("loss", [*BUILT_IN_LOSSES, "ca+0.5*infill"])
def test_built_in_loss_is_replayed_after_two_eager_steps_in_each_phase(loss, compare_with_eager):
    phase_count = 2 if "infill" in loss else 1
    expected = {"scope": "step", "reason": None, "replayed_steps": STEP_COUNT - 2 * phase_count}
    assert compare_with_eager(f"{TINY_OPTIONS} --loss {loss}") == expected


@parametrize_devices
@pytest.mark.parametrize(
    ("options", "training_count"),
    [
        ("--dataset tiny --model unet --encoder test_resnet --crop 64", 1),
        ("--dataset tiny --model light-unet --encoder test_resnet --crop 32", 1),
        ("--dataset tiny --labels disjoint --model frozen-vit --encoder test_vit --weights none --crop 32", 1),
        ("--dataset tiny --model declared-network --networks per-class", 2),
        ("--dataset fields --model cocnn --augment flips+scale+cutmix", 1),
        ("--dataset tiny --model declared-network --precision float16", 1),
        ("--dataset tiny --model declared-network --precision bfloat16", 1),
        ("--dataset fields --model cocnn", 1),
        ("--dataset fields --model cascaded-attention", 3),
        ("--dataset fields --model profile-net", 1),
    ],
)
def test_network_is_replayed_in_every_stage(options, training_count, compare_with_eager, device):
    if device == "cpu":  # the larger crop would dominate the test's duration
        options = options.replace("--crop 64", "--crop 32")
    expected = {"scope": "step", "reason": None, "replayed_steps": training_count * (STEP_COUNT - 2)}
    assert compare_with_eager(options, tolerance=0.02) == expected


@parametrize_devices
@pytest.mark.parametrize(
    ("loss", "replayed_steps"),
    [
        *(
            (name, STEP_COUNT - 1)
            for name in ("host-read", "step-weight", "call-counter", "logit-memory", "ca+host-read")
        ),
        ("torch.nn:CrossEntropyLoss", STEP_COUNT - 1),
        ("resizing", STEP_COUNT * 2 // 3),
    ],
)
def test_undeclared_loss_runs_eagerly_on_a_graphed_network(loss, replayed_steps, compare_with_eager):
    record = compare_with_eager(f"{TINY_OPTIONS} --loss {loss}")
    assert (record["scope"], record["replayed_steps"]) == ("network", replayed_steps)
    assert "is not declared capturable" in record["reason"]


@parametrize_devices
def test_undeclared_loss_trains_every_stage_of_a_graphed_network(compare_with_eager):
    record = compare_with_eager("--dataset fields --model cascaded-attention --loss host-read", tolerance=0.02)
    assert (record["scope"], record["replayed_steps"]) == ("network", 3 * (STEP_COUNT - 1))


@parametrize_devices
def test_loss_that_uses_network_disables_replay(compare_with_eager):
    record = compare_with_eager(f"{TINY_OPTIONS} --loss freezing")
    assert (record["scope"], record["replayed_steps"]) == ("none", STEP_COUNT // 2 - 1)
    assert "state.network" in record["reason"]


@parametrize_devices
@pytest.mark.parametrize(("loss", "phase_count"), [("stateless", 1), ("running-mean", 1), ("phased-switch", 2)])
def test_declared_loss_is_replayed_with_the_network(loss, phase_count, compare_with_eager):
    expected = {"scope": "step", "reason": None, "replayed_steps": STEP_COUNT - 2 * phase_count}
    assert compare_with_eager(f"{TINY_OPTIONS} --loss declared-{loss}") == expected


@parametrize_devices
@pytest.mark.parametrize("loss", ["host-read", "step-weight", "late-switch"])
def test_declared_loss_that_fails_its_check_runs_eagerly(loss, compare_with_eager):
    record = compare_with_eager(f"{TINY_OPTIONS} --loss declared-{loss}")
    assert record["scope"] == "network"
    assert "fails `plugins check`, graph replay" in record["reason"]


@parametrize_devices
@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        ("host-read", "The capture failed"),
        ("step-weight", "The replay's loss differs"),
        ("call-counter", "CallCounter.call_count"),
    ],
)
def test_verification_at_capture_falls_back_to_eager_steps(loss, reason, compare_with_eager, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(acceleration, "_find_capture_obstacle", lambda *_: None)
        record = compare_with_eager(f"{TINY_OPTIONS} --loss {loss}")
    assert (record["scope"], record["replayed_steps"]) == ("none", 0)
    assert reason in record["reason"]
    assert (
        compare_with_eager(f"{TINY_OPTIONS} --loss ca")["scope"] == "step"
    )  # a failed capture leaves the device usable


@parametrize_devices
@pytest.mark.parametrize("loss", ["ca", "host-read"])
def test_verification_at_capture_rejects_a_network_with_python_randomness(loss, run_on_device, monkeypatch):
    monkeypatch.setattr(
        acceleration, "_find_capture_obstacle", lambda component, _: "eager" if component.name == "host-read" else None
    )
    record = read_environment(run_on_device(f"--dataset tiny --model python-random --loss {loss}"))["cuda_graph"]
    assert (record["scope"], record["replayed_steps"]) == ("none", 0)
    assert "differs from the eager step" in record["reason"]


@parametrize_devices
@pytest.mark.parametrize(("model", "reason"), [("network", "not declared"), ("declared-python-random", "fails")])
def test_network_that_is_not_capturable_runs_eagerly(model, reason, run_on_device):
    record = read_environment(run_on_device(f"--dataset tiny --model {model}"))["cuda_graph"]
    assert (record["scope"], record["replayed_steps"]) == ("none", 0)
    assert reason in record["reason"]


@parametrize_devices
@pytest.mark.parametrize("options", ["--loss infill", "--loss host-read", "--loss ca --precision float16"])
def test_replayed_run_resumes_to_the_same_weights(options, run_on_device, cli, device, monkeypatch):
    uninterrupted = run_on_device(f"{TINY_OPTIONS} {options} --out uninterrupted")
    original_step, interrupted_steps = Trainer.step, {5, 15}

    def interrupt_once(trainer, *batch):
        if (step := trainer.scheduler.last_epoch) in interrupted_steps:
            interrupted_steps.remove(step)
            raise KeyboardInterrupt
        return original_step(trainer, *batch)

    monkeypatch.setattr(Trainer, "step", interrupt_once)
    for _ in range(2):
        with pytest.raises(ValueError, match="Expecting value"):  # an interrupted command prints no JSON
            run_on_device(f"{TINY_OPTIONS} {options} --checkpoint-seconds 0", status=1)
    resumed = run_on_device(f"{TINY_OPTIONS} {options}")
    assert 0 < read_environment(resumed)["cuda_graph"]["replayed_steps"] < STEP_COUNT - 15
    assert_same_training(resumed, uninterrupted)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("host-read", "The capture failed"),
        ("mask-index", "depends on tensor values"),
        ("step-weight", "loss differs"),
        ("late-switch", "differs"),
        ("wrong-phase", "differs"),
        ("call-counter", "CallCounter.call_count"),
        ("helper-counter", "SimpleNamespace.call_count"),
        ("logit-memory", "LogitMemory.previous"),
        ("python-random", "differs"),
    ],
)
def test_plugins_check_rejects_incorrect_declaration(name, message):
    with pytest.raises(AssertionError, match=f"graph replay: .*{message}"):
        rslossbench.check(f"declared-{name}")


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_verification_at_capture_rejects_random_numbers_from_the_cpu(compare_with_eager, monkeypatch):
    monkeypatch.setattr(acceleration, "_find_capture_obstacle", lambda *_: None)
    assert "random numbers on the CPU" in compare_with_eager(f"{TINY_OPTIONS} --loss host-random")["reason"]


@pytest.mark.gpu
@pytest.mark.parametrize(("loss", "scope"), [("infill", "step"), ("host-read", "compiler")])
def test_compiled_network_is_replayed(loss, scope, run_json):
    [result] = run_json(f"{TINY_OPTIONS} --loss {loss} --steps 80 --device cuda --compile on")
    environment = read_environment(result)
    assert (environment["compiled"], environment["cuda_graph"]["scope"]) == (True, scope)
    assert read_losses(result)[-1] < read_losses(result)[0]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "model",
    [
        *("unet", "unetplusplus", "manet", "linknet", "fpn", "pspnet", "deeplabv3", "deeplabv3plus", "pan", "upernet"),
        "segformer",
        "dpt --encoder vit_tiny_patch16_224",
        "unet --encoder convnext_atto",
        "unet --encoder swin_tiny_patch4_window7_224",
        "unet --encoder efficientnet_b0",
        "unet-unpadded --set model.width=8",
    ],
)
def test_architecture_is_replayed_at_the_default_precision(model, run_json):
    crop = 188 if "unpadded" in model else 128
    [result] = run_json(f"--dataset tiny --model {model} --crop {crop} --steps 5 --lr 0.001 --score val --device cuda")
    assert read_environment(result)["cuda_graph"] == {"scope": "step", "reason": None, "replayed_steps": 3}
