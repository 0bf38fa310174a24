"""Applies the augmentations of a run to its batches, with random numbers that depend only on the seed and the step."""

import math
import random
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from rslossbench.augmentations.base import GeometricAugmentation, MixingAugmentation
from rslossbench.augmentations.geometric import Flips, Identity
from rslossbench.augmentations.mixing import MixedLabelSets
from rslossbench.augmentations.resampling import compute_context, resample_windows
from rslossbench.config import RunConfig
from rslossbench.data.scenes import TrainingPixels
from rslossbench.errors import Unsuitable, UserError
from rslossbench.labels.label_sets import LabelSets
from rslossbench.registry.augmentation_chain import list_augmentations
from rslossbench.registry.component import Component
from rslossbench.registry.registry import get_registry
from rslossbench.training.device import DeviceConfig

_STATISTICS_ARGUMENTS = {"band_mean": np.mean, "band_std": np.std}


@dataclass(frozen=True)
class _Term:
    component: Component
    augmentation: Any
    stream_key: tuple[int, int]
    """Selects its random numbers, which thus do not depend on the other terms or on the path of its file."""


class Augmenter:
    """The augmentations of a run. Geometric ones come first, then flips, the others in order, and region mixing.

    Args:
        component: An augmentation or a chain.
        options: Its serialized options.
        modalities: The number of bands of each modality.
        sample_pixels: Returns training pixels. It is called only if an augmentation takes the band statistics.
        device_config: The device of the batches.

    Raises:
        UserError: If an option is invalid, or a factory does not return an augmentation.
    """

    def __init__(
        self,
        component: Component,
        options: Mapping[str, Any],
        modalities: Mapping[str, int],
        sample_pixels: Callable[[], TrainingPixels],
        device_config: DeviceConfig,
    ) -> None:
        self._device_config = device_config
        self._geometric_terms: list[_Term] = []
        self._batch_terms: list[_Term] = []
        self._mixing_terms: list[_Term] = []
        self.applies_symmetries = False

        @cache
        def compute_statistic(name: str) -> Tensor:
            statistic: Any = _STATISTICS_ARGUMENTS[name]
            return torch.from_numpy(statistic(sample_pixels().values, axis=0, dtype=np.float64)).float()

        names: list[str] = []
        for term, term_options in list_augmentations(component, options):
            names.append(name := term.name.rpartition(":")[2])
            stream_key = zlib.crc32(name.encode()), names.count(name)
            statistics = {
                key: compute_statistic(key).to(device_config.device, copy=True)
                for key in filter(term.accepts_argument, _STATISTICS_ARGUMENTS)
            }
            with self._seed_generators(*stream_key):
                augmentation = term.create(
                    options=term.parse_options(term_options), modalities=dict(modalities), **statistics
                )
            self._add_term(_Term(term, augmentation, stream_key))

    @classmethod
    def from_config(
        cls,
        config: RunConfig,
        modalities: Mapping[str, int],
        sample_pixels: Callable[[], TrainingPixels],
        device_config: DeviceConfig,
    ) -> Self:
        """Create the augmentations that `config.augment` names.

        Raises:
            Unsuitable: If one of them has no effect with the run's crop or batch size.
        """
        component = get_registry().get("augment", config.augment)
        augmenter = cls(component, config.options.get("augment", {}), modalities, sample_pixels, device_config)
        if config.crop == 1 and (terms := augmenter._geometric_terms + augmenter._mixing_terms):
            raise Unsuitable(f"The {terms[0].component} needs a --crop above 1. Remove it from --augment.")
        if config.batch_size == 1 and (terms := augmenter._mixing_terms):
            raise Unsuitable(f"The {terms[0].component} needs a --batch-size above 1.")
        return augmenter

    def _add_term(self, term: _Term) -> None:
        augmentation = term.augmentation
        if isinstance(augmentation, nn.Module):
            augmentation.to(self._device_config.device)
        if isinstance(augmentation, Identity):
            self.applies_symmetries |= isinstance(augmentation, Flips)
        elif isinstance(augmentation, GeometricAugmentation):
            self._geometric_terms.append(term)
        elif isinstance(augmentation, MixingAugmentation):
            self._mixing_terms.append(term)
        elif callable(augmentation):
            self._batch_terms.append(term)
        else:
            raise UserError(f"The {term.component} must create a callable that takes and returns images and target.")

    def get_context(self, crop: int) -> int:
        """Return the pixels that `resample_crops` needs at each edge of a crop, or 0 if nothing is resampled."""
        extents = [term.augmentation.max_extent for term in self._geometric_terms]
        return max(1, compute_context(crop, math.prod(extents))) if extents else 0

    def resample_crops(
        self, images: Tensor, codes: Tensor, step: int, seed: int, context: int
    ) -> tuple[Tensor, Tensor]:
        """Apply the geometric augmentations to windows that have `context` extra pixels at each edge."""
        matrices = []
        for term in self._geometric_terms:
            with self._seed_generators(*term.stream_key, seed, step):
                matrices.append(term.augmentation.sample_matrices(len(images)).float())
        return resample_windows(images, codes, reduce(torch.matmul, matrices), context)

    @torch.no_grad()
    def augment_batch(self, images: Tensor, target: LabelSets, step: int, seed: int) -> tuple[Tensor, LabelSets]:
        """Apply the augmentations that follow the flips. With region mixing, the target is a `MixedLabelSets`.

        Raises:
            UserError: If an augmentation returns anything but images and label sets of the shapes that it received.
        """
        for term in self._batch_terms:
            with self._seed_generators(*term.stream_key, seed, step):
                result = term.augmentation(images, target)
            if _describe_batch(result) != (expected := _describe_batch((images, target))):
                raise UserError(
                    f"The {term.component} must return (images, target) as it received them, {expected}, "
                    f"not {_describe_batch(result)}."
                )
            # A new instance, since the cached properties are stale after an in-place change.
            images, target = result[0].contiguous(), replace(result[1], codes=result[1].codes.contiguous())
        origins = None
        for term in self._mixing_terms:
            with self._seed_generators(*term.stream_key, seed, step):
                term_origins = term.augmentation.sample_origins(images, target)
            origins = term_origins if origins is None else origins.gather(0, term_origins)
        if origins is not None:
            target = MixedLabelSets(**target.get_tensors(), background=target.background, origins=origins)
        return images, target

    @contextmanager
    def _seed_generators(self, *keys: int) -> Iterator[None]:
        """Seed the global generators of torch, NumPy and Python within the block, and restore them on exit."""
        seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed ^ 1)  # with an equal seed, it would repeat torch's bits
        try:
            with self._device_config.fork_rng(seed):
                yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _describe_batch(value: object) -> str:
    """Return the types, shapes and devices in `value`, as text."""
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe_batch, value))})"
    if isinstance(value, LabelSets):
        return f"LabelSets with codes {_describe_batch(value.codes)}"
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)} on {value.device}"
    return type(value).__name__
