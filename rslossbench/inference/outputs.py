"""The files that `predict` writes for one image or mosaic, and the checks that precede any write."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from rslossbench._utils.hashing import hash_json
from rslossbench._utils.ownership import OutputConflictError, get_relative_path, replace_files
from rslossbench._utils.text import format_count, normalize_text
from rslossbench.data.io.discovery import FileMatch
from rslossbench.data.io.gdal import open_gdal_dataset
from rslossbench.data.io.geopackage import GeoPackageOutput
from rslossbench.data.io.geotiff_output import GeoTiffOutput, translate_to_os_error
from rslossbench.data.io.grid import Grid
from rslossbench.errors import UserError

type OutputKind = Literal["class map", "polygons", "probabilities"]
type OutputPaths = Mapping[OutputKind, Path]


@dataclass(frozen=True)
class PredictionOutputs:
    """The files of one image or mosaic."""

    files: Mapping[OutputKind, GeoTiffOutput | GeoPackageOutput]
    file_states: Sequence[tuple[int, int] | None]
    """The size and modification time of each existing file before it was validated."""

    @classmethod
    def create(cls, run_ids: Sequence[str], images: Sequence[FileMatch], grid: Grid, paths: OutputPaths) -> Self:
        """Create the outputs that the runs with `run_ids` write for the files `images`, on `grid`."""

        def create_output(kind: OutputKind, path: Path) -> GeoTiffOutput | GeoPackageOutput:
            # An image is identified by its path and extent, so that its map can be updated after it was corrected.
            image_paths = [
                [normalize_text(get_relative_path(image_path, path.parent)), image.variable]
                for image in images
                for image_path in image.paths
            ]
            image_hash = hash_json([image_paths, grid.shape, grid.transform])
            owner = {"run": ",".join(sorted(run_ids)), "image": image_hash, "kind of output": kind}
            return (GeoPackageOutput if kind == "polygons" else GeoTiffOutput)(path, owner)

        files = {kind: create_output(kind, path) for kind, path in paths.items()}
        return cls(files, list(map(_get_file_state, paths.values())))

    def __iter__(self) -> Iterator[GeoTiffOutput | GeoPackageOutput]:
        return iter(self.files.values())

    @contextmanager
    def replace_files(self) -> Iterator[dict[OutputKind, Path]]:
        """Yield a temporary path for each output. If the block succeeds, replace the files and delete their sidecars.

        Raises:
            UserError: If a write fails, or a file has changed since it was validated.
        """
        with replace_files([output.path for output in self]) as temporary_paths:
            yield dict(zip(self.files, temporary_paths, strict=True))
            for output, file_state in zip(self, self.file_states, strict=True):
                if _get_file_state(output.path) not in (file_state, None):
                    # A GIS may only have added overviews.
                    output.validate_replaceable(overwrite=False)
            for path in (path for output in self for path in output.sidecar_paths):
                if os.path.lexists(path):
                    path.unlink()


def validate_outputs(outputs: Sequence[PredictionOutputs], input_paths: Sequence[Path], overwrite: bool) -> None:
    """Raise `UserError` if an output would replace an input, another output, or a file that may not be replaced."""
    files = [file for image_outputs in outputs for file in image_outputs]
    resolved_paths = set()
    for file in files:
        if (resolved_path := file.path.resolve()) in resolved_paths:
            raise UserError(
                f"Two outputs would both be {file.path}. Give --probabilities a separate path, and pass images with "
                "the same filename as one quoted glob."
            )
        resolved_paths.add(resolved_path)
    if existing_paths := _get_paths_by_file_id(path for file in files for path in (file.path, *file.sidecar_paths)):
        for file_id in _get_paths_by_file_id(_iter_input_files(input_paths)).keys() & existing_paths.keys():
            raise UserError(
                f"{existing_paths[file_id]} is one of the images, and would be overwritten. Choose another output path."
            )
    errors = []
    for file in files:
        try:
            file.validate_replaceable(overwrite)
        except OutputConflictError as error:
            errors.append(str(error))
    if errors:
        suffix = f" {format_count(len(errors) - 1, 'more file')} would also be replaced." if errors[1:] else ""
        raise OutputConflictError(errors[0] + suffix)


def _get_file_state(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        stat = path.stat()
        return stat.st_size, stat.st_mtime_ns
    return None


def _get_paths_by_file_id(paths: Iterable[Path]) -> dict[tuple[int, int], Path]:
    """Index the paths that exist by device and inode, which links and other letter case do not change."""
    paths_by_id = {}
    for path in paths:
        with suppress(OSError):
            stat = path.stat()
            paths_by_id[stat.st_dev, stat.st_ino] = path
    return paths_by_id


def _iter_input_files(paths: Sequence[Path]) -> Iterator[Path]:
    """Yield `paths` and, recursively, the sources of those that are VRT files."""
    pending_paths, visited_paths = list(paths), set()
    while pending_paths:
        yield (path := pending_paths.pop())
        if path.suffix.lower() == ".vrt" and path.resolve() not in visited_paths:
            visited_paths.add(path.resolve())
            with suppress(OSError), translate_to_os_error(), open_gdal_dataset(path) as dataset:
                pending_paths += map(Path, dataset.files)
