"""Tests `frozen-vit` through the CLI, on a small transformer with random weights."""

import shutil
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import rslossbench
from rslossbench.methods.feature_cache import FeatureCache
from rslossbench.models.frozen import features
from rslossbench.models.frozen.vit import FrozenVit
from rslossbench.suites import estimates
from rslossbench.suites.suite import Suite
from rslossbench.training.trainer import Trainer

from encoder_helpers import register_small_encoders
from helpers import read_losses, read_raster, write_dataset_file, write_separable_source

MODEL = "--model frozen-vit --encoder narrowdinov2 --weights none --set model.width=8 --set model.cached_crops=16"
OPTIONS = f"{MODEL} --crop 32 --batch-size 4 --precision float32 --device cpu"
TINY = f"{OPTIONS} --dataset tiny --labels disjoint --steps 10"


@pytest.fixture(autouse=True)
def _register_encoders():
    register_small_encoders()


@pytest.fixture
def encoded_counts(monkeypatch):
    """The number of images in each call of the encoder."""
    counts, compute_features = [], features.compute_features

    def count_images(encoder, images, token_size):
        counts.append(len(images))
        return compute_features(encoder, images, token_size)

    monkeypatch.setattr(features, "compute_features", count_images)
    return counts


def read_weights(result):
    return load_file(Path(result["path"], "weights.safetensors"))


def write_dataset(**options):
    splits = enumerate(["train", "val", "test"])
    return write_dataset_file(*(write_separable_source(split, [seed], split, **options) for seed, split in splits))


@pytest.mark.parametrize("encoder", ["narrowdinov2", "narrowdinov3"])
def test_frozen_vit_learns_separable_classes_and_predict_matches_its_score(encoder, run_json, cli):
    options = f"{MODEL.replace('narrowdinov2', encoder)} --set model.token_size=2 --crop 15 --batch-size 4"
    [result] = run_json(f"{options} --augment flips --dataset {write_dataset()} --steps 60 --lr 0.02 --device cpu")
    assert result["metrics"]["oa"] > 0.75  # chance is 1/3
    cli(f"predict {result['path']} test/img/2.tif -o map.tif --device cpu")
    accuracy = np.mean(read_raster("map.tif") == read_raster("test/gt/2.png"))
    assert accuracy == pytest.approx(result["metrics"]["oa"], abs=1e-3)


def test_frozen_vit_with_cached_features_skips_the_encoder_and_gives_equal_weights(run_json, encoded_counts):
    [first] = run_json(TINY)
    first_count = sum(encoded_counts)
    encoded_counts.clear()
    [second] = run_json(f"{TINY} --out second")
    assert sum(encoded_counts) == 4 < first_count - 16  # the preflight check and the measurement of the output shape
    torch.testing.assert_close(read_weights(second), read_weights(first), rtol=0, atol=0)
    assert second["metrics"] == first["metrics"]


def test_frozen_vit_with_other_encoder_weights_does_not_reuse_features(run_json, encoded_counts):
    run_json(TINY)
    encoded_counts.clear()
    run_json(f"{TINY} --seed 1")
    assert sum(encoded_counts) > 16


