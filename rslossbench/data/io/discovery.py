"""Finding the files that match a glob, and pairing images with masks or other modalities by name."""

import fnmatch
import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from rslossbench._utils.filesystem import expand_user
from rslossbench._utils.text import find_stored_path, fold_name, normalize_text
from rslossbench.data.io.formats import as_raster_source, is_raster_file, split_variable
from rslossbench.data.io.raster import RasterSource
from rslossbench.errors import UserError

type Tokens = tuple[str | int, ...]
type _PairingKeys = tuple[Sequence[Hashable], Sequence[Hashable]]
type RasterOpener = Callable[[Path], RasterSource]
"""`as_raster_source`, or a function that calls it with options or caches its results."""

MASK_TOKENS = {"mask", "masks", "label", "labels", "lbl", "gt", "truth", "ann", "annotation", "annotations", "seg"}
_ROLE_TOKENS = MASK_TOKENS | {
    *("groundtruth", "target", "reference"),
    *("image", "images", "img", "im", "sat", "rgb", "ortho", "tile", "input", "hsi", "lidar"),
}
_MAX_LISTED_FILES = 3
_MAX_WILDCARDS = 7


@dataclass(frozen=True)
class FileMatch:
    """A file that a glob matched.

    Attributes:
        path: The file.
        name: The path relative to the glob's literal directory prefix, without the suffix, in Unicode form NFC.
        wildcard_text: The concatenated parts of `name` that the wildcards matched.
        variable: The variable of an array file, if the glob selects one.
    """

    path: Path
    name: str
    wildcard_text: str = ""
    variable: str | None = None

    @property
    def raster(self) -> Path | RasterSource:
        """The argument for `as_raster_source`."""
        return self._raster_path

    @property
    def paths(self) -> list[Path]:
        """The files that the raster is read from."""
        return [self.path]

    def create_raster(self, open_raster: RasterOpener = as_raster_source) -> RasterSource:
        """Return the raster, whose files are opened with `open_raster`."""
        return open_raster(self._raster_path)

    @property
    def _raster_path(self) -> Path:
        return Path(f"{self.path}:{self.variable}") if self.variable else self.path


def find_files(
    pattern: str, base_directory: Path, is_supported: Callable[[Path], bool] = is_raster_file
) -> list[FileMatch]:
    """Find the files that a path, a directory or a glob refers to, regardless of the Unicode form of their names.

    Args:
        pattern: A file, directory or glob, with either path separator. A glob's suffix is case-insensitive.
            Wildcards match neither hidden files nor `__MACOSX` directories.
        base_directory: The directory that a relative `pattern` starts from.
        is_supported: A filter for the matches of a directory, or of a glob without a literal suffix.

    Returns:
        The matches, sorted by path.
    """
    pattern, variable = split_variable(pattern.strip().replace("\\", "/"))
    literal_path = find_stored_path(base_directory / expand_user(pattern))
    if literal_path.is_file():
        return [FileMatch(literal_path, normalize_text(literal_path.stem), variable=variable)]
    if literal_path.is_dir():
        directory, pattern = literal_path, "*"
    else:
        directory, pattern = _split_literal_prefix(expand_user(pattern).as_posix(), base_directory)
    pattern = normalize_text(pattern)
    suffix = match[0] if (match := re.search(r"\.\w+\Z", pattern)) else ""
    stem_pattern = pattern.removesuffix(suffix)
    suffix_pattern = "".join(f"[{char.lower()}{char.upper()}]" if char.isalpha() else char for char in suffix)
    relative_paths = _iter_glob_matches(directory, (stem_pattern + suffix_pattern).split("/"))
    matches = []
    for relative_path in sorted(set(relative_paths), key=lambda text: (normalize_text(text), text)):
        path = directory / relative_path
        if path.is_file() and (suffix or is_supported(path)):
            name = normalize_text(relative_path.removesuffix(path.suffix))
            matches.append(FileMatch(path, name, _extract_wildcard_text(stem_pattern, name), variable))
    return matches


