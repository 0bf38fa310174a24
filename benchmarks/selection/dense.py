"""Compares the U-Nets with the single-scene default on the validation blocks of Trento's densely labelled height band.

These blocks contain test pixels of the sparse benchmark, so this comparison decides only which recipe a scene gets.
"""

import json
from collections.abc import Mapping
from typing import Any

import rslossbench
from benchmarks.records import Cell, Table
from benchmarks.speed.timing import BenchmarkContext
from rslossbench._utils.filesystem import get_data_directory
from rslossbench.datasets import trento

_METHODS: Mapping[str, Mapping[str, Any]] = {
    "The default": {},
    "The default with `--sampling uniform`": {"sampling": "uniform"},
    "`--preset fast --sampling uniform`": {"preset": "fast", "sampling": "uniform"},
    "`--model unet --sampling uniform`": {"model": "unet", "sampling": "uniform"},
}


def compare_dense_scenes(context: BenchmarkContext) -> list[Table]:
    """Return the validation scores of each method, with the unlabelled pixels as a background class."""
    directory = context.get_run_directory("selection-dense")
    directory.mkdir(parents=True, exist_ok=True)
    data_directory, classes = get_data_directory().absolute() / "trento", ["background", *trento.CLASSES]
    lines = [
        f"classes = {json.dumps(classes)}",
        "[[source]]",
        f"images.lidar = {json.dumps(str(data_directory / 'Italy_lidar.mat'))}",
        f"masks = {json.dumps(str(data_directory / 'allgrd.mat'))}",
        "bands = [1]",
        *(f'labels.{index} = "{name}"' for index, name in enumerate(classes)),
    ]
    (path := directory / "dense.toml").write_text("\n".join(lines), encoding="utf-8")
    rows: list[list[Cell]] = []
    for title, options in _METHODS.items():
        run = rslossbench.run(dataset=path, score="val", device=context.device, out=directory, **options).iloc[0]
        scores = [f"{100 * run[key]:.1f}" for key in ("val_miou", "val_aa", "val_oa")]
        rows.append([title, *scores, round(run["seconds"])])
    return [Table(["Method", "Validation mIoU", "AA", "OA", "Seconds"], rows)]
