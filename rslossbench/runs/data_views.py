"""Datasets after a run's split, label mode and modality selection have been applied."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rslossbench._utils.hashing import hash_json
from rslossbench.data.cache import ArrayCache
from rslossbench.data.fingerprint import hash_dataset
from rslossbench.data.io.raster import MissingRaster
from rslossbench.data.label_masking import hide_labels
from rslossbench.data.loading import LoadedDataset, ProgressCallback
from rslossbench.data.resolve import is_dataset_file, open_dataset, select_modalities
from rslossbench.data.spec import Dataset
from rslossbench.data.splits.folds import list_fold_warnings
from rslossbench.data.splits.splitter import DatasetSplitter
from rslossbench.errors import Unsuitable
from rslossbench.registry.registry import get_registry
from rslossbench.split_spec import NO_HOLDOUT, expand_folds, get_fold, is_random_split, strip_fold


@dataclass(eq=False)
class DataView:
    """The data of the runs with the same data options. A random split has one view per seed, k-fold one per fold.

    Attributes:
        name: The dataset's name or file.
        options: The dataset options that differ from their defaults.
        labels: The value of `--labels`.
        split: The value of `--split`.
        holdout: The value of `--holdout`.
        loaded: The dataset, which is decoded on demand.
        skip_reason: Why the options do not apply to the dataset, or None if they do.
        unsplit_dataset: The dataset from which a random split or a fold was taken, or None for the standard split.
    """

    name: str
    options: Mapping[str, Any]
    labels: str
    split: str
    holdout: str
    loaded: LoadedDataset
    skip_reason: str | None
    unsplit_dataset: Dataset | None

    @cached_property
    def fingerprint(self) -> str:
        """The hash of the data. It is the same for all seeds and folds, which are in the run's configuration."""
        dataset = self.unsplit_dataset or self.loaded.dataset
        fingerprint = hash_dataset(dataset, self.loaded.modalities)
        if get_fold(self.split) is None:
            return fingerprint
        # `hash_dataset` omits these fields, since it otherwise receives the result of splitting and label hiding.
        scenes = [[scene.group, scene.held_out_box] for source in dataset.sources for scene in source.scenes]
        disjoint_groups = {name: sorted(groups) for name, groups in dataset.disjoint_groups.items()}
        return hash_json([fingerprint, dataset.split_seed, scenes, disjoint_groups])

    @property
    def warnings(self) -> list[str]:
        """The warnings about the splits that have been decoded so far."""
        if self.unsplit_dataset and get_fold(self.split):
            return list_fold_warnings(self.loaded, self.unsplit_dataset)
        return self.loaded.warnings

    @property
    def table_key(self) -> str:
        """A key that is equal for views that have the same test pixels for each seed and fold."""
        return hash_json([self.name, self.options, strip_fold(self.split)])

    @property
    def block_key(self) -> str:
        """A key that is equal for views that have the same `table_key`, modalities and labels."""
        return hash_json([self.table_key, self.labels, list(self.loaded.modalities)])


class DataViewCache:
    """Creates each view once. Views of the same dataset share its decoded arrays."""

    def __init__(self, on_progress: ProgressCallback) -> None:
        self._on_progress = on_progress
        self._array_cache = ArrayCache()
        self._splitters: dict[str, DatasetSplitter] = {}
        self._views: dict[str, DataView] = {}

    def get_view(
        self,
        name: str,
        options: Mapping[str, Any],
        data_dir: Path | None,
        labels: str,
        requested_modalities: Sequence[str] | None,
        split: str | None,
        holdout: str | None,
        seed: int,
    ) -> DataView:
        """Return the view for these run options, where None selects the dataset's default.

        Options that do not apply to the dataset give a view with a `skip_reason`.

        Raises:
            UserError: If the dataset cannot be opened, or an option is invalid.
        """
        splitter = self._get_splitter(name, options, data_dir, requested_modalities)
        split, holdout = split or splitter.default_split, holdout or NO_HOLDOUT
        is_random = is_random_split(split, holdout)
        key = hash_json([name, options, labels, requested_modalities, split, holdout, seed if is_random else None])
        if key in self._views:
            return self._views[key]
        dataset, skip_reason = splitter.dataset, None
        modalities = requested_modalities or dataset.modalities
        try:
            modalities = select_modalities(dataset, requested_modalities)
            if not is_dataset_file(name):  # a missing file of a dataset file is an error that stops the command
                _validate_modalities_exist(dataset, modalities)
            dataset = hide_labels(splitter.split_dataset(split, holdout, seed), labels)
        except Unsuitable as error:
            skip_reason = str(error)
        loaded_dataset = LoadedDataset(dataset, modalities, self._array_cache, self._on_progress)
        unsplit_dataset = splitter.dataset if is_random or get_fold(split) else None
        self._views[key] = DataView(name, options, labels, split, holdout, loaded_dataset, skip_reason, unsplit_dataset)
        return self._views[key]

    def list_splits(
        self,
        name: str,
        options: Mapping[str, Any],
        data_dir: Path | None,
        requested_modalities: Sequence[str] | None,
        split: str | None,
    ) -> list[str]:
        """Return the folds of `split`, or else that split alone. None selects the dataset's default."""
        return expand_folds(split or self._get_splitter(name, options, data_dir, requested_modalities).default_split)

    def _get_splitter(
        self, name: str, options: Mapping[str, Any], data_dir: Path | None, modalities: Sequence[str] | None
    ) -> DatasetSplitter:
        if is_dataset_file(name) or not get_registry().get("dataset", name).accepts_argument("wanted_modalities"):
            modalities = None  # one instance of the dataset serves every selection
        key = hash_json([name, options, modalities])
        if key not in self._splitters:
            self._splitters[key] = DatasetSplitter(open_dataset(name, options, data_dir, modalities), self._on_progress)
        return self._splitters[key]


def _validate_modalities_exist(dataset: Dataset, modalities: Sequence[str]) -> None:
    """Raise `Unsuitable` for a modality that a partial download of a registered dataset lacks."""
    for modality in modalities:
        image = dataset.sources[0].scenes[0].images[modality]
        if isinstance(image, MissingRaster):
            raise Unsuitable(image.error_message)
