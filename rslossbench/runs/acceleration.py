"""Decides whether a run's network is compiled, and how much of its step a CUDA graph may replay."""

import json
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from rslossbench.config import RunConfig
from rslossbench.methods.factory import get_component
from rslossbench.registry.component import Component
from rslossbench.registry.loss_expression import LossExpression
from rslossbench.runs.planner import PlannedRun
from rslossbench.training.compilation import should_compile
from rslossbench.training.device import DeviceConfig
from rslossbench.training.graphs import GraphUsage


def select_acceleration(run: PlannedRun, device: str) -> dict[str, Any]:
    """Return the fields `is_compiled` and `graphs` of the run's `NetworkMethod`."""
    device_config = DeviceConfig.select(device)
    is_compiled = should_compile(run.request.command.compile, run.config.steps, device_config)
    if not (device_config.supports_graphs and run.request.command.cuda_graphs == "on"):
        return {"is_compiled": is_compiled, "graphs": GraphUsage("none", "--cuda-graphs is off.")}
    graphs = _choose_graph_usage(run.config)
    if is_compiled and graphs.scope != "step":
        graphs.scope = "compiler"  # torch.compile guards its graphs against Python changes, so any plugin works
    return {"is_compiled": is_compiled, "graphs": graphs}


def _choose_graph_usage(config: RunConfig) -> GraphUsage:
    if reason := _find_capture_obstacle(get_component(config, "model"), json.dumps(config.options["model"])):
        return GraphUsage("none", reason)
    for loss, options in _iter_loss_terms(get_component(config, "loss"), config.options["loss"]):
        if reason := _find_capture_obstacle(loss, json.dumps(options)):
            return GraphUsage("network", reason)
    return GraphUsage("step")


def _iter_loss_terms(loss: Component, options: Mapping[str, Any]) -> Iterator[tuple[Component, Mapping[str, Any]]]:
    if isinstance(loss, LossExpression):
        term_options = loss.split_options(options)
        yield from ((term, term_options[term.name]) for term in loss.terms)
    else:
        yield loss, options


@cache
def _find_capture_obstacle(component: Component, options_json: str) -> str | None:
    """Return why the component must run eagerly, or None if it may be captured."""
    if component.is_built_in:
        return None
    if not component.is_declared_capturable:
        return f"The {component} is not declared capturable."
    from rslossbench.contracts.checks import run_checks

    failures = [f"{name}: {error}" for name, error in run_checks(component, json.loads(options_json)).items() if error]
    return f"The {component} fails `plugins check`, {failures[0]}" if failures else None
