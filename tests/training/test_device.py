from contextlib import nullcontext, suppress

import pytest
import torch

from rslossbench import UserError
from rslossbench.training.device import DeviceConfig, has_bfloat16


def test_select_rejects_unavailable_device():
    with pytest.raises(UserError, match="cuda:99 is not available"):
        DeviceConfig.select("cuda:99")


@pytest.mark.parametrize(("capability", "precision"), [((6, 1), "float32"), ((7, 5), "float16"), ((9, 0), "bfloat16")])
def test_select_derives_gpu_precision_from_compute_capability(capability, precision, monkeypatch):
    monkeypatch.setattr("rslossbench.training.device._resolve_device", torch.device)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: capability)
    assert DeviceConfig.select("cuda").precision == precision


@pytest.mark.parametrize(
    ("capabilities", "max_isa", "is_native"),
    [
        ({"avx512_bf16": True}, "", True),
        ({"avx512_bf16": True}, "avx512_core", False),
        ({"avx512_bf16": False}, "", False),
        ({"neon": True}, "", False),
    ],
)
def test_select_uses_cpu_bfloat16_only_if_native(capabilities, max_isa, is_native, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True, raising=False)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", max_isa)
    assert has_bfloat16(torch.device("cpu")) == is_native
    assert DeviceConfig.select("cpu").precision == ("bfloat16" if is_native else "float32")


def set_matmul_precision(precision):
    torch.backends.cuda.matmul.fp32_precision = precision


@pytest.mark.parametrize(
    "configure",
    [
        lambda: None,
        lambda: set_matmul_precision("tf32"),
        lambda: set_matmul_precision("ieee"),
        lambda: torch.set_float32_matmul_precision("medium"),
    ],
    ids=["default", "tf32", "ieee", "legacy"],
)
def test_enable_fast_kernels_sets_tf32_and_restores_settings(configure, monkeypatch):
    def read_settings():
        with suppress(RuntimeError):  # torch raises if its two interfaces disagree
            return torch.backends.cuda.matmul.fp32_precision, torch.get_float32_matmul_precision()
        return torch.backends.cuda.matmul.fp32_precision, None

    monkeypatch.setattr("rslossbench.training.device._use_side_stream", nullcontext)
    try:
        configure()
        expected = read_settings()
        with DeviceConfig(torch.device("cuda"), "bfloat16").enable_fast_kernels(autotune=True):
            assert (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.benchmark) == ("tf32", True)
        assert (read_settings(), torch.backends.cudnn.benchmark) == (expected, False)
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
