"""Computes the run id, which changes if and only if the result can change."""

from collections.abc import Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Any

from rslossbench._utils.hashing import hash_file, hash_json
from rslossbench.config import DATA_OPTIONS, NAMED_WEIGHTS, RunConfig, is_torchgeo_name
from rslossbench.models.segmentation.torchgeo_weights import find_torchgeo_weights
from rslossbench.registry.component import Component
from rslossbench.registry.result_versions import RUNNER_VERSION, get_raised_versions
from rslossbench.runs.components import resolve_components
from rslossbench.runs.source_run import SourceRun

_ID_LENGTH = 16


def get_provenance(config: RunConfig, components: Mapping[str, Component], data_fingerprint: str) -> dict[str, Any]:
    """Return the identities of the data, initial weights and code that the names in `config` refer to."""
    identities = {component_type: component.identity for component_type, component in components.items()}
    return {"data": data_fingerprint, "weights": _identify_weights(config), "runner": RUNNER_VERSION, **identities}


def compute_method_id(config: RunConfig, components: Mapping[str, Component]) -> str:
    """Hash everything that determines the result, apart from the seed and the data.

    Runs on the same data that share this hash are seeds of one leaderboard row.
    """
    excluded = {*DATA_OPTIONS, "seed", "weights", *components} - {"holdout"}
    values = {name: value for name, value in config.get_non_default_values().items() if name not in excluded}
    component_types = ("model", "loss", "augment") if "augment" in components else ("model", "loss")
    code = [_get_result_key(config, components, component_type) for component_type in component_types]
    code += [compute_method_id(member, resolve_components(member)) for member in config.member_configs]
    return hash_json([values, _identify_weights(config), RUNNER_VERSION, code])[:_ID_LENGTH]


def compute_run_id(config: RunConfig, components: Mapping[str, Component], data_fingerprint: str) -> str:
    """Hash everything that determines the result. A file counts by its content, and never by its path."""
    dataset = _get_result_key(config, components, "dataset") or get_raised_versions("dataset")
    data = [data_fingerprint, config.labels, config.split, dataset]
    return hash_json([compute_method_id(config, components), data, config.seed])[:_ID_LENGTH]


def _get_result_key(config: RunConfig, components: Mapping[str, Component], component_type: str) -> Any:
    component = components.get(component_type)
    return component and component.get_result_key(config.options.get(component_type, {}))


def _identify_weights(config: RunConfig) -> str | None:
    if config.weights is None or config.weights in NAMED_WEIGHTS:
        return config.weights
    if is_torchgeo_name(config.weights):
        return hash_json(astuple(find_torchgeo_weights(config.weights)))  # the URL pins a revision
    if source := SourceRun.find(config.weights):
        return source.identity
    return hash_file(Path(config.weights))
