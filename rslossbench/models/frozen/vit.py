"""The `frozen-vit` and `light-frozen-vit` models, which are the defaults for partial labels."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self, cast

import numpy as np
import timm
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from rslossbench._utils.hashing import hash_code
from rslossbench.errors import Unsuitable, UserError
from rslossbench.models.frozen import features
from rslossbench.models.frozen.base import FrozenEncoderNetwork
from rslossbench.models.segmentation.encoder_names import describe_timm_model, get_patch_size
from rslossbench.models.segmentation.encoder_weights import create_timm_encoder

_DETAIL_SIZE = 8  # the side of the pixels that are stored with each token
_DETAIL_WIDTH = 24
_DILATIONS = (1, 2, 4)
_FEATURE_DROPOUT = 0.1
_BYTE_MAXIMUM = 255
_MIN_BYTE_STD = 10

_Count = Annotated[int, Field(ge=1)]
_Seed = Annotated[int, Field(ge=0)]


class FrozenVit(FrozenEncoderNetwork):
    """A small convolutional decoder on the first blocks of a frozen vision transformer, by default DINOv2-S.

    The image is enlarged so that a token covers `token_size` pixels a side, and passes `depth` blocks. The decoder
    has `width` channels, and a branch that reads the pixels for finer boundaries. It trains on at most `cached_crops`
    crops, whose features are computed once. `crop_seed` selects these crops, so all seeds of a grid share them.
    """

    budget: ClassVar[Mapping[str, Any]] = {
        "encoder": "vit_small_patch14_dinov2.lvd142m",
        "weights": "pretrained",
        "steps": 600,
        "batch_size": 16,
        "crop": 128,
        "lr": 5e-3,
        "weight_decay": 0.05,
        "augment": "flips+scale+rotation",
    }

    def __init__(
        self,
        bands: int,
        classes: int,
        encoder: str,
        weights: str,
        depth: _Count = 8,
        token_size: _Count = 8,
        width: _Count = 48,
        cached_crops: _Count = 1600,
        crop_seed: _Seed = 0,
    ) -> None:
        super().__init__()
        self.encoder: Any = _create_encoder(encoder, weights, bands, depth)
        self.feature_count = cast(int, self.encoder.embed_dim)
        self.decoder = _Decoder(self.feature_count, bands, classes, width)
        self.token_size, self.cached_crops, self.crop_seed = token_size, cached_crops, crop_seed
        # Attention makes larger tiles slower for each pixel.
        self.prediction_tile, self.prediction_overlap = 32 * token_size, 2 * token_size
        self._encoder_name = encoder

    def train(self, mode: bool = True) -> Self:
        """Set the decoder's mode. The encoder stays in evaluation mode."""
        super().train(mode)
        self.encoder.eval()
        return self

    def encode(self, images: Tensor) -> Tensor:
        """Return the float16 [N, rows, columns, features] tokens of normalized [N, bands, H, W] images."""
        return features.compute_features(self.encoder, images, self.token_size)

    def identify_encoder(self) -> str:
        """Return a hash of the weights and code that `encode` depends on."""
        versions = [hash_code(features.__name__), timm.__version__, torch.__version__]
        digest = hashlib.sha256(repr([self._encoder_name, self.token_size, versions]).encode())
        for tensor in self.encoder.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy())
        return digest.hexdigest()

    def compute_tokens(self, images: Tensor) -> Tensor:
        """Return each token's features, followed by its pixels."""
        tokens = (self.encode_cached or self.encode)(images)
        pixels = F.interpolate(images, [_DETAIL_SIZE * length for length in tokens.shape[1:3]], mode="bilinear")
        limit = torch.finfo(tokens.dtype).max
        pixels = F.pixel_unshuffle(pixels.clamp(-limit, limit), _DETAIL_SIZE).permute(0, 2, 3, 1)
        with torch.autocast(images.device.type, enabled=False):  # bfloat16 autocast on a CPU rejects float16 in `cat`
            return torch.cat([tokens, pixels.to(tokens.dtype)], dim=3)

    def get_input_statistics(self, values: NDArray[np.float32]) -> NDArray[np.float32] | None:
        """Return the encoder's published statistics for 8-bit RGB, since it cannot adapt to other ones."""
        config = timm.get_pretrained_cfg(self._encoder_name)
        is_8_bit = values.min() >= 0 and values.max() <= _BYTE_MAXIMUM and values.std(axis=0).min() >= _MIN_BYTE_STD
        if config is None or len(config.mean) != values.shape[1] or not is_8_bit:
            return None
        return np.array([config.mean, config.std], dtype=np.float32) * _BYTE_MAXIMUM


