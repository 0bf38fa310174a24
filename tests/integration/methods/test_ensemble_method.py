import json
import shlex
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import rslossbench
from rslossbench.registry.registry import get_registry
from rslossbench.reporting.commands import format_run_command
from rslossbench.storage.record import RunRecord
from rslossbench.training.trainer import Trainer

import toy_plugin
from helpers import (
    get_run_artifacts,
    read_raster,
    run_cli_process,
    write_dataset_file,
    write_raster,
    write_separable_source,
)
from suite_helpers import write_suite

OWN_MODEL = """
import torch

class Net(torch.nn.Conv2d):
    budget = {"steps": 5, "loss": "dice", "crop": 8}

    def __init__(self, bands, classes, size: int = 1):
        super().__init__(bands, classes, size)
"""
SMALL_SCENES = "--dataset tiny --set dataset.rows=24 --set dataset.columns=24 --score val"


def read_weights(result):
    return load_file(Path(result["path"], "weights.safetensors"))


def read_metadata(result):
    return RunRecord(Path(result["path"])).metadata


def test_ensemble_equals_weighted_mean_of_single_runs(cli, run_json):
    Path("net.py").write_text(OWN_MODEL)
    options = f"{SMALL_SCENES} --set model.size=3 --model"
    [ensemble] = run_json(options, "pixel+2*net.py:Net+0.5*nearest-mean")
    single_runs = run_json(options, "pixel,net.py:Net,nearest-mean")
    expected = {
        f"{index}.{name}": array for index, run in enumerate(single_runs) for name, array in read_weights(run).items()
    }
    np.testing.assert_equal(read_weights(ensemble), expected)
    assert read_metadata(ensemble).total_steps == 40 + 5
    assert ensemble["proximity"]["reach"] == max(run["proximity"]["reach"] for run in single_runs)
    assert ensemble["parameter_count"] is None  # nearest-mean reports none

    image = np.random.default_rng(0).uniform(0, 255, (300, 40, 3)).astype(np.float32)
    image[:7] = np.nan
    write_raster("new.tif", image)

    def predict_probabilities(run, *arguments):
        name = run["id"]
        cli("predict", run["path"], "new.tif", "-o", f"{name}.tif", "--probabilities", f"{name}-p.tif", *arguments)
        return read_raster(f"{name}-p.tif")

    first, second = (predict_probabilities(run, "--tta") for run in single_runs[:2])
    cli("predict", single_runs[2]["path"], "new.tif", "-o", "estimator.tif")
    one_hot = np.arange(len(first))[:, None, None] == read_raster("estimator.tif")
    expected_mean = (first + 2 * second + 0.5 * one_hot) / 3.5
    np.testing.assert_allclose(predict_probabilities(ensemble, "--tta"), expected_mean, atol=1e-6)
    classes = read_raster(f"{ensemble['id']}.tif").squeeze()
    assert (classes[:7] == 255).all()
    assert (classes[7:] == expected_mean[:, 7:].argmax(axis=0)).all()

    Path("net.py").rename("moved.py")
    get_registry.cache_clear()  # as in a new process
    assert "Name it with --model" in cli("predict", ensemble["path"], "new.tif", "-o", "a.tif", status=1).stderr
    cli("predict", ensemble["path"], "new.tif", "-o", "a.tif", "--tta", "--model", "moved.py:Net")
    assert (read_raster("a.tif").squeeze() == classes).all()


def test_ensemble_with_repeated_member_sums_sizes_and_records_each_training(run_json):
    options = f"{SMALL_SCENES} --steps 4 --keep-checkpoint best --validation-interval 2"
    [ensemble] = run_json(options, "--model", "pixel+pixel")
    [second] = run_json(options, "--seed", 1_000_000)
    weights = read_weights(ensemble)
    np.testing.assert_equal({name: weights[f"1.{name}"] for name in read_weights(second)}, read_weights(second))
    assert not np.array_equal(weights["0.network.0.weight"], weights["1.network.0.weight"])
    assert ensemble["parameter_count"] == 2 * second["parameter_count"]
    assert [training["stage"] for training in ensemble["trainings"]] == ["0:pixel", "1:pixel"]


def test_ensemble_with_dominant_estimator_scores_each_scene_as_that_does(run_json):
    single, ensemble = run_json(SMALL_SCENES, "--labels", "disjoint", "--model", "nearest-mean,9*nearest-mean+pixel")
    assert ensemble["val_metrics"] == single["val_metrics"]
    assert ensemble["literal_background"]


