"""Writes run directories with given scores: copies of a real one, with synthetic counts."""

import json
from pathlib import Path

import numpy as np

from rslossbench._utils.hashing import hash_json
from rslossbench.metrics import ConfusionCounts

_TEMPLATE = Path(__file__).parents[1] / "storage" / "format-1" / "release-0.1.0"


def write_fake_run(
    test=0.8, val=0.8, directory="runs", classes=("background", "building", "road"), provenance=None, **config
):
    """`test` and `val` are the approximate accuracies; None leaves that split unscored."""
    metadata = json.loads((_TEMPLATE / "config.json").read_text())
    metadata["config"] |= config
    metadata["provenance"] |= provenance or {}
    metadata |= {"classes": list(classes), "id": hash_json([metadata["config"], metadata["provenance"]])[:16]}
    metadata["total_steps"] = metadata["config"]["steps"]
    (path := Path(directory, metadata["id"])).mkdir(parents=True)
    rng, num_classes = np.random.default_rng(int(metadata["id"], 16)), len(classes)
    members = np.vstack([np.zeros(num_classes), np.eye(num_classes)]).astype(bool)
    files = {"config": metadata, "metrics": {"val": None, "test": None, "seconds": {"fit": 1 + 100 * rng.random()}}}
    for split, accuracy in (("val", val), ("test", test)):
        if accuracy is not None:
            truth = np.arange(6 * 600).reshape(6, -1) % num_classes
            predictions = np.where(rng.random(truth.shape) < accuracy, truth, (truth + 1) % num_classes).astype(
                np.uint8
            )
            scene_counts = [
                ConfusionCounts.from_prediction(members, *pair) for pair in zip(truth + 1, predictions, strict=True)
            ]
            files["metrics"][split] = sum(scene_counts[1:], scene_counts[0]).compute_metrics(classes, 0)
            counts = (
                {key: getattr(image_counts, key).tolist() for key in ("positives", "intersection", "union")}
                for image_counts in scene_counts
            )
            files[f"scenes-{split}"] = {
                "scenes": [
                    {"source": "s", "scene": str(index), "image": index, **values}
                    for index, values in enumerate(counts)
                ]
            }
    for name, content in files.items():
        (path / f"{name}.json").write_text(json.dumps({"format": 1, **content}))
    for name in ("environment.json", "curves.csv"):
        (path / name).write_bytes((_TEMPLATE / name).read_bytes())
    return path


def write_fake_seed_runs(seeds=(0, 1, 2), **options):
    return [write_fake_run(seed=seed, **options) for seed in seeds]


SPECIAL_CHARACTER_NAMES = [
    '<img src=x onerror="document.title=1">',
    "=1+1",
    "@SUM(A1);-2",
    r"\input{/x} 100% a_b & $c^2 #1 ~[x]*",
    "a|b [link](http://127.0.0.1/) **c** `d`\n# e",
    "Überflutung 道路 ’",
]
