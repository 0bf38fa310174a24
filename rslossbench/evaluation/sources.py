"""Summarizes the counts of each source, and finds the classes that no label can check in it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.indices import get_evenly_spaced_indices
from rslossbench.data.decoding import SceneDecoder
from rslossbench.data.normalization import DecodedScenes
from rslossbench.data.scenes import LabelledScene, LabelledSource
from rslossbench.data.spec import Dataset, Source
from rslossbench.evaluation.windows import sample_windows
from rslossbench.labels.table import compute_labelled_mask, compute_positive_mask
from rslossbench.metrics import ConfusionCounts, SourceScores
from rslossbench.visualization.rendering import Window

_PEAK_PERCENTILE = 99


def format_source_names(decoders: Iterable[SceneDecoder]) -> str:
    """Join the names of the sources of `decoders`, without the suffix that an automatic split adds."""
    sources = dict.fromkeys(decoder.source for decoder in decoders)
    return "+".join(re.sub(f":{source.split}(?=:|$)", "", source.name, count=1) for source in sources)


@dataclass(frozen=True, eq=False)
class ScoredSource:
    """One source in one split.

    Attributes:
        dataset: The dataset.
        source: The source's declaration.
        scenes: Its scenes that have labelled pixels.
        unchecked_classes: The foreground classes that it may contain, but that no label can check in it.
    """

    dataset: Dataset
    source: Source
    scenes: DecodedScenes
    unchecked_classes: list[str]

    @cached_property
    def labelled_source(self) -> LabelledSource:
        """The scenes with their label table."""
        label_table = self.dataset.get_label_table(self.source)
        return LabelledSource(format_source_names(self.scenes), label_table, 1, list(self.scenes.values()))

    def select_windows(self, max_count: int) -> list[tuple[LabelledScene, Window]]:
        """Return windows at even quantiles of the labelled foreground fraction, so that a few represent the source."""
        is_foreground = [index != self.dataset.background for index in range(len(self.dataset.classes))]
        order = np.argsort(self._window_fractions[:, is_foreground].sum(axis=1), kind="stable")
        return [self._windows[order[index]] for index in get_evenly_spaced_indices(len(order), max_count)]

    def summarize_counts(self, counts: ConfusionCounts, with_peaks: bool) -> SourceScores:
        """Return the scores and class fractions of `counts`, which may cover only a sample of the source."""
        classes, source = self.dataset.classes, self.labelled_source
        metrics = counts.compute_metrics(classes, self.dataset.background)
        pixel_count = metrics["pixels"]
        pixel_count_by_code = np.sum([scene.pixel_count_by_code for scene in source.scenes], axis=0)
        return SourceScores(
            source=source.name,
            split=str(self.source.split),
            pixels=pixel_count,
            miou=metrics["miou"],
            iou=metrics["iou"],
            predicted=dict(zip(classes, (counts.predicted / pixel_count).tolist(), strict=True)),
            labelled=self._name_annotated_values(counts.positives / pixel_count),
            allowed=dict(zip(classes, (counts.allowed / pixel_count).tolist(), strict=True)),
            unchecked=self.unchecked_classes,
            labelled_overall=self._name_annotated_values(self._compute_class_fractions(pixel_count_by_code)),
            labelled_peak=self._name_annotated_values(self._compute_peak_fractions()) if with_peaks else {},
        )

    @cached_property
    def _positive_mask(self) -> NDArray[np.bool_]:
        return compute_positive_mask(self.labelled_source.label_table.members)

    def _compute_class_fractions(self, pixel_count_by_code: NDArray[np.int64]) -> NDArray[np.float64]:
        is_labelled = compute_labelled_mask(self.labelled_source.label_table.members)
        return np.asarray(pixel_count_by_code @ self._positive_mask / (pixel_count_by_code @ is_labelled))

    @cached_property
    def _windows(self) -> list[tuple[LabelledScene, Window]]:
        return sample_windows(self.labelled_source)

    @cached_property
    def _window_fractions(self) -> NDArray[np.float64]:
        """The [N, C] labelled fractions of `_windows`."""
        code_count = len(self._positive_mask)
        counts = (np.bincount(scene.codes[window].ravel(), minlength=code_count) for scene, window in self._windows)
        return np.array(list(map(self._compute_class_fractions, counts)))

    def _compute_peak_fractions(self) -> NDArray[np.float64]:
        return np.asarray(np.percentile(self._window_fractions, _PEAK_PERCENTILE, axis=0))

    def _name_annotated_values(self, values: NDArray[Any]) -> dict[str, float | None]:
        """Return the [C] `values` by class name, with None for a class that no label denotes exactly."""
        items = zip(self.dataset.classes, values.tolist(), self._positive_mask.any(axis=0), strict=True)
        return {name: value if is_annotated else None for name, value, is_annotated in items}


def group_by_source(dataset: Dataset, scenes: DecodedScenes) -> list[ScoredSource]:
    """Return the sources that have labelled pixels in `scenes`, which belong to one split."""
    scenes_by_source: dict[Source, dict[SceneDecoder, LabelledScene]] = defaultdict(dict)
    for decoder, scene in scenes.items():
        if scene.labelled_count_by_row.any():
            scenes_by_source[decoder.source][decoder] = scene
    tables = {source: dataset.get_label_table(source) for source in scenes_by_source}
    # A class is also checked if other sources annotate it on all the images of this one.
    annotated_by_image: dict[str, NDArray[np.bool_]] = defaultdict(lambda: np.zeros(len(dataset.classes), np.bool_))
    for source, source_scenes in scenes_by_source.items():
        for decoder in source_scenes:
            annotated_by_image[decoder.imagery_key] |= tables[source].annotated
    sources = []
    for source, source_scenes in scenes_by_source.items():
        is_checked = np.all([annotated_by_image[decoder.imagery_key] for decoder in source_scenes], axis=0)
        unchecked_indices = np.flatnonzero(tables[source].members.any(axis=0) & ~is_checked).tolist()
        unchecked_classes = [dataset.classes[index] for index in unchecked_indices]
        sources.append(ScoredSource(dataset, source, source_scenes, unchecked_classes))
    return sources
