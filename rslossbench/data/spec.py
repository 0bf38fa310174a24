"""The specification that a dataset plugin returns: its imagery, its labels and their meaning. No pixels are read."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, get_args

from rslossbench._utils.text import normalize_text
from rslossbench.config import RunConfig
from rslossbench.data.io.formats import Raster, as_raster_source
from rslossbench.data.io.images import Reading
from rslossbench.data.io.masks import MaskDecoder, parse_mask_keys
from rslossbench.data.io.raster import RasterSource
from rslossbench.data.io.vector.shapes import Label, Shapes
from rslossbench.data.io.warp import GridPair
from rslossbench.data.splits.placement import Placement
from rslossbench.errors import UserError, make_unknown_name_error
from rslossbench.labels.table import UNLABELLED, LabelTable
from rslossbench.limits import MAX_CLASSES, MAX_LABELS, MAX_MASK_KEYS

BACKGROUND = "background"
IGNORE = "ignore"
_DEFAULT_CONFIG = RunConfig()

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)


def get_background_index(classes: Sequence[str], background_class: str | None) -> int | None:
    """Return the index of `background_class`, or None if it is not among `classes`."""
    return classes.index(background_class) if background_class in classes else None


@dataclass(frozen=True, eq=False)
class Scene:
    """The imagery of one spatial extent and its labels: a mask, vector shapes, or shapes drawn over a mask.

    A raster is a path or a NumPy array of shape `[H, W]` or `[H, W, bands]`. The path `cube.mat:HSI` selects one
    variable of a MAT file.

    Attributes:
        name: The name in previews and per-scene scores, by which `evaluate` finds the prediction file. It also
            determines the scene's automatic split, so it should not contain an absolute path.
        images: A raster for each modality, such as `rgb`, or `hsi` and `lidar`. The first defines the scene's grid.
            Georeferenced rasters on another grid are resampled to it.
        mask: A raster whose values or colors are the keys of the source's `labels`. None is equivalent to a mask of
            zeros.
        group: The tile or city that the scene belongs to. `--labels disjoint` labels the same class on all scenes of
            a group. By default, scenes are grouped by name.
        shapes: `Vectors` to rasterize over the mask. A later class overwrites an earlier one, but background
            overwrites no class.
        readings: A `Reading` for each modality whose files' metadata must be supplemented or overridden.
        pixel_size_m: The pixel size in meters, for imagery without a georeference.
        zone: Set by automatic splitting if only part of the scene belongs to its source's split: polygons in the
            pixel coordinates of the first image, as WKB.
        placement: Set by splitting if the scene's pixels overlap those of another scene: its recovered position.
        is_built_in: Set for the scenes of a built-in dataset, which are not searched for overlap with each other.
        held_out_box: The pixels (left, top, right, bottom) whose area a validation or test scene also shows. They are
            excluded if the scene's source is declared as training data.
    """

    name: str
    images: Mapping[str, Raster]
    mask: Raster | None = None
    group: str = ""
    shapes: Sequence[Shapes] = ()
    readings: Mapping[str, Reading] = field(default_factory=dict)
    pixel_size_m: float | None = None
    zone: bytes | None = None
    placement: Placement | None = None
    is_built_in: bool = False
    held_out_box: tuple[int, int, int, int] | None = None

    @cached_property
    def mask_raster(self) -> RasterSource | None:
        """`mask` as a raster source, with the `orientation` option of the first modality."""
        if self.mask is None:
            return None
        orientation = self.get_reading(next(iter(self.images))).orientation
        return as_raster_source(self.mask, f"the mask of {self.name!r}").with_orientation(orientation)

    @cached_property
    def rasters(self) -> dict[str, RasterSource]:
        """`images` as raster sources. The mask's shape resolves an ambiguous axis order."""

        def matches_mask(height: int, width: int, band_count: int) -> bool:
            return self.mask_raster is not None and self.mask_raster.metadata.grid.shape == (height, width)

        rasters = {}
        for modality, image in self.images.items():
            raster = as_raster_source(image, f"the {modality} image of {self.name!r}")
            raster = raster.with_orientation(self.get_reading(modality).orientation)
            rasters[modality] = raster.resolve_axis_order(matches_mask) if raster.exists else raster
        return rasters

    @cached_property
    def first_image(self) -> RasterSource:
        """The first raster that exists, so that a run does not require the files of unused modalities."""
        rasters = list(self.rasters.values())
        return next((raster for raster in rasters if raster.exists), rasters[0])

    @property
    def known_placement(self) -> Placement | None:
        """The recovered position, or else the one that the first image declares, or else None."""
        return self.placement or Placement.from_grid(self.first_image.metadata.grid)

    def get_reading(self, modality: str) -> Reading:
        """Return the `Reading` of a modality, or the default one."""
        return self.readings.get(modality, Reading())

    def copy_with(self, **changes: Any) -> "Scene":
        """Return a copy with changed fields. It shares this scene's raster sources, and their cached metadata."""
        return replace(self, **{"images": self.rasters, "mask": self.mask_raster, **changes})


