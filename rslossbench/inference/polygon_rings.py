"""Finds the boundary edges of labelled pixels, and links them to polygons.

An edge starts at a pixel corner and has its polygon on the right. It is stored as one integer: the row-major index of
the corner, times 4, plus its direction. It ends at the next corner at which an edge of its polygon starts.

Not GDAL's polygonize with a union of strips: GEOS's union takes time quadratic in the length of a ring.
"""

import numpy as np
import shapely
from numpy.typing import NDArray

from rslossbench.data.io.grid import Grid
from rslossbench.metrics import NO_PREDICTION

NORTH, EAST, SOUTH, WEST = range(4)


def find_edges(
    rows: NDArray[np.uint8], labels: NDArray[np.int32], top: int
) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """Return the edges in a strip of a class map, and the label of each.

    Args:
        rows: The [H + 2, W] classes of the strip, and of the row above and below it.
        labels: The [H + 2, W] label of each pixel's polygon, or a negative value for none. An edge is returned if its
            polygon's pixel is in the strip, and the pixel on its other side has another label.
        top: The row of the map at which the strip starts.
    """
    y, x = np.nonzero(_find_vertices(rows))
    padded = np.pad(labels, ((0, 0), (1, 1)), constant_values=-1)
    # The pixel on the right of an edge in each direction. That on its left is the one of the previous direction.
    owners = np.array([padded[y, x + 1], padded[y + 1, x + 1], padded[y + 1, x], padded[y, x]])
    is_edge = (owners >= 0) & (owners != np.roll(owners, 1, axis=0))
    is_edge[[NORTH, WEST]] &= y > 0
    is_edge[[EAST, SOUTH]] &= y < len(rows) - 2
    edges = ((y + top) * (rows.shape[1] + 1) + x) * 4 + np.arange(4)[:, None]
    return edges[is_edge], owners[is_edge]


def _find_vertices(rows: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return the pixel corners of `rows[1:-1]` at which a boundary turns, branches or leaves the strip.

    Adjacent polygons then have the same vertices along their common boundary, so that no reprojection opens a gap.
    """
    padded = np.pad(rows, ((0, 0), (1, 1)), constant_values=NO_PREDICTION)
    has_vertical_edge, has_horizontal_edge = padded[:, 1:] != padded[:, :-1], padded[1:] != padded[:-1]
    is_on_horizontal_edge = has_horizontal_edge[:, 1:] | has_horizontal_edge[:, :-1]
    is_on_horizontal_edge[[0, -1]] = True
    is_vertex: NDArray[np.bool_] = (has_vertical_edge[1:] | has_vertical_edge[:-1]) & is_on_horizontal_edge
    return is_vertex


def build_polygons(edges: NDArray[np.int64], labels: NDArray[np.integer], grid: Grid) -> NDArray[np.object_]:
    """Return a polygon in map coordinates for each distinct label, in ascending order, from all its `edges`."""
    row_length, column_length = grid.width + 1, grid.height + 1
    keys = np.sort(labels.astype(np.int64) * (4 * row_length * column_length) + edges)
    directions = (keys % 4).astype(np.uint8)
    corners = keys // 4  # ordered by label, row and column
    labels, y, x = corners // (row_length * column_length), corners // row_length % column_length, corners % row_length

    # Where a polygon touches itself, two edges start at one corner. Their order is such that the search turns left,
    # around the outside pixel, since a valid ring must not touch itself.
    successors = np.empty(len(keys), np.intp)
    column_order = np.lexsort((y, labels * row_length + x))
    column_corners = ((labels * row_length + x) * column_length + y)[column_order]
    for order, sorted_corners, forward, backward in (
        (np.arange(len(keys)), corners, EAST, WEST),
        (column_order, column_corners, SOUTH, NORTH),
    ):
        is_forward, is_backward = directions[order] == forward, directions[order] == backward
        successors[order[is_forward]] = order[sorted_corners.searchsorted(sorted_corners[is_forward], "right")]
        successors[order[is_backward]] = order[sorted_corners.searchsorted(sorted_corners[is_backward]) - 1]

    # The first ring of a label has its top left corner, so it is the shell.
    ring_order, ring_starts = _list_cycles(successors)
    x, y = x[ring_order], y[ring_order]
    (a, b, c), (d, e, f) = grid.matrix[:2]
    # Not a matrix product, whose rounding may depend on the position of a point in the array.
    rings = shapely.linearrings(a * x + b * y + c, d * x + e * y + f, indices=ring_starts.cumsum() - 1)
    _, polygon_indices = np.unique(labels[ring_order[ring_starts]], return_inverse=True)
    return np.asarray(shapely.polygons(rings, indices=polygon_indices))


def _list_cycles(permutation: NDArray[np.intp]) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Return the indices cycle by cycle, each from its lowest index, and whether each entry starts a cycle."""
    order, is_start = np.empty_like(permutation), np.zeros(len(permutation), np.bool_)
    successors, entries, is_visited = permutation.data, order.data, bytearray(len(permutation))
    position = index = 0
    while (index := is_visited.find(0, index)) >= 0:
        is_start[position] = True
        while not is_visited[index]:
            is_visited[index], entries[position] = 1, index
            position, index = position + 1, successors[index]
    return order, is_start
