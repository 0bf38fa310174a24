"""The directory tree that `data init` scans: its files, their rasters, and globs that select them."""

import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PurePosixPath

import numpy as np

from rslossbench._utils.text import normalize_text
from rslossbench.data.dataset_file.drafting.name_hints import get_name_role, get_name_split
from rslossbench.data.io.band_files import BandScene
from rslossbench.data.io.band_names import BandNames
from rslossbench.data.io.discovery import FileMatch, find_files
from rslossbench.data.io.grid import Grid
from rslossbench.data.io.images import ImageReader, Reading
from rslossbench.data.io.raster import UPRIGHT, RasterSource
from rslossbench.data.io.scene_files import find_scene_files
from rslossbench.data.io.tiles import TileFile
from rslossbench.data.io.warp import GridPair
from rslossbench.data.value_profile import ValueProfile
from rslossbench.errors import UserError

type Files = Sequence[FileMatch]
type Pattern = str | tuple[str, ...]
"""A path or glob, or one for each band."""

MAX_INDIVIDUAL_FILES = 8
"""Up to this many files or directories may be unrelated to each other. More are assumed to be tiles of one dataset."""

UNDECODABLE_BYTE = re.compile(r"[\ud800-\udfff]")
"""A byte of a path that is not UTF-8. GDAL cannot open such a path, and TOML cannot represent it."""

_FILL_VALUES = (-9999, -32767, -32768, -99999)


@dataclass(frozen=True)
class ImageInfo:
    """An image as the loader reads it. `band_count` and `band_names` include a band that is tagged as alpha.

    `fill_value` is a usual nodata value that occurs in the image, but that the file does not declare.
    `profile` describes a few rows of a floating-point image.
    """

    raster: RasterSource
    grid: Grid
    band_count: int
    dtype: str
    has_alpha_tag: bool
    band_names: BandNames
    fill_value: int | None
    profile: ValueProfile | None
    is_tms: bool = False


def get_file_key(file: FileMatch) -> tuple[Path, str | None]:
    """Return what identifies a raster regardless of the glob that matched it."""
    return file.path, file.variable


def partition_items[T](items: Iterable[T], get_key: Callable[[T], Hashable]) -> list[list[T]]:
    """Partition `items` by key, in the order of each key's first item."""
    partitions = defaultdict(list)
    for item in items:
        partitions[get_key(item)].append(item)
    return list(partitions.values())


