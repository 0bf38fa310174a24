"""A partition is a set of runs with the same test pixels: a fold, a seed of a random split, or a whole fixed split.

The validation pixels of one partition can be test pixels of another, so each selects its own hyperparameters.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rslossbench.config import RunConfig
from rslossbench.split_spec import NO_HOLDOUT, get_fold, is_random_split


def get_partition(config: RunConfig) -> str:
    """Return a name such as "fold 2" or "seed 0", or an empty string if the split has fixed test pixels."""
    if fold := get_fold(config.split):
        return f"fold {fold}"
    return f"seed {config.seed}" if is_random_split(config.split, NO_HOLDOUT) else ""


def get_partition_unit(partitions: Iterable[str]) -> str:
    """Return "fold" or "seed"."""
    return next(iter(partitions)).partition(" ")[0]


def format_partitions(partitions: Sequence[str]) -> str:
    """Return "fold 1" or "folds 1, 3"."""
    numbers = ", ".join(partition.partition(" ")[2] for partition in partitions)
    return f"{get_partition_unit(partitions)}{'s' * (len(partitions) > 1)} {numbers}"


def group_partitions(texts: Mapping[str, str]) -> dict[str, str]:
    """Invert `texts`, which has a text for each partition, to a mapping such as {"0.1": "folds 1, 3"}."""
    partitions_by_text = defaultdict(list)
    for partition, text in texts.items():
        partitions_by_text[text].append(partition)
    return {text: format_partitions(partitions) for text, partitions in partitions_by_text.items()}


def format_by_partition(texts: Mapping[str, str]) -> str:
    """Return text such as "0.1 (folds 1, 3); 0.3 (fold 2)"."""
    return "; ".join(f"{text} ({partitions})" for text, partitions in group_partitions(texts).items())


def merge_settings(settings: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Merge the settings of each partition. One whose value differs between them becomes "per fold" or "per seed"."""
    merged = {key: value for values in settings.values() for key, value in values.items()}
    varying_keys = [key for key in merged if any(values.get(key) != merged[key] for values in settings.values())]
    return merged | dict.fromkeys(varying_keys, f"per {get_partition_unit(settings)}")
