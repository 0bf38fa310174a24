import pytest
import torch

from rslossbench.analysis.tuning import COMPONENT_BOUNDS, summarize_trials
from rslossbench.errors import UserError
from rslossbench.registry.registry import get_registry
from rslossbench.storage.tuning import SearchRange, Trial

LR_RANGE = SearchRange(1e-5, 1e-1, log=True)


def summarize(trials, key="lr", search_range=LR_RANGE):
    return summarize_trials(trials, len(trials), {key: search_range}, "miou")


@pytest.mark.parametrize(
    ("key", "search_range", "values", "expected"),
    [
        ("lr", LR_RANGE, [0.05, 0.09], "upper"),
        ("lr", LR_RANGE, [2e-5, 1e-5], "lower"),
        ("lr", LR_RANGE, [0.01, 0.001], "upper"),
        ("lr", LR_RANGE, [0.01, 0.05], None),
        ("lr", LR_RANGE, [0.001], None),
        ("loss.weight", SearchRange(0.0, 1.0), [0.01, 0.5], None),
        ("loss.weight", SearchRange(0.0, 1.0), [0.99, 0.5], "upper"),
        ("loss.infill.start", SearchRange(0.0, 1.0), [0.99, 0.5], None),
        ("batch_size", SearchRange(choices=[1, 2, 4]), [1], None),
        ("batch_size", SearchRange(choices=[4, 2, 8]), [2], "lower"),
        ("batch_size", SearchRange(choices=[4, 2, 8]), [4], None),
        ("crop", SearchRange(64, 4096), [4000], None),
        ("encoder_lr", SearchRange(choices=["same", 0.1]), [0.1], None),
        ("loss.flag", SearchRange(choices=[False, True]), [True], None),
    ],
)
def test_summarize_trials_first_value_wins_with_expected_edge(key, search_range, values, expected):
    trials = [Trial({key: value}, "completed", 0.5 - index / 10) for index, value in enumerate(values)]
    assert summarize(trials, key, search_range).edges.get(key) == expected


def test_summarize_trials_tie_with_inner_value_has_no_edge():
    assert summarize([Trial({"lr": lr}, "completed", 0.5) for lr in (0.09, 0.001)]).edges == {}


def test_summarize_trials_collapsed_trial_does_not_win():
    collapsed = Trial({"lr": 0.01}, "completed", 0.9, collapsed=True)
    others = [Trial({"lr": 0.001}, "completed", 0.1), Trial({"lr": 0.1}, "diverged"), Trial({"lr": 1e-5}, "pruned")]
    tuning = summarize([collapsed, *others])
    assert (tuning.chosen, tuning.completed, tuning.pruned, tuning.failed) == ({"lr": 0.001}, 2, 1, 1)
    assert summarize([collapsed]).chosen == {}


@pytest.mark.parametrize(("key", "edge"), COMPONENT_BOUNDS)
def test_component_bounds_match_components(key, edge):
    names = {"boost": "infill", "start": "infill", "power": "leaf-dice", "depth": "light-unet", "degrees": "rotation"}
    names |= {"contrast": "color", "desaturation": "color", "probability": "cutmix", "area": "cutmix"}
    component_type, option = key.split(".")
    component = get_registry().get(component_type, names[option])

    def create_component(value):
        options = component.parse_options({option: value})
        if component_type != "model":
            component.create(options=options, band_mean=torch.zeros(3), band_std=torch.ones(3), modalities={"rgb": 3})

    create_component(COMPONENT_BOUNDS[key, edge])
    with pytest.raises(UserError, match=option):
        create_component(COMPONENT_BOUNDS[key, edge] + (1 if edge == "upper" else -1))