class LightFrozenVit(FrozenVit):
    """`frozen-vit` with larger tokens, fewer crops and fewer steps. It takes the same options."""

    budget: ClassVar[Mapping[str, Any]] = {**FrozenVit.budget, "steps": 300, "batch_size": 12, "crop": 192}

    def __init__(
        self,
        bands: int,
        classes: int,
        encoder: str,
        weights: str,
        depth: _Count = 8,
        token_size: _Count = 12,
        width: _Count = 48,
        cached_crops: _Count = 600,
        crop_seed: _Seed = 0,
    ) -> None:
        super().__init__(bands, classes, encoder, weights, depth, token_size, width, cached_crops, crop_seed)


def _create_encoder(encoder: str, weights: str, band_count: int, depth: int) -> nn.Module:
    """Return the first `depth` blocks of a plain vision transformer, frozen."""
    if get_patch_size(encoder) is None:
        raise Unsuitable(f"This model needs a plain vision transformer, unlike {encoder!r}. Use --model unet.")
    keys = describe_timm_model(encoder).state_dict
    depth = min(depth, len({key.split(".")[1] for key in keys if key.startswith("blocks.")}))
    # timm loads its published weights strictly, and the weights of an earlier run lack the later blocks.
    arguments = {} if weights == "imagenet" else {"depth": depth}
    try:
        model = create_timm_encoder(encoder, weights, band_count, dynamic_img_size=True, **arguments)
    except UserError as error:
        if weights == "imagenet":
            raise UserError(f"{error} With FILE, also pass --model frozen-vit, or the model is unet.") from error
        raise
    cast(Any, model).prune_intermediate_layers([depth - 1])
    return model.requires_grad_(False).eval()


def _create_block(in_channels: int, out_channels: int, kernel_size: int, **arguments: Any) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, bias=False, **arguments)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class _Decoder(nn.Module):
    """Mixes neighboring tokens, and merges them with the pixels at twice their resolution."""

    def __init__(self, feature_count: int, band_count: int, class_count: int, width: int) -> None:
        super().__init__()
        self.feature_count = feature_count
        self.projection = nn.Sequential(
            nn.BatchNorm2d(feature_count, affine=False),
            nn.Dropout2d(_FEATURE_DROPOUT),
            _create_block(feature_count, width, 1),
        )
        self.context = nn.ModuleList(
            _create_block(width, width, 3, padding=dilation, dilation=dilation) for dilation in _DILATIONS
        )
        self.upsampling = nn.Sequential(nn.Conv2d(width, 4 * _DETAIL_WIDTH, 1), nn.PixelShuffle(2))
        self.detail = nn.Sequential(
            nn.PixelShuffle(_DETAIL_SIZE),
            _create_block(band_count, _DETAIL_WIDTH, 6, stride=4, padding=1),
            nn.Conv2d(_DETAIL_WIDTH, _DETAIL_WIDTH, 3, padding=1),
        )
        self.fusion = nn.Sequential(
            nn.BatchNorm2d(_DETAIL_WIDTH),
            nn.ReLU(inplace=True),
            _create_block(_DETAIL_WIDTH, _DETAIL_WIDTH, 3, padding=1),
        )
        self.head = nn.Conv2d(_DETAIL_WIDTH, class_count, 1)

    def forward(self, tokens: Tensor, size: Sequence[int]) -> Tensor:
        hidden, pixels = (
            part.contiguous(memory_format=torch.channels_last) for part in tokens.tensor_split([self.feature_count], 1)
        )
        hidden = self.projection(hidden)
        for block in self.context:
            hidden = hidden + block(hidden)
        logits = self.head(self.fusion(self.upsampling(hidden) + self.detail(pixels)))
        # With so few channels, contiguous float32 is the fastest layout to upsample.
        return F.interpolate(logits.float().contiguous(), list(size), mode="bilinear")
