"""Selects components and runs their contract checks, for `rslossbench.check` and `plugins check`."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from rslossbench.contracts import Checks
from rslossbench.contracts.augmentation import build_augmentation_checks
from rslossbench.contracts.dataset import build_dataset_checks
from rslossbench.contracts.loss import build_loss_checks
from rslossbench.contracts.metric import build_metric_checks
from rslossbench.contracts.model import build_model_checks
from rslossbench.errors import UserError, format_error, make_unknown_name_error
from rslossbench.registry.component import Component
from rslossbench.registry.import_path import is_single_file_target
from rslossbench.registry.registry import get_registry
from rslossbench.registry.type_inference import infer_component_type

_CHECK_BUILDERS: dict[str, Callable[[Component, Mapping[str, Any]], Checks]] = {
    "loss": build_loss_checks,
    "model": build_model_checks,
    "dataset": build_dataset_checks,
    "augment": build_augmentation_checks,
    "metric": build_metric_checks,
}


def check(name: str, **options: Any) -> None:
    """Assert that a component satisfies its contract, as `rslossbench plugins check` does.

    Call this function in a plugin's tests. The checks run on the CPU, on synthetic data with the classes background,
    building and road.

    - A loss must return a scalar with finite gradients, be unaffected by ignored pixels, return 0 for a batch without
      labels, and return the float32 value for half-precision logits.
    - A network must return logits of a valid shape, with finite gradients in float32 and bfloat16.
    - A loss or network with `capturable = True` must also reproduce eager steps when a trace of one step is replayed.
    - A non-neural model must predict the same classes after `restore(state())`.
    - A dataset must be the same whenever it is created, have training labels, and have readable images and masks.
      These checks read its data, and run only if `name` is the dataset itself.
    - An augmentation must keep the shapes, keep labels aligned with their pixels and sources, keep nodata as NaN, and
      return the same batch whenever a step is repeated.
    - A metric must return a finite number that is unaffected by an image without labels.
    - Any other component must be importable.

    Args:
        name: A registered component, a plugin package (for all of its components), a weighted sum of losses, a chain
            of augmentations, or the import path of a component, as `FILE.py:NAME` or `MODULE:NAME`.
        **options: The options with which every selected component is created.

    Raises:
        AssertionError: If a check fails. The message has one line per failure.
        UserError: If `name` is unknown, or is an import path that cannot be imported.

    Examples:
        ```python
        def test_loss_satisfies_contract():
            rslossbench.check("my-loss", power=1.5)
        ```
    """
    failures = [
        f"{component}, {check_name}: {error_message}"
        for component in select_components([name])
        for check_name, error_message in run_checks(component, options, [name]).items()
        if error_message
    ]
    if failures:
        raise AssertionError("\n".join(failures))


def select_components(names: Sequence[str], import_path_type: str | None = None) -> list[Component]:
    """Resolve names to the components to check.

    Args:
        names: Names as `check` accepts them. An empty sequence selects all losses and all third-party components.
        import_path_type: The component type of each import path. By default, it is inferred.

    Returns:
        The components, in the order of `names`.

    Raises:
        UserError: If a name is unknown, or is an import path that cannot be imported.
    """
    registry = get_registry()
    registry.clear_import_path_cache()
    registered = [component for plugin in registry.plugins for component in plugin.components]
    if not names:
        return [
            component
            for component in registered
            if component.component_type == "loss" or component.package_info.package != "rslossbench"
        ]
    package_names = {plugin.package_info.package for plugin in registry.plugins}
    selected = []
    for name in names:
        if any(symbol in name for symbol in ":+*") or name.lower().endswith(".py"):
            selected.append(_load_unregistered_component(name, import_path_type))
            continue
        matches = [
            component
            for component in registered
            if name.lower() in (component.name.lower(), component.package_info.package.lower())
        ]
        if not matches and name not in package_names:
            raise make_unknown_name_error("component or package", name, (component.name for component in registered))
        selected += matches
    return selected


def _load_unregistered_component(name: str, import_path_type: str | None) -> Component:
    """Return the component that an import path, a weighted sum or a chain denotes."""
    registry = get_registry()
    first_term = name if is_single_file_target(name) else re.split(r"[+*]", name)[0].strip()
    if ":" in first_term:
        component_type = import_path_type or infer_component_type(first_term)
    else:
        is_augmentation = first_term.lower() in (term.name.lower() for term in registry.list_components("augment"))
        component_type = "augment" if is_augmentation else "loss"
    return registry.get(component_type, name)


def run_checks(component: Component, options: Mapping[str, Any], names: Sequence[str] = ()) -> dict[str, str | None]:
    """Run the checks of a component's contract. For a component type without a contract, only check the import.

    Args:
        component: The component to check.
        options: The options with which it is created.
        names: The names that selected it. Reading a dataset may download it, so its own name must be among them.

    Returns:
        The error message of each check that ran, or None if it passed, by the name of the check.
    """
    results = {"imports": _run_check(lambda: component.factory)}
    is_skipped = component.component_type == "dataset" and component.name.lower() not in map(str.lower, names)
    if results["imports"] or is_skipped or component.component_type not in _CHECK_BUILDERS:
        return results
    try:
        checks = _CHECK_BUILDERS[component.component_type](component, component.parse_options(options))
    except UserError as error:
        return {"options": str(error)}
    for index, (name, check_function) in enumerate(checks.items()):
        results[name] = _run_check(check_function)
        if index == 0 and results[name]:  # the remaining checks would fail for the same reason
            break
    return results


def _run_check(check_function: Callable[[], object]) -> str | None:
    """Call the function with a fixed seed, and return its error message, or None if it raises no exception."""
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            check_function()
    except Exception as error:
        return format_error(error)
    return None
