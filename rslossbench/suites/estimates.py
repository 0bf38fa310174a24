"""Estimates how long each run of a suite takes on this machine, for `bench --dry-run`."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from rslossbench.analysis.comparison import RunEstimate
from rslossbench.analysis.config_diff import flatten_config
from rslossbench.data.spec import Split
from rslossbench.errors import UserError, format_error
from rslossbench.limits import MAX_STEPS
from rslossbench.methods.factory import build_network_method, get_training_tasks
from rslossbench.runs.execution import RunExecution
from rslossbench.runs.isolation import stop_isolation_worker
from rslossbench.runs.planner import PlannedRun
from rslossbench.runs.progress import GridProgress
from rslossbench.runs.runner import resolve_completed_runs
from rslossbench.storage.schema import RunResult
from rslossbench.suites.planning import PlannedRow, plan_rows
from rslossbench.suites.study import Study
from rslossbench.suites.suite import Suite
from rslossbench.suites.tuning import list_next_runs, open_studies
from rslossbench.training.intervals import count_validations

_TIMING_SECONDS = 1.0
_FORWARD_PASS_FRACTION = 1 / 3  # of a training step


@dataclass(frozen=True)
class _NetworkTiming:
    """The speed of a network.

    Attributes:
        step_seconds: The time of one training step, summed over the stages.
        pixel_seconds: The time to predict one input pixel, without a frozen encoder.
        encoder_pixel_seconds: The time that a frozen encoder takes for one pixel.
        count_input_pixels: Returns the input pixels that a scene of the given (height, width) needs.
        count_encoded_batches: Returns the batches that a frozen encoder encodes for the given training steps.
        caches_features: Whether later runs on the same data reuse a frozen encoder's features.
        validation_crop_count: The crops of one validation during training.
    """

    step_seconds: float
    pixel_seconds: float
    encoder_pixel_seconds: float
    count_input_pixels: Callable[[tuple[int, int]], int]
    count_encoded_batches: Callable[[int], int]
    caches_features: bool
    validation_crop_count: int


def estimate_runs(suite: Suite, show_progress: bool = True) -> list[RunEstimate]:
    """Check the suite's runs and time their networks, without training or writing a run.

    Args:
        suite: The suite.
        show_progress: Whether to report progress on standard error.

    Returns:
        The status and estimated duration of each run.

    Raises:
        UserError: If the suite is invalid, or a training step fails on this machine.
    """
    estimates: list[RunEstimate] = []
    estimator = RuntimeEstimator()
    with GridProgress(show_progress) as progress:
        studies = open_studies(plan_rows(suite, progress.update_stage), suite)
        rows = list(studies)
        row_runs = [(row, run) for row in rows for run in list_next_runs(row, studies[row])]
        executions = [RunExecution(run, progress) for _, run in row_runs]
        results = resolve_completed_runs(executions)
        stop_isolation_worker()
        checks = zip(row_runs, executions, results, strict=True)
        for row, row_checks in groupby(checks, key=lambda check: check[0][0]):
            progress.update_stage("timing", rows.index(row), len(rows))
            checked_runs = [(execution, result) for _, execution, result in row_checks]
            is_runnable = not all(result and result.reason for _, result in checked_runs)
            if (study := studies[row]) and not study.is_finished and is_runnable:
                estimates += _estimate_study(row.method, study, suite.split, estimator)
            else:
                estimates += (_estimate_run(row, *checked_run, suite.split, estimator) for checked_run in checked_runs)
    return estimates


def _estimate_run(
    row: PlannedRow, execution: RunExecution, result: RunResult | None, split: Split, estimator: "RuntimeEstimator"
) -> RunEstimate:
    run = execution.run
    settings = flatten_config(run.resolve_config().model_dump())
    if result:
        return RunEstimate(row.method, settings, result.status, result.reason, 0)
    split_weights: dict[Split, float] = dict.fromkeys(execution.get_unscored_splits(), 1)
    if row.is_sweep and not row.space and split == "test":
        split_weights["test"] = 1 / len(row.candidates)  # only the winner is scored on the test split
    seconds = estimator.estimate_seconds(run, split_weights, run.directory.path.exists())
    return RunEstimate(row.method, settings, "waiting", None, seconds)


def _estimate_study(method: str, study: Study, split: Split, estimator: "RuntimeEstimator") -> Iterator[RunEstimate]:
    """Yield the trials, as if none were pruned, and the winner's runs. All are timed at the middle of the ranges."""
    ranges, middle = study.space.ranges, study.space.middle

    def estimate_run(run: PlannedRun, splits: Sequence[Split], is_trained: bool, trial: int | None) -> RunEstimate:
        settings = flatten_config(run.resolve_config().model_dump()) | dict.fromkeys(ranges, "tuned")
        if not splits:
            return RunEstimate(method, settings, "cached", None, 0, trial)
        seconds = estimator.estimate_seconds(run, dict.fromkeys(splits, 1), is_trained)
        return RunEstimate(method, settings, "waiting", None, seconds, trial)

    trial_run = study.plan_trial_run(middle)
    for index in range(study.trial_count):
        yield estimate_run(trial_run, ["val"] if study.needs_execution(index) else [], False, index + 1)
    for run in study.space.plan_runs(middle):
        is_trial = run.config.seed == trial_run.config.seed
        yield estimate_run(run, [] if is_trial and split == "val" else [split], is_trial, None)


