import json
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest

import rslossbench
from rslossbench.suites.estimates import _NetworkTiming

from helpers import run_cli_process, write_dataset_file, write_separable_source
from suite_helpers import SUITE_HEADER, TWO_METHODS, write_suite

CLAIM_METHODS = """
method = [
    { name = "untrained", loss = "ca", lr = 1e-9, steps = 1 },
    { name = "duplicate", loss = "ca", lr = 1e-9, steps = 1 },
    { loss = "ca" },
    { loss = "ce", labels = "full" },
]
"""


@pytest.fixture
def bench_json(cli):
    return lambda *args: json.loads(cli("bench --json", *args).stdout)


@pytest.fixture(scope="module")
def shared_output_directory(tmp_path_factory):
    """Lets the cases of one test reuse each other's runs."""
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(autouse=True)
def _shorten_timing(monkeypatch):
    monkeypatch.setattr("rslossbench.suites.estimates._TIMING_SECONDS", 0.01)


def read_run_files(name):
    return [json.loads(path.read_text()) for path in sorted(Path("runs").glob(f"*/{name}"))]


def test_bench_rows_are_means_of_equivalent_runs(bench_json, run_json):
    [table] = bench_json(write_suite(TWO_METHODS), "--steps", 10)["tables"]
    runs = run_json("--dataset tiny --labels disjoint --loss ce,ca --seed 0,1 --steps 10")
    assert len(read_run_files("config.json")) == 4
    scores = np.array([run["metrics"]["miou"] for run in runs]).reshape(2, 2)
    ce, ca = table["rows"]
    assert [ce["miou"], ca["miou"]] == pytest.approx(scores.mean(axis=1))
    assert ce["miou_sd"] == pytest.approx(scores[0].std(ddof=1))
    assert ca["iou"]["road"] == pytest.approx(np.mean([run["metrics"]["iou"]["road"] for run in runs[2:]]))
    assert ca["difference"]["mean"] == pytest.approx(ca["miou"] - ce["miou"])
    assert (ce["difference"], table["images"], table["synthetic"]) == (None, 4, True)


def test_bench_terminal_table_matches_data_frame(cli):
    path = write_suite('baseline = "CA"\nmethod = [{ loss = "ca" }, { name = "[bold]copy", loss = "ca" }]\n')
    stdout = cli("bench", path).stdout
    assert "(synthetic data): 4 test images, seeds 0, 1" in stdout
    [line] = [line for line in stdout.partition("By source")[0].splitlines() if "[bold]copy" in line]
    assert "+0.000 [+0.000, +0.000] no clear difference" in " ".join(line.split())
    dataframe = rslossbench.bench(path, progress=False)
    assert dataframe[["method", "seeds", "steps"]].to_numpy().tolist() == [["ca", 2, 40], ["[bold]copy", 2, 40]]
    assert f"{dataframe.miou[1]:.3f}" in line


@pytest.mark.parametrize(
    ("order", "options", "expected"),
    [
        ('"untrained", "ca"', "", "(untrained < ca) under disjoint labels held."),
        ('"ca", "untrained"', "", "did not hold.\n  untrained against ca: worse"),
        ('"untrained", "duplicate", "ca"', "", "is not confirmed"),
        ('"untrained", { method = "ce", labels = "full" }', "", "< ce on full labels) under disjoint labels held."),
        ('"untrained", { method = "ce", labels = "full" }', "--score val", "are not comparable"),
        ('"untrained", "ca"', "--seed 0", "needs 2 seeds"),
        ('"untrained", "ca"', "--method ca", "not all of its rows were run"),
    ],
)
def test_bench_evaluates_claims_from_scores(order, options, expected, bench_json, shared_output_directory):
    path = write_suite(f"{CLAIM_METHODS}[[claim]]\norder = [{order}]", SUITE_HEADER.replace("[0, 1]", "[0, 1, 2, 3]"))
    [finding] = bench_json(path, "--out", shared_output_directory, *options.split())["tables"][0]["findings"]
    assert expected in finding


def test_sweep_scores_only_its_winner_on_test_split(bench_json, cli):
    path = write_suite('[[method]]\nloss = "ca"\nlr = [1e-9, 0.1]\nset = { loss.weight = [1] }')
    [row] = bench_json(path)["tables"][0]["rows"]
    candidates = [(candidate["settings"], candidate["chosen"]) for candidate in row["candidates"]]
    assert candidates == [({"lr": 1e-9}, False), ({"lr": 0.1}, True)]
    assert row["miou"] > 0.9
    runs = zip(read_run_files("config.json"), read_run_files("metrics.json"), strict=True)
    assert [metadata["config"]["lr"] for metadata, metrics in runs if metrics["test"]] == [0.1, 0.1]
    assert "lr 0.1, the best of 2 on validation" in cli("bench", path).stdout


def test_sweep_lists_skipped_candidate_without_counting_it(cli):
    stdout = cli("bench", write_suite('[[method]]\nmodel = "patch"\ncrop = [3, 4]\nsteps = 2')).stdout
    assert "crop 3, the best of 1 on validation" in stdout
    assert "Skipped patch (disjoint) with crop 4, seeds 0, 1" in stdout


