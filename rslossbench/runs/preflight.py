"""Detects invalid options, and runs that would be skipped or fail, before the first run trains."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from rslossbench._utils.hashing import hash_json
from rslossbench.config import NO_SMOOTHING
from rslossbench.errors import Unsuitable, UserError
from rslossbench.methods.factory import build_method, build_network_method, get_training_tasks
from rslossbench.runs.isolation import RunJournal
from rslossbench.runs.jobs import format_failure
from rslossbench.runs.planner import PlannedRun
from rslossbench.runs.training_options import validate_training_options
from rslossbench.storage.schema import RunStatus

_ISOLATED_PIXELS_REASON = "The dataset contains pixels without their surroundings, and supports only per-pixel methods."


class PreflightFailure(NamedTuple):
    """The status and reason of a run that must not be executed."""

    status: RunStatus
    reason: str


class Preflight:
    """Checks runs. A check is not repeated for runs that differ only in options that it ignores, such as the seed."""

    def __init__(self, journal: RunJournal) -> None:
        self._journal = journal
        self._cache: dict[str, PreflightFailure | None] = {}
        self._is_device_initialized = False

    def check_run(self, run: PlannedRun, index: int) -> PreflightFailure | None:
        """Load the run's data, and test its components on a small batch.

        Args:
            run: The run to check.
            index: The index of the run in the journal.

        Returns:
            Why the run is skipped or has failed, or None if it can be executed.

        Raises:
            UserError: If the data or an option is invalid, which stops the grid.
        """
        if self._is_device_initialized or not run.config.is_network:
            return self._load_and_check(run, index)
        from rslossbench.training.device import DeviceConfig

        self._is_device_initialized = True
        with DeviceConfig.select(run.request.local_device).initialize_in_background():
            return self._load_and_check(run, index)

    def _load_and_check(self, run: PlannedRun, index: int) -> PreflightFailure | None:
        if run.config.smoothing != NO_SMOOTHING and run.data.loaded.dataset.isolated_pixels:
            return PreflightFailure("skipped", f"{_ISOLATED_PIXELS_REASON} Omit --smoothing.")
        # Not tracked: runs share their data, so a crash in loading would recur for every run.
        classes = run.data.loaded.training_data.classes
        for split in run.request.splits:
            run.data.loaded.get_labelled_sources(split)
        with self._journal.track_run(index):
            auxiliary_key = [run.request.auxiliary_names, repr(run.request.settings), classes]
            if failure := self._check_once(auxiliary_key, partial(_check_auxiliary_components, run)):
                return failure
            for member in run.members:
                if failure := self._check_model(member):
                    return PreflightFailure(failure.status, f"The member {member.config.model}: {failure.reason}")
            return None if run.members else self._check_model(run)

    def _check_model(self, run: PlannedRun) -> PreflightFailure | None:
        if run.config.is_network:
            return self._check_network(run)
        return self._check_once([run.id], partial(_check_estimator, run))

    def _check_network(self, run: PlannedRun) -> PreflightFailure | None:
        from rslossbench.methods.augmentation_check import dry_run_augmentations
        from rslossbench.methods.dry_run import dry_run_loss, dry_run_network

        config, has_isolated_pixels = run.config, run.data.loaded.dataset.isolated_pixels
        if has_isolated_pixels and config.crop != 1:
            return PreflightFailure("skipped", _ISOLATED_PIXELS_REASON)
        tasks = get_training_tasks(config, run.data.loaded.training_data)
        if not tasks:
            reason = "--networks per-class needs a class, other than background, that a source labels on its own."
            return PreflightFailure("skipped", reason)
        data = tasks[0]
        try:
            validate_training_options(config, tasks)
            initial_weights = run.initial_weights
        except Unsuitable as error:
            return PreflightFailure("skipped", str(error))
        method = build_network_method(config, data.bands, len(data.classes), run.request.local_device, initial_weights)

        loss_key = [config.loss, config.options["loss"], config.networks, run.data.fingerprint]
        prefix = f"The {run.components['loss']} fails on a first batch: "
        if failure := self._check_once(loss_key, partial(dry_run_loss, method, data), prefix):
            return failure

        encoder_key = [config.encoder, config.weights, config.freeze, config.encoder_lr == "same"]
        network_key = [config.model, config.options["model"], encoder_key, config.precision]
        input_shape = [min(method.config.batch_size, 2), data.bands, config.crop]
        failure = self._check_once([network_key, input_shape, len(data.classes)], partial(dry_run_network, method))
        if failure and has_isolated_pixels:
            return PreflightFailure(failure.status, f"{_ISOLATED_PIXELS_REASON} {failure.reason}")
        if not failure and (augmentation := run.components.get("augment")):
            key = [config.augment, config.options.get("augment"), network_key, input_shape, run.data.fingerprint]
            prefix = f"The {augmentation} fails on a first batch: "
            return self._check_once(key, partial(dry_run_augmentations, method, data), prefix)
        return failure

    def _check_once(self, key: object, check: Callable[[], object], error_prefix: str = "") -> PreflightFailure | None:
        """Return the outcome of `check`, cached under the JSON-serializable `key`."""
        key_hash = hash_json(key)
        if key_hash not in self._cache:
            try:
                check()
                self._cache[key_hash] = None
            except Unsuitable as error:
                self._cache[key_hash] = PreflightFailure("skipped", str(error))
            except UserError:
                raise
            except (Exception, SystemExit) as error:
                self._cache[key_hash] = PreflightFailure("failed", error_prefix + format_failure(error))
        return self._cache[key_hash]


def _check_estimator(run: PlannedRun) -> None:
    loaded_dataset = run.data.loaded
    data = loaded_dataset.training_data
    radius = build_method(
        run.config, data.bands, data.classes, data.background, run.request.command.device
    ).receptive_radius
    if math.isinf(radius):
        if len({decoder.imagery_key for decoder in loaded_dataset.decoders}) > 1:
            raise Unsuitable(f"{run.config.model} works within one scene, and the dataset has several images.")
        if not all(source.label_table.is_fully_labelled for source in data.train):
            raise Unsuitable(f"{run.config.model} needs labels that each name one class.")
    elif radius > 0 and loaded_dataset.dataset.isolated_pixels:
        raise Unsuitable(_ISOLATED_PIXELS_REASON)


def _check_auxiliary_components(run: PlannedRun) -> None:
    run.request.create_components("listener")
    run.request.create_components("metric", class_names=list(run.data.loaded.dataset.classes))
