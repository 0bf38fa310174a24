"""Filters the labels of overlapping scenes, so that no pixel is used in two splits or scored twice."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rslossbench.data.decoding import SceneDecoder
from rslossbench.data.io.grid import Grid
from rslossbench.data.io.warp import get_covering_window, warp_values
from rslossbench.data.spec import SPLITS, Source
from rslossbench.data.splits.spatial_index import SpatialIndex

_COMPARISON_WINDOW_SIZE = 96
_MIN_SAME_IMAGE_CORRELATION = 0.99
_MIN_RESAMPLED_IMAGE_CORRELATION = 0.9  # zoom levels differ in their resampling kernels and compression artifacts
_MIN_ZOOM_AREA_RATIO = 1.5
_MAX_COMPARISONS = 64  # per scene and other source; that source's remaining scenes are assumed to be similar
_SAME_AREA_WARNING = (
    "The sources {first!r} and {second!r} are in different splits but cover the same ground with different imagery, "
    "so the score does not measure transfer to a new area."
)
_MOSAIC_WARNING = (
    "The sources {first!r} and {second!r} are in different splits but have overlapping images. The pixels that both "
    "label are removed from {second!r}."
)


class LeakageFilter:
    """Decides which of two overlapping scenes retains the labels of their common pixels.

    Explicit splits take precedence over automatic ones, then train over val over test, then smaller pixels
    over larger ones, and then the dataset's order.

    Attributes:
        warnings: An ordered set of messages about overlaps between splits.
        superseded_sources: The declared sources that yield pixels to a finer image of the same split.
    """

    def __init__(self, decoders: Sequence[SceneDecoder], modalities: Sequence[str]) -> None:
        self.warnings: dict[str, None] = {}
        self.superseded_sources: set[Source] = set()
        self._decoders: list[SceneDecoder] = []
        self._indices: dict[tuple[Source, str], int] = {}
        for decoder in sorted(decoders, key=_get_precedence):
            # The first of identical scenes, such as a thousand blank tiles, represents all of them.
            if (key := (decoder.source, decoder.scene_key)) not in self._indices:
                self._indices[key] = len(self._decoders)
                self._decoders.append(decoder)
        self._spatial_index = SpatialIndex([decoder.scene for decoder in self._decoders], modalities)

    def find_overlapping_scenes(self, decoder: SceneDecoder) -> list[tuple[SceneDecoder, Grid]]:
        """Return the scenes whose labelled pixels `decoder` must exclude, as `exclude_overlaps` expects them."""
        index = self._indices[decoder.source, decoder.scene_key]
        if self._decoders[index] is not decoder and decoder.source.split != "train":
            return [(self._decoders[index], decoder.grid_pair.grid)]
        copies = set(self._spatial_index.find_copies(index))
        intersecting = set(self._spatial_index.find_intersecting_scenes(index))
        overlaps = []
        comparisons: dict[Source, list[bool]] = defaultdict(list)
        for other_index in sorted({*copies, *intersecting, *self._spatial_index.find_same_name_scenes(index)}):
            other = self._decoders[other_index]
            if other_index >= index or not _must_be_disjoint(decoder, other):
                continue
            intersects = other_index in intersecting
            grid = (
                _get_relative_grid(decoder, other)
                if intersects
                else _get_same_extent_grid(decoder, other.grid_pair.grid.shape)
            )
            is_same_split = other.source.split == decoder.source.split
            crosses_splits = intersects and not is_same_split and _is_georeferenced(other)
            if other_index in copies or (crosses_splits and _has_automatic_split(decoder)):
                overlaps.append((other, grid))
            elif intersects and _is_same_mosaic(decoder, other):
                overlaps.append((other, grid))
                if not is_same_split:
                    self._add_warning(decoder, other, _MOSAIC_WARNING)
            elif intersects and is_same_split and _get_area_ratio(decoder, other) >= _MIN_ZOOM_AREA_RATIO:
                overlaps.append((other, grid))
                self.superseded_sources.add(decoder.source.root)
            else:
                matches = comparisons[other.source]
                matches.append(
                    _is_same_image(decoder, other, grid) if len(matches) < _MAX_COMPARISONS else any(matches)
                )
                if matches[-1]:
                    overlaps.append((other, grid))
                elif crosses_splits:
                    self._add_warning(decoder, other, _SAME_AREA_WARNING)
        return overlaps

    def _add_warning(self, decoder: SceneDecoder, other: SceneDecoder, template: str) -> None:
        self.warnings[template.format(first=other.source.root.name, second=decoder.source.root.name)] = None


def _has_automatic_split(decoder: SceneDecoder) -> bool:
    return decoder.source.root.split is None


def _get_precedence(decoder: SceneDecoder) -> tuple[bool, int, int]:
    # Rounding leaves images whose pixel sizes are almost equal in the dataset's order.
    zoom_level = round(math.log(_get_pixel_area(decoder), _MIN_ZOOM_AREA_RATIO))
    return _has_automatic_split(decoder), SPLITS.index(decoder.source.split or "train"), zoom_level


def _get_pixel_area(decoder: SceneDecoder) -> float:
    """Return the area of a stored pixel: in square meters if there is a CRS, and otherwise in the frame's units."""
    if (placement := decoder.scene.known_placement) is None:
        return 1
    grid = placement.grid
    return math.prod(grid.pixel_size_m) if grid.pixel_size_m else float(abs(np.linalg.det(grid.matrix)))


