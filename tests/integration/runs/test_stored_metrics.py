import numpy as np
import pytest

import rslossbench
from rslossbench.evaluation.boundary import BoundaryIoU
from rslossbench.metrics import Truth

from helpers import FULL_LABELS, parametrize_devices, read_raster, write_dataset_file, write_separable_source

SHORT_RUN_OPTIONS = "--dataset tiny --steps 1 --batch-size 2 --crop 32"
PIXEL_NETWORK_SIZE = 3 * 16 + 16
"""The first layer of the model `pixel`. Each output class adds 17 parameters."""


def get_parameter_counts(result):
    return result["parameter_count"], result["trainable_parameter_count"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--model pixel", (PIXEL_NETWORK_SIZE + 3 * 17,) * 2),
        ("--model pixel --networks per-class", (2 * (PIXEL_NETWORK_SIZE + 2 * 17),) * 2),
        ("--model elm --set model.hidden=10 --set model.pixels=60", (3 * 10 + 10 + 10 * 3, 10 * 3)),
        ("--model nearest-mean", (None, None)),
    ],
)
def test_run_stores_parameter_counts(run_json, options, expected):
    [result] = run_json(f"{SHORT_RUN_OPTIONS} {options}")
    assert get_parameter_counts(result) == expected


def test_trainable_parameter_count_excludes_frozen_encoder(run_json):
    [result] = run_json(f"{SHORT_RUN_OPTIONS} --model linknet --weights none --freeze encoder --score val")
    total, trainable = get_parameter_counts(result)
    assert total - trainable == 11_689_512 - 513_000  # ResNet-18 without its classifier
    assert get_parameter_counts(rslossbench.report().iloc[0]) == (total, trainable)


@parametrize_devices
def test_run_boundary_iou_equals_that_of_predicted_map_and_follows_distance(device):
    rng = np.random.default_rng(0)

    def add_noise(image):
        return (image + rng.normal(0, 60, image.shape)).astype(np.float32)

    write_dataset_file(
        write_separable_source("a", [0], "train", add_noise), write_separable_source("b", [1], "test", add_noise)
    )
    options = {"dataset": "d.toml", "model": "pixel", "steps": 20, "crop": 16, "lr": 0.1, "device": device}
    [first] = rslossbench.run(**options).to_dict("records")
    rslossbench.predict(first["path"], "b/img/1.tif", "map.tif", device=device)
    truth = Truth(np.eye(3, dtype=bool), read_raster("b/gt/1.png"))

    for distance in (1, 2):
        [row] = rslossbench.run(**options, metric="boundary-iou", set={"metric.distance": distance}).to_dict("records")
        expected = BoundaryIoU(list(FULL_LABELS.values()), distance)
        expected.add(read_raster("map.tif"), truth)
        _, building, road = expected.compute_class_values().values()
        assert (row["boundary_iou_building"], row["boundary_iou_road"]) == (building, road)
        assert (row["metric_boundary-iou"], row["boundary_distance"]) == ((building + road) / 2, distance)
        assert (row["id"], row["f1_road"]) == (first["id"], pytest.approx(2 * row["iou_road"] / (1 + row["iou_road"])))
    assert "boundary_iou_road" not in rslossbench.run(**options)
    assert rslossbench.report().boundary_iou_road.tolist() == [road]
