"""Metric, listener and executor plugins, and event hooks."""

import json
import shlex
import sys
from pathlib import Path

import pytest

import rslossbench
from rslossbench.registry.registry import get_registry

from helpers import get_run_artifacts, write_distribution

PLUGIN_SOURCE = """
import multiprocessing, os
from concurrent.futures import ProcessPoolExecutor
import rslossbench

RECORDED_EVENTS = []

class Recall:
    def __init__(self, class_names, of: str = "road"):
        self.index, self.true_positive_count, self.positive_count = class_names.index(of), 0, 0
    def add(self, prediction, truth):
        positive_mask = truth.positive(self.index)
        self.true_positive_count += (prediction[positive_mask] == self.index).sum()
        self.positive_count += positive_mask.sum()
    def value(self):
        return self.true_positive_count / self.positive_count

class FailingListener:
    def __init__(self, step: int = 10):
        self.step = step
    @rslossbench.hookimpl
    def step_finished(self, step):
        assert step < self.step, f"at {step}"

def create_process_pool(workers: int = 1, crash: bool = False):
    kwargs = {"initializer": os._exit, "initargs": (1,)} if crash else {}
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), **kwargs)

@rslossbench.hookimpl
def register_metrics(register): register("recall", Recall)
@rslossbench.hookimpl
def register_listeners(register): register("failing", FailingListener)
@rslossbench.hookimpl
def register_executors(register): register("processes", create_process_pool)
@rslossbench.hookimpl
def run_started(run): RECORDED_EVENTS.append(("start", run.id, run.config["loss"]))
@rslossbench.hookimpl
def step_finished(step): RECORDED_EVENTS.append(("step", step))
@rslossbench.hookimpl
def validated(step, miou): RECORDED_EVENTS.append(("validation", step))
@rslossbench.hookimpl
def run_ended(result): RECORDED_EVENTS.append(("end", result["status"]))
"""


@pytest.fixture(autouse=True)
def recorded_events(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "auxiliary_plugin", raising=False)
    write_distribution(tmp_path / "site", "auxiliary_plugin", "auxiliary_plugin", PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path / "site")
    get_registry()
    return sys.modules["auxiliary_plugin"].RECORDED_EVENTS


def write_metric_file(expression):
    Path("metric.py").write_text(
        f"class Metric:\n  def add(self, prediction, truth): pass\n  def value(self): return {expression}"
    )


def test_events_are_ordered_and_count_steps_across_networks(recorded_events, run_json, cli):
    [result] = run_json("--dataset tiny --steps 10 --networks per-class")
    step_events = [(name, step) for step in (10, 20) for name in ("step", "validation")]
    assert recorded_events == [("start", result["id"], "ce"), *step_events, ("end", "finished")]
    recorded_events.clear()
    run_json("--dataset tiny --steps 10 --networks per-class --loss ce,faulty --set loss.how=raise", status=1)
    assert [event[::2] for event in recorded_events] == [("start", "faulty"), ("end",)]
    assert recorded_events[-1] == ("end", "failed")
    assert "events: run_started, step_finished, validated, run_ended" in cli("plugins").stdout


def test_failing_listener_is_reported_once_and_run_continues(recorded_events, cli):
    stderr = cli("run --dataset tiny --listener failing --set listener.step=20").stderr
    assert stderr.count("listener 'failing' of auxiliary_plugin failed in step_finished") == 1
    assert "at 20" in stderr
    assert recorded_events[-1] == ("end", "finished")


def test_added_metric_uses_its_options_without_retraining(recorded_events, run_json):
    options = "--dataset tiny --steps 5"
    [baseline] = run_json(options)
    for name in ("road", "building"):
        recorded_events.clear()
        [result] = run_json(f"{options} --metric recall --set metric.of={name}")
        assert (result["id"], [event[0] for event in recorded_events]) == (baseline["id"], ["start", "end"])
        for key in ("metrics", "val_metrics"):
            assert result[key]["extra"] == {"recall": baseline[key]["accuracy"][name]}
    assert run_json(f"{options} --metric recall --set metric.of=building")[0]["status"] == "cached"
    assert run_json(options)[0]["metrics"] == baseline["metrics"]
    [row] = rslossbench.report().itertuples()
    assert row.metric_recall == row.accuracy_building
    assert run_json("", *shlex.split(row.command)[2:])[0]["status"] == "cached"


def test_edited_metric_is_recomputed(run_json):
    for value in (0.25, 0.5):
        write_metric_file(value)
        assert run_json("--dataset tiny --steps 1 --metric metric.py:Metric")[0]["metrics"]["extra"] == {
            "metric.py:Metric": value
        }


def test_suite_selects_metric_and_its_options(cli):
    text = 'dataset = "tiny"\nseed = 0\nsteps = 5\nmetric = "recall"\nset = { metric.of = "building" }\n'
    Path("suite.toml").write_text(text + 'method = { loss = "ce" }')
    [row] = json.loads(cli("bench suite.toml --json").stdout)["tables"][0]["rows"]
    assert row["extra"] == {"recall": row["accuracy"]["building"]}
    assert "recall" in cli("bench suite.toml").stdout


def test_executor_plugin_produces_same_runs(recorded_events, run_json):
    options = "--dataset fields --split random:9 --seed 0,1 --steps 5 --metric recall --set metric.of=vines"
    worker_results = run_json(f"{options} --executor processes --out worker")
    assert not recorded_events
    assert get_run_artifacts(worker_results) == get_run_artifacts(run_json(options))


def test_broken_executor_fails_its_runs(run_json):
    results = run_json("--dataset tiny --seed 0,1 --executor processes --set executor.crash=true", status=1)
    assert len(results) == 2
    assert all(result["reason"].startswith("The executor stopped: BrokenProcessPool") for result in results)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--metric recal", "Did you mean 'recall'"),
        ("--set metric.of=road", "none is used"),
        ("--metric recall --set metric.of=road,building", "takes one value"),
        ("--executor local,processes", "one name"),
        ("--listener failing --set listener.step=soon", "cannot be 'soon'"),
    ],
)
def test_run_rejects_invalid_plugin_options(options, expected_message, cli):
    assert expected_message in cli(f"run --dataset tiny {options}", status=1).stderr


def test_failing_metric_keeps_trained_run(recorded_events, run_json, cli):
    for value, status, expected_statuses in (("1 / 0", 1, ["finished", "failed"]), ("1 / 4", 0, ["finished"])):
        write_metric_file(value)
        cli("plugins check metric.py:Metric", status=status)
        run_json("--dataset tiny --steps 10 --metric metric.py:Metric", status=status)
        assert rslossbench.report().status.tolist() == expected_statuses
    assert recorded_events.count(("step", 10)) == 1
