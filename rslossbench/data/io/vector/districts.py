"""Clusters the features of a vector file into districts, between which the ground was not surveyed."""

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.vector.shapes import Geometries

_MIN_MEAN_FEATURE_COUNT = 3  # isolated features are rare objects in one surveyed area, not districts


def find_districts(geometries: Geometries, min_gap: float) -> list[Geometries]:
    """Return clusters whose bounding boxes are separated by more than `min_gap`, and by more than their own sizes.

    Args:
        geometries: The features of one file. Those without finite coordinates are dropped.
        min_gap: A distance in the units of their coordinates.

    Returns:
        Two or more clusters, or none if the features do not form separate districts.
    """
    import shapely

    bounds = shapely.bounds(geometries)
    is_finite = np.isfinite(bounds).all(axis=1)
    geometries, bounds = geometries[is_finite], bounds[is_finite]
    if len(bounds) < 2 * _MIN_MEAN_FEATURE_COUNT:
        return []
    # Starting from grid cells keeps the number of neighbor pairs linear in the number of features.
    cluster_ids = np.unique(bounds[:, :2] // min_gap @ (1, 1j), return_inverse=True)[1]
    while True:
        merged_ids = _merge_neighbors(bounds, cluster_ids, min_gap)
        if merged_ids.max() == cluster_ids.max():
            break
        cluster_ids = merged_ids
    counts = np.bincount(cluster_ids)
    if len(counts) == 1 or counts.mean() < _MIN_MEAN_FEATURE_COUNT:
        return []
    return np.split(geometries[np.argsort(cluster_ids)], counts.cumsum()[:-1])


def _merge_neighbors(bounds: NDArray[np.float64], cluster_ids: NDArray[np.intp], min_gap: float) -> NDArray[np.intp]:
    """Return the cluster id of each feature after joining the clusters that are not separated."""
    import shapely
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = cluster_ids.max() + 1
    lower, upper = np.full((count, 2), np.inf), np.full((count, 2), -np.inf)
    np.minimum.at(lower, cluster_ids, bounds[:, :2])
    np.maximum.at(upper, cluster_ids, bounds[:, 2:])
    padding = (upper - lower).max(axis=1, keepdims=True, initial=min_gap)
    tree = shapely.STRtree(shapely.box(*lower.T, *upper.T))
    pairs = tree.query(shapely.box(*(lower - padding).T, *(upper + padding).T))
    graph = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1][cluster_ids])
