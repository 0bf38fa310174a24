"""What a run starts from, once `--weights` has been matched to its data. This needs no torch."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

type BandIndices = Sequence[int | None]
"""For each band of the data, the index of the weights' band that it corresponds to, or None if there is none."""
type BandStatistics = Sequence[tuple[float, float] | None]
"""For each band of the data, the mean and standard deviation that the weights expect, or None for the data's own."""


class WeightsFile(str):
    """The path of a checkpoint, with how to load it. It is a `str`, which is what a model's factory expects.

    Attributes:
        band_indices: The correspondence of bands, by the number of bands that the checkpoint may have.
        allows_missing_stages: Whether the checkpoint may lack the encoder's last stages.
    """

    band_indices: Mapping[int, BandIndices] = {}
    allows_missing_stages = False

    @classmethod
    def create(cls, path: Path, band_indices: Mapping[int, BandIndices], allows_missing_stages: bool = False) -> Self:
        """Return `path` with these attributes."""
        file = cls(path)
        file.band_indices, file.allows_missing_stages = band_indices, allows_missing_stages
        return file


@dataclass(frozen=True)
class SourceNetwork:
    """The network of an earlier run that has the same model.

    Attributes:
        path: The run's weights file.
        band_count: Its number of input bands.
        band_indices: The correspondence of bands, or None if it is unknown.
        class_count: Its number of classes.
        class_indices: For each class of the new network, its index in this one, or None if this one lacks it.
    """

    path: Path
    band_count: int
    band_indices: BandIndices | None
    class_count: int
    class_indices: Sequence[int | None]


@dataclass(frozen=True)
class PretrainedInputs:
    """The `pretrained_inputs` attribute of an initialized network, which `NormalizedNetwork.fit_statistics` reads.

    Attributes:
        statistics: The input statistics that its weights expect.
        is_calibrated: Whether its fixed transforms were copied from an earlier run, and must not be fitted again.
    """

    statistics: BandStatistics = ()
    is_calibrated: bool = False


@dataclass(frozen=True)
class InitialWeights:
    """The initial state of a run's network.

    Attributes:
        weights: The `weights` argument of the model's factory.
        statistics: The input statistics, or an empty sequence for those of the training data.
        source_network: The network from which the layers outside the encoder are copied, if any.
        warnings: How the weights differ from what the data needs.
    """

    weights: str | None
    statistics: BandStatistics = ()
    source_network: SourceNetwork | None = None
    warnings: Sequence[str] = ()


@cache
def warn_once(message: str) -> None:
    """Log a warning about weights, which a command loads for its checks and again for each run."""
    logging.getLogger("rslossbench").warning(message)
