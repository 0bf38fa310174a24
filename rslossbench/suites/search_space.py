"""The options that are tuned for one row of a suite, and the runs that their values give."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic_core import to_jsonable_python

from rslossbench.analysis.config_diff import is_component_option
from rslossbench.analysis.partitions import get_partition
from rslossbench.config import DATA_OPTIONS
from rslossbench.runs.planner import PlannedRun, Planner
from rslossbench.runs.request import GridRequest
from rslossbench.storage.tuning import SearchRange
from rslossbench.suites.ranges import Ranges, get_setting_key


@dataclass(frozen=True, eq=False)
class SearchSpace:
    """The ranges of one method on one view of the data.

    Attributes:
        ranges: The options that affect the method's runs. Run options come first, in the same order for all methods,
            so that methods with the same ranges start with the same trials.
        request: The method's grid.
        block_key: Selects the row's runs from that grid.
        planner: The suite's planner.
        partition: Selects the runs of one partition, or None for those of all.
    """

    ranges: Ranges
    request: GridRequest
    block_key: str
    planner: Planner
    partition: str | None = None

    @classmethod
    def create(cls, ranges: Ranges, request: GridRequest, block_key: str, planner: Planner) -> Self:
        """Add the lists of a sweep to `ranges` as choices, and omit the ranges that have no effect on the method.

        Raises:
            UserError: If a component rejects a bound or a choice.
        """
        lists = {name: values for name, values in request.axes.items() if name not in (*DATA_OPTIONS, "seed")}
        lists |= {".".join(key): values for key, values in request.settings.items() if key[0] != "dataset"}
        choices = {key: SearchRange(choices=values) for key, values in lists.items() if len(values) > 1}
        # As they are read back from the stored trials: a tuple becomes a list.
        all_ranges = {
            key: replace(values, choices=to_jsonable_python(values.choices))
            for key, values in (choices | ranges).items()
        }
        space = cls(all_ranges, request, block_key, planner)
        keys = sorted(
            filter(space._has_effect, all_ranges), key=lambda key: (is_component_option(key), key != "lr", key)
        )
        # A list without an effect keeps one value, so that a trial is one configuration.
        fixed_request = space._make_request({key: choices[key].choices[0] for key in choices.keys() - keys})
        return cls({key: space._convert_bounds(key) for key in keys}, fixed_request, block_key, planner)

    def plan_runs(self, settings: Mapping[str, Any]) -> list[PlannedRun]:
        """Return the runs of all seeds with these values of the tuned options."""
        runs = self.planner.plan_runs(self._make_request(settings))
        runs = [run for run in runs if self.partition in (None, get_partition(run.config))]
        return [run for run in runs if run.data.block_key == self.block_key]

    def plan_extreme_runs(self) -> list[PlannedRun]:
        """Return a run for each bound and each choice. Their ids identify the code and data of all trials."""
        return [self._plan_run({key: value}) for key in self.ranges for value in self.ranges[key].extremes]

    @property
    def middle(self) -> dict[str, Any]:
        """The value in the middle of each range."""
        return {key: search_range.middle for key, search_range in self.ranges.items()}

    def _make_request(self, settings: Mapping[str, Any]) -> GridRequest:
        axes = {key: [value] for key, value in settings.items() if not is_component_option(key)}
        options = {get_setting_key(key): [value] for key, value in settings.items() if is_component_option(key)}
        return replace(self.request, axes={**self.request.axes, **axes}, settings=self.request.settings | options)

    def _plan_run(self, settings: Mapping[str, Any]) -> PlannedRun:
        """Return the first run with `settings`, and with the last value of every other range."""
        return self.plan_runs({key: values.extremes[-1] for key, values in self.ranges.items()} | dict(settings))[0]

    def _iter_extreme_runs(self, key: str) -> Iterator[list[PlannedRun]]:
        """Yield the runs at the extremes of `key`, for each choice of the other options, on which it may depend."""
        contexts = [{name: choice} for name, values in self.ranges.items() if name != key for choice in values.choices]
        for context in [{}, *contexts]:
            yield [self._plan_run(context | {key: value}) for value in self.ranges[key].extremes]

    def _has_effect(self, key: str) -> bool:
        return any(run.config != runs[0].config for runs in self._iter_extreme_runs(key) for run in runs)

    def _convert_bounds(self, key: str) -> SearchRange:
        """Make an interval such as `loss.weight=0:3` real-valued, if the component converts its bounds to floats."""
        search_range = self.ranges[key]
        if search_range.choices or not is_component_option(key):
            return search_range
        component_type, name = get_setting_key(key)
        is_real = not search_range.is_integer or any(
            isinstance(run.config.options.get(component_type, {}).get(option_name), float)
            for runs in self._iter_extreme_runs(key)
            for run in runs
            for component in run.get_components(component_type)
            for option_name in component.resolve_option_names(name)
        )
        if is_real:
            return replace(search_range, low=float(search_range.low), high=float(search_range.high))
        return search_range
