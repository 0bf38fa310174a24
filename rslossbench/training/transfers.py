"""Asynchronous device-to-host copies."""

import torch
from torch import Tensor

from rslossbench._utils.scheduling import raise_if_cancelled, release_host_lock


class Download:
    """A copy of `tensors` to the host, which is queued on the current stream."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
        self._event = None
        if tensors[0].is_cuda:
            self._event = torch.cuda.current_stream(tensors[0].device).record_event(torch.cuda.Event(blocking=True))

    @property
    def is_ready(self) -> bool:
        """Whether the copy has completed."""
        return self._event is None or bool(self._event.query())

    def wait(self) -> list[Tensor]:
        """Return the host tensors once the copy has completed. The host lock is released while waiting."""
        if self._event is None or not self.is_ready:
            with release_host_lock():
                if self._event:
                    self._event.synchronize()
        raise_if_cancelled()
        return self._tensors
