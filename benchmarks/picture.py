"""Draws the README's picture: two sources that each label one class, and the default method's map of both."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import NDArray
from PIL import Image

import rslossbench
from benchmarks.records import ROOT, Table
from benchmarks.speed.timing import BenchmarkContext
from rslossbench._utils.filesystem import get_data_directory

_PICTURE_PATH = ROOT / "docs" / "assets" / "two-sources.jpg"
_CLASS_COLORS = {"building": "#ff5a36", "road": "#00c8ff"}
_MASK_COLORS = {"building": (0x3C, 0x10, 0x98), "road": (0x6E, 0xC1, 0xE4)}
# As (tile, part). Under `--labels disjoint`, tile 4 labels buildings and tile 8 roads. Part 4 is a test image.
_TRAINING_IMAGES = {"building": (4, 5), "road": (8, 5)}
_TEST_IMAGE = (4, 4)
_WINDOW = np.s_[:840, :840]
_OPACITY = 0.6


def _get_dubai_path(kind: str, tile: int, part: int) -> Path:
    [path] = (get_data_directory() / "dubai").glob(f"**/Tile {tile}/{kind}/image_part_00{part}.*")
    return path


def _draw_panel(axes: Axes, title: str, image_path: Path, masks: dict[str, NDArray[np.bool_]]) -> None:
    pixels = np.asarray(Image.open(image_path)) / 255
    for name, mask in masks.items():
        pixels[mask] += _OPACITY * (np.array(to_rgb(_CLASS_COLORS[name])) - pixels[mask])
    axes.imshow(pixels[_WINDOW])
    axes.set_title(title, fontsize=13)
    axes.set_axis_off()


def draw_picture(class_map: NDArray[np.uint8]) -> None:
    """Write the picture, with `class_map` as the prediction of the test image."""
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    first, plus, second, arrow, result = figure.subplots(1, 5, width_ratios=[10, 1, 10, 1, 10])
    for axes, (name, image) in zip((first, second), _TRAINING_IMAGES.items(), strict=True):
        mask = (np.asarray(Image.open(_get_dubai_path("masks", *image)).convert("RGB")) == _MASK_COLORS[name]).all(2)
        _draw_panel(axes, f"A dataset that labels only {name}s", _get_dubai_path("images", *image), {name: mask})
    masks = {name: class_map == index for index, name in enumerate(_CLASS_COLORS, start=1)}
    _draw_panel(result, "One model's map of an unseen image", _get_dubai_path("images", *_TEST_IMAGE), masks)
    for axes, symbol in ((plus, "+"), (arrow, "→")):
        axes.text(0.5, 0.5, symbol, fontsize=26, ha="center", va="center")
        axes.set_axis_off()
    handles = [Patch(color=color, label=name) for name, color in _CLASS_COLORS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False, fontsize=12)
    figure.savefig(_PICTURE_PATH, dpi=120, pil_kwargs={"quality": 88})


def draw_readme_picture(context: BenchmarkContext) -> list[Table]:
    """Train the default method, draw its map, and return its scores on all test images."""
    directory = context.get_run_directory("picture")
    [run] = rslossbench.run(dataset="dubai", labels="disjoint", device=context.device, out=directory).to_dict("records")
    image_path = _get_dubai_path("images", *_TEST_IMAGE)
    [map_path] = rslossbench.predict(run["path"], image_path, directory / "map.tif", device=context.device)
    draw_picture(np.asarray(Image.open(map_path)))
    scores = [f"{run[key]:.3f}" for key in ("iou_building", "iou_road", "miou")]
    return [
        Table(
            ["Model", "Loss", "Building IoU", "Road IoU", "mIoU"], [[f"`{run['model']}`", f"`{run['loss']}`", *scores]]
        )
    ]
