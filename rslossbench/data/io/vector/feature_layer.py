"""Labels from the features of georeferenced vector files, which apply to every image that they intersect."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.grid import LONGITUDE_LATITUDE, Grid, Points, format_extent, reproject
from rslossbench.data.io.tiles import SCHEME_HINT, WEB_MERCATOR
from rslossbench.data.io.vector.label_selection import LabelSelector
from rslossbench.data.io.vector.shapes import (
    Geometries,
    Geometry,
    explode_geometries,
    format_count_warnings,
    make_image_box,
    make_valid_polygons,
)
from rslossbench.data.io.vector.survey import Extents, compute_hull, densify_geometry
from rslossbench.data.io.vector.vector_file import VectorFile
from rslossbench.errors import UserError


@dataclass(eq=False)
class FeatureLayer:
    """The indexed features of a `Vectors` in map coordinates. `Vectors` describes the attributes.

    Attributes:
        images: The name and grid of every image that the features label.

    Raises:
        UserError: If a file is unreadable, an image has no georeference, a width is missing, a value of `field` has
            no label, or no feature intersects an image.
    """

    name: str
    files: Sequence[VectorFile]
    selector: LabelSelector
    width_m: float | None
    width_px: float | None
    may_be_empty: bool
    images: Sequence[tuple[str, Grid]]

    def __post_init__(self) -> None:
        import shapely

        self._validate_images()
        self.warnings: list[str] = []
        self.crs = self._select_crs()
        self._boundaries = [self._get_padded_boundary(grid) for _, grid in self.images]
        features_by_file, values, hulls = self._read_features()
        features = np.concatenate(features_by_file)
        self._geometries, feature_indices = explode_geometries(features)
        is_polygon = shapely.get_dimensions(self._geometries) == 2
        if not (self.width_m or self.width_px or is_polygon.all()):
            raise UserError(f"{self.name} contains lines or points. Set their width in meters, as in width_m = 6.")
        is_invalid = is_polygon & ~shapely.is_valid(self._geometries)
        self._geometries[is_invalid] = make_valid_polygons(self._geometries[is_invalid])
        self._label_indices = self.selector.get_label_indices(values[feature_indices].tolist())
        self._tree = shapely.STRtree(self._geometries)
        self._extents = Extents([file.path for file in self.files], features_by_file, hulls, self.crs)
        self._own_files = self._extents.find_own_files(self.images)
        requires_overlap = not self._own_files and (len(self._geometries) > 0 or not self.may_be_empty)
        if requires_overlap and not any(self._query_tree(boundary).size for boundary in self._boundaries):
            raise self._make_no_overlap_error()
        counts = {
            "features skipped because they have no geometry": len(features) - len(set(feature_indices.tolist())),
            "invalid polygons repaired": int(is_invalid.sum()),
            "files of 0 bytes, read as having no features": sum(not file.path.stat().st_size for file in self.files),
        }
        self.warnings += format_count_warnings(Path(self.name).name, counts)

    def infer_zones(self) -> list[Geometry]:
        """Return the part of each image that the extents of the files cover, in pixel coordinates."""
        import shapely

        grids = [grid for _, grid in self.images]
        zones = self._extents.compute_zones(grids, self._boundaries, self._own_files)
        if any(zone.area for zone in zones):
            return zones
        # The features only touch the images, as a line does whose width extends into one.
        return [
            make_image_box(grid) if self._query_tree(boundary).size else shapely.Polygon()
            for grid, boundary in zip(grids, self._boundaries, strict=True)
        ]

    def get_pixel_polygons(self, grid: Grid) -> tuple[Geometries, NDArray[np.intp]]:
        """Return the features near an image as polygons in its pixel coordinates, and their label indices."""
        import shapely

        indices = self._query_tree(self._get_padded_boundary(grid))
        geometries = self._geometries[indices]
        is_line = shapely.get_dimensions(geometries) < 2
        is_metric = is_line & bool(self.width_m)
        geometries[~is_metric] = shapely.transform(geometries[~is_metric], partial(grid.to_pixels, crs=self.crs))
        if self.width_m and is_line.any():
            utm_crs = _get_utm_crs(grid)
            lines = _reproject_geometries(geometries[is_line], self.crs, utm_crs)
            buffers = shapely.buffer(lines, self.width_m / 2, quad_segs=16)
            geometries[is_line] = shapely.transform(buffers, partial(grid.to_pixels, crs=utm_crs))
        elif self.width_px:
            geometries[is_line] = shapely.buffer(geometries[is_line], self.width_px / 2, quad_segs=16)
        return geometries, self._label_indices[indices]

    def _validate_images(self) -> None:
        for image_name, grid in self.images:
            if not grid.is_georeferenced:
                raise UserError(
                    f"{image_name} has no georeference, so {self.name} cannot be rasterized on it. In the source, set "
                    "crs for a world file without a .prj, or tile_scheme for z/x/y tiles. If the coordinates are "
                    "the image's columns and rows, set crs = 'pixel' in the entry of vectors."
                )

    def _select_crs(self) -> str:
        """Return the most frequent CRS of the files that have geometries, regardless of their order."""
        crs_counts = Counter(file.crs for file in self.files if file.extent is not None)
        return max(sorted(crs_counts), key=crs_counts.__getitem__) if crs_counts else self.files[0].crs

    def _read_features(self) -> tuple[list[Geometries], NDArray[np.object_], list[Geometry]]:
        """Return the geometries of each file, the values of `field` of all files, and the convex hull of each file."""
        import shapely

        region = np.concatenate(self._boundaries)
        regions = {self.crs: region}
        geometries, values, hulls = [], [], []
        for file in self.files:
            crs = self.crs if file.extent is None else file.crs
            if crs not in regions:
                regions[crs] = reproject(region, self.crs, crs)
            file_geometries, file_values = file.read_features(self.selector.field, regions[crs])
            geometries.append(_reproject_geometries(file_geometries, crs, self.crs))
            values.append(file_values)
            points = shapely.get_coordinates(geometries[-1])
            if len(file_geometries) < file.info["features"] and file.extent is not None:  # only the region was read
                outline = densify_geometry(shapely.box(*file.extent.ravel()))
                points = reproject(shapely.get_coordinates(outline), crs, self.crs)
            hulls.append(compute_hull(points))
        self._validate_encodings(values)
        return geometries, np.concatenate(values), hulls

    def _validate_encodings(self, values: Sequence[NDArray[np.object_]]) -> None:
        """Validate each declared encoding separately, because a glob may mix files with and without a .cpg."""
        values_by_encoding: dict[tuple[bool, str], set[str]] = defaultdict(set)
        for file, file_values in zip(self.files, values, strict=True):
            values_by_encoding[file.is_shapefile, file.info["encoding"]].update(file_values)
        for (is_shapefile, _), group_values in values_by_encoding.items():
            self.warnings += self.selector.validate_encoding(group_values, self.files[0].encoding, not is_shapefile)

    def _get_padded_boundary(self, grid: Grid) -> Points:
        """Return an image's boundary in the features' CRS, padded to include lines whose buffer intersects it."""
        padding = 1 + (self.width_m / min(grid.pixel_size_m or (1,)) if self.width_m else self.width_px or 0)
        size = np.array([grid.width, grid.height])
        points = grid.to_map(grid.get_boundary_points() * (1 + 2 * padding / size) - padding, self.crs)
        return np.asarray(points[np.isfinite(points).all(axis=1)])

    def _query_tree(self, boundary: Points) -> NDArray[np.intp]:
        """Return the sorted indices of the geometries whose bounding box intersects that of `boundary`."""
        import shapely

        indices: NDArray[np.intp] = self._tree.query(shapely.multipoints(boundary))
        return np.sort(indices)

    def _make_no_overlap_error(self) -> UserError:
        from pyproj import CRS

        images = self.images
        extents = [reproject(file.extent, file.crs, self.crs) for file in self.files if file.extent is not None]
        if not extents:
            return UserError(f"{self.name} contains no geometries. Export the file again.")
        image_points = np.concatenate([grid.to_map(grid.get_boundary_points(), self.crs) for _, grid in images])
        has_tiles = any(grid.crs == WEB_MERCATOR for _, grid in images)
        hint = f" If the y of these tiles counts from the south, they are TMS tiles. {SCHEME_HINT}" if has_tiles else ""
        image_names = images[0][0] if len(images) == 1 else f"{images[0][0]}, …"
        return UserError(
            f"No feature of {self.name} intersects its images. In {CRS(self.crs).name}, the features cover "
            f"{format_extent(np.concatenate(extents))}, and the images ({image_names}) cover "
            f"{format_extent(image_points)}. If the file's CRS is wrong, set crs, as in crs = 'EPSG:32616'.{hint}"
        )


def _reproject_geometries(geometries: Geometries, source_crs: str, target_crs: str) -> Geometries:
    import shapely

    return np.asarray(shapely.transform(geometries, lambda points: reproject(points, source_crs, target_crs)))


def _get_utm_crs(grid: Grid) -> str:
    """Return the UTM zone of the grid's center, whose units are true meters, unlike those of Web Mercator."""
    [(longitude, latitude)] = grid.to_map([(grid.width / 2, grid.height / 2)], LONGITUDE_LATITUDE)
    return f"EPSG:{(32601 if latitude >= 0 else 32701) + int((longitude + 180) % 360 // 6)}"
