"""Loads a component that has no plugin package: `my_loss.py:MyLoss` or `package.module:Class`."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from importlib.metadata import packages_distributions, version
from pathlib import Path
from types import ModuleType
from typing import Any

from rslossbench._utils.filesystem import expand_user
from rslossbench._utils.hashing import hash_python_files
from rslossbench.errors import UserError, format_error, make_unknown_name_error, prefix_errors
from rslossbench.registry.component import PackageInfo, get_type_noun
from rslossbench.registry.input_files import hash_files_in_code
from rslossbench.registry.module_loading import (
    LoadedModule,
    import_file,
    import_named_module,
    is_user_module,
    iter_external_files,
)
from rslossbench.registry.own_component import OwnComponent, adapt_target
from rslossbench.registry.result_versions import get_raised_versions

IMPORT_PATH_TYPES = ("loss", "model", "dataset", "augment", "metric")
TORCHGEO_FILE_OPTIONS = ("root", "download", "checksum")
"""The options of torchgeo:CLASS that only say where its files come from."""


@dataclass(frozen=True, eq=False)
class ImportPathComponent(OwnComponent):
    """A component that is named by an import path. `input_hashes` cover the other files that its code uses."""

    input_hashes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def _is_from_file(self) -> bool:
        return is_python_file(self.name.rpartition(":")[0])

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The identity, which omits a file's name so that the file can be moved."""
        return {
            "package": "" if self._is_from_file else self.package_info.package,
            "version": self.package_info.version,
            "source": self.source_hash,
            "built_in_versions": get_raised_versions(self.component_type),
            **self.input_hashes,
        }

    def get_result_key(self, options: Mapping[str, Any]) -> Any:
        """Return the result key, without the path of a file."""
        name = self.name.rpartition(":")[2] if self._is_from_file else self.name
        return [name, self.identity, *self._identify_options(options)]


def is_import_path(component_type: str, name: str) -> bool:
    """Return whether `name` has the form FILE.py:NAME or MODULE:NAME, so that resolving it executes code."""
    return component_type in IMPORT_PATH_TYPES and ":" in name and not is_torchgeo_dataset(component_type, name)


def is_torchgeo_dataset(component_type: str, name: str) -> bool:
    """Return whether `name` has the form torchgeo:CLASS, which selects from a catalog and is no import path."""
    return component_type == "dataset" and name.lower().startswith("torchgeo:")


def is_python_file(location: str) -> bool:
    """Return whether the part of an import path before the colon is a file rather than a module."""
    return location.lower().endswith(".py")


def is_single_file_target(text: str) -> bool:
    """Return whether `text` is one FILE:NAME rather than a list or a sum, though its filename may have "," or "+"."""
    location, _, attribute = text.rpartition(":")
    # Path.is_file would raise on a long list.
    return not {",", "+", "*"} & set(attribute) and os.path.isfile(location)  # noqa: PTH113


def import_target(noun: str, import_path: str) -> tuple[Any, LoadedModule]:
    """Return what FILE.py:NAME or MODULE:NAME refers to, and its module.

    Raises:
        UserError: If the import fails, or the module lacks NAME. The message calls the target `noun`.
    """
    location, _, attribute = _replace_main_module(import_path).rpartition(":")
    try:
        loaded = import_file(expand_user(location)) if is_python_file(location) else import_named_module(location)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        advice = _format_import_advice(error, location, attribute)
        raise UserError(f"The {noun} {import_path} cannot be imported: {format_error(error)}{advice}") from error
    module = loaded.module
    try:
        return reduce(getattr, attribute.split("."), module), loaded
    except AttributeError:
        valid_names = (name for name, value in vars(module).items() if callable(value) and not name.startswith("_"))
        raise make_unknown_name_error(f"name in {location},", attribute, valid_names) from None


def _format_import_advice(error: BaseException, location: str, attribute: str) -> str:
    if isinstance(error, ModuleNotFoundError) and is_python_file(location):
        path, package = expand_user(location).resolve(), str(error.name).partition(".")[0]
        for root in path.parents[1:]:
            if (root / package).is_dir() or (root / f"{package}.py").is_file():
                module_name = ".".join(path.relative_to(root).with_suffix("").parts)
                return f". In the directory {root}, name it as {module_name}:{attribute}."
    if isinstance(error, SystemExit | OSError):
        return '. Put code that parses arguments, reads data or trains under `if __name__ == "__main__":`.'
    return ""


def load_component(component_type: str, import_path: str) -> ImportPathComponent:
    """Import FILE.py:NAME or MODULE:NAME.

    Raises:
        UserError: If the import fails, or NAME cannot be a component of that type.
    """
    import_path, noun = _replace_main_module(import_path), get_type_noun(component_type)
    target, (module, source_hash, files) = import_target(noun, import_path)
    if not callable(target) and component_type != "dataset" and not hasattr(target, "fit"):
        raise UserError(f"{import_path} is a {type(target).__name__}, but the {noun} must be a class or a function.")
    with prefix_errors(import_path):
        factory = adapt_target(component_type, target)
    location = import_path.rpartition(":")[0]
    package = Path(location).name if is_python_file(location) else module.__name__.partition(".")[0]
    package_info = PackageInfo(package, _get_version(module), module.__name__)
    input_hashes = {} if component_type == "dataset" else _hash_inputs(files)  # the run id covers a dataset's content
    return ImportPathComponent(
        component_type, import_path, factory, package_info, source_hash=source_hash, input_hashes=input_hashes
    )


def _hash_inputs(files: list[Path]) -> dict[str, Any]:
    """Hash the data files that the code in `files` names, and the user's code that it imports from elsewhere."""
    external_files = [file for _, package_files in iter_external_files(files) for file in package_files]
    hashes = {
        "imports": external_files and hash_python_files(external_files),
        "files": hash_files_in_code([*files, *external_files]),
    }
    return {key: value for key, value in hashes.items() if value}


def _replace_main_module(import_path: str) -> str:
    """Name a script by its file, because a worker has another `__main__`."""
    location, _, attribute = import_path.rpartition(":")
    if location != "__main__":
        return import_path
    if not is_python_file(script_path := getattr(sys.modules[location], "__file__", "")):
        raise UserError(f"{import_path} has no source file. Pass the object {attribute} itself, without quotes.")
    return f"{script_path}:{attribute}"


def _get_version(module: ModuleType) -> str:
    if is_user_module(module):
        return ""
    package = module.__name__.partition(".")[0]
    if declared_version := getattr(sys.modules[package], "__version__", None):
        return str(declared_version)
    return ",".join(map(version, packages_distributions().get(package, [])))  # slower: reads every package's metadata
