import csv
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import rslossbench

pytestmark = pytest.mark.slow

NETWORK_SOURCE = """
from torch import nn

def create(bands, classes, size: int = 1):
    return nn.Conv2d(bands, classes, size, padding="same")
"""


@pytest.fixture
def run_with_logger(tmp_path):
    (tmp_path / "net.py").write_text(NETWORK_SOURCE)
    defaults = {"model": f"{tmp_path}/net.py:create", "loss": "ce", "steps": 12, "batch_size": 2, "crop": 64}
    defaults |= {"listener": "tensorboard", "score": "val", "out": tmp_path / "runs", "progress": False}
    return lambda **options: rslossbench.run(**defaults | options)


def list_log_names(tmp_path):
    return sorted(path.name.rpartition("_")[0] for path in (tmp_path / "runs/tensorboard").iterdir())


def test_event_file_contains_settings_curves_scores_and_predictions(tmp_path, run_with_logger):
    results = run_with_logger(set={"listener.folder": tmp_path / "logs", "model.size": 3}, lr=0.1)

    result = results.iloc[0]
    [log_directory] = (tmp_path / "logs").iterdir()
    assert log_directory.name == f"toytown_net.py_create_ce_{result.id}"
    events = EventAccumulator(str(log_directory)).Reload()
    curve = list(csv.DictReader(Path(result.path, "curves.csv").read_text().splitlines()))
    for tag, column in (("train/loss", "loss"), ("val/crops_miou", "val_crops_miou")):
        assert [event.step for event in events.Scalars(tag)] == [10, 12]
        assert [event.value for event in events.Scalars(tag)] == pytest.approx([float(row[column]) for row in curve])
    last_values = {tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]}
    assert last_values["val/miou"] == pytest.approx(result.val_miou)
    for group, mean_tag in (("val_iou", "val/miou"), ("val_crops_iou", "val/crops_miou")):
        class_values = [last_values[f"{group}/{name}"] for name in ("building", "road")]
        assert np.mean(class_values) == pytest.approx(last_values[mean_tag])
    assert "test/miou" not in last_values
    [content] = events.PluginTagToContent("hparams").values()
    hparams = parse_session_start_info_plugin_data(content).hparams
    assert (hparams["lr"].number_value, hparams["model.size"].number_value) == (0.1, 3)
    assert hparams["loss"].string_value == "ce"
    logged_image = Image.open(io.BytesIO(events.Images("predictions/val-1")[0].encoded_image_string))
    assert np.array_equal(logged_image, Image.open(Path(result.path, "pictures/val-1.png")))


def test_log_names_have_settings_that_differ_in_grid_or_from_stored_runs(tmp_path, run_with_logger):
    run_with_logger(lr=[0.1, 0.01], steps=2)
    run_with_logger(lr=0.1, steps=3)
    run_with_logger(lr=0.1, steps=2, loss="dice")
    run_with_logger(lr=0.1, steps=2, score="test")  # scores a stored run, in its existing log directory

    assert list_log_names(tmp_path) == ["dice", "lr=0.01", "lr=0.1", "steps=3_lr=0.1"]