class RuntimeEstimator:
    """Times each network once, regardless of the loss, which takes a small fraction of a step."""

    def __init__(self) -> None:
        self._timings: dict[str, _NetworkTiming] = {}
        self._encoded_keys: set[str] = set()

    def estimate_seconds(self, run: PlannedRun, split_weights: Mapping[Split, float], is_trained: bool) -> float | None:
        """Return the time to fit `run` and score each split with the given probability, or None if it is no network."""
        config, data = run.config, run.data.loaded
        if not config.is_network:
            return None
        if run.members:
            return sum(self.estimate_seconds(member, split_weights, is_trained) or 0 for member in run.members)
        key = repr([config.network_signature, data.training_data.bands, config.selects_checkpoint])
        if key not in self._timings:
            try:
                self._timings[key] = _time_network(run)
            except RuntimeError as error:  # for example, a batch that does not fit in device memory
                message = f"A training step of {config.model} with {config.loss} failed: {format_error(error)}"
                raise UserError(message) from error
        timing = self._timings[key]
        network_count = len(get_training_tasks(config, data.training_data))
        seconds = 0.0
        if not is_trained:
            pixel_count = timing.count_encoded_batches(config.steps) * config.batch_size * config.crop**2
            encoder_seconds = self._get_encoder_seconds(timing, key, run, config.augment, config.networks)
            seconds += network_count * (config.steps * timing.step_seconds + pixel_count * encoder_seconds)
            seconds += network_count * self._estimate_validation_seconds(timing, key, run)
        for split, weight in split_weights.items():
            scenes = data.get_normalized_scenes(split)
            shapes = {reference.imagery_key: scene.imagery.shape for reference, scene in scenes.items()}
            encoder_seconds = self._get_encoder_seconds(timing, key, run, split)
            pixel_count = sum(map(timing.count_input_pixels, shapes.values()))
            pass_count = weight * network_count
            encoder_pass_count = 1 if timing.caches_features else pass_count
            seconds += pixel_count * (pass_count * timing.pixel_seconds + encoder_pass_count * encoder_seconds)
        return seconds

    def _estimate_validation_seconds(self, timing: _NetworkTiming, network_key: str, run: PlannedRun) -> float:
        """Return the time of all validations during the training of one network."""
        config, validation_count = run.config, count_validations(run.config)
        crop_seconds = _FORWARD_PASS_FRACTION * timing.step_seconds / config.batch_size
        encoder_seconds = config.crop**2 * self._get_encoder_seconds(timing, network_key, run, "validation crops")
        encoder_pass_count = 1 if timing.caches_features else validation_count
        return timing.validation_crop_count * (validation_count * crop_seconds + encoder_pass_count * encoder_seconds)

    def _get_encoder_seconds(self, timing: _NetworkTiming, network_key: str, run: PlannedRun, *inputs: str) -> float:
        """Return a frozen encoder's time for one pixel, or 0 if an earlier run has cached the features."""
        key = repr([network_key, run.data.fingerprint, run.config.labels, inputs])
        is_cached = timing.caches_features and key in self._encoded_keys
        self._encoded_keys.add(key)
        return 0 if is_cached else timing.encoder_pixel_seconds


