"""Local features of an image, which propose the offset and orientation at which two images overlap.

Unless two overlapping rectangles form a cross, one contains a corner of the other. An index therefore needs only a few
anchor features at the corners and edges of each image, and is queried with all features of every image.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Luminance = NDArray[np.float32]
"""An [H, W] image, with NaN for nodata."""
type Batch = NDArray[np.float32]
"""[B, H, W] images. Several images must have at most `PIXELS_PER_CHUNK` pixels in total."""

ORIENTATIONS = np.array(
    [np.diag(signs)[axes] for axes in ([0, 1], [1, 0]) for signs in product((1, -1), repeat=2)], dtype=np.int64
)
"""The [8, 2, 2] flips and rotations of (x, y) vectors. The first is the identity, and the last four swap the axes."""
CELL_SIZE = 4
"""The side of a hashed cell and the width of a strip, and therefore the narrowest detectable overlap."""
KEY_BITS = 24
PIXELS_PER_CHUNK = 2**17  # temporary arrays fit in the CPU cache
_DESCRIPTOR_LENGTH = 32
_PATCH_RADIUS = 7
_ANCHORS_PER_CORNER = 8
_MIN_CORNER_VALUE_COUNT = 6
_HASH_MULTIPLIERS = np.random.default_rng(0).integers(2**64, size=5, dtype=np.uint64) | np.uint64(1)


class Features(NamedTuple):
    """N features of one type.

    Attributes:
        descriptors: [N, D] DCT coefficients. The signs of the first `KEY_BITS` are a locality-sensitive hash.
        centers: [N, 2] pixel coordinates (x, y).
        orientations: [N] indices into `ORIENTATIONS`, which map the descriptor's axes to those of the image.
        namespaces: [N] integers. Only features with equal values can match.
        image_indices: [N] indices of the images in their batch.
    """

    descriptors: NDArray[np.float32]
    centers: NDArray[np.float32]
    orientations: NDArray[np.int8]
    namespaces: NDArray[np.uint32]
    image_indices: NDArray[np.int32]

    def select(self, index: Any) -> "Features":
        """Return the features at a NumPy index."""
        return Features(*(array[index] for array in self))


def concatenate_features(parts: list[Features]) -> Features:
    """Return the features of all `parts`, of which there is at least one."""
    return Features(*map(np.concatenate, zip(*parts, strict=True)))


def extract_anchors(images: Batch) -> Features:
    """Return by image the strong keypoints near each corner, the strongest keypoints, and the edges' strips."""
    keypoints = _extract_keypoints(images)
    _, height, width = images.shape
    corners = np.array(list(product((0, width), (0, height))))
    distances = np.maximum(*abs(keypoints.centers.T[:, None] - corners.T[..., None]))
    priorities = (
        np.linalg.norm(keypoints.descriptors, axis=1) / np.vstack([distances, np.ones_like(distances[:1])]) ** 2
    )
    image_indices = keypoints.image_indices
    order = np.lexsort(np.broadcast_arrays(-priorities, image_indices))
    ranks = np.arange(len(image_indices)) - image_indices.searchsorted(image_indices)
    indices = np.unique(order[:, ranks < _ANCHORS_PER_CORNER])
    anchors = concatenate_features([keypoints.select(indices), *_iter_strips(images, edges_only=True)])
    return anchors.select(np.argsort(anchors.image_indices, kind="stable"))


def extract_queries(images: Batch) -> Features:
    """Return all keypoints, and all strips in each of their orientations."""
    return concatenate_features([_extract_keypoints(images), *_iter_strips(images, edges_only=False)])


def hash_cells(images: Batch) -> NDArray[np.uint64]:
    """Return the hash of the exact values of the cell at each (image, top, left) position."""
    hashes = images.view(np.uint32).astype(np.uint64, order="C")
    pixels, width = hashes.reshape(-1), images.shape[2]  # flattened, because NumPy is slow on short rows
    for step, multiplier in zip((1, width, 2, 2 * width), _HASH_MULTIPLIERS, strict=False):
        np.add(pixels[:-step] * multiplier, pixels[step:], out=pixels[:-step])
    return hashes[:, : 1 - CELL_SIZE, : 1 - CELL_SIZE] * _HASH_MULTIPLIERS[-1]


