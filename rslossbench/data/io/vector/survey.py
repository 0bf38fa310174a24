"""The surveyed area of a vector layer: where the absence of a feature means that there is none on the ground.

A zone is the part of one image that is in the area, as a geometry in the image's pixel coordinates.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from rslossbench.data.io.grid import Grid, Points, format_extent
from rslossbench.data.io.vector.districts import find_districts
from rslossbench.data.io.vector.name_pairing import (
    get_path_key,
    pair_by_similar_name,
    pair_by_stem,
    pair_by_trailing_numbers,
)
from rslossbench.data.io.vector.shapes import (
    Geometries,
    Geometry,
    explode_polygons,
    make_image_box,
    make_valid_polygons,
)
from rslossbench.data.io.vector.vector_file import VectorFile
from rslossbench.errors import UserError

type SurveyedArea = Literal["all"] | Path | VectorFile | Sequence[float]
"""Every image, a file of polygons, or the bounding box (west, south, east, north)."""

EXTENT_MARGIN_PIXELS = 256
"""The distance from a file's extent up to which an image that it partly covers counts as surveyed."""

_MIN_DISTRICT_GAP_PIXELS = 2048
_MIN_OVERLAP_PIXELS = 1  # features that were clipped at a tile's edge must not cover the next tile
_MAX_OVERHANG_FRACTION = 0.25  # of an image's size, by which the features of its own file may extend beyond it
_SEGMENTS_PER_OUTLINE = 64


@dataclass(frozen=True)
class Extents:
    """The extents of the files of one layer.

    Attributes:
        paths: The files.
        features: The geometries of each file.
        hulls: The convex hull of each file's features, which is empty if it has none. A bounding box in `crs` would
            be rotated in an image's CRS, and reach images beyond the features.
        crs: The CRS of `features` and `hulls`.
    """

    paths: Sequence[Path]
    features: Sequence[Geometries]
    hulls: Sequence[Geometry]
    crs: str

    def find_own_files(self, images: Sequence[tuple[str, Grid]]) -> dict[int, int]:
        """Return the index of the file that was made for an image alone, by image index.

        Names can coincide, as in district_1 and tile_1, so most of the paired files must also fit their images.
        """
        if len(self.paths) == 1 and not self.hulls[0].is_empty:  # such as a mosaic with a partial survey
            return {}
        image_keys = [get_path_key(Path(name)) for name, _ in images]
        file_keys = list(map(get_path_key, self.paths))
        best_pairs: dict[int, int] = {}
        for pair_keys in (pair_by_stem, pair_by_similar_name, pair_by_trailing_numbers):
            try:
                pairs = pair_keys(image_keys, file_keys)
            except UserError:
                continue  # the names are ambiguous, but the extents still locate the files
            fits = {
                image_index: self._fits_image(self.hulls[file_index], images[image_index][1])
                for image_index, file_index in pairs.items()
                if not self.hulls[file_index].is_empty
            }
            is_confirmed = 2 * sum(fits.values()) > len(fits) if fits else pair_keys is not pair_by_trailing_numbers
            pairs = {image_index: index for image_index, index in pairs.items() if fits.get(image_index, True)}
            if is_confirmed and len(pairs) > len(best_pairs):
                best_pairs = pairs
            if len(best_pairs) == min(len(images), len(self.paths)):
                break
        return best_pairs

    def compute_zones(
        self, grids: Sequence[Grid], boundaries: Sequence[Points], own_files: dict[int, int]
    ) -> list[Geometry]:
        """Return the zone of each image.

        Args:
            grids: The grids of the images.
            boundaries: The boundary of each image in `crs`.
            own_files: The result of `find_own_files`. Such a file surveys all of its image, and no other image.
        """
        import shapely

        pixel_sizes = [
            np.linalg.norm(np.ptp(boundary, axis=0)) / np.hypot(*grid.shape)
            for grid, boundary in zip(grids, boundaries, strict=True)
            if len(boundary)
        ]
        min_gap = _MIN_DISTRICT_GAP_PIXELS * float(np.median(pixel_sizes or [1]))
        shared_indices = sorted(set(range(len(self.paths))).difference(own_files.values()))
        hulls = np.array([hull for index in shared_indices for hull in self._split_hull(index, min_gap)], dtype=object)
        tree = shapely.STRtree(hulls)
        zones = []
        for index, (grid, boundary) in enumerate(zip(grids, boundaries, strict=True)):
            footprint = shapely.multipoints(boundary)
            if index in own_files or tree.query(footprint, "within").size:
                zones.append(make_image_box(grid))
            else:
                boxes = [self._get_padded_box(hull, grid) for hull in hulls[tree.query(footprint)]]
                zones.append(shapely.union_all(boxes).intersection(make_image_box(grid)))
        return zones

    def _split_hull(self, file_index: int, min_gap: float) -> list[Geometry]:
        """Return the hull of each district of a file."""
        import shapely

        districts = find_districts(self.features[file_index], min_gap)
        return [compute_hull(shapely.get_coordinates(district)) for district in districts] or [self.hulls[file_index]]

    def _get_pixel_bounds(self, hull: Geometry, grid: Grid) -> tuple[Points, Points]:
        import shapely

        points = grid.to_pixels(shapely.get_coordinates(densify_geometry(hull)), self.crs)
        points = points[np.isfinite(points).all(axis=1)]
        return points.min(axis=0, initial=np.inf), points.max(axis=0, initial=-np.inf)

    def _fits_image(self, hull: Geometry, grid: Grid) -> bool:
        lower, upper = np.divide(self._get_pixel_bounds(hull, grid), (grid.width, grid.height))
        return bool(lower.min() >= -_MAX_OVERHANG_FRACTION and upper.max() <= 1 + _MAX_OVERHANG_FRACTION)

    def _get_padded_box(self, hull: Geometry, grid: Grid) -> Geometry:
        import shapely

        lower, upper = self._get_pixel_bounds(hull, grid)
        size = np.array([grid.width, grid.height])
        is_inside = (lower >= 0) & (upper <= size)
        if not (is_inside | ((upper > _MIN_OVERLAP_PIXELS) & (lower < size - _MIN_OVERLAP_PIXELS))).all():
            return shapely.Polygon()
        return shapely.box(*lower.round() - EXTENT_MARGIN_PIXELS, *upper.round() + EXTENT_MARGIN_PIXELS)