def _time_network(run: PlannedRun) -> _NetworkTiming:
    import torch

    from rslossbench.methods.training_setup import prepare_training
    from rslossbench.models.frozen.base import FrozenEncoderNetwork
    from rslossbench.runs.acceleration import select_acceleration
    from rslossbench.training.trainer import Trainer

    data = get_training_tasks(run.config, run.data.loaded.training_data)[0]
    # The workers' device may not be on this machine.
    device = run.request.command.device if run.request.command.device == run.request.local_device else "auto"
    method = build_network_method(run.config, data.bands, len(data.classes), device)
    method.build_network(seed=0, for_training=False)
    imagery = data.train[0].scenes[0].imagery
    tiling = method.get_tiling(imagery.shape)
    model = method.network.network
    caches_features = isinstance(model, FrozenEncoderNetwork) and method.device_config.device.type == "cpu"
    # The feature cache encodes one tile at a time, and a batch of tiles would take many seconds.
    tile_count = 1 if caches_features else min(tiling.batch_size, method.config.batch_size)
    tiles = np.stack([tiling.read_tile(imagery, 0, 0)] * tile_count)
    setup = prepare_training(method, data, seed=0, steps=1)
    batches = setup.batches.iter_batches(range(MAX_STEPS))
    with method.device_config.fork_rng(0), method.device_config.enable_fast_kernels(), torch.enable_grad():
        loss = method.make_loss(data.classes).to(method.device_config.device)
        config = method.config.model_copy(update={"steps": MAX_STEPS})
        graphs = select_acceleration(run, device)["graphs"]
        trainer = Trainer(setup.network.train(), loss, method.device_config, config, graphs=graphs)
        if method.device_config.supports_graphs:
            trainer.step(*next(batches))  # so that the graph capture, at the second step, is not timed
        step_seconds = _time_calls(lambda: trainer.step(*next(batches)).item())
        method.network.eval()
        batch_seconds = _time_calls(lambda: method.predict_probabilities(tiles).cpu())
        decoder_seconds = batch_seconds
        if isinstance(model, FrozenEncoderNetwork):
            features = model.encode(method.network.normalize(method.device_config.to_device(torch.from_numpy(tiles))))
            model.encode_cached = lambda _: features
            decoder_seconds = min(batch_seconds, _time_calls(lambda: method.predict_probabilities(tiles).cpu()))
    pixel_count = math.prod(tiles.shape[:3])
    return _NetworkTiming(
        step_seconds * len(method.stages),
        decoder_seconds / pixel_count,
        (batch_seconds - decoder_seconds) / pixel_count,
        lambda shape: method.get_tiling(shape).count_input_pixels(shape),
        method.count_encoded_batches,
        caches_features,
        setup.validator.crop_count if setup.validator else 0,
    )


def _time_calls(function: Callable[[], object]) -> float:
    """Return the mean seconds per call, after one warm-up call."""
    function()
    start_time, call_count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start_time) < _TIMING_SECONDS or not call_count:
        function()
        call_count += 1
    return elapsed / call_count
