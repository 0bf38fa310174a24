"""Combines the vector layers of a scene, and limits what each one asserts to the area that it surveyed.

Features are rasterized in two passes, in an order that does not depend on their order in the files. The first has the
weak labels, which assert no particular class: those with the background class, and "ignore" as a fallback. The second
has the other labels, layer by layer. Between the passes, background is widened where a layer is unsurveyed.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.text import format_count
from rslossbench.data.io.grid import Grid, Points
from rslossbench.data.io.vector.shapes import (
    Geometries,
    Geometry,
    Label,
    Rasterizer,
    Shapes,
    Survey,
    explode_polygons,
    make_image_box,
    make_rasterizer,
)
from rslossbench.data.spec import IGNORE, Scene, Source
from rslossbench.labels.table import UNLABELLED

_ZONE_DECIMALS = 2  # keeps the floating-point error of a reprojection out of the run id and of comparisons of areas

type _Names = tuple[str, ...]
"""A label as sorted class names."""


def stack_layers(source: Source, background_class: str | None) -> Source:
    """Read the vector layers of a source, and replace the shapes of each scene by their combination.

    Args:
        source: A source as it was declared, before splitting and label hiding.
        background_class: The name of the dataset's background class.

    Raises:
        UserError: If a layer is unreadable or does not fit its images.
    """
    scenes_by_shapes: dict[Shapes, list[Scene]] = defaultdict(list)
    for scene in source.scenes:
        for shapes in dict.fromkeys(scene.shapes):
            scenes_by_shapes[shapes].append(scene)
    scheme = _LabelScheme(source, background_class)
    # Such layers need no ordering, and are not read until a scene is decoded.
    if all(shapes.is_uniform and not scheme.has_background(shapes.labels[0]) for shapes in scenes_by_shapes):
        return source
    if any(isinstance(shapes, _LayerStack) for shapes in scenes_by_shapes):
        return source
    layers: dict[tuple[Scene, Shapes], _Layer] = {}
    warnings: list[str] = []
    for shapes, scenes in scenes_by_shapes.items():
        survey = shapes.survey_images([(_get_image_name(scene), scene.first_image.metadata.grid) for scene in scenes])
        classes = scheme.get_foreground(shapes.labels)
        for scene, image_shapes, zone in zip(scenes, survey.shapes, survey.zones, strict=True):
            layers[scene, shapes] = _Layer(image_shapes, zone, classes, survey)
        warnings += survey.warnings
    stacks = {
        scene: _LayerStack([layers[scene, shapes] for shapes in scene.shapes], scene, scheme, warnings)
        for scene in source.scenes
        if scene.shapes
    }
    warnings += _iter_coverage_warnings(list(stacks.values()))
    scenes = [scene.copy_with(shapes=[stacks[scene]]) if scene.shapes else scene for scene in source.scenes]
    return replace(source, scenes=scenes)


def get_labelled_scenes(source: Source) -> Sequence[Scene]:
    """Return the scenes that are not entirely outside the surveyed areas, or all scenes if there are none."""
    return [scene for scene in source.scenes if (zone := _get_zone(scene)) is None or zone.area] or source.scenes


def get_labelled_boundary(scene: Scene) -> Points:
    """Return points along the bounding box of the surveyed part of a scene, in pixel coordinates."""
    grid = scene.first_image.metadata.grid
    points = grid.get_boundary_points()
    if (zone := _get_zone(scene)) is None or not zone.area:
        return points
    lower, upper = np.reshape(zone.bounds, (2, 2))
    return np.asarray(lower + points / (grid.width, grid.height) * (upper - lower))


def _get_image_name(scene: Scene) -> str:
    """Return the path of the image, or the scene's name if it is an array or consists of several files."""
    return scene.first_image.name if Path(scene.first_image.name).is_file() else scene.name


def _get_zone(scene: Scene) -> Geometry | None:
    return next((shapes.labelled_zone for shapes in scene.shapes if isinstance(shapes, _LayerStack)), None)


def _get_names(label: Label) -> _Names:
    return (label,) if isinstance(label, str) else tuple(sorted(set(label)))


@dataclass(frozen=True, eq=False)
class _LabelScheme:
    """Interprets labels as the source declared them, so that hiding a class later changes no precedence."""

    source: Source
    background_class: str | None

    def has_background(self, label: Label) -> bool:
        return self.background_class in self.source.resolve_classes(label)

    def get_foreground(self, labels: Sequence[Label]) -> frozenset[str]:
        names = {name for label in labels for name in _get_names(label)}
        return frozenset(name for name in names if self.source.resolve_classes(name) - {self.background_class})

    @cached_property
    def mask_labels(self) -> list[_Names]:
        return sorted(set(map(_get_names, self.source.labels.values())))

    @cached_property
    def mask_classes(self) -> frozenset[str]:
        return self.get_foreground(self.mask_labels)

    @cached_property
    def fill_label(self) -> _Names:
        """The label of the pixels outside all features in a scene without a mask."""
        return next((_get_names(label) for key, label in self.source.labels.items() if str(key) == "0"), (IGNORE,))


