"""Names the runs of a grid by the settings in which they differ, for progress lines and for listeners."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rslossbench.analysis.config_diff import flatten_config, get_distinguishing_keys, get_varying_keys
from rslossbench.config import RunConfig
from rslossbench.data.resolve import is_dataset_file
from rslossbench.registry.registry import get_registry
from rslossbench.runs.planner import PlannedRun
from rslossbench.storage.layout import CONFIG_FILE
from rslossbench.storage.reader import RunDirectoryError
from rslossbench.storage.record import RunRecord

_COMPONENT_KEYS = ("dataset", "model", "loss")
_FILE_DIRECTORY = re.compile(r"[^+*]*[/\\](?=[^/\\]*\.py:)")


def get_progress_names(runs: Sequence[PlannedRun]) -> list[str]:
    """Return names such as "dubai unet ce seed=1": the components, and the settings that differ in the grid."""
    all_settings = [_get_settings(run.config) for run in runs]
    keys = {*_COMPONENT_KEYS, *get_distinguishing_keys(all_settings)}
    return [_format_name(settings, keys) for settings in all_settings]


def get_listener_names(runs: Sequence[PlannedRun]) -> list[str]:
    """Return names such as "ce lr=0.01", with only what differs, since dashboards truncate a name's end.

    A dashboard also shows the runs of earlier commands, so the stored runs are compared too.
    """
    request = runs[0].request
    if not (request.get_components("listener") or any(plugin.events for plugin in get_registry().plugins)):
        return [""] * len(runs)
    grid_settings = [_get_settings(run.config) for run in runs]
    all_settings = [*grid_settings, *_iter_stored_settings(request.output_directory)]
    keys = {*get_distinguishing_keys(grid_settings)}
    keys |= {key for key in _COMPONENT_KEYS if len({settings[key] for settings in all_settings}) > 1}
    groups = defaultdict(list)
    for settings in all_settings:
        groups[_format_name(settings, _COMPONENT_KEYS)].append(settings)
    keys_by_components = {components: keys.union(get_varying_keys(group)) for components, group in groups.items()}
    names = []
    for settings in grid_settings:
        components = _format_name(settings, _COMPONENT_KEYS)
        names.append(_format_name(settings, keys_by_components[components]) or components)
    return names


def _get_settings(config: RunConfig) -> dict[str, Any]:
    """Return the flat settings, without the directories of the components' files."""
    settings = flatten_config(config.model_dump())
    if is_dataset_file(config.dataset):
        settings["dataset"] = Path(config.dataset).stem
    return settings | {key: _FILE_DIRECTORY.sub("", settings[key]) for key in _COMPONENT_KEYS if settings[key]}


def _format_name(settings: Mapping[str, Any], keys: Collection[str]) -> str:
    values = {key: value for key, value in settings.items() if key in keys and value is not None}
    component_names = [values.pop(key) for key in _COMPONENT_KEYS if key in values]
    return " ".join([*component_names, *(f"{key}={value}" for key, value in values.items())])


def _iter_stored_settings(output_directory: Path) -> Iterator[dict[str, Any]]:
    for path in output_directory.glob(f"*/{CONFIG_FILE}"):
        with suppress(RunDirectoryError):
            metadata = RunRecord(path.parent).metadata
            yield _get_settings(metadata.config.model_copy(update={"options": metadata.given_options}))
