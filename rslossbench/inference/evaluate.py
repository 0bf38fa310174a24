"""`evaluate`: scores the class maps of any tool against a dataset's labels."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.progress import ProgressReporter
from rslossbench._utils.text import find_stored_path, normalize_text
from rslossbench.data.cache import ArrayCache
from rslossbench.data.io.formats import as_raster_source
from rslossbench.data.io.grid import iter_row_slices
from rslossbench.data.io.masks import MaskDecoder, parse_mask_keys
from rslossbench.data.io.raster import RasterSource
from rslossbench.data.loading import LoadedDataset
from rslossbench.data.normalization import DecodedScenes
from rslossbench.data.spec import Dataset, Split
from rslossbench.data.splits.folds import list_fold_warnings
from rslossbench.data.splits.splitter import DatasetSplitter
from rslossbench.errors import UserError
from rslossbench.evaluation.averaging import average_by_name, average_sources, compute_std
from rslossbench.evaluation.collapse import find_collapse_reasons
from rslossbench.evaluation.requested_metrics import RequestedMetrics
from rslossbench.evaluation.scoring import SplitScore, score_split
from rslossbench.inference.matching import match_prediction_files
from rslossbench.methods.base import HostChunk, PredictionChunk
from rslossbench.metrics import NO_PREDICTION, Metric, SourceScores, compute_mean
from rslossbench.split_spec import NO_HOLDOUT, expand_folds, get_fold, get_fold_count, is_random_split
from rslossbench.storage.schema import SplitScores, merge_warnings

_MEAN_KEYS = ("miou", "oa", "aa", "kappa", "mean_precision", "mean_recall", "mean_f1")


def evaluate_dataset(
    dataset: Dataset,
    modalities: Sequence[str],
    prediction_directory: Path,
    reporter: ProgressReporter,
    *,
    scored_split: Split,
    split: str | None,
    holdout: str | None,
    seed: int | None,
    create_metrics: Callable[[], Mapping[str, Metric]] = dict,
) -> dict[str, Any]:
    """Split a dataset as a run would, and score a directory of class maps.

    Args:
        dataset: The dataset, before it is split.
        modalities: The modalities to load. The first defines each scene's grid.
        prediction_directory: Holds rasters of class indices that are named like the images. Under k-fold, it may
            have one subdirectory for each fold: fold1, fold2 and so on.
        reporter: Receives the progress and warnings.
        scored_split: "test" or "val".
        split: A value of `--split`, or None for the dataset's default.
        holdout: A value of `--holdout`, or None for no holdout.
        seed: The seed of a random split or holdout.
        create_metrics: Returns new instances of the metrics of `--metric`, by name.

    Returns:
        The object that `evaluate --json` prints.

    Raises:
        UserError: If a random split has no `seed`, or a class map is missing or invalid.
    """
    splitter = DatasetSplitter(dataset, reporter.update_stage)
    split, holdout = split or splitter.default_split, holdout or NO_HOLDOUT
    if seed is None and is_random_split(split, holdout) and not get_fold_count(split):
        raise UserError(
            f"With --split {split} and --holdout {holdout}, the seed selects the pixels, and the test pixels of one "
            "seed include training pixels of another. Give the --seed with which the model was trained."
        )
    directory, splits = find_stored_path(prediction_directory), expand_folds(split)
    folds = range(1, (get_fold_count(split) or 0) + 1)  # all of them, so that no fold is scored on another's maps
    has_fold_directories = any((directory / f"fold{fold}").is_dir() for fold in folds)
    if len(splits) > 1 and scored_split == "val" and not has_fold_directories:
        raise UserError(f"--score val needs each fold's own class maps, in {directory / 'fold1'} and so on.")
    results, array_cache = [], ArrayCache()
    for name in splits:
        split_dataset = splitter.split_dataset(name, holdout, seed or 0)
        data = LoadedDataset(split_dataset, modalities, array_cache, reporter.update_stage)
        if len(splits) > 1 and not any(
            scene.labelled_count_by_row.any() for scene in data.get_decoded_scenes(scored_split).values()
        ):
            reporter.log_message(f"Fold {get_fold(name)} has no {scored_split} labels, and is omitted.")
            continue
        fold_directory = directory / f"fold{get_fold(name)}" if has_fold_directories else directory
        requested = RequestedMetrics(create_metrics(), dataset.background)
        result = _evaluate_split(data, scored_split, fold_directory, requested)
        warnings = list_fold_warnings(data, dataset) if get_fold(name) else data.warnings
        results.append(result | {"split": name, "warnings": warnings})
    if not results:
        raise UserError(f"No fold of --split {split} has {scored_split} labels.")
    result = results[0] if len(splits) == 1 else _pool_folds(results) | {"split": split}
    if unpredicted_count := sum(row[-1] for row in result["confusion"]):
        reporter.log_message(
            f"{unpredicted_count:,} labelled pixels have no prediction ({NO_PREDICTION}, or outside the class map) "
            "and count as errors."
        )
    for warning in result["warnings"]:
        reporter.log_message(warning)
    return result


def _evaluate_split(data: LoadedDataset, split: Split, directory: Path, requested: RequestedMetrics) -> dict[str, Any]:
    score, dataset = _score_predictions(data, split, directory, requested), data.dataset
    scores, sources = SplitScores(**score.metrics, **requested.compute_scores()), score.sources
    if requested.errors:
        raise UserError(requested.errors[0])
    background_class = None if dataset.background is None else dataset.background_class
    return {
        **scores.model_dump(),
        "sources": list(map(asdict, sources)),
        "collapse": find_collapse_reasons(sources, background_class),
        "synthetic": dataset.synthetic,
        "left_out": list(dataset.left_out),
        "background_class": background_class,
    }


def _pool_folds(results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the mean scores and the total counts, with the standard deviations as `sd`, and `results` as `folds`."""
    first = results[0]
    sources = average_sources(SourceScores(**source) for result in results for source in result["sources"])
    confusion, pixel_count = (np.sum([result[key] for result in results], axis=0) for key in ("confusion", "pixels"))
    return {
        **first,
        **{key: compute_mean(result[key] for result in results) for key in _MEAN_KEYS},
        **{key: average_by_name([result[key] for result in results]) for key in first if isinstance(first[key], dict)},
        "pixels": int(pixel_count),
        "exact_share": float(confusion.sum() / pixel_count),
        "confusion": confusion.tolist(),
        "sources": list(map(asdict, sources)),
        "collapse": [f"Fold {get_fold(result['split'])}: {text}" for result in results for text in result["collapse"]],
        "warnings": merge_warnings(result["warnings"] for result in results),
        "sd": {key: compute_std(result[key] for result in results) for key in _MEAN_KEYS},
        "folds": list(results),
    }


