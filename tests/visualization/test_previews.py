import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rslossbench import Dataset, Scene, Source, Truth
from rslossbench.visualization.colors import AMBIGUOUS_COLOR, CORRECT_COLOR, ERROR_COLOR, WHITE, get_class_colors
from rslossbench.visualization.previews import (
    PANEL_NAMES,
    draw_preview,
    get_preview_path,
    read_preview_panels,
    split_comparison_panels,
)

from helpers import CLASSES, FULL_LABELS

BACKGROUND, BUILDING, ROAD = get_class_colors(3, background=0)
IMAGE = np.arange(18, dtype=np.uint8).reshape(1, 6, 3)


@pytest.fixture
def preview():
    scene = Scene("scene", {"rgb": IMAGE}, np.zeros((1, 6), np.uint8))
    dataset = Dataset(CLASSES, [Source("only", "train", [scene], FULL_LABELS)])
    members = np.array([[0, 0, 0], [0, 1, 0], [1, 0, 1]], dtype=bool)  # unlabelled, building, not building
    truth = Truth(members, np.array([[0, 1, 1, 1, 2, 2]]))
    return draw_preview(dataset, "only", "scene", IMAGE, truth, np.array([[1, 1, 0, 255, 2, 1]], np.uint8))


def decode_png(content):
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))


def test_draw_preview_with_label_sets_marks_only_excluded_and_missing_predictions_as_errors(preview):
    expected = {
        "image": IMAGE[0],
        "labels": [WHITE, BUILDING, BUILDING, BUILDING, AMBIGUOUS_COLOR, AMBIGUOUS_COLOR],
        "prediction": [WHITE, BUILDING, BACKGROUND, WHITE, ROAD, BUILDING],
        "errors": [WHITE, CORRECT_COLOR, ERROR_COLOR, ERROR_COLOR, CORRECT_COLOR, ERROR_COLOR],
    }
    for name in PANEL_NAMES:
        assert np.array_equal(decode_png(preview.panels[name])[0], expected[name]), name


def test_read_preview_panels_without_figure_matches_panels_of_figure(preview):
    Path("pictures/panels").mkdir(parents=True)
    for name, content in preview.panels.items():
        Path(get_preview_path("val", 0, name)).write_bytes(content)

    actual = read_preview_panels(Path(), "val", 0)

    expected = split_comparison_panels(Image.open(io.BytesIO(preview.figure)))
    for name in PANEL_NAMES:
        assert actual[name].size == (384, 64)
        assert np.array_equal(actual[name].convert("RGB"), expected[name].convert("RGB")), name
    assert read_preview_panels(Path(), "val", 1) is None


def test_read_preview_panels_with_legacy_palette_returns_present_colors():
    legacy_colors = [WHITE, (230, 159, 0), (160, 133, 242), (67, 178, 62)]  # unscored, and the classes 0, 6 and 7
    Path("pictures/panels").mkdir(parents=True)
    for name in PANEL_NAMES:
        Image.fromarray(np.array([legacy_colors], np.uint8)).save(get_preview_path("val", 0, name))

    panels = read_preview_panels(Path(), "val", 0)

    colors = get_class_colors(16, None)
    expected = [WHITE, colors[0], colors[6], colors[7]]
    for name in ("labels", "prediction"):
        assert np.array_equal(np.asarray(panels[name].convert("RGB"))[0, ::96], expected)
    assert np.array_equal(np.asarray(panels["image"])[0, ::96], legacy_colors)
