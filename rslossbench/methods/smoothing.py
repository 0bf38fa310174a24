"""Implements `--smoothing`: filters the class probabilities of any fitted method, one strip of rows at a time."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.scheduling import release_host_lock
from rslossbench.config import NO_SMOOTHING, parse_smoothing
from rslossbench.data.io.grid import iter_row_slices
from rslossbench.data.normalization import ValueRange
from rslossbench.data.scenes import Imagery
from rslossbench.methods.base import (
    HostChunk,
    PredictionChunk,
    PredictionInput,
    RegionFilter,
    ScenePredictor,
    compute_probabilities,
    predict_scenes,
)
from rslossbench.metrics import NO_PREDICTION

# The blocks lie on a fixed grid, so that rounding does not depend on how the method divides a scene into chunks.
_MIN_BLOCK_HEIGHT = 128
_BLOCK_WIDTH = 512
_RADII_PER_BLOCK_HEIGHT = 4

_MIN_SCORE = np.float32(1e-12)  # all scores of per-class networks may be clipped to 0, which means no prediction
_MIN_REPORTED_PIXELS = 50


class SmoothedPredictor:
    """A `ScenePredictor` that filters the probabilities of another. With `NO_SMOOTHING`, it changes nothing.

    Args:
        method: The fitted method.
        smoothing: A value of `--smoothing`.
        classes: The class names.
        background: The index of the background class, if there is one.
        value_ranges: The statistics of each modality's training pixels, which standardize the guide.
    """

    def __init__(
        self,
        method: ScenePredictor,
        smoothing: str,
        classes: Sequence[str],
        background: int | None,
        value_ranges: Mapping[str, Sequence[ValueRange]],
    ) -> None:
        self.method, self._smoothing, self._value_ranges = method, smoothing, value_ranges
        self._classes, self._background = classes, background
        self._filter_name, self._radius = parse_smoothing(smoothing)
        self._pixel_counts = np.zeros((2, len(classes)), np.int64)  # before and after smoothing

    @property
    def receptive_radius(self) -> float:
        """The sum of the radii of the method and of the filter."""
        return self.method.receptive_radius + self._radius

    @property
    def has_probabilities(self) -> bool:
        """Whether the chunks have scores."""
        return self._radius > 0 or getattr(self.method, "has_probabilities", True)

    def predict_chunks(self, scenes: Sequence[PredictionInput], tta: bool = False) -> Iterator[PredictionChunk]:
        """Yield the smoothed chunks of scenes of equal shape. Memory use does not depend on their height."""
        if self._filter_name == NO_SMOOTHING:
            yield from self.method.predict_chunks(scenes, tta)
            return
        inputs = [(imagery, partial(self._is_near_region, region_filter)) for imagery, region_filter in scenes]
        for scene, chunks in zip(scenes, predict_scenes(self.method, inputs, tta), strict=True):
            yield from self._smooth_scene(*scene, chunks)

    def list_warnings(self, model_name: str) -> list[str]:
        """Return a warning if smoothing has removed most of a class in the imagery that was predicted so far.

        It has no figures, so that a report merges the warnings of several splits and seeds.
        """
        class_names = [
            repr(name)
            for name, original_count, smoothed_count in zip(self._classes, *self._pixel_counts, strict=True)
            if original_count >= _MIN_REPORTED_PIXELS and smoothed_count < original_count / 2
        ]
        warning = (
            f"--smoothing {self._smoothing} removes over half of the area that {model_name} predicts as "
            f"{', '.join(class_names)}. That may be noise, or thin objects. Compare with a smaller radius or none."
        )
        return [warning] if class_names else []

    def _is_near_region(self, region_filter: RegionFilter, rows: slice, columns: slice) -> bool:
        return region_filter(self._expand_slice(rows), self._expand_slice(columns))

    def _expand_slice(self, indices: slice) -> slice:
        stop = None if indices.stop is None else indices.stop + self._radius
        return slice(max(0, (indices.start or 0) - self._radius), stop)

    def _smooth_scene(
        self, imagery: Imagery, needs_prediction: RegionFilter, chunks: Iterator[PredictionChunk]
    ) -> Iterator[HostChunk]:
        height = imagery.shape[0]
        block_height = max(_MIN_BLOCK_HEIGHT, _RADII_PER_BLOCK_HEIGHT * self._radius)
        buffers: list[NDArray[np.float32]] = []
        buffer_top = top = 0
        for chunk in chunks:
            buffers.append(self._read_channels(imagery, chunk))
            while top < height and chunk.rows.stop >= min(top + block_height + self._radius, height):
                rows = slice(top, min(top + block_height, height))
                channels = np.concatenate(buffers, axis=1) if len(buffers) > 1 else buffers[0]
                strip = channels[:, : rows.stop + self._radius - buffer_top]
                with release_host_lock():
                    scores = self._filter_strip(strip, rows, top - buffer_top, needs_prediction)
                yield self._make_chunk(rows, scores, with_masks=_has_masks(chunk))
                top = rows.stop
                buffers, buffer_top = [channels[:, top - self._radius - buffer_top :]], top - self._radius

    def _read_channels(self, imagery: Imagery, chunk: PredictionChunk) -> NDArray[np.float32]:
        """Return the [C + G, rows, W] probabilities and guide. A pixel without a prediction has NaN probabilities."""
        from rslossbench.methods.smoothing_filters import compute_guide

        if _has_masks(chunk) and chunk.scores is not None:  # independent probabilities, whose sum need not be 1
            scores = np.where((chunk.classes != NO_PREDICTION) & (chunk.scores.sum(axis=0) > 0), chunk.scores, np.nan)
        else:
            scores = compute_probabilities(chunk, len(self._classes))
        if self._filter_name != "guided":
            return scores
        ranges = [self._value_ranges[modality][0] for modality in imagery.bands]
        mean, std = np.concatenate([(item.mean, item.std) for item in ranges], axis=1, dtype=np.float32)
        top, band_counts = chunk.rows.start, list(imagery.bands.values())
        guides = [
            compute_guide(imagery[top + rows.start : top + rows.stop], mean, std, band_counts)
            for rows in iter_row_slices(chunk.rows.stop - top, imagery.shape[1] * len(mean))
        ]
        return np.concatenate([scores, np.concatenate(guides, axis=1)])

    def _filter_strip(
        self, strip: NDArray[np.float32], rows: slice, top_margin: int, needs_prediction: RegionFilter
    ) -> NDArray[np.float32]:
        """Return the [C, rows, W] filtered scores of `strip`, which also has the rows within the radius of `rows`."""
        from rslossbench.methods.smoothing_filters import apply_gaussian_filter, apply_guided_filter

        class_count, row_count, width = len(self._classes), rows.stop - rows.start, strip.shape[2]
        result = np.zeros((class_count, row_count, width), np.float32)
        for left in range(0, width, _BLOCK_WIDTH):
            columns = slice(left, left + _BLOCK_WIDTH)
            if not needs_prediction(rows, columns):
                continue
            block = strip[:, :, self._expand_slice(columns)]
            scores, guide, valid_mask = block[:class_count], block[class_count:], np.isfinite(block).all(axis=0)
            if self._filter_name == "guided":
                filtered = apply_guided_filter(scores, valid_mask, self._radius, guide)
            else:
                filtered = apply_gaussian_filter(scores, valid_mask, self._radius)
            left_margin = min(left, self._radius)
            interior = np.s_[..., top_margin : top_margin + row_count, left_margin : left_margin + _BLOCK_WIDTH]
            result[..., columns] = np.maximum(filtered[interior], valid_mask[interior] * _MIN_SCORE)
            for counts, array in zip(self._pixel_counts, (scores, filtered), strict=True):
                counts += np.bincount(array[interior].argmax(axis=0)[valid_mask[interior]], minlength=class_count)
        return result

    def _make_chunk(self, rows: slice, scores: NDArray[np.float32], with_masks: bool) -> HostChunk:
        is_valid, masks = scores.any(axis=0), None
        if with_masks:
            if self._background is not None:
                scores[self._background] = 0
                scores[self._background] = is_valid * (1 - scores.max(axis=0))
            masks = scores > 0.5
        return HostChunk(rows, np.where(is_valid, scores.argmax(axis=0), NO_PREDICTION).astype(np.uint8), scores, masks)


def _has_masks(chunk: PredictionChunk) -> bool:
    return isinstance(chunk, HostChunk) and chunk.masks is not None