def test_frozen_vit_with_damaged_or_unwritable_cache_gives_equal_weights(run_json, monkeypatch, tmp_path):
    [expected] = run_json(TINY)
    paths = list(tmp_path.glob("cache/**/features.npy"))
    assert paths
    for path in paths:
        path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    [repaired] = run_json(f"{TINY} --out repaired")
    Path("file").touch()
    monkeypatch.setenv("RSLOSSBENCH_CACHE", str(Path("file/cache").absolute()))
    [uncached] = run_json(f"{TINY} --out uncached")
    for result in (repaired, uncached):
        torch.testing.assert_close(read_weights(result), read_weights(expected), rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_frozen_vit_in_half_precision_matches_the_float32_loss(precision, run_json):
    expected, actual = run_json(f"{TINY.replace('float32', f'float32,{precision}')} --score val")
    assert read_losses(actual) == pytest.approx(read_losses(expected), rel=0.1)


def test_frozen_vit_passes_the_model_contract(monkeypatch):
    monkeypatch.setattr(FrozenVit, "budget", {"encoder": "narrowdinov2", "crop": 16})
    rslossbench.check("frozen-vit")


def test_feature_cache_retains_neither_earlier_images_nor_its_network():
    network = FrozenVit(3, 2, "narrowdinov2", "none")
    network.encode_cached = FeatureCache(network)
    arrays = [np.full((1, 3, 16, 16), value, np.float32) for value in range(2)]
    for array in arrays:
        network.compute_tokens(torch.from_numpy(array))
    array_reference, network_reference = weakref.ref(arrays.pop(0)), weakref.ref(network)
    assert array_reference() is None
    del network
    assert network_reference() is None


def test_feature_cache_on_a_nearly_full_disk_stores_a_quarter_of_the_free_space(monkeypatch, tmp_path):
    entry_bytes = 2 * 2 * 16 * 2  # rows, columns, features and bytes per value
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=8 * entry_bytes))
    monkeypatch.setenv("RSLOSSBENCH_CACHE_LIMIT", "1GB")
    network = FrozenVit(3, 2, "narrowdinov2", "none")
    cache = FeatureCache(network)
    for images in torch.randn(5, 1, 3, 16, 16):
        assert torch.equal(cache(images), network.encode(images))
    assert len(list(tmp_path.glob("cache/**/features.npy"))) == 2


def test_frozen_vit_dry_run_counts_encoding_only_for_the_first_seed(monkeypatch):
    Path("suite.toml").write_text('seed = [0, 1]\nmethod = [{ loss = "infill" }]')
    options = {"model": "frozen-vit", "encoder": "narrowdinov2", "weights": "none", "crop": 32, "device": "cpu"}
    seconds = [1, 3, 2]  # a step, a prediction, and a prediction without the encoder

    def time_calls(function):
        function()
        return seconds.pop(0)

    monkeypatch.setattr(estimates, "_time_calls", time_calls)
    first, second = estimates.estimate_runs(Suite.open("suite.toml", dataset="tiny", steps=5, **options), False)
    assert first.seconds > second.seconds > 5


def test_frozen_vit_resumes_to_equal_weights(run_json, cli, monkeypatch):
    options = f"{TINY} --augment flips+cutmix --loss infill+0.5*dice"
    [expected] = run_json(f"{options} --out uninterrupted")
    original_step, steps = Trainer.step, []

    def interrupt_once(trainer, *batch):
        steps.append(trainer.scheduler.last_epoch)
        if len(steps) == 7:
            raise KeyboardInterrupt
        return original_step(trainer, *batch)

    monkeypatch.setattr(Trainer, "step", interrupt_once)
    cli(f"run {options} --checkpoint-seconds 0", status=1)
    [resumed] = run_json(options)
    assert steps == [*range(7), *range(6, 10)]
    torch.testing.assert_close(read_weights(resumed), read_weights(expected), rtol=0, atol=0)


def test_frozen_vit_run_as_initial_weights_supplies_encoder_and_decoder(run_json):
    [source] = run_json(TINY)
    [result] = run_json("--dataset tiny --steps 1 --batch-size 2 --lr 1e-12 --seed 1 --weights", source["path"])
    actual, expected = read_weights(result), read_weights(source)
    keys = [key for key in expected if "running" not in key and "num_batches" not in key]
    torch.testing.assert_close({key: actual[key] for key in keys}, {key: expected[key] for key in keys})


@pytest.mark.parametrize(("factor", "is_published"), [(1, True), (40, False)])
def test_frozen_vit_uses_published_statistics_only_for_8_bit_rgb(factor, is_published, run_json):
    dataset = write_dataset(convert=lambda image: image.astype(np.uint16) * factor)
    [result] = run_json(f"{OPTIONS} --dataset {dataset} --steps 1 --score val")
    expected = [123.675, 116.28, 103.53] if is_published else [80 * factor] * 3
    assert read_weights(result)["mean"].tolist() == pytest.approx(expected, rel=1e-4 if is_published else 0.2)


def test_frozen_vit_with_convolutional_encoder_is_rejected(cli):
    result = cli("run --dataset tiny --model frozen-vit --encoder test_resnet --weights none", status=1)
    assert "needs a plain vision transformer" in " ".join(result.output.split())
