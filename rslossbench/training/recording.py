"""Records tensor operations for replay: as a CUDA graph, or on a CPU as a trace that fails in the same ways."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rslossbench.training.device import DeviceConfig

type Outputs = Sequence[Tensor | None]


class CaptureError(Exception):
    """A step cannot be replayed, or its replay differs from eager execution."""


@dataclass(frozen=True)
class Recording:
    """Each `replay` reads the same input tensors and overwrites `outputs`. It runs no Python code of the function."""

    replay: Callable[[], object]
    outputs: Outputs


def record_function(function: Callable[[], Outputs], device_config: DeviceConfig) -> Recording:
    """Record `function`, which has already run within `enable_fast_kernels`. Only a trace also executes it."""
    return _capture_graph(function, device_config) if device_config.is_cuda else _trace_function(function)


def record_module(
    module: nn.Module, images: Tensor, device_config: DeviceConfig
) -> Callable[[Tensor], Sequence[Tensor]]:
    """Return `module` with its forward and backward passes as CUDA graphs. `images` becomes its input buffer."""
    gc.collect()  # torch 2.11 keeps such graphs in cycles, and a late destructor may free the stream's cuBLAS workspace
    # The graphs keep the gradient accumulators of torch's capture stream alive. Autograd synchronizes with that stream.
    torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
    with _prepare_capture(device_config) as pool:
        graphed_module: Any = torch.cuda.make_graphed_callables(module, (images,), allow_unused_input=True, pool=pool)
    return graphed_module  # type: ignore[no-any-return]


def _capture_graph(function: Callable[[], Outputs], device_config: DeviceConfig) -> Recording:
    # Not torch.cuda.graph, which would wait for the streams of other runs and empty the allocator's cache.
    graph = torch.cuda.CUDAGraph()
    with _prepare_capture(device_config) as pool:
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            outputs = function()
        except BaseException:
            with suppress(RuntimeError):  # this error would hide the original one
                graph.capture_end()
            raise
        graph.capture_end()
    return Recording(graph.replay, outputs)


@contextmanager
def _prepare_capture(device_config: DeviceConfig) -> Iterator[Any]:
    """Yield a memory pool for a capture. If the capture fails, make the device usable for eager steps again."""
    # The pools of earlier graphs stay cached, and the allocator cannot free them during a capture.
    if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > torch.cuda.mem_get_info()[0]:
        torch.cuda.empty_cache()
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.current_stream()
    generator_state = device_config.cuda_generator.clone_state()
    was_gc_enabled = gc.isenabled()
    gc.disable()  # destroying an earlier graph would invalidate the capture
    try:
        yield pool
    except BaseException:
        # After an invalidated capture, torch 2.11 leaves the stream, the generator and the allocator in capture mode.
        torch.cuda.set_stream(stream)
        device_config.cuda_generator.graphsafe_set_state(generator_state)
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
        raise
    finally:
        if was_gc_enabled:
            gc.enable()


def _trace_function(function: Callable[[], Outputs]) -> Recording:
    from torch.fx.experimental.proxy_tensor import make_fx

    outputs: list[Tensor | None] = []

    def store_outputs() -> Outputs:
        outputs[:] = function()
        return tuple(outputs)

    graph_module = make_fx(store_outputs)()
    for node in graph_module.graph.nodes:
        if _has_dynamic_shape(node):
            raise CaptureError(f"The output shape of {node.target} depends on tensor values, which the host must read.")

    @torch.no_grad()
    def replay() -> None:
        for output, value in zip(outputs, graph_module(), strict=True):
            if output is not None:
                output.copy_(value)

    return Recording(replay, outputs)


def _has_dynamic_shape(node: torch.fx.Node) -> bool:
    if node.target is torch.ops.aten.index.Tensor:  # tagged for any index, though only a boolean mask needs the host
        indices: Any = node.args[1]
        return any(index is not None and index.meta["val"].dtype == torch.bool for index in indices)
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())
