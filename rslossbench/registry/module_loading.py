"""Imports the file or module of an import path, and hashes its code."""

import ast
import os
import site
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module, invalidate_caches
from importlib.util import cache_from_source, find_spec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from rslossbench._utils.hashing import hash_code, hash_json, hash_python_files, hash_syntax_tree
from rslossbench._utils.text import find_stored_path
from rslossbench.errors import UserError

MAIN_GUARD_HINT = 'Put the calls to rslossbench under `if __name__ == "__main__":`.'
FILE_MODULE_PREFIX = "_rslossbench_file_"
"""The start of the name of a module that `import_file` creates."""

# Hashing all files of these takes seconds, so their version stands for all but the named module.
_LARGE_LIBRARIES = ("torch", "timm", "torchvision", "sklearn")
# Marks the entries that this module adds to sys.path, in a way that a worker process inherits with the path.
_USER_ENTRY_SUFFIX = os.sep + os.curdir
_START_TIME = time.time()

_executing_files: ContextVar[tuple[Path, ...]] = ContextVar("executing_files", default=())


class LoadedModule(NamedTuple):
    """A module, the hash of its code, and the user's files that the hash covers."""

    module: ModuleType
    source_hash: str
    files: list[Path]


@dataclass(frozen=True)
class SourceFile:
    """A Python file at the resolved `path`, with the files beside it that it imports. Nothing is executed."""

    path: Path

    @cached_property
    def code(self) -> bytes:
        """The content of the file."""
        return self.path.read_bytes()

    @cached_property
    def package_parts(self) -> tuple[str, ...]:
        """The directories that the file's relative imports need as packages, outermost first."""
        nodes = ast.walk(ast.parse(self.code, self.path))
        depth = max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
        while 0 < depth < len(self.path.parents) - 1 and (self.path.parents[depth] / "__init__.py").is_file():
            depth += 1
        return self.path.parts[-1 - depth : -1]

    @property
    def search_directory(self) -> Path:
        """The directory from which the file's absolute imports are resolved."""
        return self.path.parents[len(self.package_parts)]

    @cached_property
    def dependencies(self) -> list[Path]:
        """The other files below `search_directory` that the file imports, directly or indirectly."""
        files = [self.path]
        if self.package_parts:
            files += (self.search_directory / self.package_parts[0]).rglob("*.py")
        return sorted(_find_imported_files(files, self.search_directory) - {self.path})

    @cached_property
    def source_hash(self) -> str:
        """A hash of the code of the file and its dependencies."""
        return hash_json(list(map(hash_syntax_tree, (self.code, *map(Path.read_bytes, self.dependencies)))))


