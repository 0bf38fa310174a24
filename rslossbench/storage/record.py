"""A finished run, read from its directory alone."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from rslossbench._utils.text import find_stored_path
from rslossbench.errors import UserError
from rslossbench.metrics import SourceScores, compute_f1_scores
from rslossbench.storage.directory import RunDirectory
from rslossbench.storage.layout import CONFIG_FILE, ENVIRONMENT_FILE, METRICS_FILE, SCENES_FILE
from rslossbench.storage.reader import RunDirectoryError
from rslossbench.storage.schema import (
    PreviewRecord,
    RunEnvironment,
    RunMetadata,
    RunMetrics,
    SceneCounts,
    SplitCounts,
    SplitScores,
)

_VISIBLE_SPLITS = {"test": ("test", "val"), "val": ("val",)}
_UNNAMED_PREVIEW_COUNT = 3


@dataclass(frozen=True, eq=False)
class RunRecord:
    """The content of a run directory. Each file is read on first access, which may raise `RunDirectoryError`."""

    path: Path

    @classmethod
    def open(cls, path: Path) -> Self:
        """Return the run at a path that the user gave.

        Raises:
            UserError: If `path` is not a run directory.
        """
        path = find_stored_path(path)
        if not (path / CONFIG_FILE).exists():
            children = sorted(file.parent for file in path.glob(f"*/{CONFIG_FILE}"))
            hint = f" Name one of the {len(children)} runs in it, such as {children[0]}." if children else ""
            raise UserError(f"{path} is not a run directory: it has no {CONFIG_FILE}.{hint}")
        return cls(path)

    @property
    def directory(self) -> RunDirectory:
        """The run's files."""
        return RunDirectory(self.path)

    @cached_property
    def metadata(self) -> RunMetadata:
        """The content of config.json."""
        return self.directory.read_json(CONFIG_FILE, RunMetadata)

    @cached_property
    def metrics(self) -> RunMetrics:
        """The content of metrics.json. If it has no precision, recall and F1, they are derived from the scenes."""
        metrics = self.directory.read_json(METRICS_FILE, RunMetrics)
        for split in ("val", "test"):
            if (scores := metrics.get_scores(split)) and not scores.f1:
                with suppress(RunDirectoryError, ValueError):  # `scenes` and `warnings` report a damaged file
                    counts = np.sum([scene.class_counts for scene in self._read_scenes(split)], axis=0)
                    f1_scores = compute_f1_scores(
                        self.metadata.classes, self.metadata.background, counts.reshape(3, -1)
                    )
                    setattr(metrics, split, scores.model_copy(update=f1_scores))
        return metrics

    @cached_property
    def environment(self) -> dict[str, Any]:
        """The fields of environment.json."""
        return self.directory.read_json(ENVIRONMENT_FILE, RunEnvironment).model_dump()

    @cached_property
    def scenes(self) -> dict[str, list[SceneCounts]]:
        """The counts of each scene, by scored split."""
        return {split: self._read_scenes(split) for split in ("test", "val") if self.get_scores(split)}

    def _read_scenes(self, split: str) -> list[SceneCounts]:
        return self.directory.read_json(SCENES_FILE.format(split=split), SplitCounts).scenes

    @cached_property
    def warnings(self) -> list[str]:
        """The stored warnings about the data, and one for each JSON file that differs from its checksum."""
        names = [CONFIG_FILE, ENVIRONMENT_FILE, METRICS_FILE]
        names += [SCENES_FILE.format(split=split) for split in ("val", "test") if self.get_scores(split)]
        modified_names = filter(self.directory.is_modified, names)
        return self.metrics.warnings + [
            f"{name} of the run {self.metadata.id} was edited or damaged after it was written."
            for name in modified_names
        ]

    def load(self) -> Self:
        """Read all JSON files now, so that a damaged one raises here."""
        _ = self.metadata, self.scenes, self.environment
        return self

    def get_scores(self, split: str) -> SplitScores | None:
        """Return the scores of "val" or "test", or None if that split has not been scored."""
        return self.metrics.get_scores(split)

    def list_sources(self, split: str) -> list[SourceScores]:
        """Return the sources of `split`, then those of the earlier splits. "val" never includes test data."""
        scores = filter(None, map(self.get_scores, _VISIBLE_SPLITS[split]))
        return [*(source for split_scores in scores for source in split_scores.sources), *self.metrics.training_sources]

    def list_collapse_evidence(self, split: str) -> list[SourceScores]:
        """Return the input of the collapse rule. A split that was stored without sources counts as a single one."""
        evidence = self.list_sources(split)
        if split == "test" and self.metadata.config.labels != "full":
            # The test labels are complete, and are of the same sources, so they check what `--labels` has hidden.
            evidence = [replace(source, unchecked=[]) for source in evidence]
        for name in _VISIBLE_SPLITS[split]:
            if (scores := self.get_scores(name)) and not scores.sources and scores.exact_share == 1:
                evidence.append(_summarize_confusion(name, scores))
        return evidence

    def list_previews(self, split: str) -> list[PreviewRecord]:
        """Return the previews of `split`, and one of each source that only earlier splits have.

        Every source's first preview precedes any source's second one.
        """
        stored = self.metrics.previews
        previews = [*stored.get(split, [PreviewRecord(split, index) for index in range(_UNNAMED_PREVIEW_COUNT)])]
        for name in (*_VISIBLE_SPLITS[split][1:], "train"):
            for preview in stored.get(name, []):
                if all(preview.source != other.source for other in previews):
                    previews.append(preview)
        source_counts, positions = Counter[str | None](), {}
        for preview in previews:
            source_counts[preview.source] += 1
            positions[preview] = source_counts[preview.source]
        return sorted(previews, key=positions.__getitem__)

    def read_curve(self) -> list[dict[str, str]]:
        """Return the rows of curves.csv, or none if it is missing or damaged."""
        try:
            return self.directory.read_curves()
        except RunDirectoryError:
            return []


def _summarize_confusion(split: str, scores: SplitScores) -> SourceScores:
    """Return a fully labelled split as one source without a name."""
    labelled = {name: sum(row) / scores.pixels for name, row in zip(scores.iou, scores.confusion, strict=True)}
    predicted = {
        name: sum(row[index] for row in scores.confusion) / scores.pixels for index, name in enumerate(scores.iou)
    }
    return SourceScores("", split, scores.pixels, scores.miou, scores.iou, predicted, {**labelled}, labelled, [])
