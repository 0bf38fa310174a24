"""The steps at which a run's trainings stopped and kept their weights."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any


@dataclass(frozen=True)
class TrainingRecord:
    """One stage of one network, in a run that selects a checkpoint. The fields are JSON keys, and must not change.

    Attributes:
        kept_step: The step whose weights were kept.
        stop_step: The last step, which is below `--steps` after an early stop.
        val_crops_miou: The score of `kept_step` in curves.csv.
        class_name: The network's class under `--networks per-class`.
        stage: The stage, if the network has several.
    """

    kept_step: int
    stop_step: int
    val_crops_miou: float
    class_name: str | None = None
    stage: str | None = None


def summarize_trainings(curve: Iterable[Mapping[str, Any]], classes: Sequence[str]) -> list[TrainingRecord]:
    """Return a record for each training in `curve`, or none if the run selected no checkpoint."""
    records = []
    for (class_index, stage), group in groupby(curve, lambda point: (point.get("class"), point.get("stage"))):
        points, class_name = list(group), None if class_index is None else classes[class_index]
        records += [
            TrainingRecord(point["step"], points[-1]["step"], point["val_crops_miou"], class_name, stage)
            for point in points
            if point.get("kept")
        ]
    return records


def format_kept_steps(records: Iterable[Mapping[str, Any]]) -> str:
    """Return the kept step and the stop step of serialized records, such as "60/100, 40/80"."""
    return ", ".join(f"{record['kept_step']}/{record['stop_step']}" for record in records)
