"""Detects a dataset whose catch-all class has not been declared as its background class."""

import re
from collections import Counter

from rslossbench._utils.text import fold_name
from rslossbench.data.spec import BACKGROUND, Dataset, Source

_CATCH_ALL_NAME = re.compile(
    r"_*(bg|bkg|back.?ground|others?|rest|none|clutter|void|unlabell?ed|unclassified|negative|no[nt]?[-_ ].+)_*"
)


def find_background_candidates(dataset: Dataset) -> list[str]:
    """Return the classes that a source may use for the classes that it does not name, the most probable first.

    Reading such a class literally would teach a method that every unannotated object belongs to it.

    Args:
        dataset: The dataset, before it is split.

    Returns:
        Class names. The list is empty if the dataset declares its background class or that it has none, or if the
        declaration would not change the meaning of any label.
    """
    if dataset.background_class != BACKGROUND or dataset.background is not None:
        return []
    names_by_source = {source: frozenset[str]().union(*source.distinct_labels) for source in dataset.sources}
    used_names = frozenset[str]().union(*names_by_source.values())
    partial_sources = [source for source, names in names_by_source.items() if names < used_names]
    has_implicit_labels = any(map(_has_implicit_labels, dataset.sources))
    # A source with one label has no class besides which it could have a catch-all.
    exact_names = [_get_exact_names(source) for source in partial_sources if len(source.distinct_labels) > 1]
    source_counts = Counter(name for names in exact_names for name in names)
    candidates = {name for name, count in source_counts.items() if count >= min(2, len(exact_names))}
    if has_implicit_labels:
        candidates |= set(dataset.classes) - used_names
    catch_all_names = [name for name in dataset.classes if _CATCH_ALL_NAME.fullmatch(fold_name(name))]
    if partial_sources or has_implicit_labels:
        candidates.update(catch_all_names)
    return [name for name in dict.fromkeys([*catch_all_names, *dataset.classes]) if name in candidates]


def _has_implicit_labels(source: Source) -> bool:
    """Return whether the source has pixels outside all vectors, or unmatched classes of a named dataset."""
    return bool(source.renamed) or any(scene.mask is None for scene in source.scenes)


def _get_exact_names(source: Source) -> set[str]:
    return {name for label in source.distinct_labels if len(label) == 1 for name in label}
