"""A drop-in replacement for smp's U-Net decoder block that needs fewer operations.

After nearest-neighbor upsampling by 2, a 3×3 kernel reads each input pixel several times. Summing those taps gives a
4×4 transposed convolution with the same result, 4/9 of the multiplications, and no upsampled or concatenated copy.
With many channels, Winograd's algorithm saves more, and fuses the upsampling too.
"""

from typing import cast

from segmentation_models_pytorch.decoders.unet.decoder import UnetDecoderBlock
from torch import Tensor, nn
from torch.nn import functional as F

from rslossbench.models.segmentation.convolution import WinogradConv2d

# With fewer input pixels in a batch, summing the taps costs more than it saves.
_MIN_BATCH_PIXELS = 512


class SubpixelBlock(UnetDecoderBlock):  # type: ignore[misc]
    """A decoder block that fuses the upsampling into its first convolution.

    Args:
        block: The smp block whose submodules are reused, under the same names.
    """

    def __init__(self, block: UnetDecoderBlock) -> None:
        nn.Module.__init__(self)  # the parent's constructor would create new layers and advance the RNG
        self.interpolation_mode = block.interpolation_mode
        for name, submodule in block.named_children():
            self.add_module(name, submodule)

    def forward(self, features: Tensor, height: int, width: int, skip_connection: Tensor | None = None) -> Tensor:
        """Upsample [N, C, h, w] `features` to `height` × `width`, merge `skip_connection`, and convolve twice."""
        channel_count = features.shape[1]
        is_doubled = (height, width) == (2 * features.shape[2], 2 * features.shape[3])
        convolution, norm, activation = self.conv1
        algorithm = convolution.select_algorithm(features, scale=2) if isinstance(convolution, WinogradConv2d) else None
        is_small = algorithm is None and features[:, 0].numel() < _MIN_BATCH_PIXELS
        # The speedup has been measured only on CPUs.
        if not is_doubled or is_small or features.device.type != "cpu":
            return cast(Tensor, super().forward(features, height, width, skip_connection))
        weight, skip_weight = convolution.weight.split([channel_count, convolution.in_channels - channel_count], dim=1)
        if algorithm:
            output = algorithm.convolve(features, weight, convolution.bias)
        else:
            taps = F.pad(weight, (1, 1, 1, 1))
            taps = taps[:, :, 1:] + taps[:, :, :-1]
            kernel = (taps[..., 1:] + taps[..., :-1]).flip(2, 3).transpose(0, 1)
            output = F.conv_transpose2d(features, kernel, convolution.bias, stride=2, padding=1)
        # smp passes a skip with 0 channels where the encoder has no features at this scale, as with ConvNeXt.
        if skip_connection is not None and skip_connection.shape[1]:
            output += convolution._conv_forward(skip_connection, skip_weight, None)
        return cast(Tensor, self.conv2(activation(norm(output))))


def use_subpixel_blocks(network: nn.Module) -> nn.Module:
    """Replace, in place, each decoder block for which `SubpixelBlock` is exact. The state dict does not change."""
    for name, module in list(network.named_modules()):
        if (
            type(module) is UnetDecoderBlock
            and module.interpolation_mode == "nearest"
            and isinstance(module.get_submodule("attention1.attention"), nn.Identity)
        ):
            network.set_submodule(name, SubpixelBlock(module))
    return network
