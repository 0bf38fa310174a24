"""The README's tables, which repeat a few figures of the result files."""

from collections.abc import Callable, Mapping
from typing import Any

from benchmarks.records import SuiteResult, Table, read_record

_SCENES = {"trento": "Trento, LiDAR only, standard split", "indian-pines": "Indian Pines, block split"}
_SCENE_METHODS = {
    "svm": "SVM",
    "smoothed svm": "Smoothed SVM",
    "cocnn": "Co-CNN",
    "cascaded-attention": "Cascaded attention (Zhang et al.)",
    "default": "Ours, the default",
}
_CROSS_DOMAIN_METHODS = {
    "separate": "Separate models",
    "ca": "`ca` (Kong et al.)",
    "marginal": "`marginal`",
    "infill": "`infill` (ours, the default)",
}


def _read_suite_rows(name: str) -> dict[str, Any]:
    record = read_record(name)
    if record is None or not isinstance(record.result, SuiteResult):
        raise SystemExit(f"The README needs the result of the part {name}. Run `python -m benchmarks {name}`.")
    return {row["method"]: row for row in record.result.comparison["tables"][0]["rows"]}


def _summarize_cross_domain() -> Table:
    rows = _read_suite_rows("cross-domain")
    scores = [
        [f"{name.capitalize()} IoU", *(rows[method]["iou"][name] for method in _CROSS_DOMAIN_METHODS)]
        for name in ("building", "road")
    ]
    return Table(["", *_CROSS_DOMAIN_METHODS.values()], scores)


def _summarize_scenes() -> Table:
    scores = []
    for name, title in _SCENES.items():
        rows = map(_read_suite_rows(name).__getitem__, _SCENE_METHODS)
        scores.append([title, *(f"{100 * row['oa']:.1f} / {100 * row['aa']:.1f}" for row in rows)])
    return Table(["OA / AA", *_SCENE_METHODS.values()], scores)


SUMMARIES: Mapping[str, Callable[[], Table]] = {
    "cross-domain-summary": _summarize_cross_domain,
    "scene-summary": _summarize_scenes,
}
"""The table of each block that is not a part."""
