"""Predicts a sample of each source's training imagery, since a source may have no validation or test images."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from rslossbench._utils.indices import get_evenly_spaced_indices
from rslossbench._utils.scheduling import release_host_lock
from rslossbench.data.loading import LoadedDataset
from rslossbench.data.scenes import Imagery
from rslossbench.evaluation.sources import ScoredSource, group_by_source
from rslossbench.evaluation.windows import WINDOW_SIZE
from rslossbench.methods.base import PredictionInput, ScenePredictor, batch_by_shape, predict_scenes
from rslossbench.metrics import ConfusionCounts, SourceScores, Truth
from rslossbench.visualization.previews import MAX_PREVIEW_COUNT, Preview, draw_preview
from rslossbench.visualization.rendering import Window, render_rgb

_PIXELS_PER_SOURCE = 8 * WINDOW_SIZE**2
_MAX_WINDOWS_PER_SOURCE = 16  # a network pads a small image to its crop size


@dataclass
class TrainingSample:
    """The class fractions and previews of the sampled training sources."""

    sources: list[SourceScores] = field(default_factory=list)
    previews: list[Preview] = field(default_factory=list)


def predict_training_sample(
    data: LoadedDataset, method: ScenePredictor, on_source: Callable[[int, int], None]
) -> TrainingSample:
    """Predict windows of each training source, which are the same for every method and seed.

    Args:
        data: The dataset. Only its training split is read.
        method: The fitted method.
        on_source: Called after each source with the number of sampled sources and their total.

    Returns:
        The sample. It is empty if labels can check every class, unless one of several sources is only for training.
    """
    sample, sources = TrainingSample(), group_by_source(data.dataset, data.get_normalized_scenes("train"))
    roots = {item.source.root for item in sources}
    has_training_only_source = len(roots) > 1 and any(root.split == "train" for root in roots)
    is_informative = has_training_only_source or any(source.unchecked_classes for source in sources)
    # A method with an unbounded receptive field can only predict entire scenes.
    if is_informative and math.isfinite(method.receptive_radius):
        preview_indices = get_evenly_spaced_indices(len(sources), MAX_PREVIEW_COUNT)
        for index, source in enumerate(sources):
            _add_source(sample, source, method, with_preview=index in preview_indices)
            on_source(index + 1, len(sources))
    return sample


def _add_source(sample: TrainingSample, source: ScoredSource, method: ScenePredictor, with_preview: bool) -> None:
    labelled_source = source.labelled_source
    mean_area = np.mean([np.minimum(scene.imagery.shape, WINDOW_SIZE).prod() for scene in labelled_source.scenes])
    windows = source.select_windows(min(math.ceil(_PIXELS_PER_SOURCE / mean_area), _MAX_WINDOWS_PER_SOURCE))
    truths = [Truth(labelled_source.label_table.members, scene.codes[window]) for scene, window in windows]
    inputs = [
        _make_window_input(scene.imagery, window, truth) for (scene, window), truth in zip(windows, truths, strict=True)
    ]
    batches = batch_by_shape(inputs, lambda item: item[0].shape, sum(inputs[0][0].bands.values()))
    predictions = chain.from_iterable(predict_scenes(method, batch) for batch in batches)
    class_maps = [np.vstack([chunk.classes for chunk in chunks]) for chunks in predictions]
    counts = [
        ConfusionCounts.from_prediction(truth.members, truth.codes, class_map)
        for truth, class_map in zip(truths, class_maps, strict=True)
    ]
    scores = source.summarize_counts(sum(counts[1:], counts[0]), with_peaks=True)
    sample.sources.append(replace(scores, miou=None, iou={}))
    if with_preview:
        index = len(windows) * 3 // 4  # the median window often has no foreground
        scene, window = windows[index]
        scene_name = next(decoder.scene.name for decoder, other in source.scenes.items() if other is scene)
        with release_host_lock():
            image, truth, class_map = render_rgb(scene.imagery, window), truths[index], class_maps[index]
            preview = draw_preview(source.dataset, scores.source, scene_name, image, truth, class_map, is_training=True)
        sample.previews.append(preview)


def _make_window_input(imagery: Imagery, window: Window, truth: Truth) -> PredictionInput:
    rasters = {name: raster[window] for name, raster in imagery.rasters.items()}
    window_imagery = Imagery(rasters, [mask[window] for mask in imagery.masks], imagery.rescaling, window[0].start)
    return window_imagery, lambda rows, columns: bool(truth.codes[rows, columns].any())
