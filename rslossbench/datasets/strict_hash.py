"""Hashes a loss or a model that is given as an object, for which no data hash would reveal a missed change.

It extends `ObjectHasher`, whose hashes must stay as they are because they are part of existing run ids.
"""

import dis
import inspect
import sys
import threading
from abc import ABC
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path, PurePath
from types import CodeType, FunctionType, GetSetDescriptorType, MappingProxyType, ModuleType
from typing import Any

import torch

from rslossbench._utils.hashing import hash_file, hash_json
from rslossbench.datasets.object_hash import ObjectHasher, is_declared_attribute
from rslossbench.errors import UserError
from rslossbench.registry.input_files import hash_named_files
from rslossbench.registry.module_loading import find_user_package, is_user_code

_PICKLE_PROTOCOL = 4
_DYNAMIC_LOOKUPS = {"eval", "exec", "globals", "__import__", "import_module"}
# They cannot be pickled, and have no state that can affect a result.
_STATELESS_TYPES = (type(threading.Lock()), type(threading.RLock()), type(vars(ABC)["_abc_impl"]), GetSetDescriptorType)


def hash_object_strictly(value: Any) -> str:
    """Return a hash of the code and state of `value`, and of the files that its strings and paths name.

    Raises:
        UserError: If a part of `value` cannot be inspected, such as an open file or code that calls `eval`.
    """
    hasher = _StrictHasher(Path.cwd())
    value_hash = hasher.hash_value(value)
    directories = {Path(text).parent for text in hasher.texts if text.endswith(".py")}  # from `__file__`
    return hash_json([value_hash, hash_named_files(hasher.texts, directories)])


@dataclass
class _StrictHasher(ObjectHasher):
    texts: set[str] = field(default_factory=set)

    def _describe_value(self, value: Any) -> Any:
        if not isinstance(value, str | PurePath):
            return super()._describe_value(value)
        text = str.__str__(value) if isinstance(value, str) else str(value)  # an Enum's str() is its name
        self.texts.add(text)
        return text

    def _list_parts(self, value: Any) -> list[Any]:
        if isinstance(value, ModuleType):
            return _list_module_parts(value)
        if isinstance(value, FunctionType):
            return _list_function_parts(value)
        if isinstance(value, type):
            return _list_class_parts(value)
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, cached_property):
            return [value.func]
        if isinstance(value, MappingProxyType):
            return [dict(value)]
        if isinstance(value, _STATELESS_TYPES) or any(value is stream for stream in (sys.stdout, sys.stderr)):
            return []
        return [*super()._list_parts(value), *_list_further_parts(value)]


def _list_further_parts(value: Any) -> list[Any]:
    """Return what `ObjectHasher` omits of an object."""
    if isinstance(value, CodeType):
        return [value.co_varnames, value.co_argcount, value.co_kwonlyargcount]
    if isinstance(value, torch.Tensor):
        return [value.requires_grad]
    try:
        reduction = value.__reduce_ex__(_PICKLE_PROTOCOL)
    except Exception as error:
        raise UserError(f"it uses a {type(value).__name__}, whose state cannot be read.") from error
    # A string is the name of a global, such as a function of an extension module.
    return [getattr(value, "__module__", None)] if isinstance(reduction, str) else []


def _identify_library(module_name: str) -> list[str]:
    """Return an installed module's name, version and file hash, since a reinstall need not change the version."""
    package = module_name.partition(".")[0]
    if package == "rslossbench" or package in sys.stdlib_module_names:
        return [module_name]
    path = Path(getattr(sys.modules[module_name], "__file__", None) or "")
    file_hash = hash_file(path) if path.suffix == ".py" and path.is_file() else ""
    return [module_name, str(getattr(sys.modules.get(package), "__version__", "")), file_hash]


def _list_module_parts(module: ModuleType) -> list[Any]:
    if sys.modules.get(module.__name__) is module and not is_user_code(module.__name__):
        return _identify_library(module.__name__)
    if module.__name__.startswith("torch."):  # a namespace of torch that is not in sys.modules
        return [module.__name__, torch.__version__]
    return [sorted((name, item) for name, item in vars(module).items() if not name.startswith("__"))]


def _list_class_parts(cls: type) -> list[Any]:
    module_name = str(cls.__module__)
    if not is_user_code(module_name):
        # `exec` and `type` attribute a user's class to a module such as builtins or abc.
        functions = (item for item in vars(cls).values() if isinstance(item, FunctionType))
        is_exported = getattr(sys.modules[module_name], cls.__name__, None) is cls
        if is_exported or not any(map(_is_user_function, functions)):
            attributes = {} if is_exported else {k: v for k, v in vars(cls).items() if type(v) in (int, float, str)}
            return [_identify_library(module_name), cls.__qualname__, attributes]
    attributes = {name: item for name, item in vars(cls).items() if is_declared_attribute(name, item)}
    attributes.pop("_backward_cls", None)  # of an autograd function, with a number that counts its definitions
    return [cls.__bases__, attributes, vars(cls).get("__call__"), vars(cls).get("__pydantic_fields__")]


def _is_user_function(function: FunctionType) -> bool:
    return is_user_code(str(function.__globals__.get("__name__")))


def _list_function_parts(function: FunctionType) -> list[Any]:
    parts: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has not been assigned
            parts.append(cell.cell_contents)
    if not _is_user_function(function):
        return [*parts, _identify_library(function.__globals__["__name__"]), function.__code__.co_qualname]
    # Unlike co_names, this omits attribute names, which a notebook may also have as unrelated variables.
    names = {name for name, _ in _iter_instructions(function.__code__, "LOAD_GLOBAL", "LOAD_NAME")}
    if dynamic_lookups := names & _DYNAMIC_LOOKUPS:
        raise UserError(f"{function.__qualname__} calls {min(dynamic_lookups)}().")
    variables = {name: function.__globals__[name] for name in sorted(names) if name in function.__globals__}
    return [*parts, function.__code__, vars(function), variables, list(_iter_imported_user_modules(function))]


def _iter_instructions(code: CodeType, *opnames: str) -> Iterator[tuple[str, list[dis.Instruction]]]:
    """Yield the argument and the two predecessors of each of these instructions, also in nested functions."""
    instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if instruction.opname in opnames:
            yield instruction.argval, instructions[index - 2 : index]
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _iter_instructions(constant, *opnames)


def _iter_imported_user_modules(function: FunctionType) -> Iterator[Any]:
    """Yield the user's modules that `function` imports when it is called, and their files, which a worker imports."""
    for name, (level, from_list) in _iter_instructions(function.__code__, "IMPORT_NAME"):
        full_name = resolve_name("." * level.argval + name, function.__globals__.get("__package__"))
        package = full_name.partition(".")[0]
        if is_user_code(package) if package in sys.modules else find_user_package(package):
            __import__(full_name, fromlist=from_list.argval or ())
            yield from (import_module(full_name), getattr(sys.modules[full_name], "__file__", None))
