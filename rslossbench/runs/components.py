"""Resolves the component names of a run's configuration."""

from rslossbench.config import RunConfig
from rslossbench.data.resolve import is_dataset_file
from rslossbench.registry.augmentation_chain import SAMPLER_AUGMENTATIONS
from rslossbench.registry.component import Component
from rslossbench.registry.registry import get_registry


def resolve_components(config: RunConfig) -> dict[str, Component]:
    """Return the components that `config` names, by type. A dataset file and `SAMPLER_AUGMENTATIONS` are omitted."""
    dataset = None if is_dataset_file(config.dataset) else config.dataset
    augment = None if config.augment in SAMPLER_AUGMENTATIONS else config.augment
    names = {"loss": config.loss, "model": config.model, "dataset": dataset, "augment": augment}
    return {key: get_registry().get(key, name) for key, name in names.items() if name}
