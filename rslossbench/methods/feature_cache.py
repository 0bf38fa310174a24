"""Stores a frozen encoder's features in the scene cache, so that other runs on the same imagery do not compute them."""

import hashlib
import shutil
import weakref
from contextlib import suppress
from functools import cached_property, partial
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rslossbench._utils.filesystem import get_cache_directory
from rslossbench._utils.hashing import hash_json
from rslossbench.data.cache import ArrayCache, ArrayChunks
from rslossbench.errors import UserError
from rslossbench.models.frozen.base import FrozenEncoderNetwork

_PIXELS_PER_ENTRY = 2**16
_MAX_BYTES_PER_NETWORK = 2**32
_MAX_FREE_SPACE_FRACTION = 0.25  # entries in use are not evicted, and the run directory needs space too


class FeatureCache:
    """An `EncodeFunction` for CPU tensors. An entry's key is a hash of the encoder and of the pixel values.

    Args:
        network: The network. Its encoder must have its final weights by the first call.
    """

    def __init__(self, network: FrozenEncoderNetwork) -> None:
        self._network = cast(FrozenEncoderNetwork, weakref.proxy(network))  # the network holds this cache
        self._arrays = ArrayCache()
        # `_arrays` keeps each entry's callback for repairs. The callbacks share this list, so they retain no pixels.
        self._current_images: list[Tensor] = []
        self._remaining_bytes = _get_max_bytes()

    @cached_property
    def _encoder_hash(self) -> str:
        return self._network.identify_encoder()

    def __call__(self, images: Tensor) -> Tensor:
        """Return the features of normalized [N, bands, H, W] images."""
        images_per_entry = max(1, _PIXELS_PER_ENTRY // images[0, 0].numel())
        # Not torch.cat, which rejects float16 under bfloat16 autocast.
        return torch.from_numpy(np.concatenate([self._get_features(chunk) for chunk in images.split(images_per_entry)]))

    def _get_features(self, images: Tensor) -> NDArray[np.float16]:
        if self._remaining_bytes > 0:
            with suppress(UserError):  # a full or read-only cache costs only time
                self._current_images[:] = [images]
                iter_chunks = partial(_iter_features, self._network, self._current_images)
                arrays = self._arrays.get_or_create(self._compute_key(images), len(images), iter_chunks, on_disk=True)
                features = np.asarray(arrays["features"][:])
                self._remaining_bytes -= features.nbytes
                return features
            self._remaining_bytes = 0
        return self._network.encode(images).numpy()

    def _compute_key(self, images: Tensor) -> str:
        precision = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else images.dtype
        pixel_hash = hashlib.sha256(images.permute(0, 2, 3, 1).contiguous().numpy()).hexdigest()
        return hash_json([self._encoder_hash, str(precision), list(images.shape), pixel_hash])


def _iter_features(network: FrozenEncoderNetwork, image_batches: list[Tensor]) -> ArrayChunks:
    for images in image_batches:
        yield {"features": network.encode(images).numpy()}


def _get_max_bytes() -> int:
    """Return the size of the features that one network may store, given the free space for the cache directory."""
    directory = get_cache_directory().absolute()
    for path in (directory, *directory.parents):  # the directory may not exist yet
        with suppress(OSError):
            return min(_MAX_BYTES_PER_NETWORK, int(shutil.disk_usage(path).free * _MAX_FREE_SPACE_FRACTION))
    return 0
