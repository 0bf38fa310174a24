import itertools

from rslossbench.storage.tuning import SearchRange, Trial
from rslossbench.suites.sampling import propose_settings
from rslossbench.suites.tuning import iter_rounds


def run_search(ranges, budget, compute_score=lambda settings: 0.5):
    trials = []
    for indices in iter_rounds(budget):
        proposals = propose_settings(ranges, trials, [], min(indices.stop, budget) - indices.start)
        trials += [Trial(settings, "completed", compute_score(settings)) for settings in proposals]
    return trials


def test_propose_settings_first_trials_divide_range_and_ignore_other_options():
    ranges = {"lr": SearchRange(1e-5, 1e-1, log=True)}
    for extra_ranges in ({}, {"loss.weight": SearchRange(0.0, 1.0)}):
        assert [settings["lr"] for settings in propose_settings(ranges | extra_ranges, [], [], 3)] == [1e-3, 1e-2, 1e-4]


def test_propose_settings_later_trials_approach_optimum():
    trials = run_search({"x": SearchRange(0.0, 1.0)}, 25, lambda settings: -abs(settings["x"] - 0.8))
    assert sum(abs(trial.settings["x"] - 0.8) < 0.1 for trial in trials[8:]) > 6  # random search gives 3.4 on average


def test_propose_settings_split_round_gives_same_values():
    ranges = {"x": SearchRange(0.99, 0.9999), "n": SearchRange(1, 500, log=True)}
    history = run_search(ranges, 8, lambda settings: settings["x"])
    expected = propose_settings(ranges, history, [], 4)
    assert propose_settings(ranges, history, expected[:2], 2) == expected[2:]
    assert all(0.99 <= settings["x"] <= 0.9999 and type(settings["n"]) is int for settings in expected)


def test_propose_settings_finite_space_tries_each_combination_once():
    trials = run_search({"n": SearchRange(1, 4), "sizes": SearchRange(choices=[[1], [2], [3]])}, 12)
    assert sorted(tuple(trial.settings.values()) for trial in trials) == list(
        itertools.product([1, 2, 3, 4], [[1], [2], [3]])
    )
