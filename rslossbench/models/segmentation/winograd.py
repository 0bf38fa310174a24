"""Winograd's 3×3 convolution (Lavin and Gray 2016), which needs as few as a quarter of the multiplications.

Tiles of the input and the kernel are transformed, multiplied over the channels, and transformed back. A transform is
a sparse matrix along each image axis. `embedding_bag` applies it, since its weighted sum of rows is the fastest sparse
product that torch has on x86, and performs the padding, tiling and transposition in the same pass.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

type _Operand = Literal["input", "kernel", "output"]

# The paper's matrices Bᵀ, G and A, by output tile size. Each has one row per interpolation point.
_MATRICES: dict[int, dict[_Operand, list[list[float]]]] = {
    2: {
        "input": [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        "kernel": [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
        "output": [[1, 0], [1, 1], [1, -1], [0, -1]],
    },
    4: {
        "input": [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        "kernel": [
            [1 / 4, 0, 0],
            [-1 / 6, -1 / 6, -1 / 6],
            [-1 / 6, 1 / 6, -1 / 6],
            [1 / 24, 1 / 12, 1 / 6],
            [1 / 24, -1 / 12, 1 / 6],
            [0, 0, 1],
        ],
        "output": [[1, 0, 0, 0], [1, 1, 1, 1], [1, -1, 1, -1], [1, 2, 4, 8], [1, -2, 4, -8], [0, 0, 0, 1]],
    },
}
# The row of the point -1, where the transform of an input with duplicated pixels is zero.
_ALTERNATING_ROW = 2
_CHUNK_VALUES = 2**17  # for each thread, so that a chunk of images stays in the cache between the passes
_MIN_CHUNK_TILES = 256  # each chunk reads the entire transformed kernel
_MAX_SMALL_PIXELS = 2**15  # a transform takes about 70 bytes per pixel
_MAX_TRANSPOSED_CHANNELS = 64  # MKL is slow with a small column-major operand


class _SparseMatrix(NamedTuple):
    """A matrix in compressed sparse row format."""

    columns: Tensor
    row_offsets: Tensor
    values: Tensor
    column_count: int

    def multiply(self, dense: Tensor) -> Tensor:
        rows = dense.reshape(self.column_count, -1)
        return F.embedding_bag(
            self.columns, rows, self.row_offsets, mode="sum", per_sample_weights=self.values, include_last_offset=True
        )


@dataclass(frozen=True)
class Winograd:
    """A 3×3 convolution with stride 1 of float32 tensors on the CPU.

    Attributes:
        tile_size: The height and width of an output tile, 2 or 4.
        padding: The zeros at each edge of the input. It must be 1 if `scale` is 2.
        scale: 2 to upsample the input first, with nearest neighbors. That saves a further 11 of 36 multiplications.
    """

    tile_size: int
    padding: int = 1
    scale: int = 1

    @property
    def point_count(self) -> int:
        """The multiplications for a tile and a pair of channels."""
        return (self.tile_size + 3 - self.scale) ** 2

    def convolve(self, images: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return the channels-last convolution of [N, C, H, W] `images` with a [K, C, 3, 3] `weight`."""
        output: Tensor = _Convolution.apply(images, weight, self)
        return output if bias is None else output.add_(bias[:, None, None])

    def get_output_length(self, input_length: int) -> int:
        """Return the output's size along an axis."""
        return input_length * self.scale + 2 * self.padding - 2

    def get_chunk_size(self, images: Tensor) -> int:
        """Return how many of the [N, C, H, W] `images` to process at once."""
        _, channel_count, height, width = images.shape
        pixel_count = height * width * self.scale**2
        cached_pixel_count = _CHUNK_VALUES * torch.get_num_threads() // channel_count
        return math.ceil(max(cached_pixel_count, _MIN_CHUNK_TILES * self.tile_size**2) / pixel_count)

    def transform(self, operand: _Operand, images: Tensor) -> Tensor:
        """Map [N, C, H, W] `images` to [points, tiles, C]."""
        count, channel_count, height, width = images.shape
        vertical, horizontal = _get_transform(self, operand, count, height, width, is_adjoint=False)
        tiles = horizontal.multiply(vertical.multiply(images.detach().permute(0, 2, 3, 1)))
        return tiles.view(self.point_count, -1, channel_count)

    def transform_adjoint(self, operand: _Operand, tiles: Tensor, count: int, height: int, width: int) -> Tensor:
        """Map [points, tiles, C] to channels-last [count, C, height, width], with the transpose of `transform`."""
        vertical, horizontal = _get_transform(self, operand, count, height, width, is_adjoint=True)
        return vertical.multiply(horizontal.multiply(tiles)).view(count, height, width, -1).permute(0, 3, 1, 2)


