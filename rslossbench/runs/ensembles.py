"""Derives the configuration of an ensemble from those of its members, which are planned as single models."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rslossbench.config import DATA_OPTIONS, RUN_OPTIONS, EnsembleMember, RunConfig, get_shared_value
from rslossbench.registry.model_ensemble import ModelEnsemble
from rslossbench.runs.request import GridRequest

_METHOD_OPTIONS = tuple(name for name in RUN_OPTIONS if name not in (*DATA_OPTIONS, "model", "seed"))


def split_request(request: GridRequest) -> Iterator[GridRequest]:
    """Yield a request for each combination of the method's options, since all members get the same combination."""
    keys = [key for key in request.settings if key[0] != "dataset"]
    for values in itertools.product(*(request.axes[name] for name in _METHOD_OPTIONS)):
        axes = {**request.axes, **{name: [value] for name, value in zip(_METHOD_OPTIONS, values, strict=True)}}
        for settings in itertools.product(*(request.settings[key] for key in keys)):
            yield replace(
                request, axes=axes, settings={key: [value] for key, value in zip(keys, settings, strict=True)}
            )


def combine_member_values(ensemble: ModelEnsemble, configs: Sequence[RunConfig]) -> dict[str, Any]:
    """Return the `RunConfig` fields of `ensemble`, apart from the data and the seed.

    Outside `members`, an option has a value only if the members to which it applies agree on it.
    """
    member_values = [config.model_dump() for config in configs]
    options: dict[str, dict[str, Any]] = {}
    for config in configs:
        for component_type, values in config.options.items():
            prefix = f"{config.model}." if component_type == "model" else ""
            options.setdefault(component_type, {}).update({prefix + name: value for name, value in values.items()})
    return {
        **{name: get_shared_value(member_values, name) for name in _METHOD_OPTIONS},
        "model": ensemble.name,
        "options": options,
        "members": list(map(EnsembleMember.from_config, ensemble.weights, configs)),
    }