def import_file(path: Path) -> LoadedModule:
    """Execute a file anew, with the user's files that it imports, so that an edit also takes effect in a notebook."""
    if not (path := find_stored_path(path)).is_file():
        raise UserError(f"There is no file {path}.")
    file = SourceFile(path := path.resolve())
    if path in _executing_files.get():
        raise UserError(f"{path} loads a component from itself while it is imported. {MAIN_GUARD_HINT}")
    module = ModuleType(f"{FILE_MODULE_PREFIX}{file.source_hash[:16]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    if file.package_parts:
        module.__package__ = ".".join(file.package_parts)
    _add_search_directory(file.search_directory)
    files = [path, *file.dependencies]
    token = _executing_files.set((*_executing_files.get(), path))
    try:
        with _import_anew(file.dependencies, file.search_directory, files):
            exec(compile(file.code, path, "exec"), vars(module))
    finally:
        _executing_files.reset(token)
    return LoadedModule(module, file.source_hash, files)


def import_named_module(name: str) -> LoadedModule:
    """Import a module that is installed, or in the working directory. A user's module is executed anew."""
    if Path(f"{name}.py").is_file():
        return import_file(Path(f"{name}.py"))
    _add_search_directory(Path.cwd())
    package = name.partition(".")[0]
    spec = find_spec(package)
    directories = list(map(Path, spec.submodule_search_locations or ())) if spec else []
    if len(directories) == 1 and is_user_location(package, directories[0]):
        files = sorted(directories[0].rglob("*.py"))
        files += sorted(_find_imported_files(files, directories[0].parent).difference(files))
        with _import_anew(files, directories[0].parent, files):
            return LoadedModule(import_module(name), hash_python_files(files), files)
    module = import_module(name)
    if not directories and is_user_module(module):
        return import_file(Path(str(module.__file__)))
    return LoadedModule(module, hash_code(name if package in _LARGE_LIBRARIES else package), [])


def find_user_package(package: str) -> Path | None:
    """Return the directory or file of a top-level `package`, or None if it is a library or cannot be found."""
    with suppress(ImportError, ValueError):
        spec = find_spec(package)
        location = spec and next(iter(spec.submodule_search_locations or ()), spec.has_location and spec.origin)
        if location and is_user_location(package, Path(location)):
            return Path(location)
    return None


def iter_external_files(files: list[Path]) -> Iterator[tuple[Path, list[Path]]]:
    """Yield the location and the files of each package of the user that `files` import through `sys.path`."""
    own_names = {name for file in files for name in (file.stem, file.parent.name)}
    for package in sorted({name for file in files for name in _list_imported_packages(file)} - own_names):
        if location := find_user_package(package):
            package_files = [location] if location.suffix == ".py" else list(location.rglob("*.py"))
            yield location, sorted(_find_imported_files(package_files, location.parent).difference(files))


def is_importing_file() -> bool:
    """Return whether the caller is the top-level code of a file that an import path names."""
    return bool(_executing_files.get())


def is_user_module(module: ModuleType) -> bool:
    """Return whether `module` was loaded from a file outside the standard library and the installed packages."""
    file = getattr(module, "__file__", None)
    return bool(file) and not _is_installed(Path(str(file)))


def is_user_code(module_name: str) -> bool:
    """Return whether the module of this name may be edited or redefined, as `__main__` and a user's files may."""
    module = sys.modules.get(module_name)
    if module is None or module_name == "__main__":
        return True
    package = module_name.partition(".")[0]
    location = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    if location is None:  # built into the interpreter or into an extension module, or created at run time
        return package not in sys.stdlib_module_names and (package == module_name or is_user_code(package))
    return is_user_location(package, Path(location))


def is_user_location(package: str, path: Path) -> bool:
    """Return whether a top-level `package` that has a file at `path` belongs to the user rather than to a library."""
    # A cluster's environment modules add site-packages directories through PYTHONPATH.
    is_library = package in ("rslossbench", "numpy", *_LARGE_LIBRARIES) or "site-packages" in path.parts
    return not (is_library or _is_installed(path))


def _is_installed(path: Path) -> bool:
    library_directories = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return any(map(path.is_relative_to, library_directories))


@contextmanager
def _import_anew(files: list[Path], directory: Path, importing_files: list[Path]) -> Iterator[None]:
    """Within the block, import `files` of `directory` anew, and the user's packages that `importing_files` import.

    Such a package then gets its modules back unless it was edited, since the caller may hold and pickle their objects.
    """
    _unload_files(files, directory)
    unedited_modules: dict[str, ModuleType] = {}
    for location, external_files in iter_external_files(importing_files):
        # A library that is installed as editable may fail if it is imported twice, as its registries reject duplicates.
        if not hasattr(sys.modules.get(location.stem), "__version__"):
            modules = _unload_files(external_files, location.parent)
            if all(file.stat().st_mtime < _START_TIME for file in external_files):
                unedited_modules |= modules
    try:
        yield
    finally:
        sys.modules.update(unedited_modules)


def _unload_files(files: list[Path], directory: Path) -> dict[str, ModuleType]:
    """Make the next import of `files`, which are below `directory`, read them again. Return the unloaded modules."""
    top_level_names = {file.relative_to(directory).parts[0].removesuffix(".py") for file in files}
    names = [name for name in sys.modules if name.partition(".")[0] in top_level_names and is_user_code(name)]
    for file in files:
        with suppress(OSError):  # Python reuses bytecode after an edit that keeps the size, within the same second
            Path(cache_from_source(str(file))).unlink()
    return {name: sys.modules.pop(name) for name in names}


def _add_search_directory(directory: Path) -> None:
    """Append to `sys.path`, where it shadows no library. It stays there, since a function may import when called."""
    user_entries = [entry for entry in sys.path if str(entry).endswith(_USER_ENTRY_SUFFIX)]
    other_entries = [entry for entry in sys.path if entry not in user_entries]
    if str(directory) not in other_entries:
        sys.path[:] = [*other_entries, *dict.fromkeys([f"{directory}{_USER_ENTRY_SUFFIX}", *user_entries])]
    invalidate_caches()


def _find_imported_files(files: list[Path], directory: Path) -> set[Path]:
    """Return `files`, with the files below `directory` that they import directly or indirectly."""
    visited, pending, packages = set(files), list(files), {"rslossbench"}
    while pending:
        for package in _list_imported_packages(pending.pop()) - packages:
            packages.add(package)
            new_files = {*directory.glob(f"{package}.py"), *directory.glob(f"{package}/**/*.py")} - visited
            visited |= new_files
            pending += new_files
    return visited


def _list_imported_packages(path: Path) -> set[str]:
    names = []
    with suppress(SyntaxError):  # a package may contain files that are never imported
        for node in ast.walk(ast.parse(path.read_bytes(), path)):
            names += [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) and node.module else []
    return {name.partition(".")[0] for name in names}
