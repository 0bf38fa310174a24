import inspect
from dataclasses import asdict

import pytest

import rslossbench
from rslossbench.cli.run import run_command
from rslossbench.config import GRID_AXES, OPTIONS, PRESETS, RUN_OPTIONS, TRAINING_OPTIONS, RunConfig
from rslossbench.suites.schema import MethodConfig

RELEASED_DEFAULTS = {
    **{"dataset": "toytown", "labels": "full", "modalities": (), "model": "unet", "seed": 0, "encoder": "resnet18"},
    **{"weights": "imagenet", "loss": None, "steps": 400, "batch_size": 16, "crop": 128, "lr": 1e-3},
    **{"schedule": "one-cycle", "weight_decay": 0.01, "batches": "mixed", "augment": "flips", "networks": "one"},
    **{"precision": "auto", "split": "standard", "holdout": "none"},
    **{"optimizer": "adamw", "momentum": 0.9, "warmup": 0, "polynomial_power": 0.9, "sampling": "uniform"},
    **{"keep_checkpoint": "last", "early_stopping": 0, "validation_interval": 0},
}


def test_run_config_defaults_never_change():
    """The run id omits an option that has its default, so another default would reuse runs of the old value."""
    assert {name: getattr(RunConfig(), name) for name in RELEASED_DEFAULTS} == RELEASED_DEFAULTS


def test_training_options_are_never_none():
    """None means that an option does not apply. Use a value such as 0 or "none" to turn a feature off."""
    assert all(OPTIONS[name].value_type == OPTIONS[name].field.annotation for name in TRAINING_OPTIONS)


def test_options_appear_in_cli_api_and_suite_schema():
    assert {parameter.name for parameter in run_command.params} >= {*OPTIONS, "as_json"}
    assert inspect.signature(rslossbench.run).parameters.keys() == {*OPTIONS, "progress"}
    assert all(f"\n    {name}: " in rslossbench.run.__doc__ for name in OPTIONS)
    assert MethodConfig.model_fields.keys() >= {*GRID_AXES, "name", "set"}


def test_run_keeps_its_released_parameters():
    names = "preset set metric listener executor jobs checkpoint_seconds compile score device out data_dir progress"
    assert {*RELEASED_DEFAULTS, *names.split()} <= inspect.signature(rslossbench.run).parameters.keys()


def test_recipe_and_presets_match_run_config():
    recipe = asdict(rslossbench.Recipe())
    assert list(recipe) == [
        "model",
        "loss",
        "weights",
        "steps",
        "batch_size",
        "crop",
        "lr",
        "split",
        "smoothing",
        "sampling",
    ]
    assert recipe == {name: getattr(RunConfig(), name) for name in recipe} | {"model": None}
    assert OPTIONS["preset"].choices == tuple(PRESETS)
    assert all(preset.keys() <= RUN_OPTIONS.keys() for preset in PRESETS.values())


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("steps", "1e3", 1000),
        ("lr", "1e-3", 0.001),
        ("schedule", "Constant", "constant"),
        ("encoder", "tu-ResNet18", "resnet18"),
        ("modalities", "hsi + lidar", ("hsi", "lidar")),
        ("split", "Blocks:8", "blocks:8:0.25:4"),
    ],
)
def test_option_parse_normalizes_value(name, text, expected):
    assert OPTIONS[name].parse(text) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("steps", "inf", "--steps takes a whole number from 1 to 100,000,000, not 'inf'"),
        ("weight_decay", "-1", "--weight-decay takes a number of 0 or more, not '-1'"),
        ("lr", "inf", "--lr takes a number above 0, not 'inf'"),
        ("batches", "mix", "Did you mean 'mixed'"),
        ("split", "random:0", "N is a whole number"),
    ],
)
def test_option_parse_rejects_invalid_value(name, text, message):
    with pytest.raises(rslossbench.UserError, match=message):
        OPTIONS[name].parse(text)


def test_estimator_config_stores_training_options_as_null():
    config = RunConfig(model="svm", encoder=None, weights=None)
    values = config.model_dump()
    assert {values[name] for name in TRAINING_OPTIONS} == {None}
    assert RunConfig.model_validate(values) == config
    assert config.get_non_default_values() == {"model": "svm"}


def test_config_stores_inapplicable_dependent_options_as_null():
    config = RunConfig(loss="ce", momentum=0.5, warmup=10, polynomial_power=2)
    assert config == RunConfig(loss="ce") == RunConfig.model_validate(config.model_dump())
    assert [config.model_dump()[name] for name in ("momentum", "warmup", "polynomial_power")] == [None] * 3
    assert config.get_non_default_values() == {"loss": "ce"}


@pytest.mark.parametrize(
    ("warmup", "stored", "steps"), [(0.1, "0.1", 3), (0.001, "0.001", 1), (5.2, "5", 5), (0, "0", 0)]
)
def test_config_warmup_is_step_count_or_fraction(warmup, stored, steps):
    config = RunConfig(loss="ce", schedule="cosine", steps=30, warmup=warmup)
    assert (repr(config.model_dump()["warmup"]), config.warmup_steps) == (stored, steps)


def test_run_rejects_unknown_option():
    with pytest.raises(rslossbench.UserError, match="Did you mean 'steps'"):
        rslossbench.run(stesp=1)
