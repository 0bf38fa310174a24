"""Applies `--split` and `--holdout` to a dataset."""

from dataclasses import replace
from functools import cached_property

from rslossbench.data.loading import ProgressCallback
from rslossbench.data.spec import Dataset, Source
from rslossbench.data.splits.folds import FoldSplitter, pool_sources
from rslossbench.data.splits.images import assign_splits
from rslossbench.data.splits.overlap.scenes import locate_scenes
from rslossbench.data.splits.pixels import SingleSceneSplitter
from rslossbench.errors import Unsuitable
from rslossbench.split_spec import (
    NO_HOLDOUT,
    STANDARD_SPLIT,
    get_fold,
    get_fold_count,
    is_random_split,
    normalize_split,
)


class DatasetSplitter:
    """Creates any number of splits of one dataset, and reads its labels at most once."""

    def __init__(self, dataset: Dataset, on_progress: ProgressCallback = lambda stage, completed, total: None) -> None:
        self._on_progress = on_progress
        self.dataset = dataset
        self._scene_splitter = SingleSceneSplitter(dataset)
        self._fold_splitters: dict[int, FoldSplitter] = {}

    @property
    def default_split(self) -> str:
        """The normalized split of the dataset's recipe."""
        return normalize_split(self.dataset.recipe.split)

    def split_dataset(self, split: str | None = None, holdout: str | None = None, seed: int = 0) -> Dataset:
        """Return the dataset with every source assigned to a split.

        Args:
            split: A normalized value of `--split`. None selects `default_split`. Without a fold, `kfold` gives fold 1.
            holdout: A value of `--holdout`. None holds out no training pixels.
            seed: The seed of a random split or holdout.

        Raises:
            Unsuitable: If the dataset does not support `split` or `holdout`.
        """
        split, holdout = split or self.default_split, holdout or NO_HOLDOUT
        if split == STANDARD_SPLIT and self.dataset.lacks_standard_split:
            raise Unsuitable(f"{self.dataset.lacks_standard_split} Use --split blocks, regions or random.")
        if fold_count := get_fold_count(split):
            if holdout != NO_HOLDOUT:
                raise Unsuitable(f"--split kfold validates on a training fold. Omit --holdout {holdout}.")
            splitter = self._fold_splitters.setdefault(fold_count, FoldSplitter(self._pooled_dataset, fold_count))
            return splitter.create_fold(get_fold(split) or 1)
        if is_random_split(split, holdout):
            return self._scene_splitter.resample_split(split, holdout, seed)
        return self._standard_dataset

    @cached_property
    def _standard_dataset(self) -> Dataset:
        sources = list(map(_exclude_held_out_boxes, self.dataset.sources))
        return assign_splits(replace(self.dataset, sources=sources), self._on_progress)

    @cached_property
    def _pooled_dataset(self) -> Dataset:
        dataset = self._scene_splitter.merge_sources()
        sources = list(map(_exclude_held_out_boxes, dataset.sources))
        return locate_scenes(pool_sources(replace(dataset, sources=sources)), self._on_progress)


def _exclude_held_out_boxes(source: Source) -> Source:
    """Restrict each scene of a training source to the zone outside its `held_out_box`."""
    if source.split != "train" or not any(scene.held_out_box for scene in source.scenes):
        return source
    import shapely

    scenes = list(source.scenes)
    for index, scene in enumerate(scenes):
        if scene.held_out_box:
            height, width = scene.first_image.metadata.grid.shape
            zone = shapely.box(0, 0, width, height).difference(shapely.box(*scene.held_out_box))
            scenes[index] = scene.copy_with(zone=shapely.to_wkb(zone))
    return replace(source, scenes=scenes, origin=source.root)
