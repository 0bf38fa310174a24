"""Flattens and formats run configurations, and finds the settings in which they differ."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rslossbench.config import TRAINING_OPTIONS

_MODEL_DEPENDENT_KEYS = {*TRAINING_OPTIONS} - {"batches", "networks"}
"""The training hyperparameters whose default may depend on the model."""


def flatten_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a serialized `RunConfig`, with each component option as TYPE.OPTION."""
    settings = {**config, "modalities": "+".join(config["modalities"])}
    for member in settings.pop("members", ()):  # None would mean that the option does not apply to the ensemble
        unshared_names = [name for name in TRAINING_OPTIONS if settings.get(name) != member["config"].get(name)]
        settings |= {name: "per member" for name in unshared_names if member["config"].get(name) is not None}
    for component_type, options in settings.pop("options").items():
        settings |= {f"{component_type}.{name}": value for name, value in options.items()}
    return settings


def is_component_option(key: str) -> bool:
    """Return whether a key of `flatten_config` is one that `--set` takes."""
    return "." in key


def format_settings(settings: Mapping[str, Any]) -> str:
    """Return text such as "batch size 4, loss.class_weights [1, 2]"."""
    return ", ".join(
        f"{key if is_component_option(key) else key.replace('_', ' ')} {value}" for key, value in settings.items()
    )


def format_seeds(seeds: Sequence[int]) -> str:
    """Return "seed 0" or "seeds 0, 1"."""
    return f"{'seed' if len(seeds) == 1 else 'seeds'} {', '.join(map(str, seeds))}"


def format_dataset_name(name: str, is_synthetic: bool) -> str:
    """Return `name`, with a warning if the dataset is synthetic."""
    return f"{name} (synthetic data)" if is_synthetic else name


def get_varying_keys(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys that have several values. None counts as a value only for a component option."""
    varying_keys = []
    for key in dict.fromkeys(key for run_settings in settings for key in run_settings):
        values = [run_settings.get(key) for run_settings in settings]
        if len({repr(value) for value in values if value is not None or is_component_option(key)}) > 1:
            varying_keys.append(key)
    return varying_keys


def get_varying_keys_by_group(
    settings: Sequence[Mapping[str, Any]], group_names: Iterable[str | None]
) -> dict[str | None, set[str]]:
    """Return the keys that vary within each group. `group_names` has one name for each item of `settings`."""
    groups = defaultdict(list)
    for name, run_settings in zip(group_names, settings, strict=True):
        groups[name].append(run_settings)
    return {name: set(get_varying_keys(group)) for name, group in groups.items()}


def get_distinguishing_keys(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the varying keys, without the training hyperparameters that vary only between models."""
    keys_by_model = get_varying_keys_by_group(settings, (run_settings["model"] for run_settings in settings))
    implied_keys = set(_MODEL_DEPENDENT_KEYS).difference(*keys_by_model.values())
    return [key for key in get_varying_keys(settings) if key not in implied_keys]