@dataclass(frozen=True, eq=False)
class _Layer:
    """One layer on one image. `classes` are the foreground classes that it annotates within `zone`."""

    shapes: Shapes
    zone: Geometry
    classes: frozenset[str]
    survey: Survey

    def get_pixel_polygons(self, grid: Grid) -> tuple[Geometries, NDArray[np.intp], NDArray[np.float64]]:
        """Return the polygons, their label indices, and their areas before they were clipped to the zone."""
        import shapely

        polygons, label_indices = self.shapes.get_pixel_polygons(grid)
        areas = shapely.area(polygons).round(_ZONE_DECIMALS)
        # An inferred zone clips only a feature that overhangs into an image which is otherwise unsurveyed.
        is_clipped = not self.survey.coverage_name or (self.classes and self.zone.is_empty)
        if not is_clipped or self.zone.covers(make_image_box(grid)):
            return polygons, label_indices, areas
        polygons, indices = explode_polygons(shapely.intersection(shapely.make_valid(polygons), self.zone))
        return polygons, label_indices[indices], areas[indices]


@dataclass(frozen=True, eq=False)
class _Gap:
    """A part of an image in which `unknown_classes` are unsurveyed, and the replacements of its labels."""

    zone: Geometry
    missing_layers: Sequence[_Layer]
    unknown_classes: frozenset[str]
    replacements: dict[_Names, _Names]


class _LayerStack(Shapes):
    """All layers of one scene.

    Attributes:
        gaps: The disjoint parts of the image that a layer has not surveyed.
        labelled_zone: The part of the image that any layer has surveyed, or None if that is all of it.
    """

    def __init__(self, layers: Sequence[_Layer], scene: Scene, scheme: _LabelScheme, warnings: list[str]) -> None:
        import shapely

        self._layers, self._scheme, self._warnings = layers, scheme, warnings
        self._has_mask = scene.mask is not None
        self.image_box = make_image_box(scene.first_image.metadata.grid)
        # A layer of clouds or of background says nothing about where the classes were surveyed.
        self._surveying_layers = [layer for layer in layers if layer.classes] or ([] if self._has_mask else layers)
        self._layer_labels = [list(map(_get_names, layer.shapes.labels)) for layer in layers]
        self.gaps = list(self._iter_gaps())
        widened_labels = (label for gap in self.gaps for label in gap.replacements.values())
        self.labels = sorted({*chain(*self._layer_labels), *widened_labels})
        self.labelled_zone = None
        if self.gaps and not self._has_mask:
            self.labelled_zone = shapely.union_all([layer.zone for layer in self._surveying_layers])

    def get_identity(self) -> Any:
        import shapely

        layers = [
            [
                layer.shapes.content_hash,
                labels,
                [list(layer.shapes.fallback_indices), layer.shapes.has_constant_label, not layer.survey.coverage_name],
                (shapely.get_coordinates(shapely.normalize(layer.zone)).round(_ZONE_DECIMALS) + 0).tolist(),
            ]
            for layer, labels in zip(self._layers, self._layer_labels, strict=True)
        ]
        return [layers, self._scheme.background_class, [sorted(gap.replacements.items()) for gap in self.gaps]]

    def prepare(self, images: Sequence[tuple[str, Grid]]) -> list[str]:
        for layer in self._layers:
            if layer.survey.load:
                layer.survey.load()
        return self._warnings

    def get_pixel_polygons(self, grid: Grid) -> tuple[Geometries, NDArray[np.intp]]:
        features = list(chain(*self._sort_features(grid)))
        indices = np.array([self.labels.index(label) for _, label in features], dtype=np.intp)
        return np.array([polygon for polygon, _ in features], dtype=object), indices

    def make_rasterizer(self, get_code: Callable[[Label], int], native_grid: Grid, target_grid: Grid) -> Rasterizer:
        codes_by_label = {label: get_code(label) for label in self.labels}

        def make_pass(features: Sequence[tuple[Geometry, Any]]) -> Rasterizer:
            polygons = np.array([polygon for polygon, _ in features], dtype=object)
            codes = np.array([codes_by_label[label] for _, label in features])
            return make_rasterizer(polygons, codes, native_grid, target_grid)

        corrections, weak_features, strong_features = self._sort_features(native_grid)
        correct_mask, rasterize_weak, rasterize_strong = map(make_pass, (corrections, weak_features, strong_features))
        scheme = self._scheme
        # Of a mask's labels, a weak label replaces only plain background.
        is_protected = np.full(256, self._has_mask)
        for label in scheme.mask_labels:
            if scheme.has_background(label) and not scheme.get_foreground([label]):
                is_protected[get_code(label)] = False
        wideners = [_make_widener(gap, get_code, native_grid, target_grid) for gap in self.gaps]

        def rasterize_rows(codes: NDArray[np.uint8], rows: slice) -> None:
            if weak_features:
                correct_mask(codes, rows)
                weak_codes = codes.copy()
                rasterize_weak(weak_codes, rows)
                np.copyto(codes, weak_codes, where=~is_protected[codes])
            for widen in wideners:
                widen(codes, rows)
            rasterize_strong(codes, rows)

        return rasterize_rows

    def _sort_features(self, grid: Grid) -> list[list[tuple[Geometry, _Names]]]:
        """Return the polygons and labels of the mask's corrections and of both passes. The last of a list wins."""
        scheme = self._scheme
        corrections, weak_features, strong_features = [], [], []
        for layer_index, (layer, labels) in enumerate(zip(self._layers, self._layer_labels, strict=True)):
            has_background = list(map(scheme.has_background, labels))
            polygons, label_indices, areas = layer.get_pixel_polygons(grid)
            for polygon, index, area in zip(polygons, label_indices.tolist(), areas.tolist(), strict=True):
                label = labels[index]
                is_ignored = set(label) <= {IGNORE}
                if has_background[index] or (is_ignored and index in layer.shapes.fallback_indices):
                    # The label that asserts less wins.
                    weak_features.append(((is_ignored, len(label), -area, label), polygon, label))
                    if self._has_mask and layer.shapes.has_constant_label and not is_ignored:
                        corrections.append(weak_features[-1])
                else:
                    strong_features.append(((layer_index, is_ignored, -area, label), polygon, label))
        return [
            [(polygon, label) for _, polygon, label in sorted(features, key=lambda feature: feature[0])]
            for features in (corrections, weak_features, strong_features)
        ]

    def _iter_gaps(self) -> Iterator[_Gap]:
        scheme, layers = self._scheme, self._surveying_layers
        parts: list[tuple[Geometry, list[_Layer]]] = [(self.image_box, [])]
        for layer in layers:
            if not layer.zone.covers(self.image_box):
                surveyed_parts = [(zone.intersection(layer.zone), missing) for zone, missing in parts]
                unsurveyed_parts = [(zone.difference(layer.zone), [*missing, layer]) for zone, missing in parts]
                parts = [part for part in (*surveyed_parts, *unsurveyed_parts) if part[0].area]
        for zone, missing_layers in parts:
            if not missing_layers:
                continue
            known_classes = set(scheme.mask_classes if self._has_mask else ())
            known_classes.update(*(layer.classes for layer in layers if layer not in missing_layers))
            unknown_classes = frozenset().union(*(layer.classes for layer in missing_layers)) - known_classes
            if not unknown_classes and (self._has_mask or len(missing_layers) < len(layers)):
                continue
            labels = set(filter(scheme.has_background, chain(scheme.mask_labels, *self._layer_labels)))
            if not self._has_mask and scheme.fill_label != (IGNORE,):
                labels.add(scheme.fill_label)
            # A label that excludes no class is no label.
            replacements = {
                label: (IGNORE,) if known_classes <= set(label) else _get_names([*label, *unknown_classes])
                for label in labels
            }
            yield _Gap(zone, missing_layers, unknown_classes, replacements)


