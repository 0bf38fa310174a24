import json
from pathlib import Path

import pytest

import rslossbench
from rslossbench.suites.planning import plan_rows
from rslossbench.suites.suite import Suite

from helpers import FULL_LABELS, write_dataset_file, write_separable_source

METHODS = ["separate", "pl", "ca", "marginal", "infill"]


def write_partial_dataset(splits=(None, None)):
    sources = [
        write_separable_source(name, range(10 * hidden_class, 10 * hidden_class + 4), split, shape=(24, 24))
        | {"labels": FULL_LABELS | {hidden_class: "background"}}
        for name, hidden_class, split in zip(("roofs", "streets"), (2, 1), splits, strict=True)
    ]
    return write_dataset_file(*sources)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {}),
        ({"preset": "fast"}, {"model": "light-frozen-vit"}),
        ({"model": "pixel", "steps": 7}, {"model": "pixel", "steps": 7}),
    ],
)
def test_cross_domain_rows_share_model_and_budget(options, expected):
    rows = plan_rows(Suite.open("cross-domain", dataset=write_partial_dataset(), **options), lambda *_: None)
    assert [row.method for row in rows] == METHODS
    assert all([run.config.seed for run in row.initial_runs] == [0, 1, 2, 3, 4] for row in rows)
    configs = [row.initial_runs[0].config.model_dump(exclude={"loss", "networks"}) for row in rows]
    assert all(config == configs[0] for config in configs)
    assert expected.items() <= configs[0].items()


def test_cross_domain_without_full_labels_reports_area_ratios(cli):
    options = {"dataset": write_partial_dataset(), "model": "pixel", "steps": 3, "crop": 16, "batch_size": 4, "seed": 0}
    command = "bench cross-domain " + " ".join(f"--{key.replace('_', '-')} {value}" for key, value in options.items())
    [table] = json.loads(cli(f"{command} --json").stdout)["tables"]
    assert [(row["method"], row["literal_background"]) for row in table["rows"]] == [(name, False) for name in METHODS]
    dataframe, stdout = rslossbench.bench("cross-domain", **options), cli(command).stdout
    for row, record in zip(table["rows"], dataframe.to_dict("records"), strict=True):
        [streets] = [source for source in row["sources"] if (source["source"], source["split"]) == ("streets", "test")]
        expected_ratio = streets["predicted"]["road"] / streets["labelled"]["road"]
        assert record["area_ratio_road"] == pytest.approx(expected_ratio)
        [line] = [line for line in stdout.splitlines() if line.split()[:2] == ["partial", row["method"]]]
        assert f"{expected_ratio:.2f}" in line.split()


def test_cross_domain_rejects_unsuitable_dataset_before_training(cli):
    assert "with --labels disjoint" in cli("bench cross-domain --dataset tiny", status=1).stderr
    write_partial_dataset(splits=("train", "test"))
    stderr = cli("bench cross-domain --dataset d.toml", status=1).stderr
    assert "d.toml labels the same classes" in stderr
    assert "--labels" not in stderr
    write_partial_dataset(splits=("train", "train"))
    assert "Omit the split of a source" in cli("bench cross-domain --dataset d.toml", status=1).stderr
    assert not Path("runs").exists()