@dataclass(frozen=True, eq=False)
class Source:
    """Scenes that share a labelling scheme.

    A source annotates the classes that its labels name individually. The dataset's background class denotes itself
    and every class that the source does not name.

    Attributes:
        name: The name in messages and reports. It is not part of the run id.
        split: "train", "val" or "test". None splits the scenes automatically, without spatial overlap between splits.
        scenes: One or more scenes.
        labels: Maps the keys of the masks to labels. A key is a value (`3`), a range (`"1-255"`), a color
            (`"#6EC1E4"`), or `"*"` for all other values. A label is a class name, a list of class names (a coarse
            label), or "ignore".
        weight: The source's fraction of the training crops relative to the other sources, regardless of their sizes.
        renamed: Maps class names in `labels` and in the scenes' shapes to the labels that replace them.
        origin: Set by automatic splitting and by `--labels`: the source that this one was derived from.

    Raises:
        UserError: If `split` is unknown, `scenes` is empty, `weight` is not positive and finite, or there are too many
            labels.
    """

    name: str
    split: Split | None
    scenes: Sequence[Scene]
    labels: Mapping[Any, Label]
    weight: float = 1.0
    renamed: Mapping[str, Label] = field(default_factory=dict)
    origin: "Source | None" = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "renamed", _normalize_keys(self.renamed))
        if self.split is not None and self.split not in SPLITS:
            raise make_unknown_name_error(f"split of the source {self.name!r},", self.split, SPLITS)
        if not self.scenes:
            raise UserError(f"The source {self.name!r} has no scenes.")
        if not 0 < self.weight < math.inf:
            raise UserError(f"The weight of the source {self.name!r} must be above 0, not {self.weight}.")
        if len(self.distinct_labels) > MAX_LABELS or len(self.labels) > MAX_MASK_KEYS:
            raise UserError(
                f"The source {self.name!r} exceeds the limit of {MAX_LABELS} distinct labels or {MAX_MASK_KEYS:,} "
                "mask values. Use ranges."
            )

    @property
    def root(self) -> "Source":
        """The source as the dataset declared it: `origin`, or else this source."""
        return self.origin or self

    @cached_property
    def distinct_labels(self) -> list[frozenset[str]]:
        """The labels in code order, from code 1. Equivalent mask values share a code, so hidden classes cannot leak."""
        return sorted(set(map(self.resolve_classes, self._declared_labels)) - {frozenset()}, key=sorted)

    @cached_property
    def codes_by_key(self) -> dict[str, int]:
        """The label code of each key of `labels`."""
        return {str(key): self.get_label_code(label) for key, label in self.labels.items()}

    @cached_property
    def mask_decoder(self) -> MaskDecoder:
        """The decoder from masks to label codes. The first access validates the keys of `labels`."""
        keys = parse_mask_keys(self.labels, f"the source {self.root.name!r}")
        masks = [scene.mask_raster for scene in self.root.scenes if scene.mask_raster]
        return MaskDecoder(keys, self.codes_by_key, masks)

    def derive(self, suffix: str, **changes: Any) -> "Source":
        """Return a copy with changed fields, the name `name:suffix` and the same `root`."""
        return replace(self, name=f"{self.name}:{suffix}", origin=self.root, **changes)

    def resolve_classes(self, label: Label) -> frozenset[str]:
        """Return the classes of `label` after applying `renamed`. The set is empty for "ignore"."""
        names = frozenset().union(*(_as_name_set(self.renamed.get(name, name)) for name in _as_name_set(label)))
        return names - {IGNORE}

    def remap_classes(self, map_classes: Callable[[frozenset[str]], Iterable[str]]) -> dict[str, Label]:
        """Return a new value for `renamed`, which applies `map_classes` after the current renaming."""
        names = frozenset().union(*map(_as_name_set, self._declared_labels))
        return {name: sorted(map_classes(self.resolve_classes(name))) for name in names}

    def get_label_code(self, label: Label) -> int:
        """Return the code that represents `label` in decoded scenes."""
        classes = self.resolve_classes(label)
        return self.distinct_labels.index(classes) + 1 if classes else UNLABELLED

    @property
    def _declared_labels(self) -> list[Label]:
        shape_labels = (label for scene in self.root.scenes for shapes in scene.shapes for label in shapes.labels)
        return [*self.labels.values(), *shape_labels]


