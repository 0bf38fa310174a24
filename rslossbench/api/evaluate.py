"""Scoring class maps from any tool."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rslossbench.errors import make_unknown_name_error


def evaluate(
    dataset: Any,
    predictions: Path | str,
    *,
    score: str = "test",
    modalities: str | None = None,
    split: str | None = None,
    holdout: str | None = None,
    seed: int | str | None = None,
    metric: str | Iterable[str] | None = None,
    set: Mapping[str, Any] | Iterable[str] | str = (),
    data_dir: Path | str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Score class maps from any tool, as `rslossbench evaluate` does.

    Args:
        dataset: A registered name, a dataset file, FILE.py:NAME or a dataset object, as for `run`.
        predictions: A directory of class-index rasters that are named like the dataset's images.
        score: The split to score, "test" or "val".
        modalities: The inputs to read, as NAME or NAME+NAME. By default all.
        split: As for `run`. By default the dataset's.
        holdout: As for `run`.
        seed: The seed of a random split or holdout, for which it is required.
        metric: Further metrics to compute, such as "boundary-iou".
        set: Options of a named dataset or of a metric, as for `run`.
        data_dir: The directory of named datasets.
        progress: Whether to report progress on standard error.

    Returns:
        The metrics, as in `evaluate --json`.

    Raises:
        UserError: If the dataset is invalid, or a prediction is missing or invalid.
    """
    from rslossbench._utils.progress import ProgressReporter
    from rslossbench.inference.evaluate import evaluate_dataset
    from rslossbench.runs.request import GridRequest

    split_options = {"split": split, "holdout": holdout, "seed": seed}
    request = GridRequest.parse(
        dataset=dataset, modalities=modalities, metric=metric, set=set, score=score, data_dir=data_dir, **split_options
    )
    metrics = request.get_components("metric")
    for component_type, name in request.settings:
        if component_type == "metric" and not any(component.resolve_option_names(name) for component in metrics):
            option_names = [option for component in metrics for option in component.options]
            raise make_unknown_name_error("option of --metric", name, option_names)
    other_settings = {key: values for key, values in request.settings.items() if key[0] != "metric"}
    spec, modality_names = replace(request, settings=other_settings).open_single_dataset()

    def create_metrics() -> dict[str, Any]:
        instances = request.create_components("metric", class_names=list(spec.classes))
        return {component.name: instance for component, instance in zip(metrics, instances, strict=True)}

    with ProgressReporter(progress) as reporter:
        values = {name: request.axes[name][0] for name in split_options}
        return evaluate_dataset(
            spec,
            modality_names,
            Path(predictions),
            reporter,
            scored_split=request.splits[-1],
            create_metrics=create_metrics,
            **values,
        )
