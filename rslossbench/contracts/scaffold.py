"""Generates a plugin package from the files in template/, for `plugins new`."""

import re
from importlib.resources import files
from pathlib import Path
from string import Template

from rslossbench._utils.filesystem import atomic_path
from rslossbench.errors import UserError
from rslossbench.registry.registry import PLURAL_BY_COMPONENT_TYPE, get_registry

_SUMMARIES = {
    "loss": "The probability outside the label set",
    "model": "A small convolutional network",
    "dataset": "Synthetic fields and water",
}


def write_plugin_package(directory: Path, component_type: str | None = None) -> tuple[str, str, Path]:
    """Write an installable package with an example component and its tests.

    Args:
        directory: The directory to create. Its name, in lowercase and without the prefix `rslossbench-`, is the name of
            the component.
        component_type: "loss", "model" or "dataset". By default the last of these words in the name, or else "loss".

    Returns:
        The type and the name of the component, and the path of its source file.

    Raises:
        UserError: If the name is invalid or already registered, or `directory` exists or cannot be written.
    """
    name = directory.name.lower().removeprefix("rslossbench-")
    if not re.fullmatch(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*", name):
        raise UserError(
            f"{directory.name!r} is not a valid package name. Use letters, digits, '-' and '_', as in my-loss."
        )
    if directory.exists():
        raise UserError(f"{directory} already exists. Choose another name.")
    tokens = re.split("[_-]", name)
    component_type = component_type or next((token for token in reversed(tokens) if token in _SUMMARIES), "loss")
    for component in get_registry().list_components(component_type):
        if component.name.lower() == name:
            package = component.package_info.package
            raise UserError(f"{package} already registers a {component_type} named {name!r}. Choose another name.")

    module = "_".join(["rslossbench", *tokens])
    suffix = component_type.capitalize()
    class_name = "".join(token.capitalize() for token in tokens).removesuffix(suffix) + suffix
    values = {
        "name": name,
        "module": module,
        "type": component_type,
        "plural": PLURAL_BY_COMPONENT_TYPE[component_type],
        "target": "build_dataset" if component_type == "dataset" else class_name,
        "summary": _SUMMARIES[component_type],
    }
    relative_paths = {
        "pyproject": "pyproject.toml",
        "readme": "README.md",
        "hooks": f"src/{module}/__init__.py",
        component_type: f"src/{module}/{component_type}.py",
        f"test_{component_type}": f"tests/test_{module}.py",
    }
    try:
        with atomic_path(directory) as temporary_directory:
            for template_name, relative_path in relative_paths.items():
                template_file = files("rslossbench.contracts") / "template" / f"{template_name}.txt"
                template = Template(template_file.read_text(encoding="utf-8"))
                path = temporary_directory / relative_path
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(template.substitute(values), encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {directory}: {error.strerror}.") from error
    return component_type, name, directory / relative_paths[component_type]
