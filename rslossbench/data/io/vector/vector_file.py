"""Reading the features of one layer of a GeoJSON file, shapefile, GeoPackage or another format of GDAL."""

import codecs
import json
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.hashing import hash_file
from rslossbench._utils.text import fold_name
from rslossbench.data.io.errors import translate_errors
from rslossbench.data.io.grid import Points
from rslossbench.data.io.vector.shapes import Geometries
from rslossbench.errors import UserError, make_unknown_name_error

GDAL_SUFFIXES = (".geojson", ".shp", ".gpkg", ".kml", ".kmz", ".fgb", ".gml")
ENCODING_HINT = "Set the file's text encoding, as in encoding = 'gbk', 'cp1252' or 'utf-8'."

_JSON_SUFFIXES = (".geojson", ".json")
_MAX_EMPTY_GEOJSON_BYTES = 4096
_EMPTY_LAYER_INFO = {"features": 0, "fields": [], "dtypes": [], "crs": "EPSG:4326", "encoding": "", "driver": "GeoJSON"}
_SHAPEFILE_SIDECAR_SUFFIXES = (".dbf", ".prj", ".cpg")
_SHAPEFILE_LENGTH_OFFSET = 24
_MAX_UNFILTERED_FEATURES = 100_000  # a larger layer, such as a country's roads, is filtered by bounding box


def normalize_attribute_value(value: Any) -> str:
    """Convert an attribute value to a string that is equal for 3, 3.0 and "3", and for "Road" and "road "."""
    if value is None or value != value:  # NaN or NaT
        return "null"
    return fold_name(str(value)).strip().removesuffix(".0")


def read_json(path: Path, encoding: str | None = None) -> Any:
    """Parse a JSON file, which is Unicode unless `encoding` is set. Raises `UserError` if it is unreadable."""
    with translate_errors(path, OSError, ValueError, RecursionError), _translate_decoding_errors(path):
        content = path.read_bytes()
        return json.loads(content.decode(encoding).removeprefix("\ufeff") if encoding else content)


def is_empty_geojson(path: Path) -> bool:
    """Return whether a file is blank, an empty JSON value, or a feature collection without features."""
    if path.suffix.lower() not in _JSON_SUFFIXES:
        return False
    with suppress(OSError, ValueError, RecursionError):
        if path.stat().st_size <= _MAX_EMPTY_GEOJSON_BYTES:
            document = json.loads(path.read_bytes().removeprefix(codecs.BOM_UTF8).strip() or "null")
            if not isinstance(document, dict) or not document:
                return not document
            is_collection = document.get("type") == "FeatureCollection" or "features" in document
            return is_collection and not document.get("features")
    return False


