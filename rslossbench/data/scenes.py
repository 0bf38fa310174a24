"""Decoded imagery and labels, as methods receive them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.band_names import format_dated_name
from rslossbench.labels.table import UNLABELLED, LabelTable
from rslossbench.limits import MAX_IMAGE_SIZE


class Array(Protocol):
    """A NumPy array, or an array on disk that supports NumPy indexing."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The element type."""

    def __getitem__(self, index: Any, /) -> NDArray[Any]: ...


@dataclass(frozen=True, eq=False)
class Imagery:
    """The pixels of one scene, or of a row chunk of it, in all selected modalities.

    An estimator's `predict` receives an instance. Index it like an `[H, W]` array to read float32 pixel values:
    `imagery[:, :]` has the shape `[H, W, bands]`, and `imagery[rows, columns]` with two integer arrays of length `N`
    has the shape `[N, bands]`.

    Attributes:
        rasters: A read-only `[H, W, bands]` array for each modality, in its stored dtype and units. The arrays of a
            large dataset are on disk, and support only `shape`, `dtype` and indexing.
        masks: Boolean `[H, W]` arrays. A pixel has data if it is true in all of them.
        rescaling: The `[2, bands]` gain and offset that indexing applies to convert the stored values to the units
            of the training imagery, or None if the units match.
        top: The row of the scene that is row 0 of `rasters`.
        band_names: The standard name of each band of the first modality, such as "red", "b4" or "vv", or None for a
            band without one. It is empty if the names are unknown.
        date_count: The number of dates that are stacked as the bands of the first modality.
    """

    rasters: Mapping[str, Array]
    masks: Sequence[Array] = ()
    rescaling: NDArray[np.float32] | None = None
    top: int = 0
    band_names: Sequence[str | None] = ()
    date_count: int = 1

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width in pixels."""
        height, width, _ = next(iter(self.rasters.values())).shape
        return height, width

    @property
    def bands(self) -> dict[str, int]:
        """The number of bands of each modality, in the order in which indexing concatenates them."""
        return {name: raster.shape[2] for name, raster in self.rasters.items()}

    def __getitem__(self, index: Any) -> NDArray[np.float32]:
        """Read pixel values.

        Args:
            index: A NumPy index over rows and columns.

        Returns:
            A new `[..., bands]` array with the rescaled bands of all modalities, and NaN where there is no data.
        """
        arrays = [raster[index] for raster in self.rasters.values()]
        values: NDArray[np.float32] = np.concatenate(arrays, axis=-1, dtype=np.float32)
        if (nodata_mask := self.get_nodata_mask(index)) is not None:
            values[nodata_mask] = np.nan
        if self.rescaling is not None:
            values *= self.rescaling[0]
            values += self.rescaling[1]
        return values

    def get_nodata_mask(self, index: Any) -> NDArray[np.bool_] | None:
        """Return which pixels have no data.

        Args:
            index: A NumPy index over rows and columns.

        Returns:
            A boolean array with one value per indexed pixel, or None if the imagery has no `masks`.
        """
        return ~np.logical_and.reduce([mask[index] for mask in self.masks]) if self.masks else None

    def read_rows(self, rows: slice) -> "Imagery":
        """Read a row chunk into memory.

        Args:
            rows: Consecutive rows, with a non-negative start.

        Returns:
            The chunk, with its `top` set to its first row in the scene.
        """
        rasters = {name: raster[rows] for name, raster in self.rasters.items()}
        masks = [mask[rows] for mask in self.masks]
        return replace(self, rasters=rasters, masks=masks, top=self.top + (rows.start or 0))

    def read_window(self, top: int, left: int, height: int, width: int) -> NDArray[np.float32]:
        """Read a window, with symmetric padding where it extends beyond the imagery.

        Args:
            top: The first row, which may be negative.
            left: The first column, which may be negative.
            height: The number of rows.
            width: The number of columns.

        Returns:
            The `[height, width, bands]` values, as indexing returns them.
        """
        if top >= 0 and left >= 0 and top + height <= self.shape[0] and left + width <= self.shape[1]:
            return self[top : top + height, left : left + width]
        rows, columns = _mirror_indices(top, height, self.shape[0]), _mirror_indices(left, width, self.shape[1])
        values = self[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
        return np.asarray(values[np.ix_(rows - rows.min(), columns - columns.min())])


def _mirror_indices(start: int, count: int, axis_length: int) -> NDArray[np.intp]:
    """Return `count` indices from `start`, reflected into the axis as by `np.pad(mode="symmetric")`."""
    indices = np.arange(start, start + count) % (2 * axis_length)
    return np.where(indices < axis_length, indices, 2 * axis_length - 1 - indices)


@dataclass(frozen=True, eq=False)
class LabelledScene:
    """A decoded scene.

    Attributes:
        imagery: The pixel values.
        codes: The `[H, W]` uint8 label codes, which index the source's label table. Code 0 is unlabelled, and includes
            the pixels without data.
        labelled_count_by_row: The `[H]` counts of labelled pixels.
        pixel_count_by_code: The `[K]` pixel counts of the label codes.
    """

    imagery: Imagery
    codes: Array
    labelled_count_by_row: NDArray[np.int32]
    pixel_count_by_code: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class LabelledSource:
    """The decoded scenes of one source in one split.

    A labelled pixel is addressed by its rank: its index among the labelled pixels of all scenes in row-major order.
    Sampling ranks is equally efficient for dense masks and for a few hundred scattered pixels.

    Attributes:
        name: The source's name.
        label_table: The label set of each code in the scenes' `codes`.
        weight: The source's relative sampling weight.
        scenes: The scenes.
    """

    name: str
    label_table: LabelTable
    weight: float
    scenes: Sequence[LabelledScene]

    @cached_property
    def _first_rank_by_row(self) -> NDArray[np.int64]:
        """The first rank in each row of the concatenated scenes, followed by the total count."""
        return np.concatenate([[0], *(scene.labelled_count_by_row for scene in self.scenes)]).cumsum()

    @cached_property
    def _first_row_by_scene(self) -> NDArray[np.int64]:
        return np.cumsum([0, *(scene.codes.shape[0] for scene in self.scenes)])

    @property
    def labelled_pixel_count(self) -> int:
        """The number of labelled pixels in all scenes."""
        return int(self._first_rank_by_row[-1])

    def locate_ranks(self, ranks: NDArray[np.int64]) -> list[tuple[LabelledScene, int, NDArray[np.intp]]]:
        """Return (scene, row, columns) for each row that contains any of the sorted `ranks`."""
        if not ranks.size:
            return []
        rows = np.searchsorted(self._first_rank_by_row, ranks, side="right") - 1
        unique_rows, starts = np.unique(rows, return_index=True)
        scene_indices = (np.searchsorted(self._first_row_by_scene, unique_rows, side="right") - 1).tolist()
        locations = []
        for row, index, row_ranks in zip(unique_rows, scene_indices, np.split(ranks, starts[1:]), strict=True):
            scene, scene_row = self.scenes[index], int(row - self._first_row_by_scene[index])
            labelled_columns = np.flatnonzero(scene.codes[scene_row] != UNLABELLED)
            locations.append((scene, scene_row, labelled_columns[row_ranks - self._first_rank_by_row[row]]))
        return locations

    def get_positions(self, ranks: NDArray[np.int64]) -> list[tuple[LabelledScene, int, int]]:
        """Return (scene, row, column) for each of `ranks`, which need not be sorted."""
        order = np.argsort(ranks)
        locations = self.locate_ranks(ranks[order])
        positions = [(scene, row, column) for scene, row, columns in locations for column in columns.tolist()]
        return [positions[index] for index in np.argsort(order)]


@dataclass(frozen=True, eq=False)
class TrainingPixels:
    """A sample of labelled training pixels, which a network's `calibrate` receives.

    Attributes:
        values: The `[N, bands]` pixel values.
        labels: The `[N]` class indices. A background label is the background class, and a coarse label is -100.
        positions: The `[N, 3]` scene id, row and column of each pixel. Each source's scenes have distinct ids.
    """

    values: NDArray[np.float32]
    labels: NDArray[np.int64]
    positions: NDArray[np.int64]

    def touching_pairs(self) -> NDArray[np.intp]:
        """Return the `[M, 2]` indices of the pairs of pixels that are horizontally or vertically adjacent."""
        row_stride = 2 * MAX_IMAGE_SIZE
        flat_indices = self.positions @ np.array([row_stride**2, row_stride, 1])
        pairs = [np.intersect1d(flat_indices, flat_indices + step, return_indices=True)[1:] for step in (1, row_stride)]
        return np.concatenate(pairs, axis=1).T


@dataclass(frozen=True, eq=False)
class TrainingData:
    """The data that an estimator's `fit` receives. It contains no test labels.

    Each source in `train` and `val` has a `name`, a `weight`, a `label_table` and `scenes`. Each scene has `imagery`
    and `[H, W]` label `codes`. `label_table.plain[scene.codes[:]]` gives the `[H, W]` class indices, with -100 for
    unlabelled pixels and coarse labels, and `label_table.members[scene.codes[:]]` gives the `[H, W, C]` label sets.

    Attributes:
        classes: The class names, in the order of the class indices.
        background: The index of the background class, or None if there is none.
        train: The training sources.
        val: The validation sources. The sequence is empty if the dataset has no validation split.
    """

    classes: Sequence[str]
    background: int | None
    train: Sequence[LabelledSource]
    val: Sequence[LabelledSource]

    @property
    def bands(self) -> dict[str, int]:
        """The number of bands of each modality, in the order in which they are concatenated."""
        return self.train[0].scenes[0].imagery.bands

    @property
    def bands_by_date(self) -> dict[str, int]:
        """`bands`, with each date of a stack as a modality of its own, so that augmentations do not blend dates."""
        if (date_count := self.train[0].scenes[0].imagery.date_count) == 1:
            return self.bands
        (modality, band_count), *others = self.bands.items()
        date_names = (format_dated_name(modality, number) for number in range(1, date_count + 1))
        return dict.fromkeys(date_names, band_count // date_count) | dict(others)

    def sample_pixels(
        self, max_pixels: int, seed: int = 0, run_length: int = 1
    ) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Sample labelled training pixels uniformly and without replacement, regardless of the sources' weights.

        Args:
            max_pixels: The maximum number of pixels. If there are fewer labelled pixels, all are returned.
            seed: The seed of the sample.
            run_length: How many consecutive labelled pixels are sampled together. Longer runs need fewer reads.

        Returns:
            The `[N, bands]` values and the `[N]` class indices, ordered by source, scene, row and column. A background
                label is the background class, even if its source leaves other classes unlabelled. A coarse label is
                -100.
        """
        pixels = self.sample_training_pixels(max_pixels, seed, run_length)
        return pixels.values, pixels.labels

    def sample_training_pixels(self, max_pixels: int, seed: int = 0, run_length: int = 1) -> TrainingPixels:
        """Return the pixels that `sample_pixels` selects for the same arguments, with their positions."""
        run_count = math.ceil(sum(source.labelled_pixel_count for source in self.train) / run_length)
        run_indices = np.random.default_rng(seed).choice(
            run_count, min(max_pixels // run_length, run_count), replace=False
        )
        ranks = (np.sort(run_indices)[:, None] * run_length + np.arange(run_length)).ravel()
        values, labels, positions = [], [], []
        scene_ids: dict[tuple[LabelledSource, LabelledScene], int] = {}
        for source in self.train:
            for scene, row, columns in source.locate_ranks(ranks[(ranks >= 0) & (ranks < source.labelled_pixel_count)]):
                values.append(scene.imagery[row, columns])
                labels.append(source.label_table.plain[scene.codes[row, columns]])
                scene_id = scene_ids.setdefault((source, scene), len(scene_ids))
                positions.append(np.stack(np.broadcast_arrays(scene_id, row, columns), axis=1))
            ranks -= source.labelled_pixel_count  # now relative to the next source
        return TrainingPixels(np.concatenate(values), np.concatenate(labels), np.concatenate(positions))
