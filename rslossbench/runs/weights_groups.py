"""The defaults of other options that a value of `--weights` implies."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from rslossbench.config import is_torchgeo_name
from rslossbench.models.segmentation.torchgeo_weights import find_torchgeo_weights
from rslossbench.registry.component import Component
from rslossbench.runs.source_run import SourceRun


@dataclass(frozen=True)
class WeightsGroup:
    """Values of `--weights` that imply the same defaults.

    Attributes:
        values: The values, with None for an omitted option.
        encoder: The encoder that they imply, if any.
        source: The earlier run that they name, if any.
    """

    values: list[Any]
    encoder: str | None = None
    source: SourceRun | None = None

    @property
    def model(self) -> str | None:
        """The model of the earlier run, if there is one."""
        return self.source.find_model() if self.source else None

    def get_implied_values(self, model: Component, preset: Mapping[str, Any]) -> dict[str, Any]:
        """Return the run options that override those recommended for `model`."""
        values: dict[str, Any] = {"encoder": self.encoder} if self.encoder else {}
        if self.source and self.source.has_model(model) and "crop" not in preset:
            values["crop"] = self.source.metadata.config.crop  # the layers of some models depend on it
        return values

    def get_model_options(self, model: Component) -> Mapping[str, Any]:
        """Return the earlier run's model options if it has the model `model`."""
        if self.source is None or not self.source.has_model(model):
            return {}
        options = (self.source.metadata.given_options or self.source.metadata.config.options)["model"]
        return {name: value for name, value in options.items() if name in model.option_names}  # own code may be edited


def group_weights(values: Sequence[str | None]) -> Iterator[WeightsGroup]:
    """Group consecutive values of `--weights` that imply the same defaults.

    Raises:
        UserError: If a directory is not a run that has one network.
    """
    for (encoder, source), group in groupby(values, _find_encoder_and_source):
        yield WeightsGroup(list(group), encoder, source)


def _find_encoder_and_source(weights: str | None) -> tuple[str | None, SourceRun | None]:
    if source := SourceRun.find(weights):
        return source.metadata.config.encoder, source
    return find_torchgeo_weights(weights).encoder if weights and is_torchgeo_name(weights) else None, None
