"""Writes class polygons to a GeoPackage in batches, with an ownership record in its metadata."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.filesystem import remove_path
from rslossbench._utils.ownership import RECORD_KEY, Output, OutputConflictError, OutputRecord, Owner

_LAYER_NAME = "classes"
_FIELD_NAMES = ["class", "class_index", "area_m2"]
_SIDECAR_SUFFIXES = ("-wal", "-shm", "-journal")
_FORMAT_VERSION = "1.2"  # GDAL before 3.7 warns about the default, 1.4


class PolygonBatch(NamedTuple):
    """Shapely polygons, with the class index and the area in square meters of each."""

    geometries: NDArray[np.object_]
    class_indices: NDArray[np.uint8]
    areas_m2: NDArray[np.float64]


class GeoPackageOutput(Output):
    """A GeoPackage with the record in its metadata. The digest covers the CRS, columns and rows of all its layers."""

    @property
    def sidecar_paths(self) -> list[Path]:
        """SQLite's journal files, which would be applied to the new file after a replacement."""
        path = self.path.resolve()
        return [path.with_name(path.name + suffix) for suffix in _SIDECAR_SUFFIXES]

    def read_record(self) -> OutputRecord | None:
        """Return the record in the metadata."""
        import pyogrio

        with suppress(OSError), _translate_to_os_error():
            metadata = pyogrio.read_info(self.path.absolute(), layer=_LAYER_NAME)["dataset_metadata"]
            return OutputRecord.parse((metadata or {}).get(RECORD_KEY))
        return None

    def compute_digest(self) -> str:
        """Return the digest. A layer that the user added, such as a GIS's table of styles, changes it."""
        digest, uri = hashlib.sha256(), f"{self.path.absolute().as_uri()}?mode=ro"
        with _translate_to_os_error(), closing(sqlite3.connect(uri, uri=True)) as database:
            for name, crs_id in database.execute("SELECT table_name, srs_id FROM gpkg_contents ORDER BY 1").fetchall():
                escaped_name = name.replace('"', '""')
                rows = database.execute(f'SELECT * FROM "{escaped_name}"')
                digest.update(repr((name, crs_id, rows.description)).encode())
                for row in rows:
                    for value in row:
                        digest.update(value if isinstance(value, bytes) else f"{value!r},".encode())
        return digest.hexdigest()

    def validate_replaceable(self, overwrite: bool) -> None:
        """Also name the layers that a replacement would delete, since a GIS's "overwrite" replaces only one layer."""
        import pyogrio

        try:
            super().validate_replaceable(overwrite)
        except OutputConflictError as error:
            names = []
            with suppress(OSError), _translate_to_os_error():
                if self.path.is_file():
                    names = [name for name, _ in pyogrio.list_layers(self.path.absolute()) if name != _LAYER_NAME]
            suffix = f" --overwrite replaces the entire file, and deletes these layers: {', '.join(names)}."
            raise OutputConflictError(f"{error}{suffix if names else ''}") from None


@contextmanager
def open_geopackage_writer(
    path: Path, owner: Owner, crs: str | None, classes: Sequence[str]
) -> Iterator[Callable[[PolygonBatch], None]]:
    """Create a GeoPackage with one layer of polygons, and store its ownership record when the block exits.

    Args:
        path: The file to create, usually a temporary path of `replace_files`.
        owner: The owner to record.
        crs: The CRS of the polygons.
        classes: The name of each class index.

    Yields:
        A function that appends polygons.

    Raises:
        OSError: If the file cannot be written.
    """
    import pyogrio.raw
    import shapely

    staging_path = path.absolute().with_name(f"{path.name}.gpkg")  # GDAL warns about any other suffix
    names = np.array(classes, dtype=object)

    def write_batch(batch: PolygonBatch, **options: Any) -> None:
        fields = [names[batch.class_indices], batch.class_indices.astype(np.int32), batch.areas_m2]
        options |= {"layer": _LAYER_NAME, "driver": "GPKG", "geometry_type": "Polygon", "crs": crs}
        with _translate_to_os_error():
            pyogrio.raw.write(str(staging_path), shapely.to_wkb(batch.geometries), fields, _FIELD_NAMES, **options)

    feature_count = 0

    def append_batch(batch: PolygonBatch) -> None:
        nonlocal feature_count
        if len(batch.geometries):
            write_batch(batch, append=True)
            feature_count += len(batch.geometries)

    empty_batch = PolygonBatch(np.empty(0, object), np.empty(0, np.uint8), np.empty(0))
    try:
        write_batch(empty_batch, dataset_options={"VERSION": _FORMAT_VERSION})
        yield append_batch
        output = GeoPackageOutput(staging_path, owner)
        record = OutputRecord(owner, output.compute_digest())
        write_batch(empty_batch, append=True, dataset_metadata={RECORD_KEY: record.serialize()})
        # pyogrio does not raise if closing the file fails.
        with _translate_to_os_error():
            stored_count = pyogrio.read_info(staging_path)["features"]
        if stored_count != feature_count or output.read_record() != record:
            raise OSError("the file is incomplete. Check the free disk space and the file size limit")
        staging_path.replace(path)
    finally:
        for suffix in ("", *_SIDECAR_SUFFIXES):
            remove_path(staging_path.with_name(staging_path.name + suffix))


@contextmanager
def _translate_to_os_error() -> Iterator[None]:
    from pyogrio.errors import DataLayerError, DataSourceError

    try:
        yield
    except (DataLayerError, DataSourceError, sqlite3.Error) as error:
        raise OSError(str(error).rstrip(".")) from None