def compute_hull(points: Points) -> Geometry:
    """Return the convex hull of the finite points."""
    import shapely

    points = points[np.isfinite(points).all(axis=1)]
    # A line string needs two points, and unlike a multipoint it does not allocate an object for each.
    return shapely.linestrings(np.concatenate([points, points[:1]])).convex_hull if len(points) else shapely.Polygon()


def get_area_identity(area: SurveyedArea | None) -> Any:
    """Return a JSON-serializable value that changes with the area."""
    if isinstance(area, Path):
        return VectorFile(area).identity
    return area.identity if isinstance(area, VectorFile) else area


def compute_surveyed_zones(area: SurveyedArea, layer_crs: str, grids: Sequence[Grid]) -> list[Geometry]:
    """Return the zone of each image for an explicit area. A bounding box is in `layer_crs`.

    Raises:
        UserError: If the area is malformed or intersects no image.
    """
    import shapely
    from pyproj import CRS

    if area == "all":
        return list(map(make_image_box, grids))
    polygon, crs = _read_area(area, layer_crs)
    shapely.prepare(polygon)
    boundaries = [grid.to_map(grid.get_boundary_points(), crs) for grid in grids]
    zones = [_clip_area(polygon, crs, grid, boundary) for grid, boundary in zip(grids, boundaries, strict=True)]
    if all(zone.is_empty for zone in zones):
        raise UserError(
            f"The area of surveyed intersects no image. In {CRS(crs).name}, it covers "
            f"{format_extent(shapely.get_coordinates(polygon))}, and the images cover "
            f"{format_extent(np.concatenate(boundaries))}."
        )
    return zones


def _read_area(area: SurveyedArea, layer_crs: str) -> tuple[Geometry, str]:
    import shapely

    if isinstance(area, Path | VectorFile):
        file = VectorFile(area) if isinstance(area, Path) else area
        polygons, _ = explode_polygons(file.read_features()[0])
        if not len(polygons):
            raise UserError(f"{file.path} contains no polygons, which surveyed requires.")
        return shapely.union_all(make_valid_polygons(polygons)), file.crs
    if isinstance(area, str) or len(area) != 4 or not (area[0] < area[2] and area[1] < area[3]):
        raise UserError(f"surveyed must be 'all', a file of polygons or [west, south, east, north], not {area!r}.")
    return shapely.box(*area), layer_crs


def _clip_area(polygon: Geometry, crs: str, grid: Grid, boundary: Points) -> Geometry:
    import shapely

    image_box = make_image_box(grid)
    envelope = compute_hull(boundary).envelope
    if polygon.contains(envelope):
        return image_box
    if not polygon.intersects(envelope):
        return shapely.Polygon()
    # The envelope is padded because the image's edges bend between the points of its boundary.
    padded_envelope = envelope.buffer(envelope.length / _SEGMENTS_PER_OUTLINE, join_style="mitre")
    parts, _ = explode_polygons(np.array([densify_geometry(polygon.intersection(padded_envelope))]))
    parts = shapely.transform(parts, lambda points: grid.to_pixels(points, crs))
    zone = shapely.union_all(make_valid_polygons(parts)).intersection(image_box)
    # A sliver along the edge contains no pixel center.
    if not zone.intersects(image_box.buffer(-0.49)):
        return shapely.Polygon()
    return shapely.MultiPolygon(list(explode_polygons(np.array([zone]))[0]))


def densify_geometry(geometry: Geometry) -> Geometry:
    """Add vertices, so that reprojection can bend the edges."""
    return geometry.segmentize(geometry.length / _SEGMENTS_PER_OUTLINE) if geometry.length else geometry
