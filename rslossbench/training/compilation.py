"""Implements `--compile`: runs the network's forward pass under `torch.compile`."""

from collections.abc import Hashable
from functools import cache
from importlib.util import find_spec
from shutil import which

import torch
from torch import Tensor

from rslossbench.config import AUTO_COMPILE_STEPS
from rslossbench.training.device import DeviceConfig, has_bfloat16
from rslossbench.training.normalized_network import NormalizedNetwork
from rslossbench.training.step import Heads, HeadsFunction

_RECOMPILE_LIMITS = ("recompile_limit", "accumulated_recompile_limit")
_network_keys: set[Hashable] = set()


def should_compile(mode: str, steps: int, device_config: DeviceConfig) -> bool:
    """Resolve the value of `--compile` for a run of `steps` steps."""
    if mode != "auto":
        return mode == "on"
    # The kernels need Triton, a C compiler and an Ampere GPU or later.
    is_supported = device_config.is_cuda and has_bfloat16(device_config.device)
    return bool(is_supported and steps >= AUTO_COMPILE_STEPS and find_spec("triton") and which("gcc"))


def compile_heads(network_key: Hashable, with_cuda_graphs: bool) -> HeadsFunction:
    """Return the compiled `NormalizedNetwork.heads`. Weights are inputs, so networks with equal keys share the code.

    Args:
        network_key: Equal for networks of one architecture, batch shape and precision.
        with_cuda_graphs: Whether `torch.compile` also captures the code as CUDA graphs.
    """
    from torch._dynamo import config as dynamo_config

    _network_keys.add((network_key, with_cuda_graphs))
    compiled_function = _compile_function(with_cuda_graphs)
    # Past these limits torch runs a function uncompiled. Networks share functions, so scale by the number of networks.
    limits = {name: getattr(dynamo_config, name) * len(_network_keys) for name in _RECOMPILE_LIMITS}

    def compute_heads(network: NormalizedNetwork, images: Tensor) -> Heads:
        torch.compiler.cudagraph_mark_step_begin()
        with dynamo_config.patch(limits):
            return compiled_function(network, images)

    return compute_heads


@cache
def _compile_function(with_cuda_graphs: bool) -> HeadsFunction:
    return torch.compile(NormalizedNetwork.heads, mode="reduce-overhead" if with_cuda_graphs else None, dynamic=False)
