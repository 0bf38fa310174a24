from pathlib import Path

import pytest

from rslossbench.config import RunConfig
from rslossbench.reporting.commands import format_run_command
from rslossbench.runs.planner import Planner
from rslossbench.runs.request import GridRequest
from rslossbench.runs.training_options import apply_implied_defaults


def plan_configs(**options):
    return [run.config for run in Planner(lambda *_: None).plan_runs(GridRequest.parse(dataset="tiny", **options))]


def test_planner_does_not_multiply_runs_by_inapplicable_option():
    configs = plan_configs(optimizer="adamw,sgd", momentum="0,0.5", schedule="one-cycle,cosine", warmup="2,4")
    assert [(config.model_dump()["momentum"], config.model_dump()["warmup"]) for config in configs] == [
        (momentum, warmup) for momentum in (None, 0, 0.5) for warmup in (None, 2, 4)
    ]


def test_planner_gives_sgd_its_defaults_unless_explicit():
    configs = plan_configs(optimizer="adamw,sgd", model="cocnn,cascaded-attention")
    assert [(config.lr, config.weight_decay) for config in configs] == [
        (0.003, 0.01),
        (0.03, 1e-4),
        (0.03, 0.01),
        (0.05, 1e-4),
    ]
    [config] = plan_configs(optimizer="sgd", lr=0.3, weight_decay=0.01)
    assert (config.lr, config.weight_decay) == (0.3, 0.01)


def test_implied_defaults_keep_budget_that_is_written_for_sgd():
    budget = {"optimizer": "sgd", "lr": 0.7, "early_stopping": 3, "keep_checkpoint": "last"}
    assert apply_implied_defaults(budget, (), budget) == budget


def test_run_command_omits_inapplicable_options():
    command = format_run_command(RunConfig(loss="ce", schedule="cosine", warmup=5), None, [0])
    assert "--schedule cosine --warmup 5 --weight-decay" in command
    assert "--momentum" not in command


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--momentum 0.9", "--momentum has no effect with --optimizer adamw. Omit it, or use --optimizer sgd."),
        ("--warmup 5", "--warmup has no effect with --schedule one-cycle"),
        ("--polynomial-power 2 --schedule cosine,constant", "no effect with --schedule cosine,constant"),
        ("--sampling balanced --model svm", "--sampling has no effect on svm"),
        ("--schedule cosine --warmup 40", "--warmup 40 takes all of --steps 40"),
        ("--early-stopping 3 --validation-interval 10", "can never stop a training with 4 validations"),
        ("--dataset fields --early-stopping 3", "--early-stopping 3 needs validation data, and fields has no valid"),
        ("--dataset fields --keep-checkpoint best", "--keep-checkpoint best needs validation data"),
        ("--dataset fields --validation-interval 5", "--validation-interval 5 needs validation data"),
    ],
)
def test_run_with_ineffective_option_fails_before_training(options, message, cli):
    dataset = "" if "--dataset" in options else "--dataset tiny"
    assert message in cli(f"run {dataset} {options}", status=1).stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("shared_keys", "method_keys", "arguments"),
    [("momentum = 0.5", "", ""), ("", "momentum = 0.5", ""), ("", "", "--momentum 0.5")],
)
def test_bench_with_ineffective_option_fails(shared_keys, method_keys, arguments, cli):
    Path("suite.toml").write_text(f'dataset = "tiny"\n{shared_keys}\n[[method]]\nloss = "ce"\n{method_keys}')
    assert "--momentum has no effect" in cli(f"bench suite.toml {arguments}", status=1).stderr
