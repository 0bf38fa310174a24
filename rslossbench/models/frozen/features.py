"""Computes the features of a vision transformer. A change of this module's code invalidates the cached features."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


@torch.no_grad()
def compute_features(encoder: Any, images: Tensor, token_size: int) -> Tensor:
    """Return the mean output of the blocks at 1/2, 3/4 and all of the encoder's depth.

    Args:
        encoder: A plain vision transformer of timm that accepts any input size.
        images: Normalized [N, bands, H, W] images.
        token_size: The side of the pixels that one token covers. The images are resized accordingly.

    Returns:
        A float16 tensor of shape [N, rows, columns, features].
    """
    patch_size, depth = encoder.patch_embed.patch_size[0], len(encoder.blocks)
    size = [patch_size * max(1, round(length / token_size)) for length in images.shape[2:]]
    indices = sorted({max(0, depth * quarters // 4 - 1) for quarters in (2, 3, 4)})
    resized = F.interpolate(images, size, mode="bicubic")
    outputs = encoder.forward_intermediates(resized, indices=indices, norm=True, intermediates_only=True)
    return torch.stack(outputs).mean(dim=0).permute(0, 2, 3, 1).to(torch.float16, memory_format=torch.contiguous_format)
