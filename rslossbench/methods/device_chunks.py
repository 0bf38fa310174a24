"""Keeps a network's predictions on the device, where they are scored. They are downloaded only when read."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rslossbench.data.scenes import Imagery
from rslossbench.metrics import NO_PREDICTION, ConfusionCounts
from rslossbench.training.device import DeviceConfig
from rslossbench.training.divergence import check_output, find_best_classes
from rslossbench.training.transfers import Download

_MIN_GPU_VALUES_PER_CHUNK = 2**23  # each chunk makes the host wait for the device


@dataclass(frozen=True, eq=False)
class DeviceChunk:
    """A `PredictionChunk` of device tensors."""

    rows: slice
    device_classes: Tensor
    device_scores: Tensor
    device_config: DeviceConfig

    @cached_property
    def classes(self) -> NDArray[np.uint8]:
        """The [rows, W] class indices, on the host."""
        return self.device_classes.cpu().numpy()

    @cached_property
    def scores(self) -> NDArray[np.float32]:
        """The [C, rows, W] scores, on the host."""
        return self.device_scores.cpu().numpy()

    def count_pixels(self, members: NDArray[np.bool_], codes: NDArray[Any]) -> ConfusionCounts:
        """Compare the prediction with [rows, W] `codes` on the device, and download only the counts."""
        code_count, num_classes = members.shape
        device_codes = self.device_config.to_device(torch.from_numpy(codes.copy())).int()
        pair_indices = device_codes * (num_classes + 1) + self.device_classes.clamp(max=num_classes)
        counts = pair_indices.flatten().bincount(minlength=code_count * (num_classes + 1))
        return ConfusionCounts.from_counts(members, counts.view(code_count, -1).cpu().numpy())


def make_device_chunks(
    blocks: Iterable[tuple[Imagery, int, Tensor]], device_config: DeviceConfig
) -> Iterator[DeviceChunk]:
    """Convert the score blocks of `Tiling.blend_tiles` to chunks. On a GPU, consecutive blocks of a scene are joined.

    Raises:
        DivergenceError: If a score is NaN.
    """
    pending_blocks: list[Tensor] = []
    for imagery, top, block in blocks:
        pending_blocks.append(block)
        bottom = top + block.shape[1]
        can_join_next = device_config.is_asynchronous and bottom < imagery.shape[0]
        if can_join_next and sum(map(torch.numel, pending_blocks)) < _MIN_GPU_VALUES_PER_CHUNK:
            continue
        scores = torch.cat(pending_blocks, dim=1) if len(pending_blocks) > 1 else block
        pending_blocks = []
        rows = slice(bottom - scores.shape[1], bottom)
        classes, has_nan = find_best_classes(scores, dim=0)
        if (nodata_mask := imagery.get_nodata_mask(rows)) is not None:
            classes.masked_fill_(device_config.to_device(torch.from_numpy(nodata_mask)), NO_PREDICTION)
        check_output(*Download(has_nan).wait())
        yield DeviceChunk(rows, classes, scores, device_config)