def extract_corner_cells(images: Batch) -> tuple[NDArray[np.uint64], Features]:
    """Return the hashes and positions of the textured corner cells, in each orientation."""
    _, height, width = images.shape
    corner_centers = np.array(list(product((0, width - CELL_SIZE), (0, height - CELL_SIZE)))) + CELL_SIZE / 2
    x, y = np.moveaxis((corner_centers[:, None, None] + _get_patch_offsets(CELL_SIZE)).astype(np.intp), 3, 0)
    cells = images[:, y, x]  # [image, corner, orientation, pixel]
    values = np.sort(cells[:, :, 0])  # NaN is last, and counts as one value
    value_counts = 1 + ((values[..., 1:] != values[..., :-1]) & ~np.isnan(values[..., :-1])).sum(axis=2)
    is_textured = np.broadcast_to(value_counts[..., None] >= _MIN_CORNER_VALUE_COUNT, cells.shape[:3])
    image_indices, corner_indices, orientations = np.nonzero(is_textured)
    hashes = hash_cells(cells[is_textured].reshape(-1, CELL_SIZE, CELL_SIZE)).ravel()
    descriptors = np.empty((len(hashes), 0))
    return hashes, create_features(descriptors, corner_centers[corner_indices], image_indices, orientations)


def iter_chunks(images: Batch, window_size: int) -> Iterator[tuple[int, Batch]]:
    """Yield the top row and the pixels of row chunks, so that each window of `window_size` rows is in exactly one."""
    _, height, width = images.shape
    row_count = max(4 * window_size, PIXELS_PER_CHUNK // width)
    for top in range(0, height - window_size + 1, row_count):
        yield top, images[:, top : top + row_count + window_size - 1]


def create_features(
    descriptors: NDArray[Any], centers: NDArray[Any], image_indices: Any, orientations: Any = 0, namespace: int = 0
) -> Features:
    """Return features in their compact dtypes. `image_indices` and `orientations` are one index, or one per feature."""
    return Features(
        descriptors.astype(np.float32, copy=False),
        centers.astype(np.float32, copy=False),
        np.full(len(centers), orientations, dtype=np.int8),
        np.full(len(centers), namespace, dtype=np.uint32),
        np.full(len(centers), image_indices, dtype=np.int32),
    )


def _iter_strips(images: Batch, edges_only: bool) -> Iterator[Features]:
    """Yield the features of full-length bands of columns and of rows. They match in a grid of chips, at any stride."""
    all_indices, nodata_indices = np.arange(len(images)), np.flatnonzero(np.isnan(images).any(axis=(1, 2)))
    for is_transposed, columns in enumerate((images, images.swapaxes(1, 2))):
        _, height, width = columns.shape
        lefts = np.arange(width - CELL_SIZE + 1)
        if edges_only:
            columns, lefts = np.dstack([columns[..., :CELL_SIZE], columns[..., -CELL_SIZE:]]), lefts[[0, -1]]
        # A masked logo hides a part of the band in only one of two chips, so each half is also a strip.
        half_spans = [(0, height // 2), (height - height // 2, height // 2)] if nodata_indices.size else []
        for top, length in [(0, height), *half_spans]:
            if length <= KEY_BITS:
                continue
            indices = all_indices if length == height else nodata_indices
            pixels = columns if length == height else columns[indices, top : top + length]
            descriptors = _describe_strips(_fill_nodata(pixels) if nodata_indices.size else pixels)
            descriptors = (descriptors[:, [0, -1]] if edges_only else descriptors).reshape(-1, _DESCRIPTOR_LENGTH)
            centers = np.column_stack([lefts + CELL_SIZE / 2, np.full(len(lefts), top + length / 2)])
            centers = np.tile(centers[:, ::-1] if is_transposed else centers, (len(indices), 1))
            for orientation in range(4 * is_transposed, 4 * is_transposed + (1 if edges_only else 4)):
                oriented_descriptors = descriptors * _get_strip_signs(orientation)
                yield create_features(oriented_descriptors, centers, indices.repeat(len(lefts)), orientation, length)


def _describe_strips(columns: Batch) -> NDArray[np.float32]:
    """Return the [B, W - CELL_SIZE + 1, D] DCT coefficients of each band's sum, and then of its gradient across."""
    coefficients = columns.swapaxes(1, 2) @ _get_dct_basis(columns.shape[1], KEY_BITS + 1)[1:].T
    halves = coefficients[:, :-1] + coefficients[:, 1:]
    # The amplitude of imagery decreases with frequency, and the weights keep a few coefficients from dominating.
    sums = (halves[:, :-2] + halves[:, 2:]) * np.sqrt(np.arange(1, KEY_BITS + 1, dtype=np.float32))
    gradients = (halves[:, 2:] - halves[:, :-2])[..., : _DESCRIPTOR_LENGTH - KEY_BITS] * KEY_BITS**0.5
    return np.dstack([sums, gradients])


@cache
def _get_strip_signs(orientation: int) -> NDArray[np.float32]:
    """Return the signs that flip the descriptor of a strip."""
    across_sign, along_sign = ORIENTATIONS[orientation].sum(axis=0)
    signs = along_sign ** np.arange(1, KEY_BITS + 1)
    return np.concatenate([signs, across_sign * signs[: _DESCRIPTOR_LENGTH - KEY_BITS]], dtype=np.float32)


def _fill_nodata(columns: Batch) -> Batch:
    """Replace NaN by the mean of its column, so that the edge of a nodata area does not dominate a descriptor."""
    nodata_mask = np.isnan(columns)
    means = np.nansum(columns, axis=1) / np.maximum((~nodata_mask).sum(axis=1), 1)
    return np.where(nodata_mask, means[:, None].astype(np.float32), columns)


def _extract_keypoints(images: Batch) -> Features:
    """Return by image the features of the patches around a band-pass filter's extrema. They match at any offset."""
    size = 2 * _PATCH_RADIUS + 1
    parts = [create_features(np.empty((0, _DESCRIPTOR_LENGTH)), np.empty((0, 2)), 0)]
    width = images.shape[2]
    if width < size:
        return parts[0]
    basis, permutations, signs = _get_patch_basis()
    for top, chunk in iter_chunks(images, size):
        # The filters run along the flattened pixels, because NumPy is slow on short rows.
        small_sums = _reduce_windows(chunk.ravel(), width, np.add, (0, 1, 2))
        large_sums = _reduce_windows(small_sums, width, np.add, (0, 3, 6))
        response = abs(9 * small_sums[3 * (width + 1) :][: len(large_sums)] - large_sums)
        maxima = _reduce_windows(_reduce_windows(response, width, np.maximum, (0, 1, 2)), width, np.maximum, (0, 2, 4))
        center, left, above = (response[3 * (width + 1) - offset :][: len(maxima)] for offset in (0, 1, width))
        # A plateau, such as a flat area or a straight edge, does not define a position.
        flat_indices = np.flatnonzero((center == maxima) & (maxima > left) & (maxima > above))
        positions = np.array(np.unravel_index(flat_indices, chunk.shape))
        is_inside = (positions[1] <= chunk.shape[1] - size) & (positions[2] <= width - size)
        image_indices, rows, columns = positions[:, is_inside]
        patches = np.lib.stride_tricks.sliding_window_view(chunk, (size, size), (1, 2))[image_indices, rows, columns]
        coefficients = patches.reshape(-1, size * size) @ basis
        # The canonical orientation, in which the mean gradient is in one octant, is invariant to flips and rotations.
        orientations = (coefficients[:, -2:] @ (ORIENTATIONS @ (2, 1)).T).argmax(axis=1)
        descriptors = np.take_along_axis(coefficients, permutations[orientations], axis=1) * signs[orientations]
        centers = np.column_stack([columns, rows + top]) + size / 2
        parts.append(create_features(descriptors, centers, image_indices, orientations))
    return concatenate_features(parts)


def _reduce_windows(
    pixels: NDArray[np.float32], width: int, function: np.ufunc, offsets: tuple[int, int, int]
) -> NDArray[np.float32]:
    """Reduce flattened rows at `offsets` along both axes, without padding. This is several times faster than SciPy."""
    for step in (width, 1):
        _, middle, last = (offset * step for offset in offsets)
        pixels = function(function(pixels[:-last], pixels[middle : middle - last]), pixels[last:])
    return pixels


@cache
def _get_dct_basis(length: int, frequency_count: int) -> NDArray[np.float32]:
    angles = np.outer(np.arange(frequency_count), np.arange(length) + 0.5) * np.pi / length
    return np.asarray(np.cos(angles), dtype=np.float32)


@cache
def _get_patch_offsets(size: int) -> NDArray[np.float64]:
    """Return the [8, size * size, 2] offsets (x, y) of a patch's pixels from its center, in each orientation."""
    offsets = np.argwhere(np.ones((size, size)))[:, ::-1] - (size - 1) / 2
    return np.asarray(offsets @ ORIENTATIONS.transpose(0, 2, 1))


@cache
def _get_patch_basis() -> tuple[NDArray[np.float32], NDArray[np.intp], NDArray[np.float32]]:
    """Return the [pixels, K] DCT basis, and the [8, D] indices and signs that convert coefficients to descriptors.

    The last two coefficients are the x and y gradients. They determine the orientation, so their signs are constant.
    """
    frequencies = [pair for pair in product(range(6), repeat=2) if 1 < sum(pair) < 9]
    frequencies = [*sorted(frequencies, key=lambda pair: np.hypot(*pair)), (1, 0), (0, 1)]
    cosines = _get_dct_basis(2 * _PATCH_RADIUS + 1, 6)
    basis = np.array([np.outer(cosines[y], cosines[x]).ravel() * np.hypot(x, y) for x, y in frequencies], np.float32).T
    swapped_indices = [frequencies.index((y, x)) for x, y in frequencies]
    permutations = np.repeat([range(len(frequencies)), swapped_indices], 4, axis=0)
    signs = (ORIENTATIONS.sum(axis=1)[:, None] ** np.array(frequencies)).prod(axis=2)
    return basis, permutations, signs.astype(np.float32)
