from pathlib import Path

import numpy as np
import pytest

from rslossbench.datasets.trento import CLASSES as TRENTO_CLASSES
from rslossbench.suites.suite import Suite

from helpers import BUILT_IN_LOSSES
from suite_helpers import TWO_METHODS, write_suite


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", "", "s.toml: The suite has no methods"),
        ("seeds = 3\n" + TWO_METHODS, "", "Unknown key 'seeds'. Did you mean 'seed'"),
        ('[[method]]\nloss = "cb"', "", "s.toml: method 1: Unknown loss 'cb'"),
        ("[[method]]\nlr = 0.1", "", "must set name, loss or model"),
        ("steps = true\n" + TWO_METHODS, "", "steps: Expected a string, a number or a list of them, not True"),
        ('baseline = "pl"\n[[method]]\nloss = "ca"', "", "Unknown method 'pl'"),
        (TWO_METHODS + '[[claim]]\norder = ["ce", "cb"]', "", "Unknown method 'cb'"),
        ('method = [{ loss = "ca" }, { loss = "ca", lr = 1 }]', "", "Two different methods are named 'ca'"),
        ('method = [{ loss = "ca" }, { loss = "pl", set = { loss.weight = 2 } }]', "", "(pl) 'weight'"),
        (TWO_METHODS, "--set loss.wieght=1", "Did you mean 'weight'"),
        (TWO_METHODS, "--model nearest-mean", "is not a network"),
        ("set = { loss.wieght = 3 }\n" + TWO_METHODS, "--method ca", "Did you mean 'weight'"),
        ('method = [{ loss = "ca", lr = 0.1 }, { loss = "pl" }]', "--method ca --lr 1", "selected method sets lr"),
        (
            'method = [{ loss = "ca", set = { loss.weight = 2 } }, { loss = "pl" }]',
            "--set loss.weight=7",
            "accepts loss.weight overrides it",
        ),
        (TWO_METHODS, "--profile paper", "Unknown profile 'paper'"),
        (TWO_METHODS, "--method pl", "Unknown method 'pl'"),
        ('[[method]]\nmodel = "pixel"', "--model unet", "selected method sets model"),
        ('[[method]]\nloss = "ca"\nlr = [1, 2]', "--dataset fields --labels full", "no validation split"),
        (TWO_METHODS, "--dataset fields --labels full --holdout half,regions", "several values of holdout"),
        (f'[[method]]\nloss = "ca"\nsteps = {list(range(1, 6000))}', "", "the limit is 10,000"),
        ("[[method]", "", "not valid TOML"),
    ],
    ids=lambda value: value[:30],
)
def test_bench_rejects_invalid_suite_before_training(text, options, message, cli):
    assert message in cli(f"bench {write_suite(text)} {options}", status=1).stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "message"), [("tabel2", "Did you mean 'table2'"), ("~no.toml", "no.toml: Cannot read")]
)
def test_bench_rejects_unknown_suite(name, message, cli):
    assert message in cli("bench", name, status=1).stderr


def test_table2_includes_every_built_in_loss():
    losses = {loss for method in Suite.open("table2").methods for loss in method.request.axes["loss"]}
    assert losses == {*BUILT_IN_LOSSES, "marginal+dice+2*exclusion"} - {"exclusion"}


def test_table2_paper_profile_matches_published_recipe():
    axes_by_method = {method.name: method.request.axes for method in Suite.open("table2", "paper").methods}
    recipe = {"dataset": "duke", "model": "unet-unpadded", "crop": 572, "batch_size": 5, "lr": 1e-4}
    assert all(axes[key] == [value] for axes in axes_by_method.values() for key, value in recipe.items())
    epochs = {name: axes["steps"][0] * 5 / 169 for name, axes in axes_by_method.items()}
    assert epochs == {"separate": 200, "pl": 2 * 200, "ca": 2 * 200, "ce": 200}


def test_table2_paper_profiles_are_untuned_and_differ_only_in_scale():
    paper, small = (Suite.open("table2", profile) for profile in ("paper", "paper-small"))
    assert (paper.is_tuned, small.is_tuned) == (False, False)
    for paper_method, small_method in zip(paper.methods, small.methods, strict=True):
        assert paper_method.request.settings == {("model", "width"): [32]}
        axes = paper_method.request.axes
        changed_axes = {axis for axis, values in small_method.request.axes.items() if values != axes[axis]}
        assert changed_axes <= {"dataset", "crop", "steps", "lr"}


def test_table2_paper_profile_names_missing_dataset(cli):
    assert "duke" in cli("bench table2 --profile paper", status=1).stderr


def test_trento_published_oa_is_weighted_mean_of_class_accuracies():
    test_pixel_counts = [3905, 2778, 374, 8969, 10317, 3052]
    rows = [row for row in Suite.open("trento").config.published.rows if row.accuracy]
    cnn_rows = [row for row in rows if row.method in ("cocnn", "cascaded-attention as written")]
    assert len(cnn_rows) == 4
    for row in cnn_rows:
        accuracies = [row.accuracy[name] for name in TRENTO_CLASSES]
        assert np.average(accuracies, weights=test_pixel_counts) == pytest.approx(row.oa, abs=1e-4)
