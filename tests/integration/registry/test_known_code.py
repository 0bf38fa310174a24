"""Models and datasets that are named as FILE.py:NAME, from training to prediction."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from rslossbench.registry.registry import get_registry

from helpers import make_separable_scene, read_raster, write_dataset_file, write_raster

NETWORK = """
from torch import nn
from .net_parts import make_block

class Net(nn.Module):
    def __init__(self, num_classes=1, in_channels=1, width=8, activation=lambda values: values.relu()):
        super().__init__()
        self.first, self.last = make_block(in_channels, width), make_block(width, num_classes)
        self.activation = activation

    def forward(self, images):
        return {"out": self.last(self.activation(self.first(images)))}
"""
PARTS = "from torch import nn\nmake_block = lambda inputs, outputs: nn.Conv2d(inputs, outputs, 1)\n"
DATASET = """
from toy_plugin import tiny

def build(root, seed=0):
    root.mkdir(parents=True, exist_ok=True)
    return tiny(root, seed)
"""
OPTIONS = "--dataset project/valley.py:build --model project/nets/net.py:Net --steps 40 --set model.width=12"


@pytest.fixture(autouse=True)
def _write_project():
    Path("project/nets").mkdir(parents=True)
    for name, text in {"nets/net.py": NETWORK, "nets/net_parts.py": PARTS, "valley.py": DATASET}.items():
        Path("project", name).write_text(text)


@pytest.fixture
def run_directory(run_json, tmp_path, monkeypatch):
    """Train, and continue in another directory as a new command would."""
    [result] = run_json(OPTIONS)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    get_registry.cache_clear()
    return tmp_path / result["path"]


@pytest.fixture
def predict(run_directory, cli):
    scene = make_separable_scene("new", np.random.default_rng(9))
    write_raster("image.png", scene.images["rgb"])

    def invoke(*args, status=0):
        get_registry.cache_clear()  # as in a new process
        result = cli("predict --overwrite -o map.tif", run_directory, "image.png", *args, status=status)
        return result.stderr if status else (read_raster("map.tif") == scene.mask).mean()

    return invoke


def test_predict_finds_model_file_until_it_changes_or_moves(predict, caplog):
    assert predict() > 0.9
    Path("../project/nets/net_parts.py").write_text(f"{PARTS}open('executed', 'w').close()")
    assert "net.py or a file that it imports has changed" in predict(status=1)
    assert not Path("executed").exists()
    Path("../project/nets").rename("moved")
    assert "net.py has been moved or deleted" in predict(status=1)
    assert predict("--model", "moved/net.py:Net") > 0.9
    assert "may differ" in caplog.text


def test_foreign_run_does_not_import_its_model_or_dataset(predict, run_directory, cli, monkeypatch):
    monkeypatch.setenv("RSLOSSBENCH_CACHE", "other-cache")
    shutil.copytree("../project", "project")  # where the stored names point
    for name in ("nets/net.py", "valley.py"):
        Path("project", name).write_text("open('executed', 'w').close()")
    assert "not been used on this machine" in predict(status=1)
    assert "Name it with --model" in cli("run --dataset tiny --weights", run_directory, status=1).stderr
    arguments = "run --dataset tiny --set dataset.seed=1 --steps 1 --model ../project/nets/net.py:Net --weights"
    assert "missing or changed dataset" in cli(arguments, run_directory).stderr
    cli("report", run_directory)
    assert not Path("executed").exists()


def test_weights_of_run_imply_its_model_file_and_options(run_directory, run_json):
    [result] = run_json("--dataset tiny --steps 1 --lr 1e-9 --weights", run_directory)
    assert result["config"]["options"]["model"]["width"] == 12
    assert result["metrics"]["oa"] > 0.9


def test_suite_resolves_files_from_its_directory_and_reuses_run(run_directory, cli):
    text = (
        'dataset = "valley.py:build"\nseed = 0\nsteps = 40\n[[method]]\nmodel = "nets/net.py:Net"\nset.model.width = 12'
    )
    Path("../project/s.toml").write_text(text)
    cli("bench ../project/s.toml --out", run_directory.parent)
    assert [path.parent for path in run_directory.parent.glob("*/config.json")] == [run_directory]


@pytest.mark.parametrize("name", ["project/nets/net.py:Net", "project.nets.net:Net"])
def test_edited_imported_file_trains_again(name, run_json):
    def run_model():
        return run_json(f"--dataset tiny --steps 1 --model {name}")[0]

    first, repeated = run_model(), run_model()
    Path("project/nets/net_parts.py").write_text(PARTS.replace("outputs, 1)", "outputs, 3)"))
    edited = run_model()
    assert (repeated["status"], edited["status"]) == ("cached", "finished")
    assert Path(edited["path"], "weights.safetensors").stat().st_size > 2 * 1024
    assert Path(first["path"], "weights.safetensors").stat().st_size < 1024


def test_dataset_file_path_takes_options_and_default_root(cli, run_json):
    summary = json.loads(cli("data inspect project/valley.py:build --json").stdout)
    assert (summary["sheet"], Path("data/valley").is_dir()) == ("valley-build-sheet.png", True)
    results = run_json("--dataset project/valley.py:build --model nearest-mean --set dataset.seed=1,2")
    assert [result["config"]["options"]["dataset"] for result in results] == [{"seed": 1}, {"seed": 2}]


def test_dataset_file_does_not_execute_code(cli):
    name = write_dataset_file({"dataset": "project/valley.py:build"})
    assert "does not execute code" in cli("data inspect", name, status=1).stderr


@pytest.mark.parametrize(
    ("name", "option"), [("project/nets/net.py:Net", "model.width"), ("project/valley.py:build", "dataset.seed")]
)
def test_list_and_check_infer_component_type(name, option, cli):
    assert option in cli("list", name).stdout
    assert f"passed {option.partition('.')[0]}" in cli("plugins check", name).stdout


def test_scikit_learn_weights_parameter_is_model_option(run_json):
    options = "--dataset tiny --model sklearn.neighbors:KNeighborsClassifier --set model.pixels=100"
    [result] = run_json(f"{options} --set model.weights=distance")
    assert (result["config"]["weights"], result["config"]["options"]["model"]["weights"]) == (None, "distance")
    assert result["metrics"]["oa"] > 0.9


def test_scikit_learn_classifier_predicts_as_it_was_scored(run_json, cli):
    from toy_plugin import tiny

    options = "--dataset tiny --model sklearn.ensemble:ExtraTreesClassifier --set model.n_estimators=1"
    [result] = run_json(f"{options} --set model.max_depth=1")  # a random stump, so that the seed matters
    scenes = tiny(Path()).get_sources("test")[0].scenes
    for scene in scenes:
        write_raster(f"images/{scene.name}.png", scene.images["rgb"])
    cli("predict", result["path"], "images", "-o", "maps")
    accuracies = [(read_raster(f"maps/{scene.name}.tif") == scene.mask).mean() for scene in scenes]
    assert 0.4 < result["metrics"]["oa"] == pytest.approx(np.mean(accuracies))
