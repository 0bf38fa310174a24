"""Collects the previews in run directories into the report's gallery."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

from PIL import Image

from rslossbench.analysis.leaderboard import Leaderboard, LeaderboardRow
from rslossbench.reporting.labels import get_colors_by_class, make_row_label
from rslossbench.split_spec import is_random_split
from rslossbench.storage.record import RunRecord
from rslossbench.storage.schema import PreviewRecord
from rslossbench.visualization.colors import AMBIGUOUS_COLOR, CORRECT_COLOR, ERROR_COLOR, WHITE, Color
from rslossbench.visualization.content import Label, PanelGrid, PanelRow
from rslossbench.visualization.layout import encode_png
from rslossbench.visualization.previews import read_preview_panels

_MIN_CROPS = 3
_PREFERRED_ROWS = 8
_MAX_PAPER_ROWS, _MAX_PAPER_CROPS = 6, 6
_SPLIT_NOUNS = {"train": "training", "val": "validation", "test": "test"}
_ERROR_COLORS = {"correct": CORRECT_COLOR, "error": ERROR_COLOR}
_UNSCORED_COLORS = {"one of several classes": AMBIGUOUS_COLOR, "not scored": WHITE}


@dataclass(frozen=True)
class GalleryPrediction:
    """The PNG files of one leaderboard row's prediction and errors."""

    label: Label
    prediction: bytes
    errors: bytes


@dataclass(frozen=True)
class GalleryCrop:
    """One preview window. `image` and `labels` are PNG files, and `jpeg_image` is a smaller copy of `image`."""

    preview: PreviewRecord
    image: bytes
    jpeg_image: bytes
    labels: bytes
    predictions: list[GalleryPrediction]

    @property
    def scene_description(self) -> str:
        """The split and name of the scene."""
        return f"{_SPLIT_NOUNS[self.preview.split]} image {self.preview.scene}"

    @property
    def byte_count(self) -> int:
        """The total length of the page's images in base64."""
        prediction_bytes = sum(len(item.prediction) + len(item.errors) for item in self.predictions)
        return (len(self.jpeg_image) + len(self.labels) + prediction_bytes) * 4 // 3


@dataclass(frozen=True)
class Gallery:
    """The crops of one leaderboard, and the names of the sources that did not fit."""

    crops: list[GalleryCrop]
    omitted_sources: list[str]
    class_colors: dict[str, Color]

    @property
    def legend(self) -> list[tuple[Label, Color]]:
        """The colors of all panels."""
        return [*_make_legend(self.class_colors), *_make_legend(_ERROR_COLORS | _UNSCORED_COLORS)]

    def iter_panel_grids(self) -> Iterator[tuple[str, PanelGrid]]:
        """Yield the name and content of each paper figure. They have a row for each crop, and fit on a page."""
        for page_index, crops in enumerate(batched(self.crops, _MAX_PAPER_CROPS)):
            suffix = f"-{page_index + 1}" if page_index else ""
            yield f"predictions{suffix}", self._build_panel_grid(crops, shows_errors=False)
            yield f"errors{suffix}", self._build_panel_grid(crops, shows_errors=True)

    def _build_panel_grid(self, crops: Sequence[GalleryCrop], shows_errors: bool) -> PanelGrid:
        rows = []
        for crop in crops:
            panels = [(Label("Image"), crop.image), (Label("Labels"), crop.labels)]
            for item in crop.predictions[:_MAX_PAPER_ROWS]:
                panels.append((item.label, item.errors if shows_errors else item.prediction))
            rows.append(
                PanelRow(panels, f"{crop.preview.source}: {crop.scene_description}" if crop.preview.source else "")
            )
        label_colors = {color for crop in crops for color in _list_colors(crop.labels)}
        other_colors = {name: color for name, color in _UNSCORED_COLORS.items() if color in label_colors}
        other_colors = _ERROR_COLORS | other_colors if shows_errors else other_colors
        return PanelGrid(rows, [*_make_legend(self.class_colors), *_make_legend(other_colors)])


def _make_legend(colors: dict[str, Color]) -> list[tuple[Label, Color]]:
    return [(Label(name), color) for name, color in colors.items()]


def _list_colors(class_map_png: bytes) -> list[object]:
    return [color for _, color in Image.open(io.BytesIO(class_map_png)).convert("RGB").getcolors() or ()]


def load_gallery(leaderboard: Leaderboard, max_predictions: int, max_bytes: int) -> Gallery:
    """Load a crop of each source, and then further crops. Rows are dropped before sources are."""
    # Rows from an earlier release have no previews of training sources.
    previews_by_row = {row: _select_run(row).list_previews(row.split) for row in leaderboard.rows[:max_predictions]}
    previews = max(previews_by_row.values(), key=lambda items: len({item.source for item in items if item.source}))
    source_count = len({preview.source for preview in previews})
    crop_count = max(_MIN_CROPS, source_count)
    row_count = max(1, max_predictions // crop_count, min(max_predictions // max(source_count, 1), _PREFERRED_ROWS))
    rows = leaderboard.rows[:row_count]
    crops: list[GalleryCrop] = []
    # A run stores a limited number of previews. The name of one joins all the sources of its image with "+".
    preview_names = f"+{'+'.join(preview.source or '' for preview in previews)}+"
    source_names = dict.fromkeys(source.source for row in rows for source in row.sources)
    omitted_sources = [name for name in source_names if f"+{name}+" not in preview_names]
    for index, preview in enumerate(previews[:crop_count]):
        is_first_of_source = index < source_count
        crop = None
        if (len(crops) + 1) * len(rows) <= max_predictions:
            crop_rows = [row for row in rows if preview in previews_by_row[row]]
            crop = _load_crop(leaderboard, crop_rows, preview, is_first_of_source)
        while crop and crop.predictions and crop.byte_count > max_bytes // max(source_count - index, 1):
            crop.predictions.pop()
        if crop and crop.predictions:
            max_bytes -= crop.byte_count
            crops.append(crop)
        elif is_first_of_source and preview.source:
            omitted_sources.append(preview.source)
    return Gallery(crops, omitted_sources, get_colors_by_class(leaderboard))


def _select_run(row: LeaderboardRow) -> RunRecord:
    """Return the first collapsed seed, or else the first seed. Under a random split, the seeds' windows differ."""
    config = row.runs[0].metadata.config
    if not row.collapsed_seeds or row.folds or is_random_split(config.split, config.holdout):
        return row.runs[0]
    return next(iter(row.collapse_by_run))


def _load_crop(
    leaderboard: Leaderboard, rows: Sequence[LeaderboardRow], preview: PreviewRecord, allows_uniform_labels: bool
) -> GalleryCrop | None:
    """Load a preview of each row. The window depends only on the labels, which the rows share."""
    crop = None
    for row in rows:
        if not (panels := read_preview_panels(_select_run(row).path, preview.split, preview.index)):
            continue
        if crop is None:
            if not allows_uniform_labels and panels["labels"].getcolors(maxcolors=1):
                return None
            image = panels["image"]
            crop = GalleryCrop(preview, encode_png(image), _encode(image, "jpeg"), _encode(panels["labels"]), [])
        label = make_row_label(leaderboard, row)
        crop.predictions.append(GalleryPrediction(label, _encode(panels["prediction"]), _encode(panels["errors"])))
    return crop


def _encode(image: Image.Image, image_format: str = "png") -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, image_format)
    return buffer.getvalue()