def _as_name_set(label: Label) -> frozenset[str]:
    return frozenset(map(normalize_text, [label] if isinstance(label, str) else label))


def _normalize_keys[T](table: Mapping[str, T]) -> dict[str, T]:
    return {normalize_text(name): value for name, value in table.items()}


@dataclass(frozen=True)
class Recipe:
    """A dataset's default run options.

    A preset, a model's `budget` and explicit options override these values, in increasing order of precedence.

    Attributes:
        model: The name of the model. None selects `frozen-vit` for partial labels if the weights and the budget have
            their defaults, and otherwise `unet`.
        loss: The name of the loss. None selects `ce` for a fully labelled dataset, and otherwise `infill`.
        weights: The encoder's initial weights: "imagenet", "none" or the path of a file.
        steps: The number of training steps.
        batch_size: The number of crops per step.
        crop: The height and width of a training crop, in pixels.
        lr: The peak learning rate.
        split: A value of `--split`, such as "standard" or "blocks:16:0.25:4".
        smoothing: A value of `--smoothing`. It applies only to runs of `model`.
        sampling: A value of `--sampling`.
    """

    model: str | None = None
    loss: str | None = None
    weights: str | None = _DEFAULT_CONFIG.weights
    steps: int = _DEFAULT_CONFIG.steps
    batch_size: int = _DEFAULT_CONFIG.batch_size
    crop: int = _DEFAULT_CONFIG.crop
    lr: float = _DEFAULT_CONFIG.lr
    split: str = _DEFAULT_CONFIG.split
    smoothing: str = _DEFAULT_CONFIG.smoothing
    sampling: str = _DEFAULT_CONFIG.sampling


PIXEL_RECIPE = Recipe(model="profile-net+texture-net", smoothing="guided:3")
"""The recipe for a single scene that is hyperspectral, sparsely labelled, or a small height model."""
HEIGHT_MODALITIES = ("lidar", "dsm", "ndsm", "dem", "chm", "height", "elevation")
"""The lowercase names of the modalities that hold heights."""


