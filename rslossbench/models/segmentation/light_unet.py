"""The `light-unet` model, which `--preset fast` uses."""

from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, cast

from pydantic import Field
from segmentation_models_pytorch.base.modules import Conv2dReLU
from segmentation_models_pytorch.encoders import get_encoder
from timm.models import EfficientNetFeatures, MobileNetV3Features
from torch import Tensor, nn
from torch.nn import functional as F

from rslossbench.models.segmentation.encoder_names import get_encoder_arguments
from rslossbench.models.segmentation.encoder_weights import build_with_weights
from rslossbench.models.segmentation.encoders import get_encoder_factory, pad_inputs

_FINEST_LEVEL = 2  # level n has stride 2**n
_PREDICTION_TILE_SIZE = 512


class _TruncatedStages(nn.Sequential):
    """Iterates over its first `count` stages. The others stay in the state dict, which then fits a deeper network."""

    count: int | None = None

    def __iter__(self) -> Iterator[nn.Module]:
        return islice(super().__iter__(), self.count)


def _skip_unused_stages(encoder: nn.Module) -> None:
    """Truncate timm's MobileNets and EfficientNets, which also compute the stages after their last feature map."""
    model = getattr(encoder, "model", None)
    if isinstance(model, EfficientNetFeatures | MobileNetV3Features):
        model.blocks = _TruncatedStages(*model.blocks)
        model.blocks.count = max(model.feature_info.get("stage"))


class LightUnet(nn.Module):
    """A U-Net on an encoder's first stages, whose decoder stops at a quarter of the input resolution.

    The encoder downsamples `depth` times by 2. The decoder adds the skip connections, has `width` channels at its
    finest level and twice as many at the others, and upsamples the logits bilinearly. Details smaller than about
    4 pixels are therefore not resolved.
    """

    def __init__(
        self,
        bands: int,
        classes: int,
        encoder: str,
        weights: str,
        crop: int,
        depth: Annotated[int, Field(ge=_FINEST_LEVEL, le=5)] = 4,
        width: Annotated[int, Field(ge=1)] = 32,
    ) -> None:
        super().__init__()
        padding = -crop % 2**depth
        pad_inputs(self, padding)
        encoder_arguments = get_encoder_arguments(encoder, crop + padding)

        def build_encoder(encoder_weights: bool | None, **overlay: Any) -> nn.Module:
            module = get_encoder(f"tu-{encoder}", bands, depth, encoder_weights, **encoder_arguments, **overlay)
            return nn.ModuleDict({"encoder": module})

        if factory := get_encoder_factory(encoder, weights, bands, crop + padding):
            self.encoder = factory(depth=depth, output_stride=32)
        else:
            self.encoder = build_with_weights(build_encoder, encoder, weights, bands).get_submodule("encoder")
        _skip_unused_stages(self.encoder)
        self.prediction_tile = None if "img_size" in encoder_arguments else _PREDICTION_TILE_SIZE

        # Both lists run from the finest level to the coarsest. A block outputs the next finer level's width.
        skip_channels = cast(list[int], self.encoder.out_channels)[_FINEST_LEVEL:]
        widths = [width, *[2 * width] * (len(skip_channels) - 1)]
        self.skips = nn.ModuleList(
            Conv2dReLU(in_channels, out_channels, 1)
            for in_channels, out_channels in zip(skip_channels, widths, strict=True)
        )
        self.blocks = nn.ModuleList(
            Conv2dReLU(in_channels, out_channels, 3, padding=1)
            for in_channels, out_channels in zip(widths, [width, *widths[:-1]], strict=True)
        )
        self.head = nn.Conv2d(width, classes, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        """Map [N, bands, H, W] images to [N, classes, H, W] logits."""
        levels = self.encoder(images)[_FINEST_LEVEL:]
        decoded = self.blocks[-1](self.skips[-1](levels[-1]))
        for index in reversed(range(len(levels) - 1)):
            skip = self.skips[index](levels[index])
            decoded = self.blocks[index](skip + F.interpolate(decoded, levels[index].shape[2:]))
        # With so few channels, contiguous float32 is the fastest layout to upsample.
        return F.interpolate(self.head(decoded).float().contiguous(), images.shape[2:], mode="bilinear")
