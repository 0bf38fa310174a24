"""Executes one run: fits the method, scores it, and writes the run directory."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any

from rslossbench._utils.progress import StageReporter
from rslossbench._utils.scheduling import read_clock
from rslossbench.data.spec import Split
from rslossbench.errors import UserError
from rslossbench.evaluation.collapse import find_collapse_reasons
from rslossbench.evaluation.requested_metrics import BOUNDARY_KEYS, BOUNDARY_METRIC, RequestedMetrics
from rslossbench.evaluation.scoring import make_prediction_input, score_split
from rslossbench.evaluation.training_sample import predict_training_sample
from rslossbench.methods.base import Method, predict_scenes
from rslossbench.methods.ensemble import EnsembleMethod
from rslossbench.methods.factory import build_method
from rslossbench.methods.literal_background import takes_background_literally
from rslossbench.methods.smoothing import SmoothedPredictor
from rslossbench.runs.events import EventDispatcher
from rslossbench.runs.pending import get_checkpoint_directory
from rslossbench.runs.planner import PlannedRun
from rslossbench.runs.progress import GridProgress
from rslossbench.runs.run_id import compute_method_id, get_provenance
from rslossbench.runs.training_reuse import find_reusable_training
from rslossbench.storage.directory import RunDirectory
from rslossbench.storage.environment import describe_environment
from rslossbench.storage.inputs import InputSpec
from rslossbench.storage.layout import CONFIG_FILE, ENVIRONMENT_FILE, METRICS_FILE, SCENES_FILE, TRAINING_FILES
from rslossbench.storage.record import RunRecord
from rslossbench.storage.schema import (
    PreviewRecord,
    RunMetadata,
    RunMetrics,
    RunResult,
    RunStatus,
    SplitCounts,
    SplitScores,
    merge_warnings,
)
from rslossbench.storage.trainings import summarize_trainings
from rslossbench.visualization.previews import Preview, get_preview_files

_PREVIEW_COUNT = 3


@dataclass(frozen=True)
class RunExecution:
    """The work that one command does on one run. `label` prefixes its progress lines, and listeners get `name`."""

    run: PlannedRun
    progress: GridProgress
    label: str = ""
    name: str = ""

    @property
    def directory(self) -> RunDirectory:
        """The run directory, which may not exist yet."""
        return self.run.directory

    @property
    def splits(self) -> list[Split]:
        """The requested splits that the dataset has."""
        return [split for split in self.run.request.splits if self.run.data.loaded.dataset.get_sources(split)]

    @cached_property
    def _metric_identities(self) -> dict[str, dict[str, Any]]:
        """The options and code of each requested metric plugin, by name."""
        request = self.run.request
        return {
            metric.name: {"options": request.get_component_options(metric), "code": metric.identity}
            for metric in request.get_components("metric")
        }

    def get_unscored_splits(self) -> list[Split]:
        """Return the requested splits for which the directory lacks intact scores or a current metric plugin value."""
        return self._get_unscored_splits(self.directory.read_intact_metrics())

    def _get_unscored_splits(self, stored: RunMetrics | None) -> list[Split]:
        def is_scored(split: Split) -> bool:
            if stored is None or stored.get_scores(split) is None or self.directory.find_scoring_damage(split):
                return False
            return self._metric_identities.items() <= stored.extra_basis.get(split, {}).items()

        data = self.run.data.loaded
        # Scoring any split also rebuilds the files of the training sample.
        is_sample_damaged = stored is not None and self.directory.find_scoring_damage("train")
        return [
            split
            for split in self.splits
            if (is_sample_damaged or not is_scored(split)) and data.get_labelled_sources(split)
        ]

    def is_finished(self) -> bool:
        """Return whether the directory has everything that the command asks for."""
        stored = self.directory.read_intact_metrics()
        return stored is not None and not self._get_unscored_splits(stored)

    def execute(self, events: EventDispatcher) -> None:
        """Fit the method unless its intact weights are stored, and then score the unscored splits.

        Raises:
            UserError: If a metric plugin fails. The run directory is kept.
        """
        with closing(self.progress.create_reporter(self.label)) as reporter:
            if self.directory.is_trained():
                self.directory.reset_damaged_metrics()
                method = self._restore_method(self.directory)
            elif source := find_reusable_training(self.run):
                method = self._restore_method(source)
                self._copy_training(source, method, reporter)
            else:
                method, fit_seconds = self._fit(events, reporter)
                self._create_directory(method, fit_seconds, reporter)
            errors = []
            for split in self.get_unscored_splits():
                metrics = self.directory.read_json(METRICS_FILE, RunMetrics)
                errors += self._score(method, split, self.directory, metrics, reporter)
                self.directory.write_json(METRICS_FILE, metrics)
        if errors:
            raise UserError(f"{errors[0]} The run is kept, and the same command computes the metric again.")

    def _restore_method(self, directory: RunDirectory) -> Method:
        data, device = self.run.data.loaded.training_data, self.run.request.command.device
        method = build_method(self.run.config, data.bands, data.classes, data.background, device, caches_features=True)
        method.restore(directory.read_weights())
        return method

    def _copy_training(self, source: RunDirectory, method: Method, reporter: StageReporter) -> None:
        """Create the directory from the training files of `source`, whose run has another smoothing."""
        run, record = self.run, RunRecord(source.path)
        method_id = compute_method_id(run.config, run.components)
        identity = {"id": run.id, "method_id": method_id, "config": run.resolve_config()}
        with self.directory.create_atomically() as directory:
            for name in TRAINING_FILES:
                if name != CONFIG_FILE and (source.path / name).exists():
                    directory.write_bytes(name, (source.path / name).read_bytes())
            directory.write_json(CONFIG_FILE, record.metadata.model_copy(update=identity))
            self._write_first_scores(method, directory, record.environment.get("fit_seconds", 0), reporter)

    def _fit(self, events: EventDispatcher, reporter: StageReporter) -> tuple[Method, float]:
        """Return the fitted method and the seconds that fitting took, including those before a resume."""
        run, command, data = self.run, self.run.request.command, self.run.data.loaded.training_data
        step_offset, previous_step, loss = 0, 0, None

        def on_step(stage_step: int, point: Mapping[str, Any] | None) -> None:
            nonlocal step_offset, previous_step, loss
            if stage_step <= previous_step:  # each stage or network counts from 1
                step_offset += previous_step
            previous_step, step, loss = stage_step, step_offset + stage_step, point["loss"] if point else loss
            reporter.update("training", step, method.total_steps, loss)
            if point:
                events.send("step_finished", step=step, loss=point["loss"], lr=point["lr"])
                if point["val_crops_miou"] is not None:
                    events.send("validated", step=step, miou=point["val_crops_miou"], iou=point["val_crops_iou"])

        checkpoints, method_kwargs = None, {}
        if run.config.is_network:
            from rslossbench.training.checkpoints import CheckpointManager

            checkpoints = CheckpointManager(
                get_checkpoint_directory(run), run.id, command.checkpoint_seconds, self.progress.log_message
            )
            method_kwargs = {
                "on_step": on_step,
                "on_encode": partial(reporter.update, "encoding"),
                "caches_features": True,
                "checkpoints": checkpoints,
            }
        method: Method
        if run.config.members:
            members = [_build_for_fitting(member, method_kwargs) for member in run.members]
            method = EnsembleMethod(run.config, members, data.classes, partial(on_step, 0, None))
        else:
            method = _build_for_fitting(run, method_kwargs)
        reporter.update("training", 0, None)
        start_time = read_clock()
        method.fit(data, run.config.seed)
        return method, read_clock() - start_time + (checkpoints.resumed_seconds if checkpoints else 0)

    def _create_directory(self, method: Method, fit_seconds: float, reporter: StageReporter) -> None:
        run, data = self.run, self.run.data.loaded
        parameter_count, trainable_parameter_count = method.count_parameters() or (None, None)
        metadata = RunMetadata(
            id=run.id,
            method_id=compute_method_id(run.config, run.components),
            config=run.resolve_config(),
            given_options=run.config.options,
            total_steps=method.total_steps,
            trainings=summarize_trainings(method.curve, data.dataset.classes),
            classes=list(data.dataset.classes),
            background_class=data.dataset.background_class,
            left_out=list(data.dataset.left_out),
            bands=data.training_data.bands,
            inputs=InputSpec.from_dataset(data),
            synthetic=data.dataset.synthetic,
            provenance=get_provenance(run.config, run.components, run.data.fingerprint),
            literal_background=takes_background_literally(method, data.training_data),
            parameter_count=parameter_count,
            trainable_parameter_count=trainable_parameter_count,
        )
        fit_seconds = round(fit_seconds, 3)
        with self.directory.create_atomically() as directory:
            if method.curve:
                directory.write_curves(method.curve)
            directory.write_json(CONFIG_FILE, metadata)
            # A copy of the duration, which scoring cannot recompute if metrics.json is damaged.
            environment = {**method.describe_environment(), "fit_seconds": fit_seconds}
            directory.write_json(ENVIRONMENT_FILE, describe_environment(environment))
            directory.write_weights(method.state())
            self._write_first_scores(method, directory, fit_seconds, reporter)

    def _write_first_scores(
        self, method: Method, draft: RunDirectory, fit_seconds: float, reporter: StageReporter
    ) -> None:
        """Score one split in `draft`. A network whose output is not finite raises here, and leaves no directory."""
        metrics = RunMetrics(val=None, test=None, seconds={"fit": fit_seconds})
        for split in self.get_unscored_splits()[:1]:
            self._score(method, split, draft, metrics, reporter)
        draft.write_json(METRICS_FILE, metrics)

    def _score(
        self, method: Method, split: Split, directory: RunDirectory, metrics: RunMetrics, reporter: StageReporter
    ) -> list[str]:
        """Add the scores of `split` to `metrics`, write its other files, and return the metric plugins' errors."""
        start_time, data = read_clock(), self.run.data.loaded
        instances = self.run.request.create_components("metric", class_names=list(data.dataset.classes))
        requested = RequestedMetrics(
            dict(zip(self._metric_identities, instances, strict=True)), data.dataset.background
        )
        predictor = SmoothedPredictor(
            method, self.run.config.smoothing, data.dataset.classes, data.dataset.background, data.normalizer.ranges
        )
        score = score_split(
            data.dataset,
            split,
            data.get_normalized_scenes(split),
            lambda images: predict_scenes(predictor, list(map(make_prediction_input, images))),
            partial(reporter.update, f"scoring {split}"),
            _PREVIEW_COUNT,
            data.get_decoded_scenes("train"),
            predictor.receptive_radius,
            requested.plugins,
            requested.boundary_iou,
        )
        warnings = [
            self.run.data.warnings,
            self.run.initial_weights.warnings,
            predictor.list_warnings(self.run.config.model),
        ]
        # The values of metrics that an earlier command requested remain valid.
        previous_scores, requested_scores = metrics.get_scores(split), requested.compute_scores()
        kept_scores = previous_scores.model_dump(include={"extra", *BOUNDARY_KEYS}) if previous_scores else {}
        extra = kept_scores.get("extra", {}) | requested_scores["extra"]
        scores = SplitScores(
            **score.metrics, **kept_scores | requested_scores | {"extra": extra}, sources=score.sources
        )
        for name in requested_scores["extra"]:
            metrics.extra_basis.setdefault(split, {})[name] = self._metric_identities[name]
        setattr(metrics, split, scores)
        if "train" not in metrics.previews or directory.find_scoring_damage("train"):
            sample = predict_training_sample(data, predictor, partial(reporter.update, "sampling training sources"))
            metrics.training_sources = sample.sources
            _write_previews(directory, metrics, "train", sample.previews)
        metrics.proximity[split] = score.proximity.as_json()
        metrics.warnings = merge_warnings([metrics.warnings, *warnings])
        metrics.seconds[split] = round(read_clock() - start_time, 3)
        directory.write_json(SCENES_FILE.format(split=split), SplitCounts.model_validate({"scenes": score.scenes}))
        _write_previews(directory, metrics, split, score.previews)
        return requested.errors

    def read_result(self, status: RunStatus) -> RunResult:
        """Return the stored result. Under `--score val`, a stored test score is omitted."""
        record, config = RunRecord(self.directory.path), self.run.config
        test_scores = record.metrics.test if "test" in self.run.request.splits else None
        scored_split = "test" if test_scores else "val"
        # The stored paths are stale if a file has been renamed.
        paths = config.model_dump(include={"dataset", "model", "weights", "loss", "augment"})
        return RunResult(
            status,
            record.metadata.config.model_dump() | paths,
            record.metadata.synthetic,
            self.run.id,
            str(record.path),
            self._serialize_scores(test_scores),
            self._serialize_scores(record.metrics.val),
            round(sum(record.metrics.seconds.values()), 3),
            proximity=record.metrics.proximity.get(scored_split),
            left_out=record.metadata.left_out,
            background_class=record.metadata.background_class,
            warnings=record.warnings,
            training_sources=list(map(asdict, record.metrics.training_sources)),
            collapse=find_collapse_reasons(
                record.list_collapse_evidence(scored_split), record.metadata.background_class
            ),
            literal_background=record.metadata.literal_background,
            parameter_count=record.metadata.parameter_count,
            trainable_parameter_count=record.metadata.trainable_parameter_count,
            trainings=list(map(asdict, record.metadata.trainings)),
        )

    def _serialize_scores(self, scores: SplitScores | None) -> dict[str, Any] | None:
        """Omit the metric plugins that this command did not request, whose stored values may be stale."""
        if scores is None:
            return None
        extra = {name: value for name, value in scores.extra.items() if name in self._metric_identities}
        excluded_keys = set() if BOUNDARY_METRIC in extra else set(BOUNDARY_KEYS)
        return scores.model_copy(update={"extra": extra}).model_dump(exclude=excluded_keys)

    def make_error_result(self, status: RunStatus, reason: str) -> RunResult:
        """Return the result of a run that was skipped or failed."""
        config = self.run.resolve_config().model_dump()
        return RunResult(status, config, self.run.data.loaded.dataset.synthetic, reason=reason)


def _build_for_fitting(run: PlannedRun, method_kwargs: Mapping[str, Any]) -> Method:
    """Return the unfitted method of a single model, with its initial weights and its acceleration."""
    data, device = run.data.loaded.training_data, run.request.command.device
    if run.config.is_network:
        from rslossbench.runs.acceleration import select_acceleration

        method_kwargs = {**method_kwargs, **select_acceleration(run, device)}
    return build_method(
        run.config, data.bands, data.classes, data.background, device, run.initial_weights, **method_kwargs
    )


def _write_previews(directory: RunDirectory, metrics: RunMetrics, split: Split, previews: Sequence[Preview]) -> None:
    metrics.previews[split] = [
        PreviewRecord(split, index, preview.source_name, preview.scene_name) for index, preview in enumerate(previews)
    ]
    for name, content in get_preview_files(split, previews).items():
        directory.write_bytes(name, content)
