"""Runs whose figures are crowded, and a check for overlapping labels."""

import json
import shutil
from pathlib import Path

import numpy as np

from rslossbench.visualization.canvas import use_paper_style
from rslossbench.visualization.paper import draw_figure

from report_helpers import write_fake_run

_PICTURES = Path(__file__).parents[1] / "storage" / "format-1" / "profile-net" / "pictures"


def write_crowded_runs():
    """Write rows with long names, and with nearly equal scores and training times. Two have collapsed."""
    classes = ["background", "W" * 90, "buildings, grass, trees and drives", "road"]
    for index in range(24):
        model, loss = f"{'very-long-model-name-' * 5}{index % 8}", f"{'W' * 60}{index // 8}"
        path = write_fake_run(model=model, loss=loss, classes=classes, test=0.9 if index else 0.3)
        metrics = json.loads((path / "metrics.json").read_text())
        metrics["seconds"]["fit"] = 123456 + 10 * (index % 3)
        if index in (8, 9):
            metrics["test"]["confusion"] = [[0, 0, 0, 900, 0]] * 4
        (path / "metrics.json").write_text(json.dumps(metrics))
        shutil.copytree(_PICTURES, path / "pictures")


def find_overlaps(boxes, tolerance):
    """Return the name pairs of the (name, left, top, right, bottom) that overlap by more than `tolerance`."""
    corners = np.array([box[1:] for box in boxes])
    sizes = np.minimum(corners[:, None, 2:], corners[:, 2:]) - np.maximum(corners[:, None, :2], corners[:, :2])
    return [
        (boxes[first][0], boxes[second][0]) for first, second in np.argwhere(np.triu(sizes.min(axis=2) > tolerance, 1))
    ]


def assert_fits_page(figure):
    """Assert that a `PaperFigure` fits a page, and that its texts cover nothing. Return the texts, joined by spaces."""
    with use_paper_style():
        canvas = draw_figure(figure)
        axes, page = canvas.figure.axes[0], canvas.figure.bbox
        boxes = [(str(artist), *artist.get_window_extent().extents) for artist in (*axes.texts, *axes.images)]
    width, height = canvas.figure.get_size_inches()
    assert round(width, 2) in (3.5, 7.16)
    assert height <= 8.5
    assert min(text.get_fontsize() for text in axes.texts) >= 7
    assert [name for name, *box in boxes if min(box) < -1 or box[2] > page.width + 1 or box[3] > page.height + 1] == []
    assert find_overlaps(boxes, tolerance=1) == []
    return " ".join(text.get_text() for text in axes.texts)