@dataclass(frozen=True, eq=False)
class Dataset:
    """The classes and labelled sources of a benchmark. A dataset plugin returns an instance.

    Attributes:
        classes: The class names, in the order of the class indices. "ignore" is reserved.
        sources: One or more sources, whose labels name only these classes.
        recipe: The default run options.
        synthetic: Whether the data is generated. Its results are then marked as synthetic in all output.
        disjoint_groups: For `--labels disjoint`, maps each foreground class to the scene groups on which it remains
            labelled. By default, groups are assigned to classes in round-robin order.
        resolution_m: The pixel size in meters to which all scenes are resampled. None disables resampling.
        split_seed: The seed of the automatic split. It is independent of the run's seed.
        spans: Maps a class to the classes that its pixels may have in a dataset file that uses this dataset as a
            source but does not list that class, such as `{"urban": ("building", "background")}`.
        lacks_standard_split: If the sources have no split and must not be split automatically, a sentence with the
            reason. `--split standard` is then rejected with this sentence.
        isolated_pixels: Whether the data is a table of pixels without spatial context. Only per-pixel methods can run.
        left_out: Set by a random split: the classes that were missing from the training or the test pixels, and were
            therefore removed from both.
        background_class: The catch-all class, which stands for every class that a source does not name, and which is
            excluded from mIoU. None declares that there is none. The default need not be among `classes`.
        keeps_native_resolution: Whether to accept scenes with very different pixel sizes without `resolution_m`.
        check_values: Whether to reject sources and images whose values appear to be in different units.

    Raises:
        UserError: If there are fewer than 2 or more than 254 classes, a class name is repeated or reserved, `sources`
            is empty, or a label or `background_class` names an unknown class.
    """

    classes: Sequence[str]
    sources: Sequence[Source]
    recipe: Recipe = Recipe()
    synthetic: bool = False
    disjoint_groups: Mapping[str, Collection[str]] = field(default_factory=dict)
    resolution_m: float | None = None
    split_seed: int = 0
    spans: Mapping[str, Sequence[str]] = field(default_factory=dict)
    lacks_standard_split: str | None = None
    isolated_pixels: bool = False
    left_out: Sequence[str] = ()
    background_class: str | None = BACKGROUND
    keeps_native_resolution: bool = False
    check_values: bool = True

    def __post_init__(self) -> None:
        # A plugin may read its class names from files or directory names, in any Unicode form.
        if any(name != normalize_text(name) for name in self.classes):
            object.__setattr__(self, "classes", [normalize_text(name) for name in self.classes])
        object.__setattr__(self, "background_class", self.background_class and normalize_text(self.background_class))
        object.__setattr__(self, "disjoint_groups", _normalize_keys(self.disjoint_groups))
        object.__setattr__(self, "spans", _normalize_keys(self.spans))
        if not 2 <= len(self.classes) <= MAX_CLASSES:
            raise UserError(f"A dataset must have 2 to {MAX_CLASSES} classes, not {len(self.classes)}.")
        if IGNORE in self.classes:
            raise UserError(f"The class name {IGNORE!r} is reserved for unlabelled pixels. Rename the class.")
        if duplicates := [name for name, count in Counter(self.classes).items() if count > 1]:
            raise UserError(f"The class {duplicates[0]!r} is listed twice.")
        if self.background_class not in (None, BACKGROUND, *self.classes):
            raise make_unknown_name_error("background class", str(self.background_class), self.classes)
        if not self.sources:
            raise UserError("The dataset has no source.")
        for source in self.sources:
            if unknown_names := sorted(set().union(*source.distinct_labels) - set(self.classes)):
                raise make_unknown_name_error(f"class in the source {source.name!r},", unknown_names[0], self.classes)

    @property
    def background(self) -> int | None:
        """The index of the background class, or None if there is none."""
        return get_background_index(self.classes, self.background_class)

    @property
    def foreground_classes(self) -> list[str]:
        """The names of all classes except the background class."""
        return [name for name in self.classes if name != self.background_class]

    @cached_property
    def modalities(self) -> tuple[str, ...]:
        """The modalities that every scene has, in the order of the first scene."""
        scenes = [scene for source in self.sources for scene in source.scenes]
        return tuple(name for name in scenes[0].images if all(name in scene.images for scene in scenes))

    @property
    def is_fully_labelled(self) -> bool:
        """Whether every label outside the test split denotes exactly one class."""
        return all(self.get_label_table(source).is_fully_labelled for source in self.sources if source.split != "test")

    def get_sources(self, split: Split) -> list[Source]:
        """Return the sources whose split is `split`."""
        return [source for source in self.sources if source.split == split]

    def get_grid_pair(self, scene: Scene) -> GridPair:
        """Return the native grid of `scene`, and its grid at `resolution_m`."""
        image = scene.first_image
        return GridPair.from_native_grid(image.metadata.grid, self.resolution_m, scene.pixel_size_m, image.name)

    def get_label_table(self, source: Source) -> LabelTable:
        """Return the table that maps the label codes of `source` to sets of class indices."""
        label_sets = [[self.classes.index(name) for name in label] for label in source.distinct_labels]
        return LabelTable.from_label_sets(label_sets, len(self.classes), self.background)
