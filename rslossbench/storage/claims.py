"""Hypothesized orderings of methods, as a suite file gives them and suite.json stores them."""

from typing import Annotated

from pydantic import Field

from rslossbench._utils.toml import NonEmptyString, TomlModel
from rslossbench.storage.published import RowReference


class ClaimRow(RowReference):
    """An entry of a claim's order. If it omits `labels` or `modalities`, the claim is evaluated for each value."""

    modalities: NonEmptyString | None = None


class ClaimConfig(TomlModel):
    """A `[[claim]]` of a suite file. `order` runs from the lowest score to the highest."""

    name: NonEmptyString = "The ordering"
    order: Annotated[list[ClaimRow], Field(min_length=2)]