def find_archive_members(path: Path) -> list[PurePosixPath]:
    """Return the vector files in a ZIP archive, or none if it is unreadable."""
    with suppress(OSError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        members = map(PurePosixPath, archive.namelist())
        # macOS adds a ._name file with the extended attributes of each file.
        return [member for member in members if member.suffix.lower() in GDAL_SUFFIXES and member.name[:2] != "._"]
    return []


@contextmanager
def _translate_decoding_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise UserError(f"The text in {path} is not valid {error.encoding.upper()}. {ENCODING_HINT}") from error


@dataclass(frozen=True)
class VectorFile:
    """One layer of a vector file.

    Attributes:
        path: The file.
        layer: The case-insensitive layer name. Required if the file has several layers.
        crs_override: A CRS that overrides the file's.
        encoding: A text encoding that overrides that of a shapefile or GeoJSON file.
    """

    path: Path
    layer: str | None = None
    crs_override: str | None = None
    encoding: str | None = None

    @cached_property
    def identity(self) -> Any:
        """A JSON-serializable value that changes with the content, and not with the file name."""
        # SQLite keeps a GeoPackage's latest edits in the -wal file while a GIS has it open.
        sidecars = [self.path.with_name(f"{self.path.name}-wal")]
        if self.path.suffix.lower() == ".shp":
            for suffix in _SHAPEFILE_SIDECAR_SUFFIXES:
                sidecar = self.path.with_suffix(suffix)
                sidecars.append(sidecar if sidecar.is_file() else self.path.with_suffix(suffix.upper()))
        paths = [self.path, *(sidecar for sidecar in sidecars if sidecar.is_file() and sidecar.stat().st_size)]
        # The only layer of a shapefile or GeoJSON file is named after the file.
        layer = self._layer_name if self.layer and len(self.layer_names) > 1 else None
        return [[hash_file(path) for path in paths], layer, self.crs_override, self.encoding]

    @cached_property
    def layer_names(self) -> list[str]:
        """The names of the file's layers that have geometries."""
        import pyogrio

        if self._is_empty_geojson:
            return [self.path.stem]
        with self._translate_errors():
            return [name for name, geometry_type in pyogrio.list_layers(self._source) if geometry_type is not None]

    @cached_property
    def info(self) -> dict[str, Any]:
        """The result of `pyogrio.read_info` for the layer."""
        import pyogrio

        if self._is_empty_geojson:  # GDAL rejects several forms of these
            return _EMPTY_LAYER_INFO
        with self._translate_errors():
            options = {"encoding": self._gdal_encoding, "force_feature_count": True, "force_total_bounds": True}
            return dict(pyogrio.read_info(self._source, self._gdal_layer, **options))

    @property
    def is_shapefile(self) -> bool:
        """Whether the file is a shapefile or an archive of one, whose declared encoding is often missing or wrong."""
        return bool(self.info["driver"] == "ESRI Shapefile")

    @cached_property
    def crs(self) -> str:
        """The layer's CRS. Raises `UserError` unless it is geographic or projected."""
        from pyproj import CRS
        from pyproj.exceptions import CRSError

        hint = "Set crs, as in crs = 'EPSG:32616'."
        if not (text := self.crs_override or self.info["crs"]):
            raise UserError(f"{self.path} has no CRS. {hint}")
        with suppress(CRSError):
            crs = CRS(text)
            if crs.is_geographic or crs.is_projected:
                return str(text)
        raise UserError(f"The CRS {text!r} of {self.path} is not a geographic or projected CRS known to PROJ. {hint}")

    @property
    def extent(self) -> Points | None:
        """The minimum and maximum corner of the layer's bounding box, or None if it has no geometries."""
        bounds = self.info["total_bounds"] if self.info["features"] else None
        return np.reshape(bounds, (2, 2)) if bounds is not None and np.isfinite(bounds).all() else None

    def read_features(
        self, field: str | None = None, region: Points | None = None
    ) -> tuple[Geometries, NDArray[np.object_]]:
        """Read the geometries and one attribute.

        Args:
            field: The case-insensitive name of the attribute.
            region: Points in the layer's CRS. Of a large layer, only features in their bounding box are read.

        Returns:
            The geometries, with None for a feature that has none, and the normalized attribute values, which are
            empty strings if `field` is None.

        Raises:
            UserError: If the field does not exist, or the file is corrupt or truncated.
        """
        feature_count, fields = self.info["features"], self.info["fields"]
        columns = [name for name in fields if field and fold_name(name) == fold_name(field)][:1]
        if field and not columns and self.extent is not None:
            hint = "" if field.isascii() else f"If these names are garbled: {ENCODING_HINT}"
            raise make_unknown_name_error(f"field of {self.path},", field, fields, hint)
        bbox = None
        if feature_count > _MAX_UNFILTERED_FEATURES and region is not None and len(region):
            bbox = (*region.min(axis=0), *region.max(axis=0))
        geometries, values_by_field = self.read_columns(columns, bbox=bbox)
        if self._is_truncated_shapefile() or (bbox is None and len(geometries) != feature_count):
            raise UserError(f"{self.path} or one of its sidecar files is truncated. Copy or export the files again.")
        self._validate_no_skipped_features()
        return geometries, np.array(values_by_field[columns[0]] if columns else [""] * len(geometries), dtype=object)

    def read_columns(self, fields: Sequence[str], **filters: Any) -> tuple[Geometries, dict[str, list[str]]]:
        """Return the geometries and the normalized values of `fields`. `filters` are passed to `pyogrio.raw.read`."""
        import shapely
        from pyogrio.raw import read

        if self._is_empty_geojson:
            return np.empty(0, dtype=object), {}
        with self._translate_errors():
            metadata, _, wkb, columns = read(
                self._source, self._gdal_layer, self._gdal_encoding, fields, force_2d=True, **filters
            )
        values = (list(map(normalize_attribute_value, column)) for column in columns)
        return shapely.from_wkb(wkb, on_invalid="fix"), dict(zip(metadata["fields"], values, strict=True))

    @cached_property
    def _is_empty_geojson(self) -> bool:
        return is_empty_geojson(self.path)

    @cached_property
    def _source(self) -> Path | str | bytes:
        """The argument from which pyogrio opens the file."""
        suffix = self.path.suffix.lower()
        if suffix in _JSON_SUFFIXES:
            with self.path.open("rb") as file:
                encoding = self.encoding or json.detect_encoding(file.read(4))
            if not encoding.startswith("utf-8"):  # the only encoding in which GDAL parses JSON
                return self.path.read_text(encoding=encoding).encode()
        if suffix == ".zip" and (members := find_archive_members(self.path)):
            # GDAL searches only the root of an archive, and opens a directory of shapefiles as layers.
            member = members[0] if len(members) == 1 else members[0].parent
            if len({member.parent for member in members}) > 1:
                raise UserError(f"{self.path} has vector files in several directories. Unpack it, and set path.")
            return f"/vsizip/{{{self.path.absolute()}}}/{member}".removesuffix("/.")
        return self.path

    @property
    def _gdal_layer(self) -> str | None:
        """None for transcoded JSON, whose layer pyogrio names anew at every read."""
        return None if isinstance(self._source, bytes) else self._layer_name

    @property
    def _gdal_encoding(self) -> str | None:
        """`encoding` as iconv spells it, for the formats that are not Unicode by definition."""
        if self.encoding is None or self.path.suffix.lower() not in (".shp", ".zip"):
            return None
        return codecs.lookup(self.encoding).name.replace("_", "-").removesuffix("-sig")

    @cached_property
    def _layer_name(self) -> str:
        names = self.layer_names
        if self.layer is None and not names:
            raise UserError(f"{self.path} contains no geometries. Export the file again.")
        if self.layer is None and len(names) > 1:
            raise UserError(f"{self.path} has the layers {', '.join(names)}. Select one, as in layer = {names[0]!r}.")
        requested_name = self.layer or names[0]
        if (name := {fold_name(name): name for name in names}.get(fold_name(requested_name))) is None:
            raise make_unknown_name_error(f"layer of {self.path},", requested_name, names)
        return name

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        from pyogrio.errors import DataLayerError, DataSourceError

        # GDAL warns about unclosed rings and duplicate feature ids, which are both harmless here.
        with (
            translate_errors(self.path, DataSourceError, DataLayerError, OSError),
            _translate_decoding_errors(self.path),
            warnings.catch_warnings(action="ignore", category=RuntimeWarning),
        ):
            yield

    def _validate_no_skipped_features(self) -> None:
        """Count the features of a GeoJSON file, because GDAL silently skips those whose type is not "Feature"."""
        feature_count = self.info["features"]
        if self.path.suffix.lower() not in _JSON_SUFFIXES or feature_count > _MAX_UNFILTERED_FEATURES:
            return
        if self.path.read_bytes().count(b'"geometry"') <= feature_count:  # avoids parsing the file again
            return
        document = read_json(self.path, self.encoding)
        features = document.get("features") if isinstance(document, dict) else None
        if isinstance(features, list) and len(features) > feature_count:
            raise UserError(
                f"Only {feature_count:,} of the {len(features):,} features of {self.path} are valid GeoJSON. "
                'Each must be an object with "type": "Feature".'
            )

    def _is_truncated_shapefile(self) -> bool:
        """Compare the file size with the header, because GDAL reads the lost records as features without geometry."""
        if self.path.suffix.lower() != ".shp":
            return False
        length_in_16_bit_words = np.fromfile(self.path, ">u4", count=1, offset=_SHAPEFILE_LENGTH_OFFSET)[0]
        return self.path.stat().st_size < 2 * int(length_in_16_bit_words)
