"""The contact sheet of `data inspect`."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from rslossbench._utils.indices import get_evenly_spaced_indices
from rslossbench.data.scenes import LabelledScene
from rslossbench.data.spec import Dataset, Source
from rslossbench.labels.table import IGNORE_INDEX, UNLABELLED, LabelTable
from rslossbench.visualization.colors import ERROR_COLOR, WHITE, Color, get_class_colors
from rslossbench.visualization.layout import Panel, compose_figure
from rslossbench.visualization.rendering import render_rgb, select_preview_window

_SCENES_PER_SOURCE = 4
_LABEL_OPACITY = 0.5
_UNLABELLED_OPACITY = 0.7


def draw_contact_sheet(dataset: Dataset, scenes: Mapping[Source, Sequence[LabelledScene]]) -> bytes:
    """Return a PNG file with a row of crops for each source, with the labels drawn over the imagery.

    The crops are not downsampled, so that labels that are misaligned by a few pixels are visible.
    """
    colors = get_class_colors(len(dataset.classes), dataset.background)
    rows = []
    for source, source_scenes in scenes.items():
        label_table = dataset.get_label_table(source)
        source_title = f"{source.name} (synthetic)" if dataset.synthetic else source.name
        row: list[Panel] = []
        for index in get_evenly_spaced_indices(len(source_scenes), _SCENES_PER_SOURCE):
            overlay = _render_overlay(source_scenes[index], label_table, colors, dataset.background)
            row.append((f"{source_title}: {source.scenes[index].name}", overlay))
        rows.append(row)
    legend = [(name, colors[index]) for index, name in enumerate(dataset.classes) if index != dataset.background]
    return compose_figure(rows, [*legend, ("coarse label", ERROR_COLOR), ("ignored", WHITE)])


def _render_overlay(
    scene: LabelledScene, label_table: LabelTable, colors: Sequence[Color], background: int | None
) -> NDArray[np.uint8]:
    color_by_code = np.array([ERROR_COLOR if index == IGNORE_INDEX else colors[index] for index in label_table.plain])
    opacity_by_code = np.where(label_table.plain == background, 0, _LABEL_OPACITY)
    color_by_code[UNLABELLED], opacity_by_code[UNLABELLED] = WHITE, _UNLABELLED_OPACITY
    window = select_preview_window(scene, label_table.members, background)
    codes = scene.codes[window]
    opacity = opacity_by_code[codes][..., None]
    return np.asarray(render_rgb(scene.imagery, window) * (1 - opacity) + color_by_code[codes] * opacity, np.uint8)