def test_bench_distinguishes_validation_images_with_equal_names(bench_json):
    sources = [
        write_separable_source("a", [0], "train"),
        write_separable_source("b", [1, 2], "val"),
        write_separable_source("c", [3, 4], "val"),
    ]
    for path in list(Path("c").glob("*/*")):
        path.rename(path.with_stem(str(int(path.stem) - 2)))
    write_dataset_file(*sources, write_separable_source("d", [5], "test"))
    path = write_suite('[[method]]\nmodel = "nearest-mean"', 'dataset = "d.toml"\nlabels = "shared"\n')
    assert bench_json(path, "--score", "val")["tables"][0]["images"] == 4


def test_bench_score_val_does_not_score_test_split(bench_json):
    assert bench_json(write_suite(TWO_METHODS), "--score", "val", "--steps", 1)["split"] == "val"
    assert [metrics["test"] for metrics in read_run_files("metrics.json")] == [None] * 4


def test_bench_builds_one_table_for_each_dataset_option(bench_json):
    tables = bench_json(write_suite('set = { "dataset.seed" = [0, 5] }\n' + TWO_METHODS), "--steps", 1)["tables"]
    assert [(table["dataset"], len(table["rows"])) for table in tables] == [("tiny", 2), ("tiny (seed=5)", 2)]


def test_bench_has_rows_for_each_modality_and_for_estimators(cli):
    header = 'dataset = "fields"\nmodalities = ["lidar", "hsi+lidar"]\nbaseline = "nearest-mean"\n'
    path = write_suite('method = [{ model = "nearest-mean" }, { model = "pixel", steps = 2 }]', header)
    assert "No estimate for the 6 that are not networks" in cli("bench --dry-run", path).stdout
    stdout = cli("bench", path).stdout
    assert "over seeds only" in stdout
    assert [line.split()[1] for line in stdout.splitlines() if line.startswith("lidar")] == ["nearest-mean", "pixel"]


def test_bench_continues_after_failed_and_skipped_methods(cli):
    methods = '{ loss = "faulty", set = { loss.how = "nan" } }, { model = "strided" }, { loss = "ca" }'
    stdout = cli("bench --steps 5", write_suite(f'baseline = "faulty"\nmethod = [{methods}]'), status=1).stdout
    assert "Failed faulty (disjoint), seeds 0, 1: Training diverged" in stdout
    assert "Skipped strided (disjoint), seeds 0, 1:" in stdout
    assert len(read_run_files("metrics.json")) == 2


def test_dry_run_trains_nothing_and_detects_cached_runs(bench_json, cli):
    path = write_suite('method = [{ loss = "ca", steps = 2 }, { name = "long", loss = "ca", steps = 4000 }]')
    estimates = bench_json(path, "--dry-run")
    assert not Path("runs").exists()
    runs = [(estimate["method"], estimate["settings"]["seed"]) for estimate in estimates]
    assert runs == [("ca", 0), ("ca", 1), ("long", 0), ("long", 1)]
    assert 0 < estimates[0]["seconds"] < estimates[2]["seconds"]
    bench_json(path, "--method", "ca")
    assert "2 of 4 runs to execute: about" in cli("bench --dry-run", path).stdout
    assert rslossbench.bench(path, dry_run=True, progress=False).status.tolist() == ["cached"] * 2 + ["waiting"] * 2


def test_finished_suite_prints_without_importing_torch(bench_json, monkeypatch):
    write_dataset_file(
        write_separable_source("a", [0], "train", shape=(8, 8)), write_separable_source("b", [1], "val", shape=(8, 8))
    )
    header = 'dataset = "d.toml"\nmodel = "profile-net"\n'
    bench_json(write_suite(TWO_METHODS, header + "seed = [0, 1]\nsteps = 1\nbatch_size = 2\n"), "--score", "val")
    monkeypatch.setenv("PYTHONPATH", str(Path(rslossbench.__file__).parents[1]))  # the toy plugin imports torch
    process = run_cli_process("bench", "s.toml", "--score", "val", python_options=["-X", "importtime"])
    assert "baseline" in process.stdout
    assert " torch\n" not in process.stderr


def test_bench_resolves_paths_relative_to_suite_file(bench_json):
    path = write_suite('[[method]]\nmodel = "nearest-mean"', 'dataset = "d.toml"\n', "study/s.toml")
    with chdir("study"):
        write_dataset_file(write_separable_source("a", [0], "train"), write_separable_source("b", [1], "test"))
    assert bench_json(path)["tables"][0]["rows"][0]["miou"] > 0.9


def test_suite_file_tolerates_bom_case_and_whitespace(bench_json):
    Path("typed.TOML").write_bytes(
        b'\xef\xbb\xbfDataset = "TINY"\r\nLabels = "Disjoint"\r\n\r\nseed = "0, 1"\r\nbatch-size = 4\r\n'
        b'Baseline = "CE"\r\n[[Method]]\r\nloss = " CE "\r\n[[Method]]\r\nLoss = "ca"\r\n'
    )
    expected = bench_json(write_suite(TWO_METHODS), "--steps", 2)["tables"]
    assert bench_json("typed.TOML", "--steps", 2)["tables"] == expected


def test_dry_run_counts_encoding_of_validation_crops_and_sums_seeds(cli, monkeypatch):
    timing = _NetworkTiming(0, 0, 1, lambda shape: 0, lambda steps: 0, True, validation_crop_count=5)
    monkeypatch.setattr("rslossbench.suites.estimates._time_network", lambda run: timing)
    stdout = cli("bench --dry-run --crop 4 --model pixel", write_suite('method = { loss = "ca" }')).stdout
    assert f"ca seeds 0, 1 {5 * 4**2} s" in " ".join(stdout.split())
