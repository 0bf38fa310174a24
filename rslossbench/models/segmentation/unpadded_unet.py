"""The `unet-unpadded` model."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rslossbench.errors import Unsuitable, UserError

_POOLING_COUNT = 4
_MIN_CROP = 188


class UnpaddedUnet(nn.Module):
    """The U-Net of Ronneberger et al. 2015, trained from scratch: an input of 572 pixels gives the central 388.

    `width` is the first level's channel count, which doubles at each of four poolings. Kong et al. 2019 modify this
    network without giving details; `batch_norm` is an assumed modification. --crop is 188, 204, 220, and so on.
    Most of a small crop is margin, so a larger `prediction_tile` makes prediction faster.
    """

    def __init__(
        self,
        bands: int,
        classes: int,
        crop: int,
        width: int = 64,
        batch_norm: bool = True,
        prediction_tile: int | None = None,
    ) -> None:
        super().__init__()
        self.prediction_tile = prediction_tile
        if width < 1:
            raise UserError(f"model.width must be at least 1, not {width}.")
        if crop < _MIN_CROP or (crop - _MIN_CROP) % 2**_POOLING_COUNT:
            raise Unsuitable(
                "unet-unpadded outputs 184 pixels less than its input, and requires an even size at each pooling. "
                f"Use --crop 572, or {_MIN_CROP} plus a multiple of {2**_POOLING_COUNT}, not {crop}."
            )
        widths = [width * 2**level for level in range(_POOLING_COUNT + 1)]
        encoder_channels, decoder_channels = list(pairwise([bands, *widths])), list(pairwise(reversed(widths)))
        self.down = nn.ModuleList(_make_double_conv(*channels, batch_norm) for channels in encoder_channels)
        self.widen = nn.ModuleList(nn.ConvTranspose2d(*channels, 2, stride=2) for channels in decoder_channels)
        self.up = nn.ModuleList(_make_double_conv(*channels, batch_norm) for channels in decoder_channels)
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        """Map [N, bands, H, W] images to [N, classes, H - 184, W - 184] logits."""
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(F.max_pool2d(skips[-1], 2) if skips else images))
        features = skips.pop()
        for upsample, block in zip(self.widen, self.up, strict=True):
            features, skip = upsample(features), skips.pop()
            margin = (skip.shape[-1] - features.shape[-1]) // 2
            features = block(torch.cat([skip[..., margin:-margin, margin:-margin], features], dim=1))
        logits: Tensor = self.head(features)
        return logits


def _make_double_conv(in_channels: int, out_channels: int, batch_norm: bool) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in (in_channels, out_channels):
        convolution = nn.Conv2d(channels, out_channels, 3, bias=not batch_norm)
        nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
        layers += [convolution, nn.BatchNorm2d(out_channels) if batch_norm else nn.Identity(), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)
