"""Fails when a seeded result changes and no result version does, since users would then be served stale runs.

After raising a version in rslossbench/registry/result_versions.py, run `make record-results`.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from rslossbench.models.segmentation.smp import ARCHITECTURES
from rslossbench.registry.registry import get_registry
from rslossbench.registry.result_versions import COMPONENT_VERSIONS

from helpers import (
    BUILT_IN_LOSSES,
    make_box,
    read_losses,
    write_dataset_file,
    write_separable_source,
    write_vectors,
)

RECORD_PATH = Path(__file__).with_name("result_versions.json")
# Further steps of a deep network would amplify the rounding differences between processors above the tolerances.
SHORT = "--steps 1 --batch-size 2 --lr 0.001"
SMALL_DPT = "--set model.decoder_readout=ignore --set model.decoder_fusion_channels=16 "
SMALL_DPT += "--set model.decoder_intermediate_channels=[8,8,8,8]"
PIXEL = "--model pixel --loss ce --steps 12 --batch-size 4 --crop 16 --lr 0.03"
CASES = {
    **{
        f"loss {name}": f"--dataset tiny --labels disjoint --steps 12 --lr 0.03 --loss {name}"
        for name in BUILT_IN_LOSSES
    },
    "loss sum": "--dataset tiny --labels shared --steps 12 --lr 0.03 --loss marginal+0.5*dice",
    **{
        f"model {name}": f"--dataset tiny --model {name} --encoder test_resnet --crop 64 {SHORT}"
        for name in ARCHITECTURES
    },
    "model pan": f"--dataset tiny --model pan --encoder test_resnet --crop 128 {SHORT}",
    "model dpt": f"--dataset tiny --model dpt --encoder test_resnet --crop 32 {SHORT} {SMALL_DPT}",
    "model light-unet": f"--dataset tiny --model light-unet --encoder test_resnet --crop 32 {SHORT}",
    **{
        f"model {name}": f"--dataset tiny --labels disjoint --model {name} --encoder test_vit --crop 48 "
        "--steps 3 --batch-size 4 --lr 0.001"
        for name in ("frozen-vit", "light-frozen-vit")
    },
    "model unet-unpadded": f"--dataset tiny --model unet-unpadded --set model.width=2 --crop 220 {SHORT}",
    **{
        f"model {name}": f"--dataset fields --model {name} --steps 3 --batch-size 16 --lr 0.001"
        for name in ("cocnn", "cascaded-attention", "profile-net", "texture-net", "svm", "elm", "nearest-label")
    },
    **{
        f"augment {name}": f"--dataset tiny --labels disjoint --steps 12 --lr 0.03 --loss ca --augment {name}"
        for name in COMPONENT_VERSIONS["augment"]
    },
    # Mixing has no effect on a per-pixel network.
    "augment cutmix": "--dataset fields --model cocnn --steps 3 --batch-size 16 --lr 0.001 --augment cutmix",
    "metric boundary-iou": "--dataset fields --model nearest-label --metric boundary-iou",
    "runner dataset file": f"--dataset d.toml {PIXEL}",
    "runner options": f"--dataset tiny --labels disjoint {PIXEL} "
    "--schedule constant --batches alternating --augment none",
    "runner per-class": f"--dataset tiny --labels shared {PIXEL} --networks per-class",
    "runner random split": f"--dataset fields {PIXEL} --split random:20 --holdout half --seed 1",
    "runner blocks split": f"--dataset fields {PIXEL} --split blocks:10:0.5:1",
    "runner regions split": f"--dataset fields {PIXEL} --split regions --holdout regions",
}


def write_mixed_dataset():
    """Masks and vectors, two bit depths, resampling and an automatic split."""
    masks = write_separable_source("masks", range(5))
    shapes = write_separable_source("shapes", [7], convert=lambda image: image.astype(np.uint16) * 16, shape=(80, 80))
    write_vectors("shapes.gpkg", [make_box(7000, 5, 7080, 30), make_box(7020, 50, 7060, 75)])
    vectors = {"images": shapes["images"], "vectors": [{"path": "shapes.gpkg", "label": "building"}]}
    write_dataset_file(masks, vectors, resolution_m=0.8)


def read_versions(result):
    provenance = json.loads(Path(result["path"], "config.json").read_text())["provenance"]
    loss = provenance.get("loss", {})
    identities = [provenance["model"], *([loss] if "package" in loss else loss.values())]
    identities += [provenance["augment"]] if "augment" in provenance else []
    versions = [provenance["runner"], *(identity.get("result_version") for identity in identities)]
    versions += [COMPONENT_VERSIONS["metric"][name] for name in result["metrics"].get("extra", {})]
    return {"versions": versions, "libraries": provenance["model"]["libraries"]}


def summarize_result(result):
    arrays = load_file(Path(result["path"], "weights.safetensors")).values()
    weights = np.concatenate([array.ravel() for array in arrays], dtype=np.float64)
    is_network = result["config"]["loss"] is not None
    values = [weights.size, abs(weights).mean(), weights.std(), *(read_losses(result) if is_network else [])]
    values += result["metrics"].get("extra", {}).values()
    confusion = np.array(result["metrics"]["confusion"])
    return {
        "values": [float(f"{value:.7g}") for value in values],
        "labelled_pixels": confusion.sum(axis=1).tolist(),
        # A barely trained network has near ties everywhere, so its predictions follow the rounding.
        "oa": None if result["config"]["steps"] in (1, 3) else round(result["metrics"]["oa"], 5),
    }


def is_same_result(actual, expected):
    return (
        actual["values"] == pytest.approx(expected["values"], rel=5e-4)
        and actual["labelled_pixels"] == expected["labelled_pixels"]
        and actual["oa"] == pytest.approx(expected["oa"], abs=3e-3)
    )


@pytest.mark.parametrize("case", CASES)
def test_seeded_result_is_unchanged_while_its_versions_are(case, run_json):
    write_mixed_dataset()
    [result] = run_json(f"{CASES[case]} --device cpu --precision float32 --weights none")
    actual, records = read_versions(result) | summarize_result(result), json.loads(RECORD_PATH.read_text())
    expected = records.get(case, {})
    # A record is replaced only along with a version, so recording again cannot hide a changed result.
    is_outdated = any(actual[key] != expected.get(key) for key in ("versions", "libraries"))
    if os.environ.get("RECORD_RESULTS") and is_outdated:
        expected = records[case] = actual
        RECORD_PATH.write_text("{\n" + ",\n".join(f' "{key}": {json.dumps(records[key])}' for key in records) + "\n}\n")
    assert actual["versions"] == expected.get("versions"), "A result version has changed. Run `make record-results`."
    if actual["libraries"] != expected["libraries"] and not is_same_result(actual, expected):
        pytest.skip("The result differs under other library versions, which are part of the run id.")
    assert is_same_result(actual, expected), f"Raise a result version: expected {expected}, and got {actual}."


@pytest.mark.parametrize("component_type", COMPONENT_VERSIONS)
def test_every_built_in_component_has_a_version_and_a_case(component_type):
    names = {component.name for component in get_registry().list_components(component_type) if component.is_built_in}
    assert names == COMPONENT_VERSIONS[component_type].keys()
    if component_type != "dataset":  # whose content is hashed
        assert {f"{component_type} {name}" for name in names} <= CASES.keys()