def _get_area_ratio(decoder: SceneDecoder, other: SceneDecoder) -> float:
    """Return the larger pixel area divided by the smaller."""
    smaller, larger = sorted(map(_get_pixel_area, (decoder, other)))
    return larger / smaller


def _is_georeferenced(decoder: SceneDecoder) -> bool:
    placement = decoder.scene.known_placement
    return placement is not None and placement.grid.is_georeferenced


def _is_same_mosaic(decoder: SceneDecoder, other: SceneDecoder) -> bool:
    first, second = decoder.scene.placement, other.scene.placement
    return first is not None and second is not None and first.mosaic == second.mosaic


def _get_relative_grid(decoder: SceneDecoder, other: SceneDecoder) -> Grid:
    """Return the decoded grid of `other`, which is in the same frame, in the coordinates of `decoder`."""
    placement, other_placement = decoder.scene.known_placement, other.scene.known_placement
    if not (placement and other_placement and (decoder.scene.placement or other.scene.placement)):
        return other.grid_pair.grid
    return placement.convert_grid(other_placement, decoder.grid_pair.native).resize(*other.grid_pair.grid.shape)


def _get_same_extent_grid(decoder: SceneDecoder, shape: tuple[int, int]) -> Grid:
    grid_pair = decoder.grid_pair
    return grid_pair.grid if shape == grid_pair.grid.shape else grid_pair.native.resize(*shape)


def _must_be_disjoint(decoder: SceneDecoder, other: SceneDecoder) -> bool:
    if decoder.source.split != other.source.split:
        # Automatic splits are disjoint by construction.
        return not (_has_automatic_split(decoder) and _has_automatic_split(other))
    if decoder.source.split == "train" or decoder.source.distinct_labels != other.source.distinct_labels:
        return False
    # The scorer merges the labels that different sources have for one image.
    return decoder.source is other.source or decoder.imagery_key != other.imagery_key


def _is_same_image(decoder: SceneDecoder, other: SceneDecoder, other_grid: Grid) -> bool:
    """Return whether two overlapping scenes were cropped from one image, rather than acquired on different dates."""
    grid, min_correlation = decoder.grid_pair.grid, _MIN_SAME_IMAGE_CORRELATION
    if (
        decoder.scene.known_placement
        and other.scene.known_placement
        and _get_area_ratio(decoder, other) >= _MIN_ZOOM_AREA_RATIO
    ):
        min_correlation = _MIN_RESAMPLED_IMAGE_CORRELATION
        if _get_pixel_area(decoder) < _get_pixel_area(other):  # the coarser image lacks the detail of the finer one
            decoder, grid, other, other_grid = other, other_grid, decoder, grid
    if (window := get_covering_window(grid, other_grid)) is None:
        return False
    rows, columns = map(_crop_center, window)
    other_imagery = other.decode_imagery()
    values = decoder.decode_imagery()[rows, columns][..., 0]
    window_grid = grid.get_window(rows, columns)
    other_values = warp_values(lambda *index: other_imagery[index][..., :1], 1, other_grid, window_grid)[..., 0]
    valid_mask = np.isfinite(values) & np.isfinite(other_values)
    values, other_values = values[valid_mask], other_values[valid_mask]
    if not (valid_mask.any() and values.std() and other_values.std()):
        return bool(np.array_equal(values, other_values))
    return bool(np.corrcoef(values, other_values)[0, 1] >= min_correlation)


def _crop_center(span: slice) -> slice:
    start = (span.start + span.stop - _COMPARISON_WINDOW_SIZE) // 2
    return slice(max(span.start, start), min(span.stop, start + _COMPARISON_WINDOW_SIZE))
