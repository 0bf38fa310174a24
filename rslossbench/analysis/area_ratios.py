"""Compares the predicted area of each class with its true area."""

from collections.abc import Sequence

from rslossbench.metrics import SourceScores, compute_ratio


def compute_area_ratios(sources: Sequence[SourceScores]) -> dict[str, float | None]:
    """Return each class's predicted / true area, pooled over the sources whose labels determine its true area.

    The ratio is None for a class that has no pixel in those sources.
    """
    ratios = {}
    for name in sources[0].predicted if sources else ():
        exact_sources = [source for source in sources if source.labelled[name] == source.allowed[name]]
        predicted_area = sum(source.predicted[name] * source.pixels for source in exact_sources)
        ratios[name] = compute_ratio(
            predicted_area, sum(source.allowed[name] * source.pixels for source in exact_sources)
        )
    return ratios