def _split_literal_prefix(pattern: str, base_directory: Path) -> tuple[Path, str]:
    """Split a glob into the directory that precedes its first wildcard and the remaining glob."""
    directory, parts = base_directory, list(PurePosixPath(pattern).parts)
    while len(parts) > 1:
        subdirectory = find_stored_path(directory / parts[0])
        # An existing directory such as "data [2020]" is a literal name, not a pattern.
        if glob.escape(parts[0]) != parts[0] and not subdirectory.is_dir():
            break
        directory, parts = subdirectory, parts[1:]
    return directory, "/".join(parts)


def _iter_glob_matches(directory: Path, parts: Sequence[str], prefix: str = "") -> Iterator[str]:
    """Yield the relative paths that match the components of a glob. The `glob` module compares code points."""
    part, *remaining_parts = parts
    if part == "**":
        yield from _iter_glob_matches(directory, remaining_parts or ["*"], prefix)
        part, remaining_parts = "*", list(parts)
    if glob.escape(part) == part:
        names = [part if part.isascii() else find_stored_path(directory / part).name]
    else:
        try:
            with os.scandir(directory) as entries:
                names = [entry.name for entry in entries if not remaining_parts or entry.is_dir()]
        except OSError:
            return
        hidden_prefixes = ("._" if part.startswith(".") else ".", "__MACOSX")
        names = [name for name in names if not name.startswith(hidden_prefixes)]
        names = [name for name in names if fnmatch.fnmatch(normalize_text(name), part)]
    for name in names:
        if remaining_parts:
            yield from _iter_glob_matches(directory / name, remaining_parts, f"{prefix}{name}/")
        else:
            yield prefix + name


def _extract_wildcard_text(pattern: str, name: str) -> str:
    if pattern == "*":
        return name
    literals = re.split(r"\*\*/|\*+|\?|\[[^]]+\]", pattern.removesuffix(".*"))
    if len(literals) - 1 > _MAX_WILDCARDS:  # backtracking would be slow, and such a glob does not isolate an id
        return name
    match = re.fullmatch("(.*?)".join(map(re.escape, literals)), name, re.DOTALL)
    if not match:
        return name
    text = ""
    for literal, group in zip(literals, match.groups(), strict=False):
        # Without a separator, 1/12 would equal 11/2.
        text += f"_{group}" if literal and text[-1:].isdigit() and group[:1].isdigit() else group
    return text


def pair_files[File: FileMatch](images: Sequence[FileMatch], others: Sequence[File], description: str) -> list[File]:
    """Pair each image with exactly one other file, by name.

    Args:
        images: The image files.
        others: The files of the masks or of another modality.
        description: The noun for a file of `others` in error messages, such as "mask".

    Returns:
        `others`, reordered to correspond to `images`.

    Raises:
        UserError: If a file is unpaired or its name is ambiguous.
    """
    if len(images) == len(others) == 1:
        return list(others)
    image_keys, other_keys = _select_pairing_keys(images, others)
    _validate_unique_keys(images, image_keys)
    _validate_unique_keys(others, other_keys)
    unpaired_others = dict(zip(other_keys, others, strict=True))
    unpaired_images = [image for image, key in zip(images, image_keys, strict=True) if key not in unpaired_others]
    paired_others = [unpaired_others.pop(key) for key in image_keys if key in unpaired_others]
    errors = []
    if unpaired_images:
        errors.append(f"No {description} for {format_paths(unpaired_images)}.")
    if unpaired_others:
        errors.append(f"No image for the {description} {format_paths(list(unpaired_others.values()))}.")
    if errors:
        raise UserError(
            f"{' '.join(errors)} Files are paired by name: add the missing files, or include the part in which the "
            "names differ in the globs."
        )
    return paired_others


def find_pairs(images: Sequence[FileMatch], others: Sequence[FileMatch]) -> list[tuple[FileMatch, FileMatch]]:
    """Return the pairs that `pair_files` would form, omitting the files that are unpaired or have ambiguous names."""
    image_keys, other_keys = _select_pairing_keys(images, others)
    key_counts, others_by_key = Counter([*image_keys, *other_keys]), dict(zip(other_keys, others, strict=True))
    return [
        (image, others_by_key[key])
        for image, key in zip(images, image_keys, strict=True)
        if key in others_by_key and key_counts[key] == 2
    ]


