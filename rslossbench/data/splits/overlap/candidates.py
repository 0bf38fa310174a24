"""Proposes alignments of pairs of images, in time that is linear in their pixel count."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.loading import ProgressCallback
from rslossbench.data.splits.overlap.features import (
    CELL_SIZE,
    KEY_BITS,
    ORIENTATIONS,
    PIXELS_PER_CHUNK,
    Batch,
    Features,
    Luminance,
    concatenate_features,
    create_features,
    extract_anchors,
    extract_corner_cells,
    extract_queries,
    hash_cells,
    iter_chunks,
)
from rslossbench.data.splits.spatial_index import group_indices

type Candidates = NDArray[np.int32]
"""[N, 6] rows of the votes for an alignment, followed by the fields of `Alignment`."""

_VOTES, _SOURCE, _TARGET = range(3)
_MAX_BUCKET_SIZE = 64  # a feature with more occurrences is a repeated pattern, such as a logo
_PROBED_BITS = 4
_MIN_SIMILARITY = 0.85
_MAX_FILTER_BITS = 26
_QUERIES_PER_BATCH = 2**13
_KEY_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # spreads the keys over the high bits
_PRODUCTS = np.array(
    [
        [(first @ second.T == ORIENTATIONS).all(axis=(1, 2)).argmax() for second in ORIENTATIONS]
        for first in ORIENTATIONS
    ]
)
"""The index of the first orientation times the inverse of the second."""

_MIN_CANDIDATE_LIMIT = 128  # per image; a large scene may contain one chip per `_PIXELS_PER_CANDIDATE` pixels
_PIXELS_PER_CANDIDATE = 256
KEYPOINT_VOTES = 100
"""The most votes of one keypoint. A match has fewer if its similarity is lower."""
_STRIP_VOTES = 2 * KEYPOINT_VOTES
_CELL_VOTES = 4 * KEYPOINT_VOTES


class Alignment(NamedTuple):
    """States that the point p of the image `source` is at `ORIENTATIONS[orientation] @ p + (x, y)` in `target`."""

    source: int
    target: int
    orientation: int
    x: int
    y: int

    @property
    def matrix(self) -> NDArray[np.int64]:
        """The 3x3 matrix from the pixel coordinates of `source` to those of `target`."""
        matrix = np.eye(3, dtype=np.int64)
        matrix[:2, :2], matrix[:2, 2] = ORIENTATIONS[self.orientation], (self.x, self.y)
        return matrix


class _AnchorIndex:
    """A multimap from keys to the anchors of all images.

    Args:
        keys: The [N, P] keys of each anchor.
        anchors: The N anchors, with their indices among all images.
    """

    def __init__(self, keys: NDArray[np.uint64], anchors: Features) -> None:
        self.anchors = anchors
        order = np.argsort(keys, axis=None)
        sorted_keys, self._anchor_indices = keys.ravel()[order], (order // keys.shape[1]).astype(np.int32)
        del order
        is_first = np.ones(len(sorted_keys) + 1, dtype=np.bool_)
        is_first[1:-1] = sorted_keys[1:] != sorted_keys[:-1]
        bounds = np.flatnonzero(is_first).astype(np.int32)
        is_rare = np.diff(bounds) <= _MAX_BUCKET_SIZE
        self._starts, self._counts = bounds[:-1][is_rare], np.diff(bounds)[is_rare].astype(np.uint8)
        self._keys = sorted_keys[self._starts]
        # A table of the keys' high bits rejects most queries without a binary search.
        bit_count = min(keys.size.bit_length() + 6, _MAX_FILTER_BITS)
        self._shift = np.uint64(64 - bit_count)
        self._filter = np.zeros(2**bit_count, dtype=np.bool_)
        self._filter[self._keys >> self._shift] = True

    def find_anchors(self, keys: NDArray[np.uint64]) -> tuple[NDArray[np.intp], NDArray[np.int32]]:
        """Return the query index and the anchor index of each pair of equal keys."""
        hits = np.flatnonzero(self._filter.take((keys >> self._shift).view(np.int64)))
        hits = hits[np.argsort(keys[hits])]  # sorted queries cause fewer CPU cache misses
        buckets = self._keys.searchsorted(keys[hits]).clip(max=len(self._keys) - 1)
        counts = np.where(self._keys[buckets] == keys[hits], self._counts[buckets], 0).astype(np.intp)
        positions = np.repeat(self._starts[buckets] - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        return np.repeat(hits, counts), self._anchor_indices[positions]

    def combine_indices(self, image_indices: NDArray[Any], anchor_indices: NDArray[np.int32]) -> NDArray[np.int64]:
        """Return one integer for each pair of an image and an anchor."""
        return image_indices.astype(np.int64) * len(self.anchors.centers) + anchor_indices

    def create_candidates(self, anchor_indices: NDArray[np.int32], queries: Features, votes: Any) -> Candidates:
        """Return the alignment that maps each anchor onto the corresponding query."""
        orientations = _PRODUCTS[queries.orientations, self.anchors.orientations[anchor_indices]]
        offsets = queries.centers - np.matvec(ORIENTATIONS[orientations], self.anchors.centers[anchor_indices])
        sources = self.anchors.image_indices[anchor_indices]
        columns = [np.full(len(sources), votes), sources, queries.image_indices, orientations, offsets.round()]
        return np.column_stack(columns).astype(np.int32)


def find_candidates(
    shapes: Sequence[tuple[int, int]], read_image: Callable[[int], Luminance], on_progress: ProgressCallback
) -> Candidates:
    """Return unverified alignments, by descending votes. Each image is read twice, and only its anchors are retained.

    Args:
        shapes: The height and width of each image.
        read_image: Returns the pixels of the image with an index.
        on_progress: Called after each batch of images.
    """

    def iter_batches(stage: str) -> Iterator[tuple[NDArray[np.int32], Batch]]:
        image_count = 0
        for indices in _group_batches(shapes):
            images = list(map(read_image, indices))
            yield np.array(indices, dtype=np.int32), np.stack(images) if len(images) > 1 else images[0][None]
            image_count += len(indices)
            on_progress(stage, image_count, len(shapes))

    cell_keys, cells, feature_keys, features = [], [], [], []
    for indices, images in iter_batches("indexing images"):
        hashes, corner_cells = extract_corner_cells(images)
        cell_keys.append(hashes[:, None])
        cells.append(_renumber_images(corner_cells, indices))
        features.append(_renumber_images(_normalize_features(extract_anchors(images)), indices))
        feature_keys.append(_compute_keys(features[-1], _PROBED_BITS))
    cell_index = _AnchorIndex(np.concatenate(cell_keys), concatenate_features(cells))
    feature_index = _AnchorIndex(np.concatenate(feature_keys), concatenate_features(features))
    del cell_keys, cells, feature_keys, features
    parts = []
    for indices, images in iter_batches("finding overlap"):
        matches = [*_iter_cell_matches(cell_index, images, indices), _match_features(feature_index, images, indices)]
        limit = max(_MIN_CANDIDATE_LIMIT, images[0].size // _PIXELS_PER_CANDIDATE)
        parts.append(_count_votes(np.concatenate(matches), limit))
    candidates = np.concatenate(parts)
    return candidates[np.lexsort((candidates[:, _TARGET], -candidates[:, _VOTES]))]


def _group_batches(shapes: Sequence[tuple[int, int]]) -> Iterator[tuple[int, ...]]:
    """Yield the indices of images with equal shapes, since NumPy's overhead dominates the time for one small image."""
    for shape, indices in group_indices(shapes).items():
        yield from batched(indices, max(1, PIXELS_PER_CHUNK // math.prod(shape)))


def _renumber_images(features: Features, indices: NDArray[np.int32]) -> Features:
    return features._replace(image_indices=indices[features.image_indices])


def _count_votes(matches: Candidates, limit: int) -> Candidates:
    """Add up the votes of equal alignments, and return up to `limit` for each target. Earlier matches win ties."""
    matches = matches[matches[:, _SOURCE] != matches[:, _TARGET]]
    order = np.lexsort(matches[:, _SOURCE:].T)
    starts = np.flatnonzero(np.diff(matches[order, _SOURCE:], axis=0, prepend=-1).any(axis=1))
    candidates = matches[order[starts]]
    candidates[:, _VOTES] = np.add.reduceat(matches[order, _VOTES], starts)
    candidates = candidates[np.lexsort((order[starts], -candidates[:, _VOTES], candidates[:, _TARGET]))]
    targets = candidates[:, _TARGET]
    return candidates[np.arange(len(targets)) - targets.searchsorted(targets) < limit]


def _iter_cell_matches(anchor_index: _AnchorIndex, images: Batch, indices: NDArray[np.int32]) -> Iterator[Candidates]:
    for top, chunk in iter_chunks(images, CELL_SIZE):
        hashes = hash_cells(chunk)
        query_indices, anchor_indices = anchor_index.find_anchors(hashes.ravel())
        image_indices, rows, columns = np.unravel_index(query_indices, hashes.shape)
        # A cell that occurs several times in one image does not define an offset.
        pairs = anchor_index.combine_indices(image_indices, anchor_indices)
        _, first_indices, counts = np.unique(pairs, return_index=True, return_counts=True)
        selection = first_indices[counts == 1]
        centers = np.column_stack([columns, rows + top])[selection] + CELL_SIZE / 2
        queries = create_features(np.empty((len(centers), 0)), centers, indices[image_indices[selection]])
        yield anchor_index.create_candidates(anchor_indices[selection], queries, _CELL_VOTES)


def _match_features(anchor_index: _AnchorIndex, images: Batch, indices: NDArray[np.int32]) -> Candidates:
    """Vote for the most similar feature of each image for each anchor."""
    queries = _normalize_features(extract_queries(images))
    keys = _compute_keys(queries, 0).ravel()
    batches = []
    for start in range(0, len(keys) + 1, _QUERIES_PER_BATCH):
        query_indices, anchor_indices = anchor_index.find_anchors(keys[start : start + _QUERIES_PER_BATCH])
        query_indices += start
        similarities = np.vecdot(
            queries.descriptors.take(query_indices, axis=0),
            anchor_index.anchors.descriptors.take(anchor_indices, axis=0),
        )
        batches.append(
            [array[similarities >= _MIN_SIMILARITY] for array in (query_indices, anchor_indices, similarities)]
        )
    query_indices, anchor_indices, similarities = map(np.concatenate, zip(*batches, strict=True))
    order = np.lexsort((query_indices, -similarities))
    pairs = anchor_index.combine_indices(queries.image_indices[query_indices], anchor_indices)
    best = order[np.unique(pairs[order], return_index=True)[1]]
    matches = _renumber_images(queries.select(query_indices[best]), indices)
    # The least similar match retains over half of its votes, so two keypoints always exceed `KEYPOINT_VOTES`.
    votes = np.where(matches.namespaces > 0, _STRIP_VOTES, KEYPOINT_VOTES) * (1 + similarities[best] ** 8) / 2
    return anchor_index.create_candidates(anchor_indices[best], matches, votes)


def _normalize_features(features: Features) -> Features:
    """Scale the descriptors to unit length, which makes them invariant to brightness and contrast."""
    norms = np.sqrt(np.vecdot(features.descriptors, features.descriptors))
    if not (is_valid := (norms > 0) & np.isfinite(norms)).all():
        features, norms = features.select(is_valid), norms[is_valid]
    return features._replace(descriptors=features.descriptors / norms[:, None])


def _compute_keys(features: Features, probed_bit_count: int) -> NDArray[np.uint64]:
    """Return [N, 2 ** probed_bit_count] keys: the signs, with every combination of the least certain ones flipped."""
    signs = np.packbits(features.descriptors > 0, bitorder="little").view("<u4")  # a descriptor has 32 values
    keys = (signs & (2**KEY_BITS - 1) | features.namespaces.astype(np.int64) << KEY_BITS)[:, None]
    if probed_bit_count:
        for bits in np.argsort(abs(features.descriptors[:, :KEY_BITS]), axis=1).T[:probed_bit_count]:
            keys = np.hstack([keys, keys ^ (1 << bits[:, None])])
    return np.asarray(keys.astype(np.uint64) * _KEY_MULTIPLIER)
