"""Scores by source, the training sample and previews of trained runs."""

from pathlib import Path

import pytest

from rslossbench.storage.record import RunRecord

from helpers import FAST_RUN_OPTIONS, FULL_LABELS, write_dataset_file, write_separable_source


@pytest.fixture
def run_options():
    dataset_file = write_dataset_file(
        write_separable_source("roofs", [1, 2], "train") | {"labels": {**FULL_LABELS, 2: "background"}},
        write_separable_source("streets", [3, 4], "train") | {"labels": {**FULL_LABELS, 1: "background"}},
        write_separable_source("tuning", [5], "val"),
        write_separable_source("check", [6, 7], "test"),
    )
    return f"{FAST_RUN_OPTIONS} --loss ce --dataset {dataset_file}"


@pytest.mark.parametrize("networks", ["one", "per-class"])
def test_run_with_training_only_sources_reports_and_previews_every_source(run_json, run_options, networks):
    [result] = run_json(f"{run_options} --networks {networks}")

    roofs, streets = result["training_sources"]
    assert (roofs["source"], roofs["unchecked"], streets["unchecked"]) == ("roofs", ["road"], ["building"])
    assert (roofs["pixels"], sum(roofs["predicted"].values())) == (2 * 40 * 48, pytest.approx(1))
    assert [source["iou"] for source in result["metrics"]["sources"]] == [result["metrics"]["iou"]]
    record = RunRecord(Path(result["path"]))
    assert [preview.source for preview in record.list_previews("test")] == [
        "check",
        "tuning",
        "roofs",
        "streets",
        "check",
    ]
    assert [preview.source for preview in record.list_previews("val")] == ["tuning", "roofs", "streets"]
    assert [source.split for source in record.list_sources("val")] == ["val", "train", "train"]


def test_run_with_deleted_training_preview_draws_it_again(run_json, run_options):
    [result] = run_json(f"{run_options} --score val")
    path = Path(result["path"], "pictures/train-2.png")
    expected = path.read_bytes()
    path.unlink()

    statuses = [run_json(f"{run_options} --score val")[0]["status"] for _ in range(2)]

    assert (statuses, path.read_bytes()) == (["finished", "cached"], expected)
