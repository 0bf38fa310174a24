"""Draws and reads the previews of a run: the image, labels, prediction and errors in one window of a scene."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rslossbench.data.spec import Dataset
from rslossbench.labels.table import compute_ambiguous_mask, compute_exact_classes, compute_negative_mask
from rslossbench.metrics import NO_PREDICTION, Truth
from rslossbench.visualization.colors import (
    AMBIGUOUS_COLOR,
    CORRECT_COLOR,
    ERROR_COLOR,
    WHITE,
    get_class_colors,
    get_legacy_color_mapping,
)
from rslossbench.visualization.layout import compose_figure, encode_png, enlarge_image
from rslossbench.visualization.rendering import render_class_map

PANEL_NAMES = ("image", "labels", "prediction", "errors")
MAX_PREVIEW_COUNT = 12
"""The limit for each split, whatever the number of sources."""

# The layout of stored figures without panel files. It must not follow changes to `compose_figure`.
_FORMAT_1_PANEL_TOP = 24
_FORMAT_1_PANEL_LEFTS = (8, 400, 792, 1184)


@dataclass(frozen=True)
class Preview:
    """The PNG files of one preview.

    Attributes:
        source_name: The source whose labels it shows.
        scene_name: The scene that contains the window.
        figure: All panels, enlarged, with titles and a legend.
        panels: Each of `PANEL_NAMES` at the scene's resolution, for the report's gallery.
    """

    source_name: str
    scene_name: str
    figure: bytes
    panels: dict[str, bytes]


def get_preview_path(split: str, index: int, panel_name: str | None = None) -> str:
    """Return the path within a run directory of the preview at the 0-based `index`, or of one of its panels."""
    stem = f"{split}-{index + 1}"
    return f"pictures/panels/{stem}-{panel_name}.png" if panel_name else f"pictures/{stem}.png"


def get_preview_files(split: str, previews: Sequence[Preview]) -> dict[str, bytes]:
    """Return the PNG files of `previews` and of their panels, by path within the run directory."""
    files = {}
    for index, preview in enumerate(previews):
        files[get_preview_path(split, index)] = preview.figure
        for panel_name, content in preview.panels.items():
            files[get_preview_path(split, index, panel_name)] = content
    return files


def draw_preview(
    dataset: Dataset,
    source_name: str,
    scene_name: str,
    image: NDArray[np.uint8],
    truth: Truth,
    prediction: NDArray[np.uint8],
    is_training: bool = False,
) -> Preview:
    """Draw one window, given its [H, W, 3] RGB `image`, its labels and the [H, W] predicted class indices."""
    colors = get_class_colors(len(dataset.classes), dataset.background)
    is_labelled = truth.labelled
    is_ambiguous = compute_ambiguous_mask(truth.members)[truth.codes]
    is_predicted = prediction != NO_PREDICTION
    is_excluded = compute_negative_mask(truth.members)[truth.codes, np.where(is_predicted, prediction, 0)]
    is_error = np.where(is_predicted, is_excluded, is_labelled)

    labels_panel = render_class_map(compute_exact_classes(truth.members)[truth.codes], colors)
    labels_panel[is_ambiguous] = AMBIGUOUS_COLOR
    prediction_panel = render_class_map(np.where(is_labelled, prediction, NO_PREDICTION), colors)
    faded_gray = image.mean(axis=2, keepdims=True).astype(np.uint8) // 2 + np.uint8(112)
    errors_over_image = faded_gray.repeat(3, axis=2)
    errors_over_image[is_error] = ERROR_COLOR

    legend = list(zip(dataset.classes, colors, strict=True))
    if is_ambiguous.any():
        legend.append(("one of several classes", AMBIGUOUS_COLOR))
    legend += [("not scored", WHITE), ("error", ERROR_COLOR)]
    image_title = f"{scene_name} (synthetic)" if dataset.synthetic else scene_name
    prediction_title = "prediction on training imagery" if is_training else "prediction"
    titles = (image_title, f"labels of {source_name}", prediction_title, "errors")
    row = list(zip(titles, (image, labels_panel, prediction_panel, errors_over_image), strict=True))
    panels = _make_panel_images(image, labels_panel, prediction_panel, is_labelled, is_error)
    panel_files = {name: encode_png(panel) for name, panel in panels.items()}
    return Preview(source_name, scene_name, compose_figure([row], legend), panel_files)


def _make_panel_images(
    image: NDArray[np.uint8],
    labels_panel: NDArray[np.uint8],
    prediction_panel: NDArray[np.uint8],
    is_labelled: NDArray[np.bool_],
    is_error: NDArray[np.bool_],
) -> dict[str, Image.Image]:
    """Return the panels by name. The errors panel omits the image, which would multiply its size in a report."""
    errors = Image.fromarray(np.where(is_error, 2, is_labelled).astype(np.uint8))
    errors.putpalette([*WHITE, *CORRECT_COLOR, *ERROR_COLOR])
    return dict(zip(PANEL_NAMES, (*map(Image.fromarray, (image, labels_panel, prediction_panel)), errors), strict=True))


def read_preview_panels(run_directory: Path, split: str, index: int) -> dict[str, Image.Image] | None:
    """Return the enlarged panels of a stored preview by name, or None if its files are missing or damaged.

    The labels and the prediction have the colors of `get_class_colors`, whichever palette they were stored with.
    """
    paths = {name: run_directory / get_preview_path(split, index, name) for name in PANEL_NAMES}
    try:
        if all(path.exists() for path in paths.values()):
            panels = {name: enlarge_image(_read_png(path)) for name, path in paths.items()}
        else:
            panels = split_comparison_panels(_read_png(run_directory / get_preview_path(split, index)))
    except (OSError, ValueError, Image.DecompressionBombError):  # copies of a run often omit pictures/
        return None
    return panels | {name: _update_palette(panels[name]) for name in ("labels", "prediction")}


def _update_palette(class_map: Image.Image) -> Image.Image:
    """Return `class_map` as a palette image, which holds its few colors exactly, without legacy colors."""
    class_map = class_map.convert("RGB").quantize()
    mapping = get_legacy_color_mapping()
    colors = [(red, green, blue) for red, green, blue in batched(class_map.getpalette() or (), 3)]
    class_map.putpalette([channel for color in colors for channel in mapping.get(color, color)])
    return class_map


def _read_png(path: Path) -> Image.Image:
    with Image.open(path, formats=["PNG"]) as image:
        return image.copy()


def split_comparison_panels(figure: Image.Image) -> dict[str, Image.Image]:
    """Recover the panels from a preview figure, for the format-1 run directories that have no panel files.

    Raises:
        ValueError: If `figure` does not have the layout of a preview.
    """
    pixels = np.asarray(figure.convert("RGB"))[_FORMAT_1_PANEL_TOP:]
    # The blue channel of the errors panel is never 255, so the white margin around it gives the size of all four.
    is_margin = pixels[:, _FORMAT_1_PANEL_LEFTS[-1] :, 2] == 255
    if min(is_margin.shape) < 2 or is_margin[0, 0] or not (is_margin[:, 0].any() and is_margin[0].any()):
        raise ValueError("figure does not have the layout of a preview.")
    height, width = is_margin[:, 0].argmax(), is_margin[0].argmax()
    image, labels, prediction, errors = (pixels[:height, left : left + width] for left in _FORMAT_1_PANEL_LEFTS)
    is_labelled, is_error = (labels != WHITE).any(axis=2), (errors == ERROR_COLOR).all(axis=2)
    return _make_panel_images(image, labels, prediction, is_labelled, is_error)
