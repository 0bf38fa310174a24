"""The device, precision and memory layout that a run uses."""

import os
import platform
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch

from rslossbench._utils.allocator import disable_malloc_trim
from rslossbench.errors import UserError

_SCENE_MEMORY_FRACTION = 0.2


@dataclass(frozen=True)
class KernelFlags:
    """torch's process-wide settings for CUDA kernels."""

    matmul_precision: str
    cudnn_benchmark: bool

    @classmethod
    def read(cls) -> Self:
        """Return the current settings of the process."""
        # torch.get_float32_matmul_precision raises after fp32_precision has been set.
        return cls(torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.benchmark)

    def apply(self) -> None:
        """Make these the settings of the process."""
        matmul = torch.backends.cuda.matmul
        if matmul.fp32_precision != self.matmul_precision:
            # Inductor reads allow_tf32, which raises if it disagrees with fp32_precision.
            matmul.allow_tf32 = self.matmul_precision == "tf32"
            matmul.fp32_precision = self.matmul_precision
        torch.backends.cudnn.benchmark = self.cudnn_benchmark


@dataclass(frozen=True)
class DeviceConfig:
    """A device and a precision, with the operations that differ between device types.

    Attributes:
        device: The device that holds the network.
        precision: "float32", or the autocast type "bfloat16" or "float16".
    """

    device: torch.device
    precision: str

    @classmethod
    def select(cls, device: str = "auto", precision: str = "auto") -> Self:
        """Resolve the values of `--device` and `--precision`. "auto" selects the fastest that is available.

        Raises:
            UserError: If `device` is not available.
        """
        resolved_device = _resolve_device(device)
        return cls(resolved_device, _select_precision(resolved_device) if precision == "auto" else precision)

    @property
    def is_cuda(self) -> bool:
        """Whether the device is a CUDA GPU."""
        return self.device.type == "cuda"

    @property
    def is_asynchronous(self) -> bool:
        """Whether the host runs ahead of the device, so that large calls with little synchronization are fastest."""
        return self.is_cuda

    @property
    def supports_graphs(self) -> bool:
        """Whether training steps can be captured as graphs."""
        return self.is_cuda

    @property
    def cuda_generator(self) -> torch.Generator:
        """The default generator of the CUDA device."""
        index = torch.cuda.current_stream(self.device).device_index
        return torch.cuda.default_generators[index]

    @property
    def memory_format(self) -> torch.memory_format:
        """The layout of images and convolution weights."""
        # MPS gains nothing from channels-last, and some of its backward kernels reject it.
        return torch.contiguous_format if self.device.type == "mps" else torch.channels_last

    @property
    def prefers_winograd(self) -> bool:
        """Whether Winograd's algorithm can be faster than oneDNN's convolution. Its transforms need x86 kernels."""
        is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        # With native bfloat16, oneDNN has wide vector units that MKL's matrix product may not use.
        return self.device.type == "cpu" and self.precision == "float32" and is_x86 and not has_bfloat16(self.device)

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the autocast context for `precision`, which is disabled for float32."""
        dtype = torch.float16 if self.precision == "float16" else torch.bfloat16
        return torch.autocast(self.device.type, dtype, enabled=self.precision != "float32")

    @contextmanager
    def enable_fast_kernels(self, autotune: bool = False) -> Iterator[None]:
        """Use TF32 and a side stream on CUDA, or `disable_malloc_trim` elsewhere. Restore the settings on exit.

        Args:
            autotune: Whether cuDNN times its algorithms for each new convolution, rather than using its heuristics.
        """
        if not self.is_cuda:
            with disable_malloc_trim():
                yield
            return
        previous_flags = KernelFlags.read()
        KernelFlags("tf32", autotune).apply()
        try:
            with _use_side_stream(self.device):
                yield
        finally:
            previous_flags.apply()

    @contextmanager
    def initialize_in_background(self) -> Iterator[None]:
        """Create the CUDA context and load cuDNN while the block imports libraries and decodes data."""

        def run_convolution() -> None:
            ones = torch.ones(1, 8, 3, 3, device=self.device)
            torch.conv2d(ones, ones)

        with ThreadPoolExecutor(1) as pool:
            if self.is_cuda:
                pool.submit(run_convolution)  # a failure recurs where the device is used, and is reported there
            yield

    def has_free_memory(self, byte_count: int) -> bool:
        """Return whether `byte_count` bytes of scenes fit on the device and leave enough memory for the network."""
        return self.is_cuda and byte_count <= torch.cuda.mem_get_info(self.device)[0] * _SCENE_MEMORY_FRACTION

    def get_rng_state(self) -> dict[str, torch.Tensor]:
        """Return the generator states of the CPU and the device, by device type."""
        state = {"cpu": torch.get_rng_state()}
        if self.device.type != "cpu":
            state[self.device.type] = self._device_module.get_rng_state(self.device)
        return state

    def set_rng_state(self, state: Mapping[str, torch.Tensor]) -> None:
        """Restore a result of `get_rng_state`, which may come from another device type."""
        torch.set_rng_state(state["cpu"])
        if self.device.type != "cpu" and self.device.type in state:
            self._device_module.set_rng_state(state[self.device.type], self.device)

    @property
    def _device_module(self) -> Any:
        return torch.get_device_module(self.device)

    def to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy `tensor` to the device. On CUDA it is pinned first, so that the host does not wait for queued work."""
        if self.is_cuda and tensor.is_cpu:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    @contextmanager
    def fork_rng(self, seed: int) -> Iterator[None]:
        """Seed torch within the block, and restore the caller's generator states on exit."""
        if self.device.type == "cpu":
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                yield
        else:
            device_count = self._device_module.device_count()
            with torch.random.fork_rng(devices=range(device_count), device_type=self.device.type):
                torch.manual_seed(seed)
                yield

    def describe(self) -> dict[str, Any]:
        """Return the device's fields of environment.json."""
        device_name = torch.cuda.get_device_name(self.device) if self.is_cuda else platform.machine()
        return {
            "device": str(self.device),
            "device_name": device_name,
            "precision": self.precision,
            "threads": torch.get_num_threads(),
        }


