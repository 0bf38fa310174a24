"""A non-neural model that wraps scikit-learn. Run directories contain no pickles, so the trees are stored as arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench import Imagery, TrainingData, UserError

_PIXELS_PER_CHUNK = 2**11


class RandomForest:
    """scikit-learn's random forest on the bands of each pixel.

    Background is treated as an exact label. Each class is weighted by the inverse square root of its frequency.

    Args:
        trees: The number of trees.
        depth: The maximum depth of a tree.
        pixels: The maximum number of training pixels.
    """

    def __init__(self, trees: int = 50, depth: int = 16, pixels: int = 50_000) -> None:
        if min(trees, depth, pixels) < 1:
            raise UserError(f"trees, depth and pixels must be 1 or more, not {trees}, {depth} and {pixels}.")
        self.tree_count = trees
        self.max_depth = depth
        self.max_pixels = pixels
        self._arrays: dict[str, NDArray[Any]] = {}

    def fit(self, data: TrainingData, seed: int) -> None:
        """Fit the forest to a sample of the training pixels. `seed` determines the sample and the trees."""
        from sklearn.ensemble import RandomForestClassifier  # slow to import, and not needed for prediction

        values, labels = data.sample_pixels(self.max_pixels, seed)
        has_class = labels >= 0  # pixels with a coarse label have a negative class index
        values, labels = values[has_class], labels[has_class]
        class_weights = {label: count**-0.5 for label, count in enumerate(np.bincount(labels)) if count}
        forest = RandomForestClassifier(
            self.tree_count, max_depth=self.max_depth, class_weight=class_weights, random_state=seed
        )
        self._arrays = export_forest(forest.fit(values, labels))

    def predict(self, imagery: Imagery) -> NDArray[np.intp]:
        """Return class indices of shape `[H, W]`."""
        band_count = sum(imagery.bands.values())
        values = np.nan_to_num(imagery[:, :]).reshape(-1, band_count)
        # An 8-bit image has far fewer colors than pixels, so classify each once. A random projection is their hash.
        color_hashes = values @ np.random.default_rng(0).random(band_count)
        _, unique_indices, inverse_indices = np.unique(color_hashes, return_index=True, return_inverse=True)
        chunks = np.array_split(values[unique_indices], len(unique_indices) // _PIXELS_PER_CHUNK + 1)
        color_classes = np.concatenate([classify_pixels(self._arrays, chunk) for chunk in chunks])
        return color_classes[inverse_indices].reshape(imagery.shape)

    def state(self) -> dict[str, NDArray[Any]]:
        """Return the fitted trees, which rslossbench stores in the run directory."""
        return self._arrays

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        """Load the trees that `state()` returned, instead of fitting."""
        self._arrays = dict(state)


def export_forest(forest: Any) -> dict[str, NDArray[Any]]:
    """Concatenate the nodes of all trees into flat arrays.

    Args:
        forest: A fitted `RandomForestClassifier`.

    Returns:
        Arrays by name. `roots` has each tree's first node. Node `i` compares the band `bands[i]` with `thresholds[i]`,
        and has the children `children[2 * i]` and `children[2 * i + 1]` and the class probabilities `shares[i]`.
    """
    trees = [estimator.tree_ for estimator in forest.estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
    children = []
    for root, tree in zip(roots, trees, strict=True):
        # A leaf is its own child, so that all trees can be traversed for the same number of steps.
        is_leaf = tree.children_left < 0
        children.append(
            root + np.where(is_leaf, np.arange(tree.node_count), [tree.children_left, tree.children_right]).T
        )
    return {
        "classes": forest.classes_,
        "roots": roots,
        "depth": np.array([max(tree.max_depth for tree in trees)]),
        "children": np.concatenate(children).ravel(),
        "bands": np.concatenate([tree.feature for tree in trees]).clip(min=0),
        "thresholds": np.concatenate([tree.threshold for tree in trees]),
        "shares": np.concatenate([tree.value[:, 0] for tree in trees]).astype(np.float32),
    }


def classify_pixels(arrays: Mapping[str, NDArray[Any]], values: NDArray[np.float32]) -> NDArray[np.intp]:
    """Traverse all trees in parallel.

    Args:
        arrays: The result of `export_forest`.
        values: Pixels of shape `[n, bands]`.

    Returns:
        Class indices of shape `[n]`.
    """
    pixel_count, band_count = values.shape
    pixel_offsets = np.arange(pixel_count) * band_count  # `take` indexes the flattened array
    nodes = arrays["roots"][:, None].repeat(pixel_count, axis=1)
    for _ in range(arrays["depth"][0]):
        exceeds_threshold = values.take(pixel_offsets + arrays["bands"].take(nodes)) > arrays["thresholds"].take(nodes)
        nodes = arrays["children"].take(2 * nodes + exceeds_threshold)
    class_scores = arrays["shares"].take(nodes, axis=0).sum(axis=0)
    return np.asarray(arrays["classes"][class_scores.argmax(axis=1)])
