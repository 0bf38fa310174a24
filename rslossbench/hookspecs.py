"""The hooks that a plugin may implement. docs/guide/plugins.md gives each component's contract."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import pluggy

hookspec = pluggy.HookspecMarker("rslossbench")
hookimpl = pluggy.HookimplMarker("rslossbench")
"""Marks a plugin's function or method as the implementation of the hook of the same name."""

EVENTS = ("run_started", "step_finished", "validated", "run_ended")


class Register(Protocol):
    """The callback that each `register_*` hook receives."""

    def __call__(
        self, name: str, target: Callable[..., Any] | str, *, summary: str = "", libraries: Sequence[str] = ()
    ) -> None:
        """Register a component.

        Args:
            name: The name by which users select it, of letters, digits, "-", "_" and ".".
            target: Its factory, or "package.module:attribute", which is imported on first use.
            summary: One line with which `rslossbench list` describes it without importing it.
            libraries: Distributions whose versions become part of the run id, for a wrapper around their code.
        """


@dataclass(frozen=True, eq=False)
class Run:
    """The run that an event belongs to.

    Attributes:
        id: The run id.
        path: The run directory. It does not exist until the run has been scored, so write beside it.
        config: The resolved configuration, as in config.json.
        classes: The class names, in index order.
        name: The settings that differ from other runs, as in "ce lr=0.01", or else the dataset, model and loss.
        settings: `config` as one flat mapping, with each component option as TYPE.OPTION.
    """

    id: str
    path: Path
    config: Mapping[str, Any]
    classes: list[str]
    name: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)


@hookspec
def register_losses(register: Register) -> None:
    """Register callables that take options and return a module that is called as `loss(logits, label_sets)`."""


@hookspec
def register_models(register: Register) -> None:
    """Register network factories that take the band and class counts, or classes that fit and predict."""


@hookspec
def register_augmentations(register: Register) -> None:
    """Register functions of `(images, target)` that return both, or classes that take options and are called so."""


@hookspec
def register_datasets(register: Register) -> None:
    """Register callables that take options and return a `Dataset`."""


@hookspec
def register_metrics(register: Register) -> None:
    """Register classes with `add(prediction, truth)` and `value()`, for `--metric`."""


@hookspec
def register_executors(register: Register) -> None:
    """Register factories of a context manager that has `map(function, cells)`, as in `concurrent.futures`."""


@hookspec
def register_listeners(register: Register) -> None:
    """Register classes whose methods implement the event hooks, for the runs that have `--listener`."""


@hookspec
def run_started(run: Run) -> None:
    """Receive the start of a run. A cached or skipped run has no events."""


@hookspec
def step_finished(run: Run, step: int, loss: float, lr: float) -> None:
    """Receive the mean loss since the last call, every ten steps or more. `step` continues over stages and networks."""


@hookspec
def validated(run: Run, step: int, miou: float, iou: dict[str, float | None]) -> None:
    """Receive the mean IoU and each class's IoU on fixed validation crops, at each validation during training."""


@hookspec
def run_ended(run: Run, result: dict[str, Any]) -> None:
    """Receive the end of a run that finished or failed. `result` is its entry in `run --json`."""
