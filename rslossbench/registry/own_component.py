"""What components without a plugin package have in common, whether an import path names them or they are objects."""

import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rslossbench.registry.component import Component
from rslossbench.registry.input_files import hash_files_in_options

# They belong to higher layers. None of them imports torch before its factory is called.
_ADAPTERS = {
    "loss": "rslossbench.losses.function_factory:make_loss_factory",
    "model": "rslossbench.models.own_factory:make_model_factory",
    "dataset": "rslossbench.datasets.own_factory:make_dataset_factory",
}


def adapt_target(component_type: str, target: Any) -> Callable[..., Any]:
    """Return a factory that follows the plugin contract, for a user's class, function or instance.

    Raises:
        UserError: If `target` cannot be a component of that type.
    """
    factory: Callable[..., Any] = target
    if component_type in _ADAPTERS:
        factory = pkgutil.resolve_name(_ADAPTERS[component_type])(target)
    return factory


def get_short_name(name: str) -> str:
    """Return the class or function in the name of a component: "Net" for "models/mine.py:Net" and "Net(width=8)"."""
    return re.split(r"\(| #", name.rpartition(":")[2])[0]


@dataclass(frozen=True, eq=False)
class OwnComponent(Component):
    """A component without a plugin package. `source_hash` is of the code as it was loaded."""

    source_hash: str = ""

    @property
    def is_built_in(self) -> bool:
        """False, even for an import path within rslossbench, which has no result version."""
        return False

    @property
    def _infers_option_types(self) -> bool:
        return self.component_type != "metric"

    @property
    def _injected_names(self) -> tuple[str, ...]:
        # Code that was not written as a plugin may use these names for something else.
        return tuple(getattr(self.factory, "injected_names", super()._injected_names))

    def _identify_options(self, options: Mapping[str, Any]) -> list[Any]:
        """Return `options`, followed by the hashes of the files that they name, if any."""
        hashes = self.component_type != "dataset" and hash_files_in_options(options.values())
        return [options, hashes] if hashes else [options]

    def accepts_argument(self, name: str) -> bool:
        """Return whether the factory has a parameter `name` that is not an option."""
        return name in self._injected_names and super().accepts_argument(name)

    def create(self, *arguments: Any, options: Mapping[str, Any], **injected_arguments: Any) -> Any:
        """Call the factory. The injected `root` stands in for an option of that name that has no value."""
        if "root" in injected_arguments and "root" in self.options and self.options["root"].is_required:
            options = {"root": injected_arguments["root"], **options}
        return super().create(*arguments, options=options, **injected_arguments)
