"""Applies the transform of a torchgeo dataset, checks that it is deterministic, and finds where it moves nodata."""

import copy
import pickle
import random
from collections.abc import Callable, Mapping
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rslossbench.errors import UserError

type Sample = dict[str, Any]
type ValidMasks = dict[str, Tensor]
"""For "image" and "mask", the [H, W] boolean tensor of the pixels that have data. A missing key means all pixels."""

SAMPLE_KEYS = ("image", "mask")

# A random transform with a probability of 0.5 or 0.05, respectively, passes these checks less than once in 10,000.
_FIRST_SAMPLE_REPEAT_COUNT = 14
_GLOBAL_GENERATOR_REPEAT_COUNT = 200


class CheckedTransform:
    """A transform that raises `UserError` if its output varies. `dataset_name` is for that message."""

    def __init__(self, transform: Callable[[Sample], Sample], dataset_name: str) -> None:
        self._transform, self._dataset_name = transform, dataset_name
        self._is_first_sample = True

    def transform_sample(self, sample: Sample, valid_masks: ValidMasks) -> tuple[Sample, ValidMasks]:
        """Return the transformed sample, and `valid_masks` in its pixel coordinates."""
        generator_state = _get_generator_state()
        output = self._transform_copy(sample)
        repeat_count = 1
        if self._is_first_sample:
            # Drawing a random number proves nothing: torchvision also does so for a probability of 1.
            uses_generator = generator_state != _get_generator_state()
            repeat_count = _GLOBAL_GENERATOR_REPEAT_COUNT if uses_generator else _FIRST_SAMPLE_REPEAT_COUNT
        for _ in range(repeat_count):
            validate_equal_samples(output, self._transform_copy(sample), self._dataset_name)
        self._is_first_sample = False
        return output, {key: self._transform_valid_mask(sample, key, mask) for key, mask in valid_masks.items()}

    def _transform_copy(self, sample: Sample) -> Sample:
        return self._transform(copy.deepcopy(sample))  # a transform may work in place

    def _transform_valid_mask(self, sample: Sample, key: str, valid_mask: Tensor) -> Tensor:
        """Follow the invalid pixels through crops, flips and filters. Failing that, assume that they stay."""
        if valid_mask.all():
            return valid_mask
        # The image can stand in for a mask that the transform uses as integers.
        for propagate, carrier_key in product((self._propagate_nan, self._propagate_change), (key, "image")):
            try:
                output_mask = propagate(sample, carrier_key, valid_mask)
                if not output_mask.any():  # all pixels depend on a statistic of the image
                    continue
                # If all are valid, either a crop has removed the invalid pixels, or the transform discards the marker.
                if not (output_mask.all() and propagate(sample, carrier_key, torch.zeros_like(valid_mask)).all()):
                    return output_mask
            except Exception:  # the transform rejects the marker
                continue
        return valid_mask

    def _propagate_nan(self, sample: Sample, key: str, valid_mask: Tensor) -> Tensor:
        """Return the output pixels that are not NaN if the invalid pixels are."""
        output = self._transform_copy({**sample, key: sample[key].float().masked_fill(~valid_mask, torch.nan)})
        return ~flatten_bands(output[key]).isnan().any(dim=0)

    def _propagate_change(self, sample: Sample, key: str, valid_mask: Tensor) -> Tensor:
        """Return the output pixels that are equal for two values of the invalid pixels, which survive `nan_to_num`."""
        values = sample[key]
        valid_values = (values[..., valid_mask] if valid_mask.any() else values).nan_to_num()
        first, second = (
            self._transform_copy({**sample, key: values.masked_fill(~valid_mask, fill)})[key].nan_to_num()
            for fill in valid_values.aminmax()
        )
        return flatten_bands(first == second).all(dim=0)


def flatten_bands(values: Tensor) -> Tensor:
    """Return a tensor of shape [..., H, W] as [bands, H, W]."""
    return values.reshape(-1, *values.shape[-2:])


def resize_valid_mask(valid_mask: Tensor, values: Tensor) -> Tensor:
    """Return `valid_mask` with the height and width of `values`. A pixel that covers an invalid one is invalid."""
    if valid_mask.shape == values.shape[-2:]:
        return valid_mask
    return F.adaptive_max_pool2d((~valid_mask)[None].float(), values.shape[-2:])[0] == 0


def validate_equal_samples(first: Mapping[str, Any], second: Mapping[str, Any], dataset_name: str) -> None:
    """Raise `UserError` if two reads of one sample have different images or masks."""
    for key in first.keys() & SAMPLE_KEYS:
        if not np.array_equal(np.asarray(first[key]), np.asarray(second[key]), equal_nan=True):
            raise UserError(
                f"The {key} of a sample of {dataset_name} differs between two reads, so equal run ids would have "
                "different data. Remove the random operations from its `transforms`. Training augments the crops."
            )


def _get_generator_state() -> bytes:
    return pickle.dumps([random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()])