class _Convolution(torch.autograd.Function):
    """The backward pass transforms the input again, so that no more memory is held than by `conv2d`."""

    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, algorithm: Winograd) -> Tensor:
        context.save_for_backward(images, weight)
        context.algorithm = algorithm
        chunks = images.split(algorithm.get_chunk_size(images))
        kernel = algorithm.transform("kernel", weight).mT
        if weight.shape[1] <= _MAX_TRANSPOSED_CHANNELS:
            kernel = kernel.contiguous()
        height, width = map(algorithm.get_output_length, images.shape[2:])
        outputs = []
        for chunk in chunks:
            tiles = algorithm.transform("input", chunk) @ kernel
            outputs.append(algorithm.transform_adjoint("output", tiles, len(chunk), height, width))
        return torch.cat(outputs)  # also for one chunk, since autograd forbids in-place operations on a view

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (images, weight), algorithm = context.saved_tensors, context.algorithm
        needs_input_gradient, needs_weight_gradient, _ = context.needs_input_grad
        if torch.is_grad_enabled():  # a second derivative is needed, which the transforms do not record
            # Without these aliases, the gradient of a shared weight would also include its path through `images`.
            images, weight = images.view_as(images), weight.view_as(weight)
            output = F.conv2d(F.interpolate(images, scale_factor=algorithm.scale), weight, padding=algorithm.padding)
            input_gradient, weight_gradient = (
                torch.autograd.grad(output, tensor, output_gradient, create_graph=True)[0]
                if tensor.requires_grad
                else None
                for tensor in (images, weight)
            )
            return input_gradient, weight_gradient, None
        kernel = algorithm.transform("kernel", weight) if needs_input_gradient else None
        chunk_size = algorithm.get_chunk_size(images)
        input_gradients: list[Tensor] = []
        kernel_gradient: Tensor | None = None
        for chunk, gradient in zip(images.split(chunk_size), output_gradient.split(chunk_size), strict=True):
            tile_gradient = algorithm.transform("output", gradient)
            if needs_input_gradient:
                tiles = tile_gradient @ kernel
                input_gradients.append(algorithm.transform_adjoint("input", tiles, len(chunk), *chunk.shape[2:]))
            if needs_weight_gradient:
                factors = tile_gradient.mT, algorithm.transform("input", chunk)
                kernel_gradient = torch.bmm(*factors) if kernel_gradient is None else kernel_gradient.baddbmm_(*factors)
        if needs_weight_gradient:
            kernel_gradient = algorithm.transform_adjoint("kernel", kernel_gradient, len(weight), 3, 3)
        return torch.cat(input_gradients) if needs_input_gradient else None, kernel_gradient, None


def _build_transform(
    algorithm: Winograd, operand: _Operand, count: int, height: int, width: int, is_adjoint: bool
) -> tuple[_SparseMatrix, _SparseMatrix]:
    """Return the vertical and the horizontal factor of the transform of `count` images."""
    vertical, horizontal = (_build_axis_matrix(algorithm, operand, length) for length in (height, width))
    point_count, tile_rows, _ = vertical.shape
    return (
        _repeat_matrix(vertical, 1, count, is_adjoint),
        _repeat_matrix(horizontal, point_count, count * tile_rows, is_adjoint),
    )


_build_small_transform = lru_cache(maxsize=256)(_build_transform)  # enough for all layers of a network
_build_large_transform = lru_cache(maxsize=4)(_build_transform)  # enough for the chunks of one layer


def _get_transform(
    algorithm: Winograd, operand: _Operand, count: int, height: int, width: int, is_adjoint: bool
) -> tuple[_SparseMatrix, _SparseMatrix]:
    """Return `_build_transform` from a cache whose memory stays bounded when the image size varies."""
    build = _build_small_transform if count * height * width <= _MAX_SMALL_PIXELS else _build_large_transform
    return build(algorithm, operand, count, height, width, is_adjoint)


def _build_axis_matrix(algorithm: Winograd, operand: _Operand, length: int) -> Tensor:
    """Return the [points, tiles, length] coefficients of the transform along one axis."""
    matrix = torch.tensor(_MATRICES[algorithm.tile_size][operand], dtype=torch.float32)
    if algorithm.scale == 2:
        matrix = torch.cat([matrix[:_ALTERNATING_ROW], matrix[_ALTERNATING_ROW + 1 :]])
    if operand == "kernel":
        return matrix[:, None]
    is_input = operand == "input"
    tile_starts = torch.arange(0, algorithm.get_output_length(length) if is_input else length, algorithm.tile_size)
    pixels = tile_starts[:, None] + torch.arange(matrix.shape[1])
    if is_input:
        pixels = (pixels - algorithm.padding) // algorithm.scale
    return torch.einsum("pi,til->ptl", matrix, (pixels[..., None] == torch.arange(length)).float())


def _repeat_matrix(matrix: Tensor, group_count: int, line_count: int, is_transposed: bool) -> _SparseMatrix:
    """Return the matrix that maps [groups, lines, length] to [groups, points, lines, tiles], or its transpose."""
    point_count, tile_count, length = matrix.shape
    groups = torch.arange(group_count, dtype=torch.int32)[:, None, None]
    lines = torch.arange(line_count, dtype=torch.int32)[:, None]
    # A block holds the rows of one line, and is repeated for each line with shifted columns.
    if is_transposed:
        blocks = [matrix.flatten(0, 1).T]
        column_shifts = (groups * point_count * line_count + lines) * tile_count
    else:
        blocks = list(matrix)
        column_shifts = (groups * line_count + lines) * length
    columns, values, row_sizes = [], [], []
    for block in blocks:
        block_columns = block.nonzero()[:, 1].int()
        if is_transposed:
            block_columns = block_columns // tile_count * line_count * tile_count + block_columns % tile_count
        columns.append((column_shifts + block_columns).flatten(1))
        values.append(block[block != 0].repeat(line_count))
        row_sizes.append(block.count_nonzero(dim=1).repeat(line_count))
    return _SparseMatrix(
        torch.cat(columns, dim=1).flatten(),
        F.pad(torch.cat(row_sizes).repeat(group_count), (1, 0)).cumsum(dim=0, dtype=torch.int32),
        torch.cat(values).repeat(group_count),
        group_count * line_count * (point_count * tile_count if is_transposed else length),
    )
