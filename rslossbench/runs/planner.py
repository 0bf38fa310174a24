"""Expands a request into runs, and fills in the omitted options from the dataset, the preset and the model."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from rslossbench._utils.hashing import hash_json
from rslossbench.config import (
    ENCODER_OPTIONS,
    NAMED_WEIGHTS,
    NO_SMOOTHING,
    PRESETS,
    RUN_OPTIONS,
    TRAINING_OPTIONS,
    EnsembleMember,
    RunConfig,
)
from rslossbench.data.loading import ProgressCallback
from rslossbench.data.resolve import is_dataset_file
from rslossbench.data.spec import Dataset, Split
from rslossbench.errors import UserError, make_unknown_name_error
from rslossbench.limits import MAX_BATCH_PIXELS, MAX_RUNS
from rslossbench.models.segmentation.initial_weights import InitialWeights
from rslossbench.registry.component import Component
from rslossbench.registry.model_ensemble import ModelEnsemble
from rslossbench.registry.registry import get_registry
from rslossbench.runs.components import resolve_components
from rslossbench.runs.data_views import DataView, DataViewCache
from rslossbench.runs.default_model import select_default_model
from rslossbench.runs.ensembles import combine_member_values, split_request
from rslossbench.runs.initial_weights import resolve_initial_weights
from rslossbench.runs.request import GridRequest
from rslossbench.runs.run_id import compute_run_id
from rslossbench.runs.settings import AUXILIARY_TYPES, expand_settings
from rslossbench.runs.training_options import apply_implied_defaults
from rslossbench.runs.weights_groups import WeightsGroup, group_weights
from rslossbench.split_spec import STANDARD_SPLIT, expand_folds, get_fold
from rslossbench.storage.directory import RunDirectory, find_run_directory
from rslossbench.storage.schema import merge_warnings

_MAX_SLUG_LENGTH = 120


@dataclass(frozen=True, eq=False)
class PlannedRun:
    """One run of a grid. `config.options` holds only the component options that differ from their defaults."""

    config: RunConfig
    data: DataView
    request: GridRequest

    @cached_property
    def components(self) -> dict[str, Component]:
        """The components that the run uses, by type. An ensemble has the loss that its members share, if any."""
        return resolve_components(self.config)

    @cached_property
    def members(self) -> list["PlannedRun"]:
        """Each member of an ensemble as a run on the same data, or an empty list for a single model."""
        return [PlannedRun(config, self.data, self.request) for config in self.config.member_configs]

    @cached_property
    def id(self) -> str:
        """The run id."""
        return compute_run_id(self.config, self.components, self.data.fingerprint)

    @property
    def slug(self) -> str:
        """The readable prefix of the directory name."""
        config = self.config
        parts = [
            Path(config.dataset).stem if is_dataset_file(config.dataset) else Path(config.dataset).name,
            config.split != STANDARD_SPLIT and config.split.partition(":")[0],
            config.labels != "full" and config.labels,
            Path(config.model).name,
            config.networks == "per-class" and config.networks,
            config.loss,
            config.smoothing != NO_SMOOTHING and config.smoothing,  # `find_reusable_training` reads it
            f"seed{config.seed}",
            f"fold{fold}" if (fold := get_fold(config.split)) else None,
        ]
        slug = re.sub(r"[^\w.-]", "-", "_".join(part for part in parts if part), flags=re.ASCII)
        return slug.lstrip(".")[:_MAX_SLUG_LENGTH]

    @cached_property
    def directory(self) -> RunDirectory:
        """The directory that holds the run, or that will."""
        return find_run_directory(self.request.output_directory, self.slug, self.id)

    @cached_property
    def initial_weights(self) -> InitialWeights:
        """What `--weights` means for the run's data. This loads the training data, and may download the weights."""
        if self.members:
            warnings = merge_warnings(member.initial_weights.warnings for member in self.members)
            return InitialWeights(None, warnings=warnings)
        return resolve_initial_weights(self.config, self.data, self.request.command.data_dir)

    def copy_with_splits(self, splits: tuple[Split, ...]) -> Self:
        """Return the same run, to be scored on `splits`. It keeps the id, even if a file is edited later."""
        run = replace(self, request=replace(self.request, splits=splits))
        if not self.data.skip_reason:
            vars(run)["id"] = self.id
        return run

    def resolve_config(self) -> RunConfig:
        """Return the configuration with the defaults of all component options. This imports the components."""
        options = dict(self.config.options)
        for component_type, component in self.components.items():
            optional = (option for option in component.options.values() if not option.is_required)
            options[component_type] = {option.name: option.serialized_default for option in optional}
            options[component_type] |= self.config.options.get(component_type, {})
        members = [
            EnsembleMember.from_config(member.weight, run.resolve_config())
            for member, run in zip(self.config.members, self.members, strict=True)
        ]
        return self.config.model_copy(update={"options": options, "members": members})

    def get_components(self, component_type: str) -> list[Component]:
        """Return the components of any type that take part in the run."""
        if component_type in AUXILIARY_TYPES:
            return self.request.get_components(component_type)
        if self.members and component_type != "model":
            return [component for member in self.members for component in member.get_components(component_type)]
        return [self.components[component_type]] if component_type in self.components else []


