from pathlib import Path

import pytest

from rslossbench.config import RunConfig
from rslossbench.errors import UserError
from rslossbench.limits import MAX_SEED
from rslossbench.registry.registry import get_registry
from rslossbench.registry.result_versions import COMPONENT_VERSIONS
from rslossbench.runs.planner import Planner
from rslossbench.runs.request import GridRequest

BUDGET_MODEL = """
import torch

class Net(torch.nn.Conv2d):
    budget = {"steps": 7, "loss": "focal", "crop": 8}

    def __init__(self, bands, classes, hidden: int = 1):
        super().__init__(bands, classes, 1)
"""


def plan_runs(model, dataset="tiny", **options):
    return Planner(lambda *_: None).plan_runs(GridRequest.parse(dataset=dataset, model=model, **options))


@pytest.fixture
def own_model():
    Path("net.py").write_text(BUDGET_MODEL)
    return "net.py:Net"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"steps": 3, "loss": "dice", "seed": 5},
        {"optimizer": "sgd", "early_stopping": 2},
        {"preset": "fast"},
        {"augment": "color+flips", "set": ["model.hidden=4", "loss.gamma=3"]},
    ],
)
def test_ensemble_members_have_ids_of_single_runs(own_model, options):
    models = ["pixel", own_model, "nearest-mean"]
    [ensemble] = plan_runs("+".join(models), **options)
    single_runs = plan_runs(models, **options)
    assert [member.config for member in ensemble.members] == [run.config for run in single_runs]
    assert [member.id for member in ensemble.members] == [run.id for run in single_runs]


def test_ensemble_config_reports_only_shared_options(own_model):
    [run] = plan_runs(f"pixel+{own_model}+nearest-mean")
    values = run.config.model_dump()
    assert [values[name] for name in ("steps", "loss", "crop", "batch_size", "lr")] == [None, None, None, 4, 0.1]
    assert run.config.is_network
    assert RunConfig(**values) == run.config


def test_ensemble_grid_gives_all_members_the_same_combination(own_model):
    runs = plan_runs(f"pixel+{own_model}", steps="1,2", set=["model.pixel.hidden=5,6", "model.hidden=3"])
    actual = [
        [(member.steps, member.options["model"]["hidden"]) for member in run.config.member_configs] for run in runs
    ]
    assert actual == [[(steps, hidden), (steps, 3)] for steps in (1, 2) for hidden in (5, 6)]


def test_ensemble_of_estimators_is_not_multiplied_by_training_options():
    [run] = plan_runs("nearest-mean+svm", steps="1,2", loss="ce,dice")
    assert not run.config.is_network


@pytest.mark.parametrize(
    ("seed", "expected"), [(3, [3, 3, 1_000_003, 2_000_003]), (MAX_SEED, [MAX_SEED, MAX_SEED, 999_999, 1_999_999])]
)
def test_ensemble_repeated_member_gets_another_seed(seed, expected):
    [run] = plan_runs("pixel+patch+pixel+pixel", seed=seed)
    assert [member.seed for member in run.config.member_configs] == expected


def test_ensemble_id_covers_weights_options_and_result_versions(own_model, monkeypatch):
    def get_id(model=f"svm+pixel+{own_model}", **options):
        get_registry.cache_clear()
        return plan_runs(model, **options)[0].id

    ids = [get_id(), get_id(f"svm+2*pixel+{own_model}"), get_id(set="model.svm.c=2"), get_id(set="loss.gamma=3")]
    assert get_id(f" SVM + 1*pixel+{Path(own_model).absolute()}") == ids[0]
    for component_type, name in (("model", "svm"), ("loss", "focal")):
        monkeypatch.setitem(COMPONENT_VERSIONS[component_type], name, 99)
        ids.append(get_id())
    assert len(set(ids)) == len(ids)


def test_ensemble_with_one_member_is_that_model():
    assert plan_runs("2*pixel")[0].id == plan_runs("pixel")[0].id


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("pixel+cocn", "cocnn"),
        ("pixel+", "Cannot parse the model 'pixel\\+'"),
        ("pixel+0*svm", "weights above 0"),
        ("pixel*svm", "Write an ensemble as"),
    ],
)
def test_ensemble_with_invalid_expression_is_rejected(model, message):
    with pytest.raises(UserError, match=message):
        plan_runs(model)


def test_ensemble_with_python_object_is_rejected():
    def make_network(bands, classes):
        raise NotImplementedError

    [run] = plan_runs(make_network)
    with pytest.raises(UserError, match=r"Python object. Name it as FILE.py:NAME"):
        plan_runs(f"pixel+{run.config.model}")
