"""Selects the default method for a sparsely labelled scene, and the baselines' smoothing, on held-out training blocks.

A candidate is a model and a smoothing. It is eligible if, on every scene, smoothing does not lower its held-out AA, and
every class retains `MIN_RETAINED_FRACTION` of its confidently predicted area. Its score is the mean of OA and AA over
the scenes. Among the eligible candidates within `SCORE_TOLERANCE` of the best, the one with the most members and then
the highest score is selected.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from benchmarks.records import Table
from benchmarks.selection.folds import Fold, iter_indian_pines_folds, iter_trento_folds
from benchmarks.speed.timing import BenchmarkContext
from rslossbench._utils.filesystem import atomic_path
from rslossbench.config import NO_SMOOTHING, parse_smoothing
from rslossbench.methods.smoothing_filters import apply_gaussian_filter, apply_guided_filter

type Probabilities = NDArray[np.float32]

MIN_RETAINED_FRACTION = 0.8
SCORE_TOLERANCE = 0.005
SMOOTHINGS = (NO_SMOOTHING, *(f"{name}:{radius}" for name in ("gaussian", "guided") for radius in (3, 6, 12, 24)))
DEFAULT_CANDIDATES = ("profile-net", "texture-net", "profile-net+texture-net")

_BASELINES = ("svm", "svm with context", "elm")
_COCNN_MODELS = ("cocnn", "cocnn+profile-net", "cocnn+profile-net+texture-net")
_SCENES = {
    "Trento": (iter_trento_folds, (3, 7, 15, 27, 49), (*_BASELINES, *_COCNN_MODELS)),
    "Indian Pines": (iter_indian_pines_folds, 5, _BASELINES),
}
"""The folds of each scene, the `model.neighbourhood` of its suite's SVM with context, and its other models."""
_CONFIDENCE = 0.8
_MIN_CONFIDENT_PIXELS = 50


@dataclass(frozen=True)
class Scores:
    """A candidate's scores on one scene, as fractions.

    Attributes:
        oa: The overall accuracy on the held-out pixels of all folds.
        aa: The mean of the classes' recalls on those pixels.
        retained: The smallest fraction, over the classes, of the confidently predicted area that smoothing retains.
    """

    oa: float
    aa: float
    retained: float


type Results = Mapping[tuple[str, str], Sequence[Scores]]
"""The scores on each scene, by model and smoothing."""


def select_sparse_default(context: BenchmarkContext) -> list[Table]:
    """Return the table of the default's candidates on both scenes, and then that of the other models on each scene."""
    results = {scene: _score_scene(context, scene) for scene in _SCENES}
    keys = [(model, smoothing) for model in DEFAULT_CANDIDATES for smoothing in SMOOTHINGS]
    tables = [_make_table(list(_SCENES), [{key: [results[scene][key] for scene in _SCENES] for key in keys}])]
    for scene, scores in results.items():
        *_, models = _SCENES[scene]
        groups: list[Results] = [{key: [scores[key]] for key in scores if key[0] == model} for model in models]
        tables.append(_make_table([scene], groups))
    return tables


def select_candidate(results: Results) -> tuple[str, str]:
    """Return the model and the smoothing that the module's rule selects."""
    means = {key: fmean((s.oa + s.aa) / 2 for s in results[key]) for key in results if _is_eligible(results, key)}
    best_keys = [key for key, mean in means.items() if mean >= max(means.values()) - SCORE_TOLERANCE]
    return max(best_keys, key=lambda key: (key[0].count("+"), means[key]))


def _is_eligible(results: Results, key: tuple[str, str]) -> bool:
    pairs = zip(results[key], results[key[0], NO_SMOOTHING], strict=True)
    return all(scores.aa >= unsmoothed.aa and scores.retained >= MIN_RETAINED_FRACTION for scores, unsmoothed in pairs)


def _make_table(scenes: Sequence[str], groups: Sequence[Results]) -> Table:
    """Select within each group. Of several groups, only the unsmoothed and the selected rows are shown."""
    rows, data = [], []
    for results in groups:
        selected = select_candidate(results)
        for key, scores in results.items():
            if len(groups) == 1 or key[1] == NO_SMOOTHING or key == selected:
                cells = [f"{100 * value:.1f}" for item in scores for value in asdict(item).values()]
                status = "selected" if key == selected else "eligible" if _is_eligible(results, key) else "rejected"
                rows.append([*key, *cells, status])
            data.append([*key, *map(asdict, scores)])
    columns = [f"{scene} {name}" for scene in scenes for name in ("OA", "AA", "retained area")]
    return Table(["Model", "Smoothing", *columns, "Status"], rows, data)


def _score_scene(context: BenchmarkContext, scene: str) -> dict[tuple[str, str], Scores]:
    iter_folds, window_sizes, other_models = _SCENES[scene]
    folds = list(iter_folds())
    directory = context.get_run_directory(f"selection {scene}")
    directory.mkdir(parents=True, exist_ok=True)

    def predict_folds(model: str) -> Probabilities:
        options: dict[str, Any] = {"model": model}
        if model == "svm with context":
            options = {"model": "svm", "set": {"model.neighbourhood": window_sizes}}
        paths = [directory / f"{model}-{fold.seed}.npy" for fold in folds]
        for fold, path in zip(folds, paths, strict=True):
            if not path.exists():
                probabilities = fold.predict_probabilities(options, context.device)
                with atomic_path(path) as temporary_path, temporary_path.open("wb") as file:
                    np.save(file, probabilities)
        return np.stack([np.load(path) for path in paths])

    results = {}
    for model in (*DEFAULT_CANDIDATES, *other_models):
        maps = np.mean([predict_folds(member) for member in model.split("+")], axis=0)
        # The opening removes isolated pixels, which smoothing should change.
        confident_masks = ndimage.binary_opening(maps > _CONFIDENCE, np.ones((1, 1, 3, 3)))
        for smoothing in SMOOTHINGS:
            predictions = [_smooth(*pair, smoothing).argmax(axis=0) for pair in zip(maps, folds, strict=True)]
            results[model, smoothing] = _score_predictions(folds, np.stack(predictions), confident_masks)
    return results


def _smooth(probabilities: Probabilities, fold: Fold, smoothing: str) -> Probabilities:
    name, radius = parse_smoothing(smoothing)
    valid_mask = np.ones(probabilities.shape[1:], np.bool_)
    if name == "guided":
        return apply_guided_filter(probabilities, valid_mask, radius, fold.guide)
    return apply_gaussian_filter(probabilities, valid_mask, radius) if radius else probabilities


def _score_predictions(folds: Sequence[Fold], predictions: NDArray[np.intp], confident_masks: NDArray[Any]) -> Scores:
    """Score [folds, H, W] class indices. `confident_masks` is [folds, C, H, W]."""
    labels = np.stack([fold.held_out_labels for fold in folds])
    is_correct = predictions + 1 == labels
    recalls = [is_correct[labels == label].mean() for label in np.unique(labels[labels > 0])]
    retained_fractions = [
        (predictions[mask] == index).mean()
        for index, mask in enumerate(confident_masks.swapaxes(0, 1))
        if mask.sum() >= _MIN_CONFIDENT_PIXELS
    ]
    return Scores(float(is_correct[labels > 0].mean()), fmean(recalls), float(min(retained_fractions, default=1)))
