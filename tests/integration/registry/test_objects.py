"""Losses, models and datasets that `rslossbench.run` receives as objects, as from a notebook."""

import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.ensemble import ExtraTreesClassifier

import rslossbench
from rslossbench import Dataset, Scene, Source, UserError
from rslossbench.registry.registry import get_registry

from dataset_helpers import make_striped_mask, write_landcoverai
from helpers import CLASSES, FULL_LABELS, make_separable_scene, read_losses, read_raster, write_raster

NOTEBOOK = """
import numpy as np
import torch
from torch import nn

SCALE = 1.0
CALLS = []

class Growing(nn.Module):
    def __init__(self, rate=0.5):
        super().__init__()
        self.rate, self.call_count = rate, 0

    def forward(self, logits, target):
        self.call_count += 1
        CALLS.append(1)
        return SCALE * (self.rate * self.call_count + len(CALLS)) * nn.functional.cross_entropy(logits, target.labels)

class Net(nn.Sequential):
    def __init__(self, n_classes, n_channels=3, width=8, activation=nn.ReLU):
        super().__init__(nn.Conv2d(n_channels, width, 1), activation(), nn.Conv2d(width, n_classes, 1))

class Tiles(torch.utils.data.Dataset):
    classes = ["Background", "building", "road"]

    def __init__(self, seed=0):
        rng = np.random.default_rng(seed)
        self.masks = rng.integers(3, size=(3, 16, 16))
        self.images = np.eye(3, dtype="float32")[self.masks] + rng.random((3, 16, 16, 3), dtype="float32") / 3
        self.masks[:, 0] = 255

    def __len__(self):
        return len(self.masks)

    def __getitem__(self, index):
        return torch.from_numpy(self.images[index]).permute(2, 0, 1), torch.from_numpy(self.masks[index])

splits = {"train": Tiles(0), "test": Tiles(1)}
"""
OPTIONS = {"steps": 2, "crop": 16, "batch_size": 2, "lr": 0.1, "device": "cpu", "progress": False}


def execute_notebook():
    namespace = SimpleNamespace(__name__="__main__")
    exec(NOTEBOOK, vars(namespace))
    return namespace


@pytest.fixture
def notebook():
    return execute_notebook()


def run(**options):
    return rslossbench.run(**{"dataset": "tiny", **OPTIONS, **options})


def test_run_objects_among_names_get_distinct_names(notebook):
    def dice(logits, labels):
        return torch.nn.functional.cross_entropy(logits, labels)

    growing = notebook.Growing
    losses = ["dice", dice, growing, growing(2), partial(growing, rate=3), {"mine": growing(4)}]
    losses += [lambda logits, labels: dice(logits, labels), lambda logits, labels: 2 * dice(logits, labels)]
    table = run(loss=losses)
    expected = ["dice", "dice() #1", "Growing", "Growing(rate=2)", "Growing(rate=3)", "mine", "dice() #2", "dice() #3"]
    assert table.loss.tolist() == expected
    assert sorted(rslossbench.report().loss) == sorted(expected)
    assert set(table.status) == {"finished"}


def test_run_stateful_loss_is_fresh_for_each_run(notebook):
    loss = notebook.Growing()
    in_grid, alone = run(loss=loss, seed=[0, 1]).iloc[1], run(loss=loss, seed=1, out="alone").iloc[0]
    assert read_losses(in_grid) == read_losses(alone)
    assert (loss.call_count, notebook.CALLS) == (0, [])


def test_run_changed_global_trains_and_executed_cell_is_cached(notebook):
    first = run(loss=notebook.Growing(), model=notebook.Net, steps=1).iloc[0]
    notebook.SCALE = 10.0
    changed = run(loss=notebook.Growing(), model=notebook.Net, steps=1).iloc[0]
    assert read_losses(changed) == pytest.approx([10 * read_losses(first)[0]])
    notebook = execute_notebook()
    repeated = run(loss=notebook.Growing(), model=notebook.Net, steps=1).iloc[0]
    assert (repeated.status, repeated.id) == ("cached", first.id)


def test_run_objects_give_same_result_in_worker(notebook):
    options = {"loss": notebook.Growing(), "model": notebook.Net, "dataset": notebook.splits}
    actual, expected = run(**options, jobs=1).iloc[0], run(**options, out="expected").iloc[0]
    assert (actual.id, read_losses(actual)) == (expected.id, read_losses(expected))


def test_run_uninspectable_loss_always_trains(caplog):
    weights = (weight for weight in ())

    def loss(logits, labels):
        return next(weights, 1) * torch.nn.functional.cross_entropy(logits, labels)

    assert [run(loss=loss).status[0] for _ in range(2)] == ["finished", "finished"]
    assert "cannot be detected" in caplog.text
    assert "cannot be sent to a worker" in run(loss=loss, jobs=1).reason[0]


def test_run_dataset_with_changed_array_or_file_trains():
    rng = np.random.default_rng(0)
    train, test = make_separable_scene("a", rng), make_separable_scene("b", rng)
    write_raster("mask.png", test.mask)
    sources = [
        Source("train", "train", [train], FULL_LABELS),
        Source("test", "test", [Scene("b", test.images, Path("mask.png"))], FULL_LABELS),
    ]
    run_dataset = partial(run, dataset=Dataset(CLASSES, sources), model="nearest-mean")
    assert [run_dataset().status[0] for _ in range(2)] == ["finished", "cached"]
    write_raster("mask.png", (test.mask + 1) % 3)
    assert run_dataset().oa[0] == 0
    train.mask[:] = (train.mask + 1) % 3
    assert run_dataset().oa[0] == 1


