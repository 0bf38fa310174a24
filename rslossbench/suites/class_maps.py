"""Writes the figure of class maps for a suite on a single scene."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rslossbench._utils.ownership import DeferredContent, PdfOutput, PngOutput
from rslossbench._utils.progress import ProgressReporter
from rslossbench.data.loading import LoadedDataset
from rslossbench.data.scenes import Imagery
from rslossbench.data.spec import Split
from rslossbench.data.splits.pixels import SingleSceneSplitter
from rslossbench.inference.loading import load_method
from rslossbench.runs.planner import PlannedRun
from rslossbench.storage.layout import CLASS_MAP_FILE
from rslossbench.storage.record import RunRecord
from rslossbench.visualization.colors import WHITE, get_class_colors
from rslossbench.visualization.content import SYNTHETIC_NOTE, Label, PanelGrid, PanelRow, PaperFigure
from rslossbench.visualization.layout import encode_png
from rslossbench.visualization.rendering import render_class_map, render_rgb

_MAX_SCENE_SIZE = 2048
_LABEL_TITLES = {"train": "Training labels", "val": "Validation labels", "test": "Test labels"}


def write_class_maps(
    labelled_runs: Sequence[tuple[Label, PlannedRun]],
    split: Split,
    output: PngOutput,
    overwrite: bool,
    reporter: ProgressReporter,
) -> Path | None:
    """Write a PNG and a PDF file with the scene, its labels and each run's prediction for the entire scene.

    Args:
        labelled_runs: The title and the finished run of each panel. The first run provides the image and the labels.
        split: The scored split, whose labels are shown beside the training labels.
        output: The PNG file to write. The PDF file has the same stem.
        overwrite: Whether to replace a file that is not the unchanged figure of this suite.
        reporter: Receives the progress.

    Returns:
        The PNG path, or None if there are no runs or the dataset is not a single scene that fits in a figure.
    """
    if not labelled_runs:
        return None
    data = labelled_runs[0][1].data.loaded
    dataset, imagery = data.dataset, _get_imagery(data, split)
    is_too_large = max(imagery.shape) > _MAX_SCENE_SIZE
    if dataset.isolated_pixels or is_too_large or not SingleSceneSplitter(dataset).is_single_scene:
        return None
    class_maps = [(Label(_LABEL_TITLES[name]), _read_labels(data, name)) for name in ("train", split)]
    for index, (label, run) in enumerate(labelled_runs):
        reporter.update_stage("maps", index, len(labelled_runs))
        class_maps.append((label, _get_class_map(run, split)))
    colors = get_class_colors(len(dataset.classes), dataset.background)
    panels = [(Label("Image"), render_rgb(imagery, np.s_[:, :]))]
    panels += [(label, render_class_map(class_map, colors)) for label, class_map in class_maps]
    row = PanelRow([(label, encode_png(Image.fromarray(pixels))) for label, pixels in panels])
    legend = [(Label(name), color) for name, color in (*zip(dataset.classes, colors, strict=True), ("no label", WHITE))]
    figure = PaperFigure(PanelGrid([row], legend), (SYNTHETIC_NOTE,) if dataset.synthetic else ())
    outputs = {"png": output, "pdf": PdfOutput(output.path.with_suffix(".pdf"), output.owner)}
    for figure_output in outputs.values():
        figure_output.validate_replaceable(overwrite)
    for file_format, figure_output in outputs.items():
        figure_output.write(DeferredContent(figure.input_hash, partial(figure.render, file_format)), overwrite)
    return output.path


def _get_imagery(data: LoadedDataset, split: Split) -> Imagery:
    return data.get_labelled_sources(split)[0].scenes[0].imagery


def _read_labels(data: LoadedDataset, split: Split) -> NDArray[Any]:
    """Return the highest class index that a source gives each pixel, which is negative if none gives one."""
    sources = data.get_labelled_sources(split)
    return np.asarray(np.maximum.reduce([source.label_table.plain[source.scenes[0].codes[:]] for source in sources]))


def _get_class_map(run: PlannedRun, split: Split) -> NDArray[np.uint8]:
    """Predict the entire scene, which scoring does not, and cache the result in the run directory."""
    path = run.directory.path / CLASS_MAP_FILE
    with suppress(OSError, SyntaxError, ValueError):  # missing or damaged
        with Image.open(path) as image:
            image.verify()  # decoding does not check the CRC of the pixel data
        with Image.open(path) as image:
            return np.asarray(image)
    method = load_method(RunRecord(run.directory.path), run.request.local_device)
    chunks = method.predict_chunks([(_get_imagery(run.data.loaded, split), lambda rows, columns: True)])
    class_map = np.concatenate([chunk.classes for chunk in chunks])
    run.directory.write_bytes(CLASS_MAP_FILE, encode_png(Image.fromarray(class_map)))
    return class_map
