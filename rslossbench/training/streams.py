"""Executes runs concurrently on one device, each with a separate CUDA stream and copy of torch's global state."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from rslossbench._utils.scheduling import Scheduler, hold_host_lock
from rslossbench.training.device import DeviceConfig, KernelFlags

_MEMORY_FRACTION = 0.7  # cached scenes may use another 0.2


class StreamPool(AbstractContextManager["StreamPool"]):
    """Runs up to `stream_count` functions at a time on `device`. Exiting the context cancels unfinished calls."""

    def __init__(self, device: str, stream_count: int) -> None:
        self._device_config = DeviceConfig.select(device)
        memory_budget = math.inf
        if self._device_config.is_cuda:
            with hold_host_lock():
                torch.cuda.empty_cache()
                memory_budget = torch.cuda.mem_get_info(self._device_config.device)[0] * _MEMORY_FRACTION
        self._scheduler = Scheduler(memory_budget)
        self._thread_pool = ThreadPoolExecutor(stream_count)
        self._thread_local = threading.local()

    def submit[T](self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Schedule `function(*arguments)` on the next free stream."""
        return self._thread_pool.submit(self._run_task, partial(function, *arguments))

    def _run_task[T](self, function: Callable[[], T]) -> T:
        if not hasattr(self._thread_local, "state"):
            with hold_host_lock():
                self._thread_local.state = _ThreadState(self._device_config)
        return self._scheduler.run_task(function, self._thread_local.state.swap)

    def __exit__(self, *exc_info: object) -> None:
        self._scheduler.is_cancelled = True
        self._thread_pool.shutdown(cancel_futures=True)
        with hold_host_lock():
            torch.cuda.empty_cache()


class _ThreadState:
    """A thread's copy of torch's process-wide state."""

    def __init__(self, device_config: DeviceConfig) -> None:
        self._device_config = device_config
        self._flags, self._rng_state = KernelFlags.read(), device_config.get_rng_state()
        if device_config.is_cuda:
            torch.cuda.set_stream(torch.cuda.Stream(device_config.device))
            # A graph keeps drawing from the generator state that it was captured with, so each thread needs one.
            self._generator_state = device_config.cuda_generator.clone_state()

    def swap(self) -> None:
        """Exchange this copy with the process-wide state."""
        device_config = self._device_config
        flags, rng_state = KernelFlags.read(), device_config.get_rng_state()
        if device_config.is_cuda:
            generator_state = device_config.cuda_generator.graphsafe_get_state()
            device_config.cuda_generator.graphsafe_set_state(self._generator_state)
            self._generator_state = generator_state
        self._flags.apply()
        device_config.set_rng_state(self._rng_state)
        self._flags, self._rng_state = flags, rng_state
