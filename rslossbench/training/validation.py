"""Computes the validation mIoU during training, on crops that are equal for every call and every seed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import batched
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rslossbench.data.sampling import CropSampler
from rslossbench.data.scenes import TrainingData
from rslossbench.data.stratified_tiles import sample_tiles
from rslossbench.metrics import ConfusionCounts
from rslossbench.training.divergence import check_output, find_best_classes
from rslossbench.training.transfers import Download

type Classifier = Callable[[Tensor], Tensor]
"""Maps [N, H, W, bands] pixel values, on the host or the device, to [N, C, h, w] scores."""

_CURVE_BATCH_COUNT = 4
_SELECTION_PIXEL_COUNT = 2**22
_MIN_SELECTION_TILES = 64
_MAX_SELECTION_TILES = 4096


class Validator(ABC):
    """Predicts and scores crops in separate calls, so that the host need not wait for the device between them.

    Attributes:
        crop_count: The number of crops that one validation predicts.
    """

    def __init__(self, data: TrainingData, classify: Classifier, crop_count: int) -> None:
        self._data = data
        self._classify = classify
        self.crop_count = crop_count

    @abstractmethod
    def _iter_images(self) -> Iterable[Tensor]:
        """Yield the crops in batches."""

    @abstractmethod
    def _iter_counts(self, classes: NDArray[np.uint8]) -> Iterator[ConfusionCounts]:
        """Yield the counts of each source, given the [crop_count, h, w] predicted classes."""

    def predict_crops(self) -> Download:
        """Queue the prediction, and the download of its classes and NaN flag."""
        results = [find_best_classes(self._classify(images), dim=1) for images in self._iter_images()]
        classes, has_nan = zip(*results, strict=True)
        return Download(torch.cat(classes), torch.stack(has_nan).any())

    def compute_metrics(self, prediction: Download) -> dict[str, Any]:
        """Wait for the result of `predict_crops`, and score it."""
        classes, has_nan = prediction.wait()
        check_output(has_nan)
        counts = sum(self._iter_counts(classes.numpy()), ConfusionCounts.empty(len(self._data.classes)))
        return counts.compute_metrics(self._data.classes, self._data.background)


class CurveValidator(Validator):
    """Scores a few random batches, which stay on the device. It is cheap, but may miss a rare class.

    Args:
        data: The data whose validation sources `sampler` crops.
        classify: The network.
        sampler: Selects the crops.
        to_device: Uploads the crops.
        batch_size: The crops per call of `classify`.
    """

    def __init__(
        self,
        data: TrainingData,
        classify: Classifier,
        sampler: CropSampler,
        to_device: Callable[[Tensor], Tensor],
        batch_size: int,
    ) -> None:
        batches = [sampler.sample_crops(step) for step in range(_CURVE_BATCH_COUNT)]
        images = np.concatenate([batch.images for batch in batches])
        super().__init__(data, classify, len(images))
        self._image_batches: Iterable[Tensor] = to_device(torch.from_numpy(images)).split(batch_size)
        self._codes = np.concatenate([batch.codes for batch in batches])
        self._sources = np.concatenate([batch.sources for batch in batches])

    def _iter_images(self) -> Iterable[Tensor]:
        return self._image_batches

    def _iter_counts(self, classes: NDArray[np.uint8]) -> Iterator[ConfusionCounts]:
        for source_index in np.unique(self._sources).tolist():
            source_mask = self._sources == source_index
            members = self._data.val[source_index].label_table.members
            yield ConfusionCounts.from_prediction(members, self._codes[source_mask], classes[source_mask])


class SelectionValidator(Validator):
    """Estimates the mIoU of the entire validation split from a weighted sample of tiles that has every class.

    Args:
        data: The data whose validation sources are sampled.
        classify: The network.
        crop: The side of its input.
        margin: The pixels that its output lacks at each edge.
        batch_size: The crops per call of `classify`. They are read on each call, so that only these are in memory.
    """

    def __init__(self, data: TrainingData, classify: Classifier, crop: int, margin: int, batch_size: int) -> None:
        tile_count = min(max(_SELECTION_PIXEL_COUNT // crop**2, _MIN_SELECTION_TILES), _MAX_SELECTION_TILES)
        self._samples = sample_tiles(data.val, crop - 2 * margin, tile_count)
        self._corners = [corner for sample in self._samples for corner in sample.corners]
        super().__init__(data, classify, len(self._corners))
        self._crop, self._margin, self._batch_size = crop, margin, batch_size

    def _iter_images(self) -> Iterable[Tensor]:
        crop, margin = self._crop, self._margin
        for corners in batched(self._corners, self._batch_size):
            windows = [
                scene.imagery.read_window(top - margin, left - margin, crop, crop) for scene, top, left in corners
            ]
            yield torch.from_numpy(np.stack(windows))

    def _iter_counts(self, classes: NDArray[np.uint8]) -> Iterator[ConfusionCounts]:
        tile_classes = iter(classes)
        for source, sample in zip(self._data.val, self._samples, strict=True):
            members = source.label_table.members
            counts = np.zeros((len(members), members.shape[1] + 1))
            for codes, weight in zip(sample.codes, sample.weights, strict=True):
                pairs = codes.astype(np.intp) * counts.shape[1] + next(tile_classes)
                counts += weight * np.bincount(pairs.ravel(), minlength=counts.size).reshape(counts.shape)
            yield ConfusionCounts.from_counts(members, counts.round().astype(np.int64))
