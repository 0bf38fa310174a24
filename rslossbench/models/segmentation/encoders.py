"""Builds the encoders that smp's `tu-` adapter does not cover, with the interface that smp's decoders expect."""

import math
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from segmentation_models_pytorch.encoders import encoders as smp_encoders
from segmentation_models_pytorch.encoders.timm_vit import sample_block_indices_uniformly
from torch import Tensor, nn
from torch.nn import functional as F

from rslossbench.models.segmentation.encoder_names import get_patch_size, is_smp_encoder
from rslossbench.models.segmentation.encoder_weights import create_smp_encoder, create_timm_encoder

type EncoderFactory = Callable[..., nn.Module]
"""Takes smp's `depth` and `output_stride` as keyword arguments."""

_FINEST_LEVEL = 2  # level n has stride 2**n


class VitPyramid(nn.Module):
    """Resizes the outputs of evenly spaced blocks of a plain vision transformer to strides 4, 8, 16 and 32.

    It adds no parameters, so freezing it leaves no random layer untrained.

    Args:
        model: The timm model, built for inputs of `input_size` pixels.
        input_size: The size to which each input is resized: a multiple of the patch size.
        band_count: The number of input channels.
        depth: The number of levels after the input. As for smp's other transformers, that of stride 2 is empty.
        output_stride: The maximum stride of a level.
    """

    def __init__(self, model: Any, input_size: int, band_count: int, depth: int, output_stride: int) -> None:
        super().__init__()
        if depth < _FINEST_LEVEL:
            raise ValueError(f"a plain vision transformer needs a depth of at least {_FINEST_LEVEL}, not {depth}")
        self.model, self.input_size = model, input_size
        self.strides = [min(2**level, output_stride) for level in range(_FINEST_LEVEL, depth + 1)]
        self.output_stride = self.strides[-1]
        indices = sample_block_indices_uniformly(len(self.strides), len(model.feature_info))
        self.block_indices = [max(index, 0) for index in indices]
        self.out_channels = [band_count, 0, *(model.feature_info[index]["num_chs"] for index in self.block_indices)]

    def make_dilated(self, output_stride: int) -> None:
        """Do nothing: smp calls this, and the constructor has applied `output_stride`."""

    def set_in_channels(self, band_count: int, pretrained: bool) -> None:
        """Do nothing: smp calls this, and `model` was built for the bands."""

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return [N, bands, H, W] `images`, an empty level, and an [N, channels, h, w] map for each stride."""
        height, width = images.shape[2:]
        indices = sorted(set(self.block_indices))
        resized = _resize(images, self.input_size, self.input_size)
        outputs = self.model.forward_intermediates(resized, indices=indices, norm=True, intermediates_only=True)
        levels = [
            _resize(outputs[indices.index(index)], math.ceil(height / stride), math.ceil(width / stride))
            for index, stride in zip(self.block_indices, self.strides, strict=True)
        ]
        return [images, images[:, :0, ::2, ::2], *levels]


def _resize(images: Tensor, height: int, width: int) -> Tensor:
    return images if images.shape[2:] == (height, width) else F.interpolate(images, (height, width), mode="bilinear")


def get_encoder_factory(encoder: str, weights: str, band_count: int, crop: int) -> EncoderFactory | None:
    """Return the factory of one of smp's own encoders or of a plain vision transformer, or None for another encoder."""
    if is_smp_encoder(encoder):
        return partial(create_smp_encoder, encoder, weights, band_count)
    if not (patch_size := get_patch_size(encoder)):
        return None
    input_size = patch_size * math.ceil(crop / patch_size)

    def create_pyramid(depth: int, output_stride: int) -> nn.Module:
        model = create_timm_encoder(encoder, weights, band_count, img_size=input_size)
        return VitPyramid(model, input_size, band_count, depth, output_stride)

    return create_pyramid


@contextmanager
def register_encoder(factory: EncoderFactory) -> Iterator[str]:
    """Yield a name under which smp calls `factory`. Build with smp's default of 3 bands, so that it adapts no layer."""
    name = uuid.uuid4().hex
    smp_encoders[name] = {"encoder": factory, "params": {}}
    try:
        yield name
    finally:
        del smp_encoders[name]


def pad_inputs(network: nn.Module, padding: int) -> None:
    """Make `network` pad the bottom and right of its input by `padding` pixels, and remove them from its logits."""
    # Hooks, since a wrapper would make the keys of the state dict depend on the crop size.
    if padding:
        network.register_forward_pre_hook(lambda _, inputs: F.pad(inputs[0], (0, padding, 0, padding)))
        network.register_forward_hook(lambda _, inputs, logits: logits[..., :-padding, :-padding])
