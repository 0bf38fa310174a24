"""Finds the pixels of a given label in a source, without storing their positions."""

from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.scenes import LabelledScene, LabelledSource

type PixelPosition = tuple[LabelledScene, int, int]
"""A scene, a row and a column."""

_PIXELS_PER_BLOCK = 2**14  # a lookup reads one block of rows, and the index has one count for each block and stratum


class LabelIndex:
    """Divides the labelled pixels of a source into S strata, one for each label set that occurs.

    Codes with equal label sets share a stratum, so the strata reveal no hidden label. A set of all classes has no
    information, and gets a stratum only if the source has no other.

    Attributes:
        code_masks: [S, K]. Whether each label code belongs to each stratum.
        pixel_counts: [S]. The pixels of each stratum.
    """

    def __init__(self, source: LabelledSource) -> None:
        members = source.label_table.members
        counts_by_scene = np.stack([scene.pixel_count_by_code for scene in source.scenes])
        label_sets = np.unique(members[counts_by_scene.any(axis=0) & members.any(axis=1)], axis=0)
        if len(label_sets) > 1:
            label_sets = label_sets[~label_sets.all(axis=1)]
        self.code_masks: NDArray[np.bool_] = (label_sets[:, None] == members).all(axis=2)
        self._scenes = source.scenes
        self._first_rank_by_scene = self._compute_first_ranks(counts_by_scene)
        self._first_rank_by_block: dict[LabelledScene, NDArray[np.int64]] = {}
        self.pixel_counts: NDArray[np.int64] = self._first_rank_by_scene[:, -1]

    def find_pixel(self, stratum: int, rank: int) -> PixelPosition:
        """Return the pixel that has the index `rank` among those of `stratum`, in row-major order over all scenes."""
        scene_index, rank = _split_rank(self._first_rank_by_scene[stratum], rank)
        scene = self._scenes[scene_index]
        height, width = scene.codes.shape
        block_height = max(1, _PIXELS_PER_BLOCK // width)
        if scene not in self._first_rank_by_block:  # on demand, since a short run reads few of many tiles
            blocks = (scene.codes[top : top + block_height] for top in range(0, height, block_height))
            counts = [np.bincount(block.ravel(), minlength=self.code_masks.shape[1]) for block in blocks]
            self._first_rank_by_block[scene] = self._compute_first_ranks(np.stack(counts))
        block_index, rank = _split_rank(self._first_rank_by_block[scene][stratum], rank)
        top = block_index * block_height
        is_in_stratum = self.code_masks[stratum].take(scene.codes[top : top + block_height])
        row, column = divmod(int(np.flatnonzero(is_in_stratum)[rank]), width)
        return scene, top + row, column

    def _compute_first_ranks(self, code_counts: NDArray[np.int64]) -> NDArray[np.int64]:
        """Convert the [N, K] code counts of N parts to [S, N + 1] ranks: each part's first, and then the total."""
        return np.pad((self.code_masks @ code_counts.T).cumsum(axis=1), [(0, 0), (1, 0)])


def _split_rank(first_ranks: NDArray[np.int64], rank: int) -> tuple[int, int]:
    """Return the index of the part that contains `rank`, and the rank within that part."""
    index = int(first_ranks.searchsorted(rank, side="right")) - 1
    return index, rank - int(first_ranks[index])


_index_cache: WeakKeyDictionary[LabelledSource, LabelIndex] = WeakKeyDictionary()


def get_label_index(source: LabelledSource) -> LabelIndex:
    """Return the index of `source`, which all runs on it share."""
    if source not in _index_cache:
        _index_cache[source] = LabelIndex(source)
    return _index_cache[source]
