import csv
import json
from pathlib import Path

import pytest
from PIL import Image
from safetensors.numpy import load_file

from rslossbench.storage.directory import RunDirectory


def read_json(directory, name):
    return json.loads(Path(directory, name).read_text())


def test_run_directory_contains_documented_files(run_json, tmp_path):
    [result] = run_json("--dataset tiny --loss ca")
    directory = Path(result["path"])
    assert {read_json(directory, file.name)["format"] for file in directory.glob("*.json")} == {1}
    assert read_json(directory, "config.json")["config"] == result["config"]
    assert result["config"]["options"]["loss"] == {"weight": 1.0}
    assert read_json(directory, "metrics.json")["test"] == result["metrics"]
    assert read_json(directory, "environment.json")["precision"] in ("float32", "bfloat16")
    assert load_file(directory / "weights.safetensors")["mean"].shape == (3,)
    curve = list(csv.DictReader((directory / "curves.csv").read_text().splitlines()))
    assert [row["step"] for row in curve] == ["10", "20", "30", "40"]
    assert float(curve[-1]["loss"]) < float(curve[0]["loss"])
    assert float(curve[-1]["val_crops_miou"]) > 0.9
    scenes = read_json(directory, "scenes-test.json")["scenes"]
    assert sum(sum(scene["positives"]) for scene in scenes) == result["metrics"]["pixels"]
    assert [Image.open(file).format for file in (directory / "pictures").glob("*.png")] == ["PNG"] * 6
    assert not any(str(tmp_path) in file.read_text() for file in directory.glob("*.json"))


@pytest.mark.parametrize("model", ["unet --crop 32 --steps 3", "nearest-mean"])
def test_run_adds_test_score_without_retraining(model, run_json):
    options = f"--dataset tiny --device cpu --model {model}"
    [val_only] = run_json(f"{options} --score val")
    directory = Path(val_only["path"])
    assert val_only["metrics"] is None
    assert not list(directory.rglob("*test*"))
    modification_time = (directory / "weights.safetensors").stat().st_mtime_ns
    [scored] = run_json(options)
    assert (directory / "weights.safetensors").stat().st_mtime_ns == modification_time
    assert scored["metrics"] == run_json(f"{options} --out direct")[0]["metrics"]
    assert run_json(f"{options} --score val")[0]["metrics"] is None


@pytest.mark.parametrize(("fault", "reason"), [("raise", "a bug in the loss"), ("nan", "diverged")])
def test_failed_run_leaves_no_directory_and_grid_continues(fault, reason, run_json):
    failed, finished = run_json(f"--dataset tiny --loss faulty,ce --set loss.how={fault}", status=1)
    assert (failed["status"], failed["metrics"], finished["status"]) == ("failed", None, "finished")
    assert reason in failed["reason"]
    assert set(Path("runs").iterdir()) == {Path(finished["path"]), Path("runs/unfinished")}


def test_interrupt_keeps_finished_runs(cli, run_json):
    cli("run --dataset tiny --loss ce,faulty --set loss.how=interrupt", status=1)
    assert len(set(Path("runs").iterdir()) - {Path("runs/unfinished")}) == 1
    assert run_json("--dataset tiny --loss ce")[0]["status"] == "cached"


def test_create_atomically_leaves_nothing_on_error(tmp_path):
    def write_partially(directory):
        with directory.create_atomically() as temporary_directory:
            temporary_directory.write_bytes("config.json", b"{}")
            assert not directory.path.exists()
            raise OSError("No space left on device")

    (tmp_path / "runs").mkdir()
    with pytest.raises(OSError, match="No space"):
        write_partially(RunDirectory(tmp_path / "runs" / "run"))
    assert not list((tmp_path / "runs").iterdir())


def test_run_with_later_format_is_reported_and_kept(cli, run_json):
    metrics = Path(run_json("--dataset tiny --steps 1")[0]["path"], "metrics.json")
    metrics.write_text('{"format": 2}')
    assert f"{metrics.parent} has format 2. Upgrade" in cli("run --dataset tiny --steps 1", status=1).stderr
    assert metrics.read_text() == '{"format": 2}'
