"""Selects the faster of oneDNN's and Winograd's convolution, from the shapes alone so that runs are reproducible."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from rslossbench.models.segmentation.winograd import Winograd

# Forward times on an AVX2 core, in multiply-accumulates of oneDNN's convolution.
_PRODUCT_COST = 1.5  # a multiply-accumulate of the batched matrix product
_TILE_TRANSFORM_COST = 35  # a value of a transformed tile
_KERNEL_TRANSFORM_COST = 55  # a value of a transformed kernel
_CALL_COST = 5e7
_MAX_CACHED_VALUES = 2**21
_UNCACHED_FACTOR = 1.5  # for the transforms of an image with more input and output values than that
# By upsampling factor: the direct convolution's cost for an output pixel, and for rearranging a 3×3 kernel.
_DIRECT_COSTS = {1: (9, 200), 2: (4, 3000)}
_DIRECT_TRAINING_FACTOR = 1.3  # oneDNN's backward pass is slower, relative to its forward pass


class WinogradConv2d(nn.Conv2d):
    """A dense 3×3 convolution with stride 1 that uses Winograd's algorithm where that is estimated to be faster."""

    def select_algorithm(self, images: Tensor, scale: int = 1) -> Winograd | None:
        """Return the fastest algorithm for [N, C, H, W] `images` upsampled by `scale`, or None if it is oneDNN's."""
        is_traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
        is_float32 = images.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if is_traced or not (is_float32 and images.is_cpu and images.ndim == 4 and images.numel()):
            return None
        count, channel_count, *shape = images.shape
        pair_count = channel_count * self.out_channels
        candidates = [Winograd(tile_size, cast(int, self.padding[0]), scale) for tile_size in (2, 4)]
        output_shape = [candidates[0].get_output_length(length) for length in shape]
        channel_sum = channel_count + self.out_channels
        cache_factor = _UNCACHED_FACTOR if math.prod(output_shape) * channel_sum > _MAX_CACHED_VALUES else 1
        tile_cost = _PRODUCT_COST * pair_count + _TILE_TRANSFORM_COST * cache_factor * channel_sum

        def estimate_cost(algorithm: Winograd) -> float:
            tile_count = count * math.prod(math.ceil(length / algorithm.tile_size) for length in output_shape)
            return _CALL_COST + algorithm.point_count * (tile_count * tile_cost + _KERNEL_TRANSFORM_COST * pair_count)

        pixel_cost, kernel_cost = _DIRECT_COSTS[scale]
        training_factor = _DIRECT_TRAINING_FACTOR if torch.is_grad_enabled() and self.weight.requires_grad else 1
        direct_cost = training_factor * pair_count * (count * math.prod(output_shape) * pixel_cost + kernel_cost)
        fastest = min(candidates, key=estimate_cost)
        return fastest if estimate_cost(fastest) < direct_cost else None

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # The output is channels-last, as oneDNN's is with the channels-last weights that `move_to` sets.
        if algorithm := self.select_algorithm(input):
            return algorithm.convolve(input, weight, bias)
        output: Tensor = super()._conv_forward(input, weight, bias)
        return output


def use_winograd_convolutions(network: nn.Module) -> None:
    """Convert, in place, each convolution that `WinogradConv2d` supports. Parameters and hooks do not change."""
    for module in network.modules():
        if (
            type(module) is nn.Conv2d
            and (module.kernel_size, module.stride, module.dilation, module.groups) == ((3, 3), (1, 1), (1, 1), 1)
            and module.padding in ((0, 0), (1, 1))
            and module.padding_mode == "zeros"
        ):
            module.__class__ = WinogradConv2d
