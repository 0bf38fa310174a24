"""Divides the training blocks of Trento and Indian Pines into folds, and fits methods on them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from rslossbench.data.loading import LoadedDataset
from rslossbench.data.spec import Dataset
from rslossbench.datasets._common import make_scene_sources
from rslossbench.methods.base import compute_probabilities
from rslossbench.methods.factory import build_method
from rslossbench.methods.smoothing_filters import compute_guide
from rslossbench.runs.planner import PlannedRun, Planner
from rslossbench.runs.request import GridRequest

type Labels = NDArray[np.uint8]
"""[H, W] class indices from 1, with 0 for unlabelled pixels."""

_FOLD_COUNT = 4
_INDIAN_PINES_SEEDS = range(5, 13)  # the suite has the seeds 0 to 4
_BLOCK_SIZE, _BUFFER_WIDTH = 16, 4  # as in the suite's split


@dataclass(frozen=True, eq=False)
class Fold:
    """A part of the training pixels of `run` to fit on, and another part to score."""

    run: PlannedRun
    train_labels: Labels
    held_out_labels: Labels
    seed: int

    @cached_property
    def _loaded(self) -> LoadedDataset:
        loaded = self.run.data.loaded
        images = {loaded.modalities[0]: loaded.training_data.train[0].scenes[0].imagery[:, :]}
        sources = make_scene_sources("fold", loaded.dataset.classes, images, {"train": self.train_labels})
        return LoadedDataset(Dataset(loaded.dataset.classes, sources), loaded.modalities)

    @cached_property
    def guide(self) -> NDArray[np.float32]:
        """The [G, H, W] guide of the guided filter."""
        values = self._loaded.training_data.train[0].scenes[0].imagery[:, :]
        training_values = values[self.train_labels > 0]
        return compute_guide(values, training_values.mean(axis=0), training_values.std(axis=0), [values.shape[-1]])

    def predict_probabilities(self, options: Mapping[str, Any], device: str) -> NDArray[np.float32]:
        """Fit the method of the run `options` on `train_labels`, and return the scene's [C, H, W] probabilities."""
        config = _plan_run(
            self.run.config.dataset, self.run.config.modalities[0], self.run.config.seed, **options
        ).config
        data = self._loaded.training_data
        method = build_method(config, data.bands, data.classes, data.background, device)
        method.fit(data, self.seed)
        chunks = method.predict_chunks([(data.train[0].scenes[0].imagery, lambda rows, columns: True)])
        return np.concatenate([compute_probabilities(chunk, len(data.classes)) for chunk in chunks], axis=1)


def iter_trento_folds() -> Iterator[Fold]:
    """Yield folds of the standard split's training blocks. Neighboring blocks of a class are held out together."""
    run = _plan_run("trento", "lidar", seed=0)
    labels = _read_training_labels(run)
    fold_indices = np.full(labels.shape, -1)
    for label in range(1, labels.max() + 1):
        block_ids, block_count = ndimage.label(labels == label, np.ones((3, 3)))
        columns = [np.nonzero(block_ids == index + 1)[1].mean() for index in range(block_count)]
        for rank, index in enumerate(np.argsort(columns)):
            fold_indices[block_ids == index + 1] = (rank * _FOLD_COUNT // block_count + label) % _FOLD_COUNT
    for index in range(_FOLD_COUNT):
        yield Fold(run, labels * (fold_indices != index), labels * (fold_indices == index), seed=index)


def iter_indian_pines_folds() -> Iterator[Fold]:
    """Yield one fold for each seed: a quarter of its training blocks, without the pixels near the other blocks."""
    for seed in _INDIAN_PINES_SEEDS:
        run = _plan_run("indian-pines", "hsi", seed)
        labels = _read_training_labels(run)
        rows, columns = np.indices(labels.shape) // _BLOCK_SIZE
        block_ids = rows * labels.shape[1] + columns
        shuffled_ids = np.random.default_rng(seed).permutation(np.unique(block_ids[labels > 0]))
        train_labels = labels * ~np.isin(block_ids, shuffled_ids[::_FOLD_COUNT])
        is_near = ndimage.maximum_filter(train_labels > 0, 2 * _BUFFER_WIDTH + 1)
        yield Fold(run, train_labels, labels * (~is_near & np.isin(labels, train_labels)), seed)


def _plan_run(dataset: str, modality: str, seed: int, **options: Any) -> PlannedRun:
    request = GridRequest.parse(dataset=dataset, modalities=modality, seed=seed, **options)
    [run] = Planner(lambda stage, completed, total: None).plan_runs(request)
    return run


def _read_training_labels(run: PlannedRun) -> Labels:
    [source] = run.data.loaded.training_data.train
    labels: Labels = (source.label_table.plain[source.scenes[0].codes[:, :]] + 1).clip(min=0).astype(np.uint8)
    return labels