class FileTree:
    """The files in a directory tree, and the remarks about those that cannot be used.

    Args:
        root: The resolved directory to scan.
        base_directory: The resolved directory of the dataset file. Globs are relative to it if it contains `root`.
    """

    def __init__(self, root: Path, base_directory: Path) -> None:
        self.root = root
        self.base_directory = base_directory
        prefix = root.relative_to(base_directory) if root.is_relative_to(base_directory) else root
        self._prefix = PurePosixPath(prefix.as_posix()).parts
        self._examples_by_reason: dict[str, dict[str, None]] = defaultdict(dict)
        self._rasters: dict[tuple[type, Path, str | None], RasterSource] = {}
        self._mentioned_paths: set[Path] = set()
        self._inspect_raster = cache(self._read_image_info)
        self._find_files = cache(partial(find_files, base_directory=base_directory))

    def list_files(self) -> list[FileMatch]:
        """Return all files, except hidden ones and the contents of run directories."""
        files, visited_directories = [], set()
        for directory_name, subdirectory_names, file_names in os.walk(self.root, followlinks=True):
            directory = Path(directory_name)
            is_output = directory.name in ("runs", "__MACOSX") or {"config.json", "environment.json"} <= {*file_names}
            if (is_output and directory != self.root) or directory.resolve() in visited_directories:
                subdirectory_names.clear()
                continue
            visited_directories.add(directory.resolve())
            subdirectory_names[:] = sorted(name for name in subdirectory_names if not name.startswith("."))
            for name in sorted(file_names):
                if not name.startswith(".") and (path := directory / name).is_file():
                    files.append(
                        FileMatch(path, normalize_text(self.get_relative_path(path).with_suffix("").as_posix()))
                    )
        return files

    def get_relative_path(self, path: Path) -> PurePosixPath:
        """Return `path` relative to the root."""
        return PurePosixPath(*path.parts[len(self.root.parts) :])

    def get_raster(self, file: FileMatch) -> RasterSource:
        """Return the raster of `file`. Its metadata is read once, and its orientation tag is applied."""
        key = type(file), file.path, file.variable
        if key not in self._rasters:
            self._rasters[key] = file.create_raster().with_orientation("apply")
        return self._rasters[key]

    def inspect_image(self, image: FileMatch, mask: FileMatch | None = None) -> ImageInfo | None:
        """Return None, and record the error, if `image` is unreadable. The shape of `mask` resolves its axis order."""
        try:
            raster = self.get_raster(image)
            if mask:
                mask_shape = self.get_raster(mask).metadata.grid.shape
                raster = raster.resolve_axis_order(lambda height, width, _: (height, width) == mask_shape)
                if (
                    raster.metadata.orientation != UPRIGHT
                    and raster.metadata.grid.shape == mask_shape[::-1] != mask_shape
                ):
                    raster = raster.with_orientation("ignore")
        except UserError as error:
            self.add_error(error)
            return None
        return self._inspect_raster(raster, isinstance(image, TileFile) and image.is_tms)

    def _read_image_info(self, raster: RasterSource, is_tms: bool) -> ImageInfo | None:
        try:
            metadata = raster.metadata
            reader = ImageReader(raster, Reading(), GridPair(metadata.grid, metadata.grid), has_alpha_mask=False)
            height = metadata.grid.height
            rows = [height - 1] if reader.dtype.kind == "u" else [0, height // 2, height - 1]
            with reader.open() as read_rows:  # a truncated file lacks its last row
                windows = [read_rows(slice(row, row + 1)) for row in rows]
        except UserError as error:
            self.add_error(error)
            return None
        fill_value, profile = None, None
        if reader.dtype.kind != "u":
            values = np.concatenate([pixels[0] if mask is None else pixels[mask] for pixels, mask in windows])
            is_fill = np.isin(values, _FILL_VALUES)
            if is_fill.any() and metadata.nodata is None:
                fill_value = int(values[is_fill][0])
            if reader.dtype.kind == "f":
                profile = ValueProfile.from_values([reader.dtype.name], values[~is_fill.any(axis=1)])
        has_alpha_tag = reader.undecided_alpha_index is not None
        return ImageInfo(
            raster,
            metadata.grid,
            reader.band_count,
            metadata.dtype,
            has_alpha_tag,
            reader.band_names,
            fill_value,
            profile,
            is_tms,
        )

    def add_remark(self, reason: str, files: Iterable[FileMatch]) -> None:
        """Record that `files` are not used. `reason` is the start of a sentence, such as "No labels were found for"."""
        for file in files:
            self._mentioned_paths.add(file.path)
            name = str(self.get_relative_path(file.path))
            self._examples_by_reason[reason][f"{name}:{file.variable}" if file.variable else name] = None

    def select_unmentioned(self, files: Files) -> list[FileMatch]:
        """Return the files that are in no remark so far."""
        return [file for file in files if file.path not in self._mentioned_paths]

    def add_error(self, error: Exception) -> None:
        """Record that a file is not used because reading it raised `error`, whose message names it."""
        self._examples_by_reason["Skipped:"][str(error).replace(f"{self.root}{os.sep}", "").rstrip(".")] = None

    def format_remarks(self) -> list[str]:
        """Return one sentence per reason, and one per error, up to a limit."""
        remarks = []
        for reason, examples in self._examples_by_reason.items():
            names = list(examples)[:MAX_INDIVIDUAL_FILES]
            if omitted_count := len(examples) - len(names):
                names.append(f"and {omitted_count:,} more")
            lines = names if reason == "Skipped:" else [", ".join(names)]
            remarks += [f"{reason} {line}." for line in lines]
        return remarks

    def partition_by_directory(self, files: Files) -> list[list[FileMatch]]:
        """Partition files by directory. Many siblings, or those that differ only in numbers, count as one."""

        def partition_at_depth(members: list[FileMatch], depth: int) -> Iterator[list[FileMatch]]:
            if direct_files := [file for file in members if len(file.path.parts) == depth + 1]:
                yield direct_files
            nested_files = [file for file in members if len(file.path.parts) > depth + 1]
            hints = {
                name: (get_name_role(name), get_name_split(name))
                for name in {file.path.parts[depth] for file in nested_files}
            }
            templates = {name: re.sub(r"\d+", "*", name) for name in hints}
            sibling_counts = Counter(hint for hint, _ in {(hints[name], templates[name]) for name in hints})
            keys = {
                name: hint if sibling_counts[hint] > MAX_INDIVIDUAL_FILES else templates[name]
                for name, hint in hints.items()
            }
            for partition in partition_items(nested_files, lambda file: keys[file.path.parts[depth]]):
                yield from partition_at_depth(partition, depth + 1)

        return list(partition_at_depth(list(files), len(self.root.parts)))

    def format_path(self, path: Path) -> str:
        """Return the text with which a dataset file refers to one file."""
        parts = self.get_relative_path(path).parts
        is_writable = all(_escape_name(name) == glob.escape(name) for name in (*self._prefix, *parts))
        file_pattern = parts[-1] if is_writable else _escape_name(parts[-1])
        return self._join_patterns([*map(_escape_name, parts[:-1]), file_pattern], path)

    def find_paths(self, pattern: Pattern) -> set[Path]:
        """Return all files that `pattern` matches."""
        patterns = [pattern] if isinstance(pattern, str) else pattern
        return {file.path for text in patterns for file in self._find_files(text)}

    def select_matches(self, pattern: Pattern, files: Files) -> list[FileMatch]:
        """Return those of `files` that `pattern` matches, under the names that the loader gives them."""
        paths = {path for file in files for path in file.paths}
        if isinstance(pattern, str):
            return [file for file in self._find_files(pattern) if file.path in paths]
        try:
            scenes = find_scene_files(pattern, self.base_directory, lambda file: file.path in paths)
        except UserError:
            return []
        expected_paths = {tuple(file.paths) for file in files}
        return [scene for scene in scenes if tuple(scene.paths) in expected_paths]

    def list_patterns(self, files: Files) -> list[Pattern]:
        """Return the result of `list_globs`, which for band files has one glob per band."""
        if not (scenes := [file for file in files if isinstance(file, BandScene)]):
            return list(self.list_globs(files))
        files_by_band = zip(*(scene.bands.values() for scene in scenes), strict=True)
        return list(zip(*map(self.list_globs, files_by_band), strict=True))

    def list_globs(self, files: Files) -> list[str]:
        """Return globs that match `files`, and possibly others, from the simplest to the narrowest.

        Args:
            files: Files at the same depth, with the same variable.
        """
        variable = f":{files[0].variable}" if files[0].variable else ""
        if len(files) == 1:
            return [self.format_path(files[0].path) + variable]
        directories = [self.get_relative_path(path).parts for path in {file.path.parent for file in files}]
        directory_patterns = [_list_name_patterns(set(names))[2] for names in zip(*directories, strict=True)]
        suffixes = {file.path.suffix.lower() for file in files}
        suffix = _escape_name(suffixes.pop()) if len(suffixes) == 1 else "" if "" in suffixes else ".*"
        stem_patterns = _list_name_patterns({file.path.stem for file in files})
        return [
            self._join_patterns([*directory_patterns, stem_pattern + suffix], files[0].path) + variable
            for stem_pattern in ["*", *stem_patterns[1:]]
        ]

    def _join_patterns(self, patterns: list[str], example: Path) -> str:
        """Prepend the root. The directories before the first wildcard are literal for the loader, so not escaped."""
        names = [*self._prefix, *self.get_relative_path(example).parts]
        patterns = [*map(_escape_name, self._prefix), *patterns]
        for index, name in enumerate(names[:-1]):
            if patterns[index] != glob.escape(name):
                break
            patterns[index] = name
        text = PurePosixPath(*patterns).as_posix()
        return f"./{text}" if re.match(r"[\s~]", text) else text  # the loader strips whitespace and expands ~


def _escape_name(name: str) -> str:
    """Return a glob for `name`. The loader would read a backslash as a separator."""
    return UNDECODABLE_BYTE.sub("[! -~]", glob.escape(name)).replace("\\", "?")


def _list_name_patterns(names: set[str]) -> list[str]:
    """Return four globs that match `names`: by nothing, their suffix, their prefix and suffix, and a role word."""
    if len(names) == 1:
        return [_escape_name(*names)] * 4
    prefix = os.path.commonprefix(list(names)).rstrip("0123456789")
    suffix = os.path.commonprefix([name[len(prefix) :][::-1] for name in names]).rstrip("0123456789")[::-1]
    words = [word for word in re.findall(r"[^\W\d_]+", min(names)) if get_name_role(word) or get_name_split(word)]
    common_word = next((word for word in reversed(words) if all(word in name for name in names)), None)
    prefix, suffix = _escape_name(prefix), _escape_name(suffix)
    return ["*", f"*{suffix}", f"{prefix}*{suffix}", f"*{common_word}*" if common_word else "*"]
