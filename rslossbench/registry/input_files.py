"""Hashes the data files that a user's loss or model names, such as a table of class weights or a checkpoint."""

import ast
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from rslossbench._utils.hashing import hash_file

_IGNORED_SUFFIXES = ("", ".log")  # a log changes with each run, and a word without a suffix is rarely a filename


def hash_named_files(texts: Iterable[str], directories: Iterable[Path] = ()) -> dict[str, list[str]]:
    """Return the hashes of the files that each text names.

    Args:
        texts: Any strings. Since code joins paths, a filename is also looked up in each text that is a directory.
        directories: Where relative paths start, besides the working directory.
    """
    paths = {text: os.path.expanduser(text) for text in texts}  # noqa: PTH111 (does not raise)
    bases = {os.curdir, *map(str, directories)}
    bases.update(filter(os.path.isdir, [os.path.join(base, path) for base in bases for path in paths.values()]))  # noqa: PTH118
    hashes = {}
    for text, path in paths.items():
        if PurePath(path).suffix not in _IGNORED_SUFFIXES:
            candidates = [path, *(f"{base}/{path}" for base in bases)]  # f"{directory}/a.npy" has the literal "/a.npy"
            hashes[text] = sorted({hash_file(Path(file)) for file in filter(os.path.isfile, candidates)})
    return {text: hashes[text] for text in sorted(hashes) if hashes[text]}


def hash_files_in_options(options: Iterable[Any]) -> dict[str, list[str]]:
    """Return the hashes of the files that option values name."""
    return hash_named_files(str(value) for value in options if isinstance(value, str | PurePath))


def hash_files_in_code(files: list[Path]) -> dict[str, list[str]]:
    """Return the hashes of the data files that the string literals of these Python files name."""
    texts = {text for file in files for text in _iter_string_literals(file) if not text.endswith(".py")}
    return hash_named_files(texts, {file.parent for file in files})


def _iter_string_literals(file: Path) -> Iterator[str]:
    """Skip the block under `if __name__ == "__main__"`, whose output files would change the run id."""
    with suppress(SyntaxError):  # a package may contain files that are never imported
        for statement in ast.parse(file.read_bytes(), file).body:
            if not (isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)):
                constants = (node.value for node in ast.walk(statement) if isinstance(node, ast.Constant))
                yield from (constant for constant in constants if isinstance(constant, str))