def tokenize_name(name: str) -> Tokens:
    """Split a name into case-folded words and integers."""
    tokens = re.findall(r"\d+|[^\W\d_]+", fold_name(name))
    return tuple(int(token) if token.isdecimal() else token for token in tokens)


def _select_pairing_keys(images: Sequence[FileMatch], others: Sequence[FileMatch]) -> _PairingKeys:
    """Return the keys of the strictest rule that forms the most pairs."""
    candidates = []
    for keys in _iter_pairing_keys(images, others):
        if (pair_count := _count_pairs(*keys)) == len(images):
            return keys
        candidates.append((pair_count, keys))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _iter_pairing_keys(images: Sequence[FileMatch], others: Sequence[FileMatch]) -> Iterator[_PairingKeys]:
    """Yield the keys of `images` and `others` under each pairing rule, from the strictest rule to the loosest."""

    def get_keys(get_key: Callable[[FileMatch], str]) -> tuple[list[str], list[str]]:
        return list(map(get_key, images)), list(map(get_key, others))

    yield get_keys(lambda file: file.name)
    yield get_keys(lambda file: fold_name(file.name))
    yield get_keys(lambda file: fold_name(file.wildcard_text or file.name))
    if any(len(file.paths) > 1 for file in (*images, *others)):  # band files are often in one directory per scene
        yield get_keys(lambda file: fold_name(file.name.partition("/")[0]))
    image_names, other_names = ([tokenize_name(file.name) for file in files] for files in (images, others))
    # austin1 must not be paired with chicago1: if only numbers would remain, a removed token must denote a role.
    image_tokens, other_tokens = (
        {token for name in names for token in name if isinstance(token, str)} for names in (image_names, other_names)
    )
    is_disjoint = image_tokens and other_tokens and image_tokens.isdisjoint(other_tokens)
    if is_disjoint and _ROLE_TOKENS.isdisjoint(image_tokens | other_tokens):
        return
    # Numbers are never removed, because they identify tiles: tile_1_5 must not be paired with tile_2_5.
    yield _remove_exclusive_tokens(image_names, other_names), _remove_exclusive_tokens(other_names, image_names)
    yield _remove_common_affixes(image_names), _remove_common_affixes(other_names)


def _remove_exclusive_tokens(names: Sequence[Tokens], other_names: Sequence[Tokens]) -> list[Tokens]:
    """Remove the text tokens, such as "sat" or "masks", that occur in all `names` and in none of `other_names`."""
    exclusive = set(names[0]).intersection(*names).difference(*other_names)
    return [tuple(token for token in name if isinstance(token, int) or token not in exclusive) for name in names]


def _remove_common_affixes(names: Sequence[Tokens]) -> list[Tokens]:
    """Remove the text tokens with which all `names` start or end."""
    prefix_length = _count_common_prefix_tokens(names)
    suffix_length = _count_common_prefix_tokens([name[::-1] for name in names])
    return [name[prefix_length : len(name) - suffix_length] for name in names]


def _count_common_prefix_tokens(names: Sequence[Tokens]) -> int:
    count = 0
    for tokens in zip(*names, strict=False):
        if len(set(tokens)) > 1 or isinstance(tokens[0], int):
            break
        count += 1
    return count


def _count_pairs(image_keys: Sequence[Hashable], other_keys: Sequence[Hashable]) -> int:
    """Count the keys that occur exactly once in both sequences."""
    other_counts = Counter(other_keys)
    return sum(count == other_counts[key] == 1 for key, count in Counter(image_keys).items())


def _validate_unique_keys(files: Sequence[FileMatch], keys: Sequence[Hashable]) -> None:
    if duplicate_keys := [key for key, count in Counter(keys).items() if count > 1]:
        duplicates = [file for file, key in zip(files, keys, strict=True) if key == duplicate_keys[0]]
        raise UserError(f"{format_paths(duplicates)} have the same name, so they cannot be paired. Narrow the glob.")


def format_paths(files: Sequence[FileMatch]) -> str:
    """List the first few files for an error message, with the number of the others."""
    text = ", ".join(str(file.path) for file in files[:_MAX_LISTED_FILES])
    omitted_count = len(files) - _MAX_LISTED_FILES
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text