@contextmanager
def _use_side_stream(device: torch.device) -> Iterator[None]:
    """Make `device` current, and switch from its default stream, on which no graph can be captured."""
    with torch.cuda.device(device):
        caller_stream = torch.cuda.current_stream()
        is_default = caller_stream == torch.cuda.default_stream()
        stream = _get_side_stream(torch.cuda.current_device()) if is_default else caller_stream
        stream.wait_stream(caller_stream)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            caller_stream.wait_stream(stream)


@cache
def _get_side_stream(device_index: int) -> torch.cuda.Stream:
    """Return the same stream to every run, since the allocator caches memory per stream."""
    return torch.cuda.Stream(device_index)


def _resolve_device(name: str) -> torch.device:
    valid_names = ["cpu", *(["mps"] if torch.backends.mps.is_available() else [])]
    if torch.cuda.is_available():
        valid_names += [*(f"cuda:{index}" for index in range(torch.cuda.device_count())), "cuda"]
    if name.lower() == "auto":
        return torch.device(valid_names[-1])
    if name.lower() not in valid_names:
        raise UserError(f"--device {name} is not available. Choose from: auto, {', '.join(valid_names)}.")
    return torch.device(name.lower())


def _select_precision(device: torch.device) -> str:
    if has_bfloat16(device):
        return "bfloat16"
    # Volta and Turing have float16 tensor cores. On older GPUs, float16 is no faster than float32.
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 7:
        return "float16"
    return "float32"


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 natively. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type != "cpu":
        return False
    # oneDNN reports support on any AVX-512 CPU, even where it emulates. The CPU flag ignores ONEDNN_MAX_CPU_ISA.
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper()
    return bool(
        torch.cpu.get_capabilities().get("avx512_bf16", False)
        and max_isa not in ("AVX512_CORE", "AVX512_CORE_VNNI")
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