def test_ensemble_interrupted_in_second_member_resumes_exactly(cli, run_json, monkeypatch):
    options = f"{SMALL_SCENES} --model pixel+nearest-mean+pixel --steps 6 --checkpoint-seconds 0"
    expected = get_run_artifacts(run_json(options, "--out", "expected"))
    original_step, executed_steps = Trainer.step, []

    def count_step(trainer, *batch):
        executed_steps.append(None)
        if len(executed_steps) == 9:
            raise KeyboardInterrupt
        return original_step(trainer, *batch)

    monkeypatch.setattr(Trainer, "step", count_step)
    cli(f"run {options}", status=1)
    assert get_run_artifacts(run_json(options)) == expected
    assert len(executed_steps) == 2 * 6 + 1


def test_ensemble_with_unsuitable_member_is_skipped_with_its_reason(run_json):
    _, skipped = run_json(SMALL_SCENES, "--steps", 1, "--model", "pixel,pixel+nearest-label")
    assert skipped["status"] == "skipped"
    assert skipped["reason"].startswith("The member nearest-label: nearest-label works within one scene")


def test_ensemble_members_start_from_weights_run_but_cannot_be_one(cli, run_json):
    [source] = run_json(SMALL_SCENES, "--steps", 2)
    options = f"{SMALL_SCENES} --steps 1 --lr 1e-9 --weights {source['path']}"
    [ensemble] = run_json(options, "--model", "nearest-mean+pixel")
    name = "network.0.weight"
    np.testing.assert_allclose(read_weights(ensemble)[f"1.{name}"], read_weights(source)[name], atol=1e-6)
    message = cli(f"run {SMALL_SCENES} --weights", ensemble["path"], status=1).stderr
    assert "has the ensemble nearest-mean+pixel" in message


def test_ensemble_command_in_report_repeats_the_run(cli, run_json):
    Path("net.py").write_text(OWN_MODEL)
    options = "--model pixel+0.5*net.py:Net --optimizer sgd --set model.pixel.hidden=4 --set loss.smooth=2"
    [result] = run_json(f"{SMALL_SCENES} {options}")
    metadata = read_metadata(result)
    arguments = shlex.split(format_run_command(metadata.config, metadata.given_options, [0], "val"))[2:]
    assert [(run["id"], run["status"]) for run in run_json("", *arguments)] == [(result["id"], "cached")]
    cli("report runs")
    page = Path("report/index.html").read_text()
    assert "pixel+0.5*net.py:Net" in page
    assert ">per member<" in page  # the members' crop sizes differ


def test_ensemble_as_default_model_runs_from_python(monkeypatch):
    monkeypatch.setattr(toy_plugin, "RECIPE", rslossbench.Recipe(model="pixel+nearest-mean", steps=2, crop=16))
    [record] = rslossbench.run(dataset="fields", set={"model.pixel.hidden": 4}).to_dict("records")
    assert (record["model"], record["steps"], record["model.pixel.hidden"]) == ("pixel+nearest-mean", 2, 4)
    assert "members" not in record


def test_ensemble_in_suite_is_estimated_and_tuned(cli, monkeypatch):
    monkeypatch.setattr("rslossbench.suites.estimates._TIMING_SECONDS", 0)
    method = '[[method]]\nmodel = "pixel+nearest-mean"\ntune = { "model.pixel.hidden" = [2, 4] }\n'
    path = write_suite(method, 'dataset = "tiny"\nseed = [0]\nsteps = 2\n')
    estimates = json.loads(cli("bench --dry-run --json", path).stdout)
    assert {run["seconds"] > 0 for run in estimates if run["status"] == "waiting"} == {True}
    assert "pixel+nearest-mean" in cli("bench", path).stdout
    members = [RunRecord(path.parent).metadata.config.member_configs for path in Path("runs").rglob("config.json")]
    assert {network.options["model"]["hidden"] for network, _ in members} == {2, 4}


def test_list_ensemble_shows_options_of_members(cli):
    output = cli("list models pixel+svm").stdout
    assert "model.pixel.hidden" in output
    assert "model.svm.gamma" in output


def test_cached_ensemble_imports_no_torch(run_json, monkeypatch):
    write_dataset_file(
        write_separable_source("a", [0], "train", shape=(8, 8)), write_separable_source("b", [1], "val", shape=(8, 8))
    )
    options = "--dataset d.toml --model cocnn+elm --steps 1 --batch-size 2 --set model.elm.hidden=5 --score val"
    run_json(options)
    monkeypatch.setenv("PYTHONPATH", str(Path(rslossbench.__file__).parents[1]))  # the toy plugin imports torch
    process = run_cli_process("run", "--json", *options.split(), python_options=["-X", "importtime"])
    assert [run["status"] for run in json.loads(process.stdout)] == ["cached"]
    assert " torch\n" not in process.stderr
