import sys
from pathlib import Path

import pytest

from rslossbench.config import DEPENDENT_OPTIONS, RUN_OPTIONS, RunConfig
from rslossbench.registry import result_versions
from rslossbench.registry.registry import get_registry
from rslossbench.runs import run_id

from helpers import write_distribution

LOSS_SOURCE = """
def loss(logits, labels, scale: float = 1.0):
    return scale * logits.mean()
"""
COMMENTED_LOSS_SOURCE = '''
"""A module docstring."""

def loss(logits, labels, scale: float = 1.0):  # a comment
    """A docstring."""
    return scale * (
        logits.mean()
    )
'''
BASE_VALUES = {"model": "unet-unpadded", "loss": "ca", "encoder": None, "weights": None}


def compute_id(config_class=RunConfig, data_fingerprint="data", loss_options=None, **values):
    get_registry.cache_clear()
    options = {"loss": loss_options or {}, "model": {}, "dataset": {}}
    config = config_class(**BASE_VALUES | values, options=options)
    names = {"loss": config.loss, "model": config.model, "dataset": "." not in config.dataset and config.dataset}
    components = {key: get_registry().get(key, name) for key, name in names.items() if name}
    return run_id.compute_run_id(config, components, data_fingerprint)


def test_run_id_is_stable_across_releases(monkeypatch):
    monkeypatch.setattr(run_id, "RUNNER_VERSION", 1)
    for versions in result_versions.COMPONENT_VERSIONS.values():
        for name in versions:
            monkeypatch.setitem(versions, name, 1)
    assert compute_id(steps=5, loss_options={"weight": 2.0}) == "5c243320a08e1db4"
    assert compute_id(dataset="town.toml", model="elm", loss=None, seed=3) == "09e87d2bdff8b85d"


def test_run_id_changes_with_every_option():
    changes = {"dataset": "dubai", "model": "cocnn", "loss": "pl", "encoder": "resnet34", "weights": "none"}
    changes |= {"split": "random:5", "augment": "none", "encoder_lr": 1e-5, "smoothing": "guided:2"}
    for name, option in RUN_OPTIONS.items():
        if option.choices:
            changes[name] = next(choice for choice in option.choices if choice != option.field.default)
        elif option.value_type is bool:
            changes[name] = not option.field.default
        elif option.value_type in (int, float):
            changes[name] = option.field.default + (1 if option.value_type is int else 1e-6)
    assert changes.keys() == RUN_OPTIONS.keys() - {"modalities"}  # those are part of the data fingerprint
    ids = [compute_id(), compute_id(data_fingerprint="other"), compute_id(loss_options={"weight": 2.0})]
    for name, value in changes.items():
        context = {}
        if name in DEPENDENT_OPTIONS:
            required_name, required_values = DEPENDENT_OPTIONS[name]
            context = {required_name: required_values[0]}
            assert compute_id(**{name: value}) == compute_id()
            assert compute_id(**context, **{name: value}) != compute_id(**context)
        ids.append(compute_id(**context, **{name: value}))
    assert len(set(ids)) == len(ids)


@pytest.mark.parametrize("loss", ["ca", None])
def test_run_id_ignores_added_option_while_it_has_its_default(loss):
    class LaterConfig(RunConfig, frozen=True):
        restart_count: int = 0

    assert compute_id(LaterConfig, loss=loss) == compute_id(loss=loss)
    assert compute_id(LaterConfig, loss=loss, restart_count=5) != compute_id(loss=loss)


def test_run_id_follows_versions_of_used_code_only(monkeypatch):
    def compute_ids():
        return [compute_id(loss=loss) for loss in ("ca", "dice+ca", "dice", "a.py:loss")]

    def compare_with_original():
        return [actual == expected for actual, expected in zip(compute_ids(), original_ids, strict=True)]

    Path("a.py").write_text(LOSS_SOURCE)
    original_ids = compute_ids()
    monkeypatch.setitem(result_versions.COMPONENT_VERSIONS["loss"], "added-later", 1)
    assert compare_with_original() == [True, True, True, True]
    monkeypatch.setitem(result_versions.COMPONENT_VERSIONS["loss"], "ca", 1000)
    assert compare_with_original() == [False, False, True, False]  # a user's loss may wrap a built-in one
    monkeypatch.setattr(run_id, "RUNNER_VERSION", 1000)
    assert compare_with_original() == [False, False, False, False]


@pytest.mark.parametrize("template", ["{}:loss", "ce+0.5*{}:loss"])
def test_run_id_follows_loss_code_but_not_its_path_or_comments(template):
    def compute_file_id(path, source):
        Path(path).write_text(source)
        option_name = f"{path}:loss.scale" if "+" in template else "scale"
        return compute_id(loss=template.format(path), loss_options={option_name: 2.0})

    original_id = compute_file_id("a.py", LOSS_SOURCE)
    assert compute_file_id("b.py", COMMENTED_LOSS_SOURCE) == original_id
    assert compute_file_id("a.py", LOSS_SOURCE.replace("mean", "sum")) != original_id


def test_run_id_follows_plugin_code_but_not_its_comments(tmp_path, monkeypatch):
    from rslossbench._utils.hashing import hash_code, hash_source

    def compute_plugin_id(source):
        hook = "import rslossbench\n@rslossbench.hookimpl\ndef register_losses(register): register('custom', loss)"
        write_distribution(tmp_path / "site", "custom", "custom_plugin", source + hook)
        monkeypatch.syspath_prepend(tmp_path / "site")
        monkeypatch.delitem(sys.modules, "custom_plugin", raising=False)
        hash_source.cache_clear()  # as in a new process
        hash_code.cache_clear()
        return compute_id(loss="custom")

    original_id = compute_plugin_id(LOSS_SOURCE)
    assert compute_plugin_id(COMMENTED_LOSS_SOURCE) == original_id
    assert compute_plugin_id(LOSS_SOURCE.replace("mean", "sum")) != original_id


def test_run_id_follows_weights_content_but_not_its_path():
    for name, content in (("a.pth", b"1"), ("b.pth", b"1"), ("c.pth", b"2")):
        Path(name).write_bytes(content)
    assert compute_id(weights="a.pth") == compute_id(weights="b.pth") != compute_id(weights="c.pth")
