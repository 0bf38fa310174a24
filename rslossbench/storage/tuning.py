"""The stored records of a hyperparameter search. Field names are JSON keys, and must not change."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel

from rslossbench.metrics import MetricName

TRIALS_DIRECTORY = "tuning-trials"
"""Beside the run directories. It holds the runs of trials, which a report of its parent omits."""

type Edge = Literal["lower", "upper"]


@dataclass(frozen=True)
class SearchRange:
    """The values of one option: `choices`, or else the interval from `low` to `high`, of integers if both are."""

    low: int | float = 0
    high: int | float = 0
    log: bool = False
    choices: list[Any] = field(default_factory=list)

    @property
    def is_integer(self) -> bool:
        """Whether this is an interval of integers."""
        return not self.choices and isinstance(self.low, int) and isinstance(self.high, int)

    @property
    def extremes(self) -> list[Any]:
        """All choices, or the two bounds."""
        return self.choices or [self.low, self.high]

    @property
    def middle(self) -> Any:
        """The middle choice, or the value in the middle of the interval's scale."""
        if self.choices:
            return self.choices[len(self.choices) // 2]
        value = math.sqrt(self.low * self.high) if self.log else (self.low + self.high) / 2
        return round(value) if self.is_integer else value

    def get_position(self, value: float) -> float:
        """Return the position of `value` on the interval's scale, from 0 at `low` to 1 at `high`."""
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def __str__(self) -> str:
        if self.choices:
            return ", ".join(map(str, self.choices))
        return f"{self.low:.12g} to {self.high:.12g}{' (log)' if self.log else ''}"


@dataclass(frozen=True)
class Trial:
    """One evaluation of a method on validation data.

    Attributes:
        settings: The values of the tuned options.
        status: "completed", "pruned", "diverged", "skipped" (the values do not suit the model) or "failed".
        score: The validation score of a completed trial.
        collapsed: Whether its map has collapsed on training or validation data.
        reason: Why it did not complete.
        curve: The best mIoU on the validation crops up to each step, if it can be used for pruning.
    """

    settings: dict[str, Any]
    status: Literal["completed", "pruned", "diverged", "skipped", "failed"]
    score: float | None = None
    collapsed: bool = False
    reason: str | None = None
    curve: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Tuning:
    """How the hyperparameters of one method were selected, by Optuna or in the sweep of a grid.

    Attributes:
        budget: The trials that the method was allowed, or the candidates of the sweep.
        completed: The trials or candidates that have a validation score.
        pruned: The trials that were stopped early.
        failed: The trials or candidates that diverged, were skipped or failed.
        ranges: The searched values of each option.
        chosen: The winner's values. It is empty if no trial completed without collapsing.
        edges: The options whose chosen value is at an edge of a range that can be widened.
        trials: Optuna's trials, in order. A sweep has none.
        metric: The validation metric that was maximized. A later report may rank by another.
        partitions: The search of each fold, or of each seed of a random split, if there are several. `budget` is then
            that of one, the other counts are sums, `chosen` has only the values that all share, and `edges` and
            `trials` are empty.
    """

    budget: int
    completed: int
    pruned: int
    failed: int
    ranges: dict[str, SearchRange]
    chosen: dict[str, Any]
    edges: dict[str, Edge]
    trials: list[Trial] = field(default_factory=list)
    metric: MetricName = "miou"
    partitions: "dict[str, Tuning]" = field(default_factory=dict)

    @property
    def searches(self) -> "dict[str, Tuning]":
        """`partitions`, or else this search alone under an empty name."""
        return self.partitions or {"": self}

    @property
    def all_trials(self) -> list[Trial]:
        """The trials of all partitions."""
        return [trial for search in self.searches.values() for trial in search.trials]


class StudyRecord(BaseModel):
    """The file in tuning-trials/studies/ from which the search of one method resumes."""

    trials: list[Trial]


class SelectionRecord(BaseModel):
    """An entry of suite.json for a row that is tuned, or that is a sweep over several partitions.

    Such a row can share some of its runs with another, which the one name of each run cannot express.
    """

    method: str
    run_ids: list[str]
    """The runs of the winners of `tuning`, or else of all candidates of the sweep."""
    tuning: Tuning | None
