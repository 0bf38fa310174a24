"""Assembles overlapping images into mosaics."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.loading import ProgressCallback
from rslossbench.data.splits.overlap.candidates import Alignment, find_candidates
from rslossbench.data.splits.overlap.luminance import LuminanceLoader, SearchImage
from rslossbench.data.splits.overlap.verification import verify_alignment

_CANDIDATES_PER_UPDATE = 1000
_MAX_FAILED_POSES = 8  # per image; repetitive imagery proposes hundreds
_MAX_FAILURES_PER_POSE = 2  # a logo proposes the same pose for every other image

type Mosaic = dict[int, NDArray[np.int64]]
"""The 3x3 matrix from the pixel coordinates of each image, by index, to those of the mosaic's first image."""


def find_mosaics(images: Sequence[SearchImage], on_progress: ProgressCallback) -> list[Mosaic]:
    """Find the sets of two or more images that verified overlaps connect.

    Args:
        images: The images, each of which may be read several times.
        on_progress: Called after each step.

    Returns:
        The mosaics in the order of their first images.
    """
    loader = LuminanceLoader(images)
    candidates = find_candidates([image.shape for image in images], loader.load_image, on_progress)
    mosaics: list[Mosaic] = [{index: np.eye(3, dtype=np.int64)} for index in range(len(images))]
    failures: dict[int, Counter[tuple[int, ...]]] = defaultdict(Counter)
    # Kruskal's algorithm: only a spanning forest is verified, and the best-supported alignments take precedence.
    for count, row in enumerate(candidates, start=1):
        if count % _CANDIDATES_PER_UPDATE == 0 or count == len(candidates):
            on_progress("verifying overlap", count, len(candidates))
        votes, source, target, *pose = row.tolist()
        if mosaics[source] is mosaics[target] or not (images[source].needs_search or images[target].needs_search):
            continue
        if len(failures[source]) >= _MAX_FAILED_POSES or failures[source][tuple(pose)] >= _MAX_FAILURES_PER_POSE:
            continue
        candidate = Alignment(source, target, *pose)
        is_8_bit = images[source].is_8_bit and images[target].is_8_bit
        is_lossy = images[source].is_lossy or images[target].is_lossy
        pixels = loader.load_image(source), loader.load_image(target)
        if alignment := verify_alignment(candidate, votes, *pixels, is_8_bit, is_lossy):
            moved, fixed = mosaics[source], mosaics[target]
            conversion = fixed[target] @ alignment.matrix @ _invert_matrix(moved[source])
            if len(moved) > len(fixed):
                moved, fixed, conversion = fixed, moved, _invert_matrix(conversion)
            for index, matrix in moved.items():
                fixed[index], mosaics[index] = conversion @ matrix, fixed
        else:
            failures[source][tuple(pose)] += 1
    distinct_mosaics = {id(mosaic): mosaic for mosaic in mosaics if len(mosaic) > 1}
    return list(map(_rebase_mosaic, distinct_mosaics.values()))


def _rebase_mosaic(mosaic: Mosaic) -> Mosaic:
    """Use the coordinates of the first image, so that the result does not depend on the order of the merges."""
    conversion = _invert_matrix(mosaic[min(mosaic)])
    return {index: conversion @ mosaic[index] for index in sorted(mosaic)}


def _invert_matrix(matrix: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.linalg.inv(matrix).round().astype(np.int64)
