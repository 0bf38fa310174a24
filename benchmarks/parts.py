"""The parts of the benchmark, in the order in which they run."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Part:
    """One result file's measurement.

    Attributes:
        target: `module:function` below `benchmarks`. The function takes a `BenchmarkContext` and `arguments`.
        device: The device of the documented figures.
        arguments: Further arguments of the function.
    """

    target: str
    device: Literal["cpu", "cuda"] = "cpu"
    arguments: tuple[str, ...] = ()


def _make_suite_part(options: str, device: Literal["cpu", "cuda"] = "cpu") -> Part:
    return Part("suites:run_suite", device, tuple(options.split()))


PARTS = {
    "table2-paper-small": _make_suite_part("table2 --profile paper-small"),
    "table2-paper": _make_suite_part("table2 --profile paper --dataset dubai --seed 0 --compile on --jobs 4", "cuda"),
    "table2": _make_suite_part("table2", "cuda"),
    "cross-domain": _make_suite_part("cross-domain --dataset $RSLOSSBENCH_DATA/cross-domain.toml", "cuda"),
    "dubai-5": _make_suite_part("dubai-5 --seed 0,1,2,3,4", "cuda"),
    "picture": Part("picture:draw_readme_picture", "cuda"),
    "trento": _make_suite_part("trento --modalities lidar"),
    "indian-pines": _make_suite_part("indian-pines"),
    "houston2013-pixels": _make_suite_part("houston2013-pixels"),
    "selection": Part("selection.sparse:select_sparse_default"),
    "selection-dense": Part("selection.dense:compare_dense_scenes"),
    "headline-search": Part("speed.headline_search:search_peer_settings", "cuda"),
    "headline": Part("speed.headline:measure_time_to_accuracy"),
    "throughput": Part("speed.throughput:measure_step_time"),
    "throughput-gpu": Part("speed.throughput:measure_step_time", "cuda"),
    "grid-throughput": Part("speed.grid_throughput:measure_grid_throughput", "cuda"),
    "command": Part("speed.overheads:measure_command", "cuda"),
    "losses": Part("speed.losses:measure_losses"),
    "predict": Part("speed.prediction:measure_prediction"),
    "scenes": Part("speed.scenes:measure_scene_prediction"),
    "startup": Part("speed.overheads:measure_startup"),
    "grid": Part("speed.overheads:measure_grid_overhead"),
    "cores": Part("speed.overheads:measure_core_division"),
    "tiles": Part("speed.growth:compare_with_release"),
    "growth": Part("speed.growth:measure_scaling"),
    "chips": Part("speed.growth:measure_chip_scaling"),
    "memory": Part("memory:measure_memory"),
    "report": Part("report_size:measure_reports"),
    "scene-cache": Part("scene_cache:measure_scene_cache"),
    "augmentations": Part("augmentation_cost:measure_augmentations"),
}
