"""Scores the predictions for every image of a split, one chunk of rows at a time."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.allocator import defer_malloc_trim
from rslossbench._utils.indices import get_evenly_spaced_indices
from rslossbench._utils.scheduling import release_host_lock
from rslossbench.data.decoding import SceneDecoder
from rslossbench.data.normalization import DecodedScenes
from rslossbench.data.scenes import Imagery, LabelledScene
from rslossbench.data.spec import Dataset, Source, Split
from rslossbench.evaluation.boundary import BoundaryIoU
from rslossbench.evaluation.neighbors import Neighborhood, TrainingIndex
from rslossbench.evaluation.proximity import DistanceMap, ProximityCounts
from rslossbench.evaluation.sources import ScoredSource, format_source_names, group_by_source
from rslossbench.labels.table import intersect_label_sets
from rslossbench.methods.base import HostChunk, PredictionChunk, PredictionInput, batch_by_shape
from rslossbench.metrics import NO_PREDICTION, ConfusionCounts, Metric, SourceScores, Truth
from rslossbench.visualization.previews import MAX_PREVIEW_COUNT, Preview, draw_preview
from rslossbench.visualization.rendering import Window, render_rgb, select_preview_window

type Predictor = Callable[[Sequence[DecodedScenes]], Iterator[Iterator[PredictionChunk]]]
"""Yields the chunks of each of several images of one shape. An image is passed as the scenes that label it."""


def make_prediction_input(scenes: DecodedScenes) -> PredictionInput:
    """Return the imagery that `scenes` share, with a filter that skips the regions that none of them labels."""

    def has_labels(rows: slice, columns: slice) -> bool:
        return any(scene.codes[rows, columns].any() for scene in scenes.values())

    return _get_imagery(scenes), has_labels


def _get_imagery(scenes: DecodedScenes) -> Imagery:
    return next(iter(scenes.values())).imagery


@dataclass(frozen=True, eq=False)
class _ImageLabels:
    """The labels that one or more sources give to one image."""

    dataset: Dataset
    scenes: DecodedScenes

    @cached_property
    def _members(self) -> dict[SceneDecoder, NDArray[np.bool_]]:
        return {decoder: self.dataset.get_label_table(decoder.source).members for decoder in self.scenes}

    def read(self, index: slice | Window) -> tuple[NDArray[np.bool_], NDArray[Any]]:
        """Return the label sets and codes of the pixels at `index`, intersected over the sources."""
        (members, codes), *other_labels = (
            (self._members[decoder], scene.codes[index]) for decoder, scene in self.scenes.items()
        )
        for other_members, other_codes in other_labels:
            members, codes = intersect_label_sets(members, codes, other_members, other_codes)
        return members, codes


@dataclass
class SplitScore:
    """Accumulates the scores and previews of a split.

    Attributes:
        scored_sources: The sources of the split.
        source_counts: The counts of each source on its own labels.
        scenes: The counts of each scene, as the fields of `SceneCounts`. Confidence intervals are computed from them.
    """

    dataset: Dataset
    split: Split
    counts: ConfusionCounts
    proximity: ProximityCounts
    metric_plugins: Sequence[Metric]
    scored_sources: Sequence[ScoredSource]
    boundary_iou: BoundaryIoU | None = None
    source_counts: dict[Source, ConfusionCounts] = field(default_factory=dict)
    scenes: list[dict[str, Any]] = field(default_factory=list)
    previews: list[Preview] = field(default_factory=list)

    @property
    def sources(self) -> list[SourceScores]:
        """The scores and class fractions of each source, in dataset order."""
        with_peaks = any(item.unchecked_classes for item in self.scored_sources)
        return [item.summarize_counts(self.source_counts[item.source], with_peaks) for item in self.scored_sources]

    @property
    def metrics(self) -> dict[str, Any]:
        """The built-in scores of the images added so far."""
        return self.counts.compute_metrics(self.dataset.classes, self.dataset.background)

    def add_image(
        self,
        image_index: int,
        scenes: DecodedScenes,
        neighborhood: Neighborhood,
        chunks: Iterator[PredictionChunk],
        with_preview: bool,
    ) -> None:
        """Score the prediction `chunks` of one image against all the `scenes` that label it."""
        source_labels = {decoder: _ImageLabels(self.dataset, {decoder: scene}) for decoder, scene in scenes.items()}
        scored_labels = list(source_labels.values())
        # A test pixel counts once. Combining validation labels would reveal to a run the labels hidden from it.
        if self.split == "test" and len(scenes) > 1:
            scored_labels = [_ImageLabels(self.dataset, scenes)]
        empty_counts = ConfusionCounts.empty(len(self.dataset.classes))
        counts = dict.fromkeys([*scored_labels, *source_labels.values()], empty_counts)
        first_decoder, first_scene = next(iter(scenes.items()))
        window = None
        if with_preview:
            first_members = self.dataset.get_label_table(first_decoder.source).members
            window = select_preview_window(first_scene, first_members, self.dataset.background)
        window_chunks = []
        class_map = np.full(first_scene.imagery.shape, NO_PREDICTION, dtype=np.uint8) if self.metric_plugins else None
        distances = DistanceMap(neighborhood, self.proximity.max_distance)
        is_isolated = not neighborhood.has_training_pixels(self.proximity.max_distance)
        boundary_counters = {labels: self.boundary_iou.start_image() for labels in scored_labels if self.boundary_iou}

        for chunk in chunks:
            for labels in counts:
                members, codes = labels.read(chunk.rows)
                counts[labels] += chunk.count_pixels(members, codes)
                if not is_isolated and labels in scored_labels:
                    self.proximity.add(distances[chunk.rows], members, codes, chunk.classes, neighborhood.is_complete)
                if labels in boundary_counters:
                    masks = chunk.masks if isinstance(chunk, HostChunk) else None
                    boundary_counters[labels].add_rows(members, codes, chunk.classes, masks)
            if window:
                window_chunks.append(_crop_chunk(chunk, window))
            if class_map is not None:
                class_map[chunk.rows] = chunk.classes
        for counter in boundary_counters.values():
            counter.finish()

        scene_name = first_decoder.scene.name
        for decoder, labels in source_labels.items():
            self.source_counts[decoder.source] = self.source_counts.get(decoder.source, empty_counts) + counts[labels]
        for labels in scored_labels:
            self._add_counts(image_index, scene_name, labels, counts[labels])
            if is_isolated:
                self.proximity.add_isolated_image(counts[labels], neighborhood.is_complete)
            if class_map is not None:
                self._update_metric_plugins(class_map, Truth(*labels.read(slice(None))))
        if window:
            with release_host_lock():
                truth = Truth(*scored_labels[0].read(window))
                source_name, prediction = format_source_names(scored_labels[0].scenes), np.vstack(window_chunks)
                image = render_rgb(first_scene.imagery, window)
                self.previews.append(draw_preview(self.dataset, source_name, scene_name, image, truth, prediction))

    def _add_counts(self, image_index: int, scene_name: str, labels: _ImageLabels, counts: ConfusionCounts) -> None:
        self.counts += counts
        self.scenes.append(
            {
                "source": "+".join(decoder.source.name for decoder in labels.scenes),
                "scene": scene_name,
                "image": image_index,
                "positives": counts.positives.tolist(),
                "intersection": counts.intersection.tolist(),
                "union": counts.union.tolist(),
                "hits": counts.true_positives.tolist(),
            }
        )

    def _update_metric_plugins(self, class_map: NDArray[np.uint8], truth: Truth) -> None:
        for metric in self.metric_plugins:  # each gets a copy, which it may modify
            metric.add(np.where(truth.labelled, class_map, np.uint8(NO_PREDICTION)), truth)


def _crop_chunk(chunk: PredictionChunk, window: Window) -> NDArray[np.uint8]:
    """Return a copy of the classes inside `window`, since a view would keep the entire chunk in memory."""
    rows, columns = window
    return chunk.classes[max(0, rows.start - chunk.rows.start) : max(0, rows.stop - chunk.rows.start), columns].copy()


def _select_preview_indices(images: Iterable[DecodedScenes], preview_count: int) -> set[int]:
    """Divide `preview_count` evenly spaced images among the sources, with at least one for each."""
    indices_by_source = defaultdict(list)
    for index, scenes in enumerate(images):
        indices_by_source[format_source_names(scenes)].append(index)
    groups = list(indices_by_source.values())
    return {
        groups[group_index][position]
        for group_index in get_evenly_spaced_indices(len(groups), MAX_PREVIEW_COUNT)
        for position in get_evenly_spaced_indices(len(groups[group_index]), math.ceil(preview_count / len(groups)))
    }


@defer_malloc_trim()
def score_split(
    dataset: Dataset,
    split: Split,
    scenes: DecodedScenes,
    predict: Predictor,
    on_image: Callable[[int, int], None],
    preview_count: int,
    training_scenes: DecodedScenes | None = None,
    receptive_radius: float = 0,
    metric_plugins: Sequence[Metric] = (),
    boundary_iou: BoundaryIoU | None = None,
) -> SplitScore:
    """Predict and score each labelled image of a split once, however many sources label it.

    Args:
        dataset: The dataset, which defines the classes and each source's labels.
        split: The name of the split.
        scenes: The scenes of the split.
        predict: Produces the class maps.
        on_image: Called after each image with the number of scored images and their total.
        preview_count: The number of previews. Unless it is 0, it is rounded up to the same number for each source.
        training_scenes: The scenes from whose labelled pixels proximity is measured.
        receptive_radius: The method's receptive-field radius in pixels.
        metric_plugins: Metrics that also receive each image.
        boundary_iou: Also receives each chunk, if given.

    Returns:
        The accumulated scores.
    """
    training_index = TrainingIndex(training_scenes or {})
    images: dict[str, dict[SceneDecoder, LabelledScene]] = defaultdict(dict)
    for decoder, scene in scenes.items():
        if scene.labelled_count_by_row.any():
            images[decoder.imagery_key][decoder] = scene

    band_count = max((sum(_get_imagery(image).bands.values()) for image in images.values()), default=1)
    batches = batch_by_shape(images.values(), lambda image: _get_imagery(image).shape, band_count)
    predictions = chain.from_iterable(map(predict, batches))
    preview_indices = _select_preview_indices(images.values(), preview_count)
    counts = ConfusionCounts.empty(len(dataset.classes))
    sources = group_by_source(dataset, scenes)
    score = SplitScore(dataset, split, counts, ProximityCounts(receptive_radius), metric_plugins, sources, boundary_iou)
    for index, (imagery_key, chunks) in enumerate(zip(images, predictions, strict=True)):
        neighborhood = training_index.find_neighborhood(next(iter(images[imagery_key])))
        score.add_image(index, images[imagery_key], neighborhood, chunks, index in preview_indices)
        on_image(index + 1, len(images))
    return score