def _make_widener(gap: _Gap, get_code: Callable[[Label], int], native_grid: Grid, target_grid: Grid) -> Rasterizer:
    """Return a function that applies the replacements of `gap` to the codes within its zone."""
    lookup_table = np.arange(256, dtype=np.uint8)
    for label, replacement in gap.replacements.items():
        lookup_table[get_code(label)] = get_code(replacement)
    lookup_table[UNLABELLED] = UNLABELLED
    polygons, _ = explode_polygons(np.array([gap.zone]))
    rasterize_zone = make_rasterizer(polygons, np.ones(len(polygons), dtype=int), native_grid, target_grid)

    def widen_rows(codes: NDArray[np.uint8], rows: slice) -> None:
        zone_mask = np.zeros_like(codes)
        rasterize_zone(zone_mask, rows)
        np.copyto(codes, lookup_table[codes], where=zone_mask.view(np.bool_))

    return widen_rows


def _iter_coverage_warnings(stacks: Sequence[_LayerStack]) -> Iterator[str]:
    """Yield a warning for each layer whose inferred area leaves labels unknown."""
    counts: dict[str, Counter[bool]] = defaultdict(Counter)
    for stack in stacks:
        layers = (
            layer
            for gap in stack.gaps
            for layer in gap.missing_layers
            if gap.replacements and (layer.classes & gap.unknown_classes or not layer.classes)
        )
        for layer in dict.fromkeys(layers):
            if layer.survey.coverage_name:
                counts[layer.survey.coverage_name][layer.zone.area > 0] += 1
    for name, count_by_overlap in counts.items():
        descriptions = [
            f"{'parts of ' if has_overlap else ''}{format_count(count, 'image')}"
            for has_overlap, count in sorted(count_by_overlap.items())
        ]
        yield (
            f"Not covered by {name}, and therefore unlabelled for its classes: {' and '.join(descriptions)}. "
            "If they were surveyed and have no features, set surveyed = 'all' for that layer."
        )