def count_runs(request: GridRequest) -> int:
    """Return an upper bound on the number of runs in a grid."""
    splits = [fold_split for split in request.axes["split"] for fold_split in expand_folds(split or STANDARD_SPLIT)]
    return math.prod(map(len, (*{**request.axes, "split": splits}.values(), *request.settings.values())))


def validate_run_count(run_count: int) -> None:
    """Raise `UserError` if `run_count` exceeds `MAX_RUNS`."""
    if run_count > MAX_RUNS:
        raise UserError(f"These options expand to {run_count:,} runs; the limit is {MAX_RUNS:,}. Split the grid.")


class Planner:
    """Plans runs. The requests that go through one planner share their decoded data.

    Args:
        on_progress: Receives the progress of loading.
        compared_requests: The requests of a suite's methods, which determine their default model together.
    """

    def __init__(self, on_progress: ProgressCallback, compared_requests: Sequence[GridRequest] = ()) -> None:
        self._views = DataViewCache(on_progress)
        self._compared_requests = compared_requests

    def plan_runs(self, request: GridRequest) -> list[PlannedRun]:
        """Return the distinct runs of `request`. An option that does not apply to a run does not multiply it."""
        validate_run_count(count_runs(request))
        get_registry().add_objects(request.objects)
        runs = [
            run
            for views in self._iter_views(request)
            for preset in request.axes["preset"]
            for weights in group_weights(request.axes["weights"])
            for run in _iter_runs(request, views, PRESETS.get(preset, {}), weights, self._compared_requests)
        ]
        return list({hash_json(run.config.model_dump()): run for run in runs}.values())

    def restore_run(self, config: RunConfig, request: GridRequest) -> PlannedRun:
        """Return the run that another process planned as `config`."""
        get_registry().add_objects(request.objects)
        get_view = partial(self._views.get_view, config.dataset, config.options["dataset"], request.command.data_dir)
        view = get_view(config.labels, config.modalities, config.split, config.holdout, config.seed)
        return PlannedRun(config, view, request)

    def _iter_views(self, request: GridRequest) -> Iterator[dict[int, DataView]]:
        """Yield the views of each combination of data options and of each fold, by seed."""
        axes = request.axes
        datasets, label_modes, seeds = (_get_values(request, name, {}) for name in ("dataset", "labels", "seed"))
        for name in datasets:
            option_grid = [{}] if is_dataset_file(name) else expand_settings(request.settings, "dataset", name)
            for options, split, holdout, labels, modalities in itertools.product(
                option_grid, axes["split"], axes["holdout"], label_modes, axes["modalities"]
            ):
                get_view = partial(self._views.get_view, name, options, request.command.data_dir, labels, modalities)
                for fold_split in self._views.list_splits(name, options, request.command.data_dir, modalities, split):
                    yield {seed: get_view(fold_split, holdout, seed) for seed in seeds}


def _get_values(request: GridRequest, name: str, recommended: Mapping[str, Any]) -> list[Any]:
    """Return the requested values of an option, or else its recommended value, or else its default."""
    default = recommended.get(name, RUN_OPTIONS[name].field.default)
    return [default if value is None else value for value in request.axes[name]]


def _get_recommended_values(
    request: GridRequest, dataset: Dataset, preset: Mapping[str, Any], model: Component
) -> dict[str, Any]:
    recipe_model = dataset.recipe.model or RunConfig().model
    if model.name != preset.get("model") or not set(request.axes["weights"]) <= {None, *NAMED_WEIGHTS}:
        # Another model, or a file of weights, may not fit the preset's encoder.
        preset = {name: value for name, value in preset.items() if name != "encoder"}
    return {
        **asdict(dataset.recipe),
        **({} if model.name == recipe_model else {"smoothing": NO_SMOOTHING}),
        "loss": dataset.recipe.loss or ("ce" if dataset.is_fully_labelled else "infill"),
        **preset,
        **model.recommended_options,
        **({"crop": 1, "augment": "flips", "smoothing": NO_SMOOTHING} if dataset.isolated_pixels else {}),
    }