def test_run_torch_dataset_with_changed_last_sample_trains(notebook):
    run_dataset = partial(run, dataset=notebook.splits, model=ExtraTreesClassifier(3))
    first = run_dataset().iloc[0]
    assert (first.dataset, first.model, first.miou) == ("Tiles", "ExtraTreesClassifier(n_estimators=3)", 1)
    assert json.loads(Path(first.path, "config.json").read_text())["background_class"] == "Background"
    masks = notebook.splits["test"].masks
    masks[-1, 1:] = (masks[-1, 1:] + 1) % 3
    assert run_dataset().oa[0] == pytest.approx(2 / 3)


def test_run_takes_torchgeo_instance_and_adapted_dataset():
    from torchgeo.datasets import LandCoverAI

    write_landcoverai("root")
    instances = {split: LandCoverAI("root", split) for split in ("train", "test")}
    labels, splits = {1: "building", 4: "road", "*": "background"}, {"train": "train", "test": "test"}
    adapted = rslossbench.from_torchgeo(LandCoverAI, Path("root"), CLASSES, labels, splits)
    run_datasets = partial(run, dataset=[instances, adapted], model=ExtraTreesClassifier(1))
    assert run_datasets().dataset.tolist() == ["LandCoverAI()", "Dataset"]
    assert run_datasets().status.tolist() == ["cached", "cached"]
    write_raster("root/output/M-33_test_m.png", make_striped_mask([4, 1]))
    assert run_datasets().status.tolist() == ["finished", "finished"]


def test_run_adapted_dataset_with_array_changed_in_place_trains(notebook):
    class Samples(notebook.Tiles):
        def __getitem__(self, index):
            return dict(zip(("image", "mask"), super().__getitem__(index), strict=True))

    samples, labels = {"train": Samples(0), "test": Samples(1)}, {**dict(enumerate(CLASSES)), 255: "ignore"}
    Path("root").mkdir()
    splits = {split: split for split in samples}
    dataset = rslossbench.from_torchgeo(lambda root, split: samples[split], Path("root"), CLASSES, labels, splits)
    run_dataset = partial(run, dataset=dataset, model=ExtraTreesClassifier(3))
    assert [run_dataset().status[0] for _ in range(2)] == ["finished", "cached"]
    masks = samples["test"].masks
    masks[-1, 1:] = (masks[-1, 1:] + 1) % 3
    assert run_dataset().oa[0] == pytest.approx(2 / 3)


def test_run_binary_masks_with_255_need_value_1(notebook):
    tiles = notebook.Tiles()
    tiles.classes, tiles.masks[:] = ["background", "building"], 255 * (tiles.masks == 1)
    with pytest.raises(UserError, match="mask // 255"):
        run(dataset=tiles)
    tiles.masks[:, 1] = 1
    assert run(dataset={"train": tiles}, model="nearest-mean").status[0] != "skipped"


def test_evaluate_takes_dataset_object(notebook):
    for index, mask in enumerate(notebook.splits["test"].masks):
        write_raster(f"maps/test-{index}.tif", mask.astype(np.uint8))
    assert rslossbench.evaluate(notebook.splits, "maps", progress=False)["oa"] == 1


def test_bench_takes_objects(notebook):
    Path("s.toml").write_text('seed = 0\n[[method]]\nloss = "ce"\n[[method]]\nloss = "dice"')
    table = rslossbench.bench("s.toml", model=notebook.Net, dataset=notebook.splits, **OPTIONS)
    assert table[["method", "model", "dataset"]].values.tolist() == [["ce", "Net", "Tiles"], ["dice", "Net", "Tiles"]]


def test_predict_object_run_in_new_session_needs_model(notebook, caplog):
    path = run(model=partial(notebook.Net, width=12), steps=40).path[0]
    scene = make_separable_scene("new", np.random.default_rng(9))
    write_raster("image.png", scene.images["rgb"])
    predict = partial(rslossbench.predict, path, "image.png", "map.tif", overwrite=True, progress=False)
    get_registry.cache_clear()
    with pytest.raises(UserError, match=r"was a Python object.*model="):
        predict()
    predict(model=partial(execute_notebook().Net, width=12))
    assert (read_raster("map.tif") == scene.mask).mean() > 0.9
    assert "may differ" not in caplog.text
    with pytest.raises(UserError, match="does not match the model"):
        predict(model=lambda bands, classes: notebook.Net(classes, bands))


def test_run_rejects_unsuitable_objects(notebook):
    class Flipping(notebook.Tiles):
        def __getitem__(self, index):
            self.masks = self.masks[:, ::-1].copy()
            return self.images[0], self.masks[0] + 0 * index

    unnamed = torch.utils.data.TensorDataset(torch.zeros(4, 3, 8, 8), torch.zeros(4, 8, 8))
    for options, message in (
        ({"model": notebook.Net(3)}, "every seed the same initial weights"),
        ({"model": lambda **keywords: notebook.Net(**keywords)}, "a function of `in_channels`"),
        ({"model": lambda bands, classes: torch.nn.AdaptiveMaxPool2d(16, True)}, "Turn off deep supervision"),
        ({"model": 3}, "must be a class or a function"),
        ({"loss": torch.nn.NLLLoss()}, "takes probabilities"),
        ({"loss": {"a/b": notebook.Growing()}}, "takes names without"),
        ({"dataset": unnamed}, "needs an attribute `classes`"),
        ({"dataset": {"train": Flipping()}}, "differs between two reads"),
        ({"dataset": lambda: None}, "not a NoneType"),
        ({"augment": notebook.Growing}, "does not take a Python object"),
    ):
        with pytest.raises(UserError, match=message):
            run(**options)