def _score_predictions(data: LoadedDataset, split: Split, directory: Path, requested: RequestedMetrics) -> SplitScore:
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory. Set --predictions to the directory of the class maps.")
    scenes = data.get_decoded_scenes(split)
    scored_decoders = [decoder for decoder, scene in scenes.items() if scene.labelled_count_by_row.any()]
    if not scored_decoders:
        raise UserError(f"The dataset has no {split} labels. Set split = {split!r} in a source.")
    paths = match_prediction_files(scored_decoders, data.decoders, directory)

    def read_chunks(image_scenes: DecodedScenes) -> Iterator[PredictionChunk]:
        decoder = next(iter(image_scenes))
        raster, grids = as_raster_source(paths[decoder.imagery_key]), decoder.grid_pair
        read_cost = grids.estimate_read_cost(grids.align_grid(raster.metadata.grid, raster.name))
        values_per_row = grids.grid.width * raster.metadata.band_count * read_cost
        with _ClassMapDecoder(raster, data.dataset.classes).open(raster, grids, NO_PREDICTION) as read_classes:
            for rows in iter_row_slices(grids.grid.height, values_per_row):
                yield HostChunk(rows, read_classes(rows))

    on_image = partial(data.on_progress, "scoring")
    return score_split(
        data.dataset,
        split,
        scenes,
        partial(map, read_chunks),
        on_image,
        preview_count=0,
        metric_plugins=requested.plugins,
        boundary_iou=requested.boundary_iou,
    )


class _ClassMapDecoder(MaskDecoder):
    """Decodes a raster to indices into `classes`. If it has `class_N` tags, they define its own class order."""

    def __init__(self, raster: RasterSource, classes: Sequence[str]) -> None:
        self._num_classes = len(classes)
        indices_by_value = {str(NO_PREDICTION): NO_PREDICTION, "nan": NO_PREDICTION}
        classes = list(map(normalize_text, classes))
        for value, name in enumerate(_read_class_tags(raster) or classes):
            if name not in classes:
                raise UserError(f"{raster.name} has the class {name!r}, which the dataset lacks. Add it to classes.")
            indices_by_value.setdefault(str(value), classes.index(name))
        # Some tools copy an image's nodata value of 0 to the class map, where 0 is a class.
        nodata = raster.metadata.nodata
        if nodata is not None and math.isfinite(nodata) and not 0 <= nodata <= NO_PREDICTION:
            indices_by_value[f"{nodata:f}"] = NO_PREDICTION
        super().__init__(parse_mask_keys(indices_by_value, raster.name), indices_by_value)

    def make_unknown_values_error(self, raster: RasterSource) -> UserError:
        return self._make_format_error(f"{raster.name} holds {self.format_unknown_values(raster)}")

    def _extract_channels(self, raster: RasterSource, pixels: NDArray[Any]) -> NDArray[Any]:
        try:
            return super()._extract_channels(raster, pixels)
        except UserError:
            raise self._make_format_error(f"{raster.name} has {raster.metadata.band_count} different bands") from None

    def _make_format_error(self, cause: str) -> UserError:
        return UserError(
            f"{cause}. A prediction must be one band of class indices, 0 to {self._num_classes - 1} in the order of "
            f"the dataset's classes, with {NO_PREDICTION} for no prediction."
        )


def _read_class_tags(raster: RasterSource) -> list[str]:
    names: list[str] = []
    while name := raster.metadata.tags.get(f"class_{len(names)}"):
        names.append(normalize_text(name))
    return names
