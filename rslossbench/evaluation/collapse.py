"""Detects a collapsed map, which floods or drops a class in a source. docs/guide/scoring.md states the rule."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice

from rslossbench.metrics import SourceScores

# Against the labels of the same pixels.
_FLOOD_RATIO = 3
_DROP_RATIO = 1 / 5
_MIN_FLOODED_FRACTION = 0.1
_MIN_DROPPED_FRACTION = 0.02
_MIN_PIXEL_COUNT = 50  # of the flooded or dropped class; fewer are typically a single region of a holdout
_MIN_RETAINED_CLASS_COUNT = 3

# Against the labels of other sources, in which a class may really be more or less abundant.
_UNCHECKED_FLOOD_RATIO = 2
_MIN_UNCHECKED_EXCESS = 0.25
_MAX_PEAK_FRACTION = 0.75
_UNCHECKED_DROP_RATIO = 1 / 10
_MIN_EXPECTED_BACKGROUND = 0.2


def find_collapse_reasons(sources: Sequence[SourceScores], background_class: str | None) -> list[str]:
    """Return a sentence for each class that a map floods or drops, or none if the map has not collapsed.

    Args:
        sources: All the evidence that may be used. For model selection, it must not include the test split.
        background_class: The name of the background class, if there is one.
    """
    checked_sources = sources
    # Without partial labels, the scores already show the confusion of a few of many classes.
    if not any(map(_has_partial_labels, sources)):
        checked_sources = [
            source
            for source in sources
            if _count_retained_classes(source, background_class) < _MIN_RETAINED_CLASS_COUNT
        ]
    # If a source labels only foreground pixels, its fractions say nothing about the area of a class.
    dense_sources = [source for source in sources if background_class is None or source.allowed[background_class]]
    reasons: list[str] = []
    for name in sources[0].predicted if sources else ():
        is_background = name == background_class
        compare_with_estimate = _compare_with_expected_background if is_background else _compare_with_other_sources
        labelled_reasons = _compare_with_own_labels(name, checked_sources, is_background)
        # One reason for each class, since a collapse usually repeats in every split.
        reasons += islice(chain(labelled_reasons, compare_with_estimate(name, dense_sources)), 1)
    return reasons


def _has_partial_labels(source: SourceScores) -> bool:
    return any(fraction is None and source.allowed[name] for name, fraction in source.labelled.items())


def _count_retained_classes(source: SourceScores, background_class: str | None) -> int:
    """Count the labelled foreground classes whose predicted area is within the flood and drop ratios."""
    return sum(
        _DROP_RATIO * fraction <= source.predicted[name] <= _compute_flood_threshold(name, source)
        for name, fraction in source.labelled.items()
        if fraction and name != background_class
    )


def _compute_flood_threshold(name: str, source: SourceScores) -> float:
    return max(_FLOOD_RATIO * source.allowed[name], _MIN_FLOODED_FRACTION, _MIN_PIXEL_COUNT / source.pixels)


def _compare_with_own_labels(name: str, sources: Sequence[SourceScores], is_background: bool) -> Iterator[str]:
    for source in sources:
        predicted, labelled = source.predicted[name], source.labelled[name] or 0
        has_enough_labels = labelled >= max(_MIN_DROPPED_FRACTION, _MIN_PIXEL_COUNT / source.pixels)
        # Excess background only matters if it displaces a class, which is then reported as dropped.
        if predicted > _compute_flood_threshold(name, source) and not is_background:
            yield f"The map floods {_format_prediction(name, source)}, but the labels allow {source.allowed[name]:.1%}."
        elif has_enough_labels and predicted < _DROP_RATIO * labelled:
            yield f"The map drops {_format_prediction(name, source)}, but {labelled:.1%} is labelled as it."


def _compare_with_other_sources(name: str, sources: Sequence[SourceScores]) -> Iterator[str]:
    unchecked_sources = [source for source in sources if name in source.unchecked]
    references = _get_reference_fractions(name, sources)
    if not (unchecked_sources and references):
        return
    maximum = max(references)
    # A class that fills some windows of its own source, like water, may also fill much of another source.
    peak = min(max(source.labelled_peak.get(name) or 0 for source in sources), _MAX_PEAK_FRACTION)
    flood_threshold = max(_UNCHECKED_FLOOD_RATIO * maximum, maximum + _MIN_UNCHECKED_EXCESS, peak)
    for source in unchecked_sources:
        if source.predicted[name] > flood_threshold:
            yield (
                f"The map floods {_format_prediction(name, source)}, which does not annotate it, "
                f"but at most {maximum:.1%} of any other source is labelled as it."
            )
    # Pooled, since a class may well be absent from some of the sources.
    pixel_count = sum(source.pixels for source in unchecked_sources)
    predicted = sum(source.predicted[name] * source.pixels for source in unchecked_sources) / pixel_count
    allowed = sum(source.allowed[name] * source.pixels for source in unchecked_sources) / pixel_count
    expected = min(allowed, *references)
    if expected >= _MIN_DROPPED_FRACTION and predicted < _UNCHECKED_DROP_RATIO * expected:
        source_names = {source.source for source in unchecked_sources}
        subject = f"{len(source_names)} sources" if len(source_names) > 1 else f"source {source_names.pop()!r}"
        yield (
            f"The map drops {name!r}: it is predicted on {predicted:.1%} of the {subject} without its labels, "
            f"but at least {min(references):.1%} of every other source is labelled as it."
        )


def _compare_with_expected_background(name: str, sources: Sequence[SourceScores]) -> Iterator[str]:
    """Expect the background that remains if each class that a source omits is as abundant as it is anywhere."""
    classes = sources[0].predicted if sources else {}
    maxima = {other: max(_get_reference_fractions(other, sources), default=1 / len(classes)) for other in classes}
    for source in sources:
        omitted_classes = [other for other in classes if other != name and source.labelled[other] is None]
        expected = source.allowed[name] - sum(maxima[other] for other in omitted_classes)
        if expected >= _MIN_EXPECTED_BACKGROUND and source.predicted[name] < _UNCHECKED_DROP_RATIO * expected:
            yield f"The map has almost no {_format_prediction(name, source)}, but about {expected:.0%} is expected."


def _get_reference_fractions(name: str, sources: Sequence[SourceScores]) -> list[float]:
    """Return the labelled fraction of a class in each entire source that annotates it."""
    fractions = ((source.labelled_overall or source.labelled)[name] for source in sources)
    return [fraction for fraction in fractions if fraction is not None]


def _format_prediction(name: str, source: SourceScores) -> str:
    subject = f"the source {source.source!r} ({source.split})" if source.source else f"the {source.split} split"
    return f"{name!r}: it is predicted on {source.predicted[name]:.1%} of {subject}"