def _iter_runs(
    request: GridRequest,
    views: Mapping[int, DataView],
    preset: Mapping[str, Any],
    weights: WeightsGroup,
    compared_requests: Sequence[GridRequest],
) -> Iterator[PlannedRun]:
    dataset = next(iter(views.values())).loaded.dataset
    select_model = partial(select_default_model, dataset, request, preset, weights, compared_requests)
    for model in (get_registry().get("model", name or select_model()) for name in request.axes["model"]):
        for methods in _iter_methods(request, dataset, model, preset, weights):
            for (seed, view), values in itertools.product(views.items(), methods):
                config = _create_config(
                    dataset=view.name,
                    labels=view.labels,
                    modalities=view.loaded.modalities,
                    split=view.split,
                    holdout=view.holdout,
                    seed=seed,
                    **values | {"options": values["options"] | {"dataset": view.options}},
                )
                yield PlannedRun(config, view, request)


def _iter_methods(
    request: GridRequest, dataset: Dataset, model: Component, preset: Mapping[str, Any], weights: WeightsGroup
) -> Iterator[list[dict[str, Any]]]:
    """Yield the `RunConfig` fields, apart from the data and the seed, in lists that differ only in `--set` values."""
    recommended = _get_recommended_values(request, dataset, preset, model) | weights.get_implied_values(model, preset)
    if isinstance(model, ModelEnsemble):
        for point in split_request(replace(request, axes={**request.axes, "weights": weights.values})):
            point_weights = replace(weights, values=point.axes["weights"])
            members = [next(_iter_methods(point, dataset, term, preset, point_weights))[0] for term in model.terms]
            [smoothing] = _get_values(point, "smoothing", recommended)  # of the mean, and not of a member
            yield [
                combine_member_values(model, [_create_config(**item) for item in members]) | {"smoothing": smoothing}
            ]
        return
    model_grid = expand_settings(request.settings, "model", model.name, weights.get_model_options(model))
    for values in _iter_training_values(request, model, recommended, weights):
        loss_grid = expand_settings(request.settings, "loss", values["loss"]) if values["loss"] else [{}]
        augment_grid: list[dict[str, Any]] = [{}]
        if values["augment"] is not None:
            values["augment"] = get_registry().get("augment", values["augment"]).name  # a chain's canonical order
            augment_grid = expand_settings(request.settings, "augment", values["augment"])
        option_grid = (
            {"loss": loss_options, "model": model_options, "dataset": {}}
            | ({"augment": augment_options} if augment_options else {})
            for model_options, loss_options, augment_options in itertools.product(model_grid, loss_grid, augment_grid)
        )
        yield [{"model": model.name, "options": options, **values} for options in option_grid]


def _iter_training_values(
    request: GridRequest, model: Component, recommended: Mapping[str, Any], weights: WeightsGroup
) -> Iterator[dict[str, Any]]:
    """Yield each combination of the encoder options, training options and loss, with None where one does not apply."""
    request = replace(request, axes={**request.axes, "weights": weights.values})
    axes = {
        name: _get_values(request, name, recommended)
        if (model.accepts_argument(name) if name in ENCODER_OPTIONS else model.is_network)
        else [None]
        for name in (*ENCODER_OPTIONS, *TRAINING_OPTIONS, "loss")
    }
    axes["smoothing"] = _get_values(request, "smoothing", recommended)
    if weights.source and model.is_network:  # an earlier run also initializes a network that has no encoder
        axes["weights"] = weights.values
    for combination in itertools.product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        yield _normalize_freezing(apply_implied_defaults(values, request.explicit_options, recommended))


def _normalize_freezing(values: dict[str, Any]) -> dict[str, Any]:
    """Give equivalent values of `freeze` and `encoder_lr` one spelling, so that they have one run id."""
    if values["freeze"] == "encoder" or values["encoder_lr"] == 0:
        return values | {"freeze": "encoder", "encoder_lr": "same"}
    if values["lr"] is not None and values["encoder_lr"] == values["lr"]:
        return values | {"encoder_lr": "same"}
    return values


def _create_config(**values: Any) -> RunConfig:
    try:
        config = RunConfig(**values)
    except ValidationError as error:  # the user's values have been validated, and a plugin's have not
        details = error.errors()[0]
        raise UserError(
            f"The dataset's recipe or the model's budget has an invalid {details['loc'][0]}, "
            f"{details['input']!r}: {details['msg']}."
        ) from error
    if not config.members and config.batch_size * config.crop**2 > MAX_BATCH_PIXELS:
        raise UserError(
            f"--batch-size {config.batch_size} with --crop {config.crop} is more than "
            f"{MAX_BATCH_PIXELS:,} pixels a batch. Lower one of them."
        )
    return config


def validate_settings_are_used(settings: Iterable[tuple[str, str]], runs: Sequence[PlannedRun]) -> None:
    """Raise `UserError` for a (component type, option name) that no component of `runs` accepts."""
    for component_type, name in settings:
        components = {component.name: component for run in runs for component in run.get_components(component_type)}
        if not any(component.resolve_option_names(name) for component in components.values()):
            valid_names = {option for component in components.values() for option in component.options}
            context = f"option of the {component_type} ({', '.join(sorted(components)) or 'none is used'})"
            raise make_unknown_name_error(context, name, valid_names)
