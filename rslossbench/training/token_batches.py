"""Trains the decoder of a frozen encoder on a fixed set of batches, whose tokens are computed once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rslossbench.augmentations.mixing import MixedLabelSets
from rslossbench.training.batches import Batch
from rslossbench.training.normalized_network import NormalizedNetwork

_MAX_TOKEN_BYTES = 2**31
_LABEL_STRIDE = 2  # the decoder's logits are coarser than this, and the loss costs a quarter as much


class TokenBatches:
    """Replays batches of tokens, in a new order for each epoch, with the labels of every second row and column.

    Args:
        batches: The batches of pixels. Those beyond `_MAX_TOKEN_BYTES` of tokens are not read.
        compute_tokens: Maps [N, H, W, bands] pixel values to [N, rows, columns, channels] tokens.
        seed: Seeds the order.

    Attributes:
        batches: The tokens and the labels of all their pixels, with uint8 codes.
    """

    def __init__(self, batches: Iterable[Batch], compute_tokens: Callable[[Tensor], Tensor], seed: int) -> None:
        self.batches: list[Batch] = []
        self._seed = seed
        for images, target in batches:
            tokens = compute_tokens(images)
            if isinstance(target, MixedLabelSets):
                origins = _resize_origins(target.origins, tokens.shape[1])
                target = _TokenMixedLabelSets(
                    **target.get_tensors() | {"origins": origins}, background=target.background
                )
            self.batches.append((tokens, replace(target, codes=target.codes.to(torch.uint8))))
            if (len(self.batches) + 1) * tokens.nbytes > _MAX_TOKEN_BYTES:
                break

    def iter_batches(self, steps: range) -> Iterator[Batch]:
        """Yield the batches of `steps`. Each depends only on the seed and the step."""
        for step in steps:
            epoch, position = divmod(step, len(self.batches))
            index = int(np.random.default_rng([self._seed, epoch]).permutation(len(self.batches))[position])
            tokens, target = self.batches[index]
            # Alternating offsets center the labels on the logits.
            crop = target.codes.shape[1]
            offset = min((index + epoch) % _LABEL_STRIDE, crop - 1)
            pixels = slice(offset, offset + _LABEL_STRIDE * _get_output_size(crop), _LABEL_STRIDE)
            yield tokens.float(), replace(target, codes=target.codes[:, pixels, pixels].long())


class DecoderNetwork(NormalizedNetwork):
    """Maps the tokens of `TokenBatches` to logits for its labels.

    Args:
        decoder: The decoder of a `FrozenEncoderNetwork`.
        crop: The side of the crops, in pixels.
    """

    def __init__(self, decoder: nn.Module, crop: int) -> None:
        super().__init__(decoder, band_count=0)
        self._size = [_get_output_size(crop)] * 2

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the [N, C, h, w] logits of [N, rows, columns, channels] tokens."""
        logits: Tensor = self.network(pixels.permute(0, 3, 1, 2), self._size)
        return logits


@dataclass(frozen=True, eq=False)
class _TokenMixedLabelSets(MixedLabelSets):
    """Mixes entire tokens, so `origins` has the shape `[N, rows, columns]`."""

    def unmix_logits(self, logits: Tensor) -> Tensor:
        """Return [N, C, h, w] `logits` of the mixed tokens in the order of the labels."""
        origins = _resize_origins(self.origins, logits.shape[2])
        return torch.empty_like(logits).scatter(0, origins[:, None].expand_as(logits), logits)


def _resize_origins(origins: Tensor, size: int) -> Tensor:
    return F.interpolate(origins[:, None].float(), size, mode="nearest-exact")[:, 0].long()


def _get_output_size(crop: int) -> int:
    return max(1, crop // _LABEL_STRIDE)
