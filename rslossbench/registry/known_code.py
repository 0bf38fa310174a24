"""Finds the model or dataset of a stored run, if that is the user's own code.

A run directory may come from anyone, so the import path that it stores is never imported. Instead, each import path
that the user names is recorded in the cache, under the hash of its code, and a run can only select among those.
"""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

from rslossbench._utils.filesystem import get_cache_directory, write_bytes_durably
from rslossbench._utils.hashing import hash_json
from rslossbench.errors import UserError
from rslossbench.registry.component import Component
from rslossbench.registry.import_path import ImportPathComponent, is_import_path, load_component
from rslossbench.registry.module_loading import FILE_MODULE_PREFIX, SourceFile, is_user_code
from rslossbench.registry.objects import OBJECT_PACKAGE, ObjectComponent
from rslossbench.registry.own_component import OwnComponent, get_short_name

RECORDED_TYPES = ("model", "dataset")


def is_own_code(component_type: str, name: str, identity: Any) -> bool:
    """Return whether a run's stored `name` and provenance entry `identity` denote an import path or an object."""
    is_object = isinstance(identity, Mapping) and identity.get("package") == OBJECT_PACKAGE
    return is_object or is_import_path(component_type, name)


def is_same_component(component: Component, name: str, identity: Any) -> bool:
    """Return whether a run that stores `name` and `identity` has used `component`, or an earlier version of it."""
    if not (isinstance(component, OwnComponent) and is_own_code(component.component_type, name, identity)):
        return component.name == name
    # Only an object's hash identifies it. That of a file is shared by all of its classes.
    is_same_object = isinstance(component, ObjectComponent) and component.source_hash == get_source_hash(identity)
    return is_same_object or get_short_name(component.name) == get_short_name(name)


def get_source_hash(identity: Any) -> str:
    """Return the hash of the code in a provenance entry, or "" if it has none."""
    return str(identity.get("source", "")) if isinstance(identity, Mapping) else ""


def record_location(component: ImportPathComponent) -> None:
    """Record where the user's component was loaded from, if the cache is writable."""
    module_name = component.package_info.module
    entry = [str(Path.cwd()) if is_user_code(module_name) else sys.prefix, component.name]
    if module_name.startswith(FILE_MODULE_PREFIX):
        entry = ["", f"{sys.modules[module_name].__file__}:{component.name.rpartition(':')[2]}"]
    path = _get_record_path(component.component_type, component.name, component.source_hash)
    if entry not in (entries := _read_entries(path)):
        with suppress(OSError, UserError):
            write_bytes_durably(path, json.dumps([entry, *entries]).encode())


def iter_known_components(component_type: str, name: str, source_hash: str) -> Iterator[ImportPathComponent | str]:
    """Load a run's code from each location where the user has used it, or yield why it is no longer there."""
    for directory, import_path in _read_entries(_get_record_path(component_type, name, source_hash)):
        location = import_path.rpartition(":")[0]
        try:
            if directory:
                with chdir(directory):
                    component = load_component(component_type, import_path)
            elif SourceFile(Path(location)).source_hash == source_hash:  # an edited file is not executed
                component = load_component(component_type, import_path)
            else:
                component = None
        except OSError:
            yield f"{directory or location} has been moved or deleted"
        except SyntaxError:
            yield f"{location} has changed"
        except UserError as error:
            yield str(error).removesuffix(".")
        else:
            is_unchanged = component and component.source_hash == source_hash
            yield component if component and is_unchanged else f"{location} or a file that it imports has changed"


def _get_record_path(component_type: str, name: str, source_hash: str) -> Path:
    # Not in the directory that `data clear-cache` deletes, since a record cannot be recomputed.
    key = hash_json([component_type, name.rpartition(":")[2], source_hash])
    return get_cache_directory().with_name("known-code") / f"{key[:32]}.json"


def _read_entries(path: Path) -> list[list[str]]:
    """Return the working directory, which only a module needs, and the import path of each location."""
    with suppress(OSError, ValueError):
        return list(json.loads(path.read_bytes()))
    return []
