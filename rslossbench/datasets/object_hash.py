"""Hashes a Python object, such as a transform, by its code and state, so that the hash is equal in every process.

A repr contains addresses and omits parameters. A pickle names a function without its code, and depends on object
identity and on the order of sets.
"""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from rslossbench._utils.hashing import hash_json
from rslossbench.registry.module_loading import is_user_module

_PICKLE_PROTOCOL = 4


def hash_object(value: Any, root: Path) -> str:
    """Return a hash of `value` that does not depend on the location of the directory `root`.

    A function or class of an installed package counts by its name and the package's version. Any other counts by its
    bytecode, defaults, closure and the globals that it uses.
    """
    return ObjectHasher(root).hash_value(value)


@dataclass
class ObjectHasher:
    """Hashes an object by the hashes of its parts. Paths below `root` count by their relative path."""

    root: Path
    # Each entry references its object, so that the id is not reused.
    _hashes: dict[int, tuple[Any, str]] = field(default_factory=dict)

    def hash_value(self, value: Any) -> str:
        """Return the hash of `value`."""
        if id(value) not in self._hashes:
            self._hashes[id(value)] = value, "cycle"
            self._hashes[id(value)] = value, hash_json([type(value).__qualname__, self._describe_value(value)])
        return self._hashes[id(value)][1]

    def _describe_value(self, value: Any) -> Any:
        """Return a JSON value that identifies `value` among the objects of its type."""
        if isinstance(value, str | PurePath):
            return self._remove_root(str(value))
        if value is None or type(value) in (bool, int, float, complex, type(...)):
            return repr(value)
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).hexdigest()
        if isinstance(value, set | frozenset):
            return sorted(map(self.hash_value, value))
        return list(map(self.hash_value, self._list_parts(value)))

    def _list_parts(self, value: Any) -> list[Any]:
        return _list_parts(value)

    def _remove_root(self, text: str) -> str:
        for root in (self.root.absolute(), self.root):
            if text.startswith(str(root)) and Path(text).is_relative_to(root):
                return Path(text).relative_to(root).as_posix()
        return text


def _list_parts(value: Any) -> list[Any]:
    """Return the objects that determine the behavior of `value`."""
    if type(value) in (list, tuple):
        return list(value)
    if type(value) is dict:
        return list(value.items())
    if isinstance(value, torch.Tensor):
        return [str(value.dtype), (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)]
    if isinstance(value, np.ndarray):
        return [value.dtype.str, value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
    if isinstance(value, ModuleType):
        return _get_library_identity(value.__name__) or []
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_exceptiontable]
    if isinstance(value, FunctionType):
        return _list_function_parts(value)
    if isinstance(value, type):
        return _list_class_parts(value)
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, torch.nn.Module) and type(value).__module__.startswith("kornia."):
        return [type(value), {name: item for name, item in vars(value).items() if _is_kornia_setting(name)}]
    return _list_instance_parts(value)


def _is_kornia_setting(name: str) -> bool:
    """Return whether an attribute of a kornia module is independent of the module's last call."""
    if name.startswith("_"):
        return name in ("_parameters", "_buffers", "_modules")
    return name not in ("input_dtype", "mask_dtype")


def _list_instance_parts(value: Any) -> list[Any]:
    try:
        reduction = value.__reduce_ex__(_PICKLE_PROTOCOL)
    except Exception:  # such as a lock or an open file, or a descriptor that wraps a function
        reduction = ""
    if isinstance(reduction, str):
        return [type(value), reduction, getattr(value, "__wrapped__", None) or getattr(value, "func", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduction]


def _list_function_parts(function: FunctionType) -> list[Any]:
    closure = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has not been assigned
            closure.append(cell.cell_contents)
    # Not __module__, which functools.wraps copies from another function.
    if library := _get_library_identity(function.__globals__.get("__name__", "")):
        return [library, function.__code__.co_qualname, closure, function.__defaults__]
    names = sorted(_collect_names(function.__code__))
    variables = [*closure, *(function.__globals__[name] for name in names if name in function.__globals__)]
    attributes = [_collect_attributes(variable, names, set()) for variable in variables]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, variables, attributes]


def _collect_names(code: CodeType) -> set[str]:
    """Return the global and attribute names that `code` and its nested functions use."""
    return set(code.co_names).union(*(_collect_names(item) for item in code.co_consts if isinstance(item, CodeType)))


def _collect_attributes(value: Any, names: list[str], visited: set[str]) -> list[Any]:
    """Return the attributes among `names` of a user's module and of its submodules. Any other `value` has none."""
    if not isinstance(value, ModuleType) or value.__name__ in visited or _get_library_identity(value.__name__):
        return []
    visited.add(value.__name__)
    attributes = [vars(value)[name] for name in names if name in vars(value)]
    return [attributes, *(_collect_attributes(attribute, names, visited) for attribute in attributes)]


def _list_class_parts(value: type) -> list[Any]:
    if library := _get_library_identity(value.__module__):
        return [library, value.__qualname__]
    return [value.__bases__, {name: item for name, item in vars(value).items() if is_declared_attribute(name, item)}]


def is_declared_attribute(name: str, attribute: Any) -> bool:
    """Return whether a class attribute is code or a value, as opposed to metadata such as `__firstlineno__`."""
    is_special = name.startswith("__") and name.endswith("__")
    return not is_special or (isinstance(attribute, FunctionType) and not name.startswith("__annotate"))


def _get_library_identity(module_name: str) -> list[str] | None:
    """Return the name and version of an installed module, or None for a module of the user."""
    package_name = module_name.partition(".")[0]
    module, package = sys.modules.get(module_name), sys.modules.get(package_name)
    if package_name == "rslossbench":
        return [module_name]
    # A notebook's __main__ and a namespace package have no file.
    has_no_file = not getattr(package, "__file__", None) and package_name not in sys.stdlib_module_names
    if module is None or has_no_file or is_user_module(module):
        return None
    return [module_name, str(getattr(package, "__version__", ""))]
