"""Converts sampled crops to augmented training batches on the device."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import batched
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rslossbench.data.sampling import CropBatch, CropSampler
from rslossbench.data.scenes import LabelledScene
from rslossbench.labels.label_sets import LabelSets
from rslossbench.training.augmenter import Augmenter
from rslossbench.training.device import DeviceConfig
from rslossbench.training.device_cache import DeviceSceneCache, load_codes, load_pixels

type Batch = tuple[Tensor, LabelSets]
"""[N, crop, crop, bands] pixel values, and their label sets."""

_PREFETCH_BATCH_COUNT = 3
_MAX_BATCHES_PER_CHUNK = 10
_MAX_VALUES_PER_CHUNK = 2**23


class BatchLoader:
    """Loads the batch of any training step. `loader[step]` and `iter_batches` return equal batches.

    Args:
        sampler: Selects the crops of each step, and their flips and rotations.
        background: The index of the background class, if there is one.
        device_config: The device that receives the batches.
        augmenter: The augmentations, which also determine whether `sampler` selects flips.
    """

    def __init__(
        self,
        sampler: CropSampler,
        background: int | None,
        device_config: DeviceConfig,
        augmenter: Augmenter | None = None,
    ) -> None:
        if augmenter:
            context = augmenter.get_context(sampler.crop)
            sampler = replace(sampler, applies_symmetries=augmenter.applies_symmetries, context=context)
        self.sampler = sampler
        self._augmenter = augmenter
        self._device_config = device_config
        source_tables = [
            LabelSets.from_label_table(torch.zeros(1).long(), source.label_table, background)
            for source in sampler.sources
        ]
        self._source_tables = LabelSets.cat(source_tables).to(device_config.device)

    def __getitem__(self, step: int) -> Batch:
        return self._upload_batch(step, self.sampler.sample_crops(step))

    def iter_batches(self, steps: range) -> Iterator[Batch]:
        """Yield the batches of `steps`. They are cropped on the device if the scenes fit in its memory."""
        scenes = [scene for source in self.sampler.sources for scene in source.scenes]
        pixels = load_pixels([scene.imagery for scene in scenes], self._device_config, may_evict=True)
        codes = load_codes([scene.codes for scene in scenes], self._device_config) if pixels else None
        if pixels and codes:
            scene_indices = {scene: index for index, scene in enumerate(scenes)}
            yield from self._crop_on_device(steps, scene_indices, pixels, codes)
        elif self._device_config.device.type == "cpu":  # the step uses every core, so prefetching gains nothing
            yield from (self[step] for step in steps)
        else:
            yield from map(self._upload_batch, steps, prefetch_crops(self.sampler, steps))

    def _crop_on_device(
        self,
        steps: range,
        scene_indices: Mapping[LabelledScene, int],
        pixels: DeviceSceneCache,
        codes: DeviceSceneCache,
    ) -> Iterator[Batch]:
        """Crop the batches of several steps with one set of kernel launches."""
        sampler, output_size = self.sampler, self.sampler.output_size
        values_per_batch = sampler.batch_size * (sampler.crop + 2 * sampler.context) ** 2 * pixels.values.shape[1]
        batches_per_chunk = min(_MAX_BATCHES_PER_CHUNK, max(1, _MAX_VALUES_PER_CHUNK // values_per_batch))
        for chunk_steps in batched(steps, batches_per_chunk):
            positions = [sampler.get_positions(step) for step in chunk_steps]
            corners = [(scene_indices[scene], top, left) for batch in positions for scene, top, left in batch.corners]
            yield from self._assemble_batches(
                chunk_steps,
                pixels.read_windows(corners, output_size, output_size, sampler.margin + sampler.context),
                codes.read_windows(corners, output_size, output_size, sampler.context, pads_with_zeros=True),
                *self._upload(np.concatenate([[batch.sources, batch.symmetries] for batch in positions], axis=1)),
            )

    def _upload(self, array: NDArray[Any]) -> Tensor:
        return self._device_config.to_device(torch.from_numpy(array))

    def _upload_batch(self, step: int, crops: CropBatch) -> Batch:
        arrays: list[NDArray[Any]] = [crops.images, crops.codes, crops.sources, crops.symmetries]
        return next(self._assemble_batches([step], *map(self._upload, arrays)))

    def _assemble_batches(
        self, steps: Sequence[int], images: Tensor, codes: Tensor, sources: Tensor, symmetries: Tensor
    ) -> Iterator[Batch]:
        """Augment the concatenated crops of `steps`, and attach the label table of each crop's source."""
        sampler, augmenter, tables = self.sampler, self._augmenter, self._source_tables
        if augmenter and sampler.context:
            windows = zip(images.split(sampler.batch_size), codes.split(sampler.batch_size), steps, strict=True)
            crops = [augmenter.resample_crops(*window, sampler.seed, sampler.context) for window in windows]
            images, codes = map(torch.cat, zip(*crops, strict=True))
        tensors = (
            _apply_dihedral_transform(images, symmetries),
            _apply_dihedral_transform(codes, symmetries).long(),
            *(table[sources] for table in (tables.members, tables.plain, tables.annotated)),
        )
        splits = [tensor.split(sampler.batch_size) for tensor in tensors]
        for step, batch_images, batch_codes, members, plain, annotated in zip(steps, *splits, strict=True):
            batch = batch_images, LabelSets(batch_codes, members, plain, annotated, tables.background)
            yield augmenter.augment_batch(*batch, step, sampler.seed) if augmenter else batch


def prefetch_crops(sampler: CropSampler, steps: range) -> Iterator[CropBatch]:
    """Yield the crops of `steps` in order, while background threads read those of the next steps."""
    with ThreadPoolExecutor(_PREFETCH_BATCH_COUNT) as pool:
        futures = deque(pool.submit(sampler.sample_crops, step) for step in steps[:_PREFETCH_BATCH_COUNT])
        for step in steps[_PREFETCH_BATCH_COUNT:]:
            futures.append(pool.submit(sampler.sample_crops, step))
            yield futures.popleft().result()
        yield from (future.result() for future in futures)


def _apply_dihedral_transform(batch: Tensor, symmetries: Tensor) -> Tensor:
    """Flip and rotate each sample of an [N, size, size, ...] batch by its symmetry index, in a single copy."""
    batch_size, size = batch.shape[:2]
    sample_offsets = torch.arange(batch_size, device=batch.device)[:, None] * size**2
    indices = _get_dihedral_permutations(size, batch.device)[symmetries] + sample_offsets
    return batch.flatten(0, 2).index_select(0, indices.flatten()).view(batch.shape)


@cache
def _get_dihedral_permutations(size: int, device: torch.device) -> Tensor:
    """Return the [8, size * size] pixel permutations of a square's symmetries."""
    indices = torch.arange(size**2).view(size, size)
    permutations = [grid.rot90(rotation).flatten() for grid in (indices, indices.flip(1)) for rotation in range(4)]
    return torch.stack(permutations).to(device)  # a blocking copy, so that every stream can read it
