"""Converts a class map to polygons, one strip of rows at a time. A polygon's edges are kept until its last row."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from rslossbench.data.io.geopackage import PolygonBatch
from rslossbench.data.io.grid import Grid
from rslossbench.data.io.pixel_areas import PixelAreas
from rslossbench.inference.polygon_rings import build_polygons, find_edges
from rslossbench.metrics import NO_PREDICTION

MAX_OPEN_VERTICES = 2_000_000
"""The limit for all unfinished polygons, above which the largest are cut. A road network is one polygon of any size."""
_PIXELS_PER_STRIP = 2**20
_AREA_DECIMALS = 8  # removes the rounding error of the sums
_NO_POLYGON = -1


@dataclass
class _OpenPolygon:
    """The part of a polygon that lies above the current strip."""

    area_m2: float
    vertex_count: int
    is_cut: bool
    edges: list[NDArray[np.int64]] = field(default_factory=list)


class Polygonizer:
    """Emits one polygon for each set of pixels of one class that are connected by their edges.

    Args:
        grid: The grid of the class map.
        class_indices: The classes to convert.
        min_area_m2: The area below which a polygon is omitted. It does not apply to the parts of a cut polygon.
        write_batch: Receives the finished polygons, in map coordinates.
        log_message: Receives a message when the first polygon is cut.
    """

    def __init__(
        self,
        grid: Grid,
        class_indices: Collection[int],
        min_area_m2: float,
        write_batch: Callable[[PolygonBatch], None],
        log_message: Callable[[str], None],
    ) -> None:
        self._grid, self._class_indices, self._min_area_m2 = grid, class_indices, min_area_m2
        self._write_batch, self._log_message, self._has_logged = write_batch, log_message, False
        self._pixel_areas = PixelAreas(grid)
        self._top = 0
        self._border_row = np.full((1, grid.width), NO_PREDICTION, dtype=np.uint8)
        self._rows = self._border_row  # the unprocessed rows, after the row above them
        self._open_polygons: list[_OpenPolygon] = []
        self._indices_above = np.full(grid.width, _NO_POLYGON)  # by column, the open polygon that continues below

    def append_rows(self, classes: NDArray[np.uint8]) -> None:
        """Append [rows, W] class indices. The last row of the grid finishes all polygons."""
        is_last = self._top + len(self._rows) - 1 + len(classes) == self._grid.height
        self._rows = np.concatenate([self._rows, classes, self._border_row[: int(is_last)]])
        strip_height = max(1, _PIXELS_PER_STRIP // self._grid.width)
        while (available := len(self._rows) - 2) >= (1 if is_last else strip_height):
            height = min(available, strip_height)
            self._add_strip(self._rows[: height + 2])
            self._rows, self._top = self._rows[height:], self._top + height

    def _add_strip(self, rows: NDArray[np.uint8]) -> None:
        """Process `rows`, of which the first and the last belong to the adjacent strips."""
        labels, old_labels = self._label_pixels(rows)
        strip_labels, label_count = labels[1:-1], labels.max() + 1
        if not label_count:
            return  # no polygon is open either, since it would continue here
        has_label = strip_labels >= 0
        pixel_labels = strip_labels[has_label]
        class_indices = np.zeros(label_count, np.uint8)
        class_indices[pixel_labels] = rows[1:-1][has_label]
        pixel_areas = self._pixel_areas.compute_rows(slice(self._top, self._top + len(strip_labels)))
        areas = np.bincount(pixel_labels, pixel_areas[has_label]).astype(np.float64)
        edges, edge_labels = find_edges(rows, labels, self._top)
        vertex_counts = np.bincount(edge_labels, minlength=label_count)
        is_cut = np.zeros(label_count, np.bool_)
        is_cut[labels[1, has_label[0] & (rows[0] == rows[1]) & (labels[0] < 0)]] = True
        old_edges: dict[int, list[NDArray[np.int64]]] = {}
        for label, polygon in zip(old_labels.tolist(), self._open_polygons, strict=True):
            areas[label] += polygon.area_m2
            vertex_counts[label] += polygon.vertex_count
            is_cut[label] |= polygon.is_cut
            old_edges.setdefault(label, []).extend(polygon.edges)

        if len(cut_labels := self._select_cut_labels(labels[-1], vertex_counts)):
            is_cut[cut_labels] = True
            labels[-1, np.isin(labels[-1], cut_labels)] = _NO_POLYGON
            edges, edge_labels = find_edges(rows, labels, self._top)
        open_labels = np.unique(labels[-1, labels[-1] >= 0])
        self._indices_above = np.where(labels[-1] >= 0, open_labels.searchsorted(labels[-1]), _NO_POLYGON)
        order = edge_labels.argsort()
        starts = edge_labels[order].searchsorted(np.arange(label_count + 1))
        self._open_polygons = []
        for label in open_labels.tolist():
            parts = [*old_edges.pop(label, []), edges[order[starts[label] : starts[label + 1]]]]
            self._open_polygons.append(_OpenPolygon(areas[label], vertex_counts[label], is_cut[label], parts))

        areas = areas.round(_AREA_DECIMALS)
        is_written = (areas >= self._min_area_m2) | is_cut
        is_written[open_labels] = False
        if is_written.any():
            old_parts = [(part, label) for label, parts in old_edges.items() for part in parts]
            edges = np.concatenate([edges, *(part for part, _ in old_parts)])
            edge_labels = np.concatenate([edge_labels, *(np.full(len(part), label) for part, label in old_parts)])
            geometries = build_polygons(
                edges[is_written[edge_labels]], edge_labels[is_written[edge_labels]], self._grid
            )
            self._write_batch(PolygonBatch(geometries, class_indices[is_written], areas[is_written]))

    def _label_pixels(self, rows: NDArray[np.uint8]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Return the polygon of each pixel, and that of each open polygon, as consecutive labels.

        In the first and the last row, a pixel has a label only if the strip's adjacent pixel has the same.
        """
        open_count = node_count = len(self._open_polygons)
        nodes = np.full(rows.shape, _NO_POLYGON, np.int32)
        for class_index in self._class_indices:
            if (mask := rows[1:-1] == class_index).any():
                components, component_count = ndimage.label(mask)
                np.copyto(nodes[1:-1], components + (node_count - 1), where=mask)
                node_count += component_count
        nodes[0], nodes[-1] = self._indices_above, np.where(rows[-2] == rows[-1], nodes[-2], _NO_POLYGON)
        links = nodes[:2, nodes[0] >= 0]
        graph = coo_array((np.ones(links.shape[1], np.bool_), tuple(links)), shape=(node_count, node_count))
        node_labels = np.append(connected_components(graph, directed=False)[1], np.int32(_NO_POLYGON))
        return node_labels[nodes], node_labels[:open_count]

    def _select_cut_labels(self, labels_below: NDArray[np.int32], vertex_counts: NDArray[np.intp]) -> NDArray[np.int32]:
        """Return the largest of the continuing polygons, without which the rest are within `MAX_OPEN_VERTICES`."""
        labels = np.unique(labels_below[labels_below >= 0])
        labels = labels[vertex_counts[labels].argsort(kind="stable")]
        cut_labels: NDArray[np.int32] = labels[vertex_counts[labels].cumsum() > MAX_OPEN_VERTICES]
        if len(cut_labels) and not self._has_logged:
            self._log_message(
                f"The unfinished polygons exceed {MAX_OPEN_VERTICES:,} vertices, so the largest are written in "
                "adjacent parts."
            )
            self._has_logged = True
        return cut_labels
