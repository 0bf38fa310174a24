"""Formats the command that reproduces a row's runs."""

import json
import shlex
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from rslossbench.config import DATA_OPTIONS, ENCODER_OPTIONS, OPTIONS, TRAINING_OPTIONS, OptionsByType, RunConfig
from rslossbench.registry.objects import OBJECT_PACKAGE

if TYPE_CHECKING:
    from rslossbench.analysis.leaderboard import LeaderboardRow

_OPTION_ORDER = (*DATA_OPTIONS, "model", *ENCODER_OPTIONS, *TRAINING_OPTIONS, "loss", "smoothing", "seed")


def format_run_command(
    config: RunConfig,
    options: OptionsByType | None,
    seeds: Iterable[int],
    split: str = "test",
    metrics: Mapping[str, Mapping[str, Any]] | None = None,
) -> str:
    """Format a `run` command for a POSIX shell. It gives every hyperparameter, so new defaults do not affect it.

    Args:
        config: The configuration of one of the runs.
        options: The component options to set. If None, those of `config`.
        seeds: The seeds to run.
        split: The split to score.
        metrics: The options of each metric plugin to compute, by name.

    Returns:
        The command.
    """
    values = config.model_dump() | {"modalities": "+".join(config.modalities), "seed": ",".join(map(str, seeds))}
    arguments = [(OPTIONS[name].flag, values[name]) for name in _OPTION_ORDER if values.get(name) is not None]
    metric_options: dict[str, Any] = {}
    for metric, plugin_options in (metrics or {}).items():
        arguments.append(("--metric", metric))
        metric_options |= {f"{metric}.{name}": value for name, value in plugin_options.items()}
    options_by_type = (config.options if options is None else options) | {"metric": metric_options}
    for component_type, component_options in options_by_type.items():
        for name, value in component_options.items():
            arguments.append(("--set", f"{component_type}.{name}={json.dumps(value, separators=(',', ':'))}"))
    if split != "test":
        arguments.append(("--score", split))
    return " ".join(["rslossbench run", *(f"{flag} {shlex.quote(str(value))}" for flag, value in arguments)])


def format_row_command(row: "LeaderboardRow") -> str:
    """Return the command that repeats the runs of `row`. It has one `run` for each winner of a fold or seed."""
    from rslossbench.analysis.aggregation import AggregatedRow, group_by_seed  # `run` does not need its scipy

    metrics = {name: basis.get("options", {}) for name, basis in row.plugin_metrics.items()}
    commands = []
    object_types: dict[str, None] = {}
    for group in group_by_seed(row.runs, {}):
        part, metadata = AggregatedRow(group, row.split, row.metric), group.runs[0].metadata
        config = metadata.config.model_copy(update={"split": part.split_option})
        commands.append(format_run_command(config, metadata.given_options, part.seeds, row.split, metrics))
        object_types |= {
            component_type: None
            for component_type, identity in metadata.provenance.items()
            if isinstance(identity, dict) and identity.get("package") == OBJECT_PACKAGE
        }
    comment = f"  # {', '.join(object_types)}: Python objects, to pass to rslossbench.run" if object_types else ""
    return " && ".join(commands) + comment
