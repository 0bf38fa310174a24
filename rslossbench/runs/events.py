"""Sends a run's events to plugins."""

from collections.abc import Callable
from typing import Any

from rslossbench.analysis.config_diff import flatten_config
from rslossbench.errors import format_error
from rslossbench.hookspecs import Run
from rslossbench.registry.registry import create_plugin_manager, get_registry
from rslossbench.runs.planner import PlannedRun


class EventDispatcher:
    """Calls the event hooks of all plugins and of the requested listeners.

    A listener that raises is reported through `log_message`, and receives no further events. The run continues.
    """

    def __init__(self, run: PlannedRun, run_name: str, log_message: Callable[[str], None]) -> None:
        plugins, request = get_registry().plugins, run.request
        self._listeners = {
            plugin.package_info.package: plugin.hooks for plugin in plugins if plugin.hooks and plugin.events
        }
        listeners = zip(request.get_components("listener"), request.create_components("listener"), strict=True)
        for component, listener in listeners:
            self._listeners[f"The {component} of {component.package_info.package}"] = create_plugin_manager(listener)
        config, classes = run.resolve_config().model_dump(), list(run.data.loaded.dataset.classes)
        self._run = Run(run.id, run.directory.path, config, classes, run_name, flatten_config(config))
        self._log_message = log_message

    def send(self, event: str, **arguments: Any) -> None:
        """Call the hook named `event`, one of `hookspecs.EVENTS`."""
        for name, manager in list(self._listeners.items()):
            try:
                getattr(manager.hook, event)(run=self._run, **arguments)
            except Exception as error:
                del self._listeners[name]
                self._log_message(f"{name} failed in {event}, and receives no further events: {format_error(error)}")
