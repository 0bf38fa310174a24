"""The interface of a network whose decoder trains on the stored features of a frozen encoder."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

type EncodeFunction = Callable[[Tensor], Tensor]
"""Maps normalized [N, bands, H, W] images to float16 [N, rows, columns, features] tokens."""


class FrozenEncoderNetwork(nn.Module):
    """A frozen `encoder` and a trainable `decoder`.

    Attributes:
        decoder: Maps [N, channels, rows, columns] tokens and an output size to [N, C, *size] logits.
        feature_count: How many of the tokens' first channels are the encoder's features.
        cached_crops: The maximum number of distinct training crops.
        crop_seed: Seeds those crops and their augmentations.
        encode_cached: If set, replaces `encode` in `compute_tokens`.
    """

    decoder: nn.Module
    feature_count: int
    cached_crops: int
    crop_seed: int
    encode_cached: EncodeFunction | None = None

    def encode(self, images: Tensor) -> Tensor:
        """Return the encoder's features, as an `EncodeFunction`."""
        raise NotImplementedError

    def identify_encoder(self) -> str:
        """Return a hash of the weights and code that `encode` depends on."""
        raise NotImplementedError

    def compute_tokens(self, images: Tensor) -> Tensor:
        """Map normalized [N, bands, H, W] images to the decoder's float16 [N, rows, columns, channels] input."""
        raise NotImplementedError

    def get_input_statistics(self, values: NDArray[np.float32]) -> NDArray[np.float32] | None:
        """Return the [2, bands] mean and standard deviation for data like the [N, bands] `values`, or None."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        """Map normalized [N, bands, H, W] images to [N, C, H, W] logits."""
        logits: Tensor = self.decoder(self.compute_tokens(images).float().permute(0, 3, 1, 2), images.shape[2:])
        return logits
