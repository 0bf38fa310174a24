"""Keeps the weights with the best validation score, and decides when training stops early."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from rslossbench.config import RunConfig


@dataclass
class _SelectionState:
    last_step: int = 0
    best_step: int = 0
    best_score: float = -math.inf
    best_weights: dict[str, Tensor] | None = None
    validations_since_best: int = 0


class CheckpointSelector:
    """Implements `--keep-checkpoint` and `--early-stopping` for one training. Of equal scores, the first is the best.

    Args:
        network: The module that is optimized.
        config: The options of the run.
    """

    def __init__(self, network: nn.Module, config: RunConfig) -> None:
        self._network = network
        self._config = config
        self._state = _SelectionState()

    @property
    def should_stop(self) -> bool:
        """Whether `config.early_stopping` consecutive validations have not exceeded the best score."""
        return 0 < self._config.early_stopping <= self._state.validations_since_best

    def add_score(self, step: int, score: float) -> None:
        """Record the validation score of the network's current weights, which are those after `step`."""
        if score <= self._state.best_score:
            self._state.last_step = step
            self._state.validations_since_best += 1
            return
        weights = None
        if self._config.keep_checkpoint == "best":  # on the host, since other runs may need the device's memory
            weights = {name: tensor.to("cpu", copy=True) for name, tensor in self._network.state_dict().items()}
        self._state = _SelectionState(step, step, score, weights)

    def restore_kept_weights(self) -> int:
        """Load the best weights if `config.keep_checkpoint` is "best", and return the step of the network's weights."""
        if self._state.best_weights is None:
            return self._state.last_step
        self._network.load_state_dict(self._state.best_weights)
        return self._state.best_step

    def state_dict(self) -> dict[str, Any]:
        """Return the state for a checkpoint."""
        return vars(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a result of `state_dict`."""
        self._state = _SelectionState(**state)
