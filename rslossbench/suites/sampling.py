"""Proposes the values of trials with Optuna, as a function of the earlier trials alone."""

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rslossbench.storage.tuning import SearchRange, Trial
from rslossbench.suites.ranges import Ranges

if TYPE_CHECKING:
    from optuna import Study
    from optuna.distributions import BaseDistribution

_SOBOL_TRIAL_COUNT = 8
_MAX_SAMPLING_ATTEMPTS = 20
_RESOLUTION = 1e-3  # of a real value, as a fraction of its range


def count_combinations(ranges: Ranges) -> float:
    """Return the number of distinct trials, which is infinite if an option is real-valued."""
    return math.prod(len(_list_values(search_range)) or math.inf for search_range in ranges.values())


def propose_settings(
    ranges: Ranges, history: Sequence[Trial], pending: Sequence[Mapping[str, Any]], count: int
) -> list[dict[str, Any]]:
    """Return the values of further trials: a Sobol sequence at first, and then those of the TPE sampler.

    Args:
        ranges: The search space.
        history: The trials of the earlier rounds.
        pending: The values of this round's earlier trials.
        count: The number of trials to propose. It does not affect the first ones.

    Returns:
        `count` combinations. Each differs from all earlier ones, unless the ranges are nearly exhausted.
    """
    tried = [dict(settings) for settings in (*(trial.settings for trial in history), *pending)]
    with _silence_optuna():
        study = _restore_study(ranges, history)
        for index in range(len(tried), len(tried) + count):
            candidates = _iter_candidates(ranges, study, index)
            first = next(candidates)
            untried = (settings for settings in itertools.chain([first], candidates) if settings not in tried)
            tried.append(next(untried, first))
    return tried[len(tried) - count :]


def _restore_study(ranges: Ranges, history: Sequence[Trial]) -> "Study":
    import optuna
    from optuna.trial import TrialState, create_trial

    study, distributions = optuna.create_study(direction="maximize"), _make_distributions(ranges)
    for trial in history:
        score = None if trial.collapsed else trial.score
        # TPE avoids the values of a pruned trial, but would ignore a failed one.
        state = TrialState.PRUNED if score is None else TrialState.COMPLETE
        params = {
            key: ranges[key].choices.index(value) if ranges[key].choices else value
            for key, value in trial.settings.items()
        }
        study.add_trial(create_trial(state=state, value=score, params=params, distributions=distributions))
    return study


def _iter_candidates(ranges: Ranges, study: "Study", index: int) -> Iterator[dict[str, Any]]:
    """Yield the sampler's proposal for trial `index`, and then replacements for one that was already tried."""
    from optuna import create_study, samplers

    def sample_settings(study: "Study") -> dict[str, Any]:
        params = study.ask(_make_distributions(ranges)).params
        return {key: _decode_value(ranges[key], params[key]) for key in ranges}

    if index < _SOBOL_TRIAL_COUNT:
        sobol_study = create_study(sampler=samplers.QMCSampler(seed=0))
        # The first point only defines the search space, and the second is the lower corner.
        yield [sample_settings(sobol_study) for _ in range(index + 3)][-1]
    else:
        # Without the constant liar, the other trials of the round do not affect this one.
        study.sampler = samplers.TPESampler(n_startup_trials=0, seed=index, constant_liar=False)
        yield sample_settings(study)
    random_study = create_study(sampler=samplers.RandomSampler(seed=index))
    yield from (sample_settings(random_study) for _ in range(_MAX_SAMPLING_ATTEMPTS))
    if count_combinations(ranges) <= _MAX_SAMPLING_ATTEMPTS * (index + 1):
        for values in itertools.product(*map(_list_values, ranges.values())):
            yield dict(zip(ranges, values, strict=True))


def _make_distributions(ranges: Ranges) -> "dict[str, BaseDistribution]":
    return {key: _make_distribution(search_range) for key, search_range in ranges.items()}


def _list_values(search_range: SearchRange) -> Sequence[Any]:
    if search_range.is_integer:
        return range(int(search_range.low), int(search_range.high) + 1)
    return search_range.choices


def _make_distribution(search_range: SearchRange) -> "BaseDistribution":
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if search_range.choices:  # by index, since Optuna does not support lists as choices
        return CategoricalDistribution(range(len(search_range.choices)))
    if search_range.is_integer:
        return IntDistribution(int(search_range.low), int(search_range.high), search_range.log)
    return FloatDistribution(search_range.low, search_range.high, search_range.log)


def _decode_value(search_range: SearchRange, value: Any) -> Any:
    """Convert Optuna's value. A real one is rounded, so that a table shows the exact value in a few digits."""
    low, high = search_range.low, search_range.high
    if search_range.choices:
        return search_range.choices[value]
    if search_range.is_integer:
        return int(value)
    width = value * math.log(high / low) if search_range.log else high - low
    return min(max(round(float(value), -math.floor(math.log10(width * _RESOLUTION))), low), high)


@contextmanager
def _silence_optuna() -> Iterator[None]:
    """Hide the log line of each new study, and the warning that `QMCSampler` is experimental."""
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
