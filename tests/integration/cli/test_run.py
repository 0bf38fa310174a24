import pytest

import rslossbench

from helpers import run_cli_process


def test_run_crosses_options_only_for_components_that_accept_them(run_json):
    results = run_json("--dataset tiny --steps 1 --loss ce,ca --loss ce --model pixel,nearest-mean --seed 0,1",
                       "--set", "loss.weight=0.5, 1")  # fmt: skip
    combinations = [
        (result["config"]["loss"], result["config"]["options"]["loss"].get("weight"), result["config"]["seed"])
        for result in results
    ]
    losses = [("ce", None), ("ca", 0.5), ("ca", 1), (None, None)]
    assert sorted(combinations, key=repr) == sorted([(*loss, seed) for loss in losses for seed in (0, 1)], key=repr)


def test_run_accepts_lists_as_option_values(run_json):
    results = run_json("--dataset tiny --steps 1 --set loss.class_weights=[1,2,2],None,(1,3,3)")
    assert [result["config"]["options"]["loss"]["class_weights"] for result in results] == [[1, 2, 2], None, [1, 3, 3]]


def test_run_default_loss_depends_on_labels(run_json):
    assert [result["config"]["loss"] for result in run_json("--dataset tiny --steps 1 --labels full,shared")] == [
        "ce",
        "infill",
    ]


def test_run_json_is_alone_on_stdout(run_json):
    [result] = run_json("--dataset tiny --loss spy --steps 2")
    assert {"id", "path", "config", "metrics", "val_metrics", "seconds"} <= result.keys()
    assert {"miou", "iou", "oa", "aa", "kappa"} <= result["metrics"].keys()
    assert list(result["metrics"]["iou"]) == ["background", "building", "road"]


def test_run_table_shows_scores_and_skip_reasons(cli, run_json):
    options = "--dataset tiny --steps 5 --model pixel,strided --loss ca --set loss.weight=0.5,2"
    lines = cli(f"run {options}").stdout.splitlines()
    metrics = run_json(options)[0]["metrics"]
    row = next(line.split() for line in lines if line.startswith("pixel"))
    assert row[:3] == ["pixel", "ca", "0.5"]
    assert row[4:7] == [
        f"{value:.3f}" for value in (metrics["miou"], metrics["iou"]["building"], metrics["iou"]["road"])
    ]
    assert any(line.startswith("Skipped strided ca 0.5: The network reduces 16 pixels to 8") for line in lines)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--loss cee", "Did you mean 'ce'"),
        ("--model u-net", "Did you mean 'unet'"),
        ("--dataset dubia", "Did you mean 'dubai'"),
        ("--labels disjiont", "Did you mean 'disjoint'"),
        ("--modalities sar", "Unknown modality 'sar'"),
        ("--loss ,", "empty value"),
        ("--steps 0", "--steps takes a whole number"),
        ("--steps 1.5", "--steps takes a whole number"),
        ("--seed -1", "--seed takes a whole number"),
        ("--lr nan", "--lr takes a number above 0"),
        ("--crop 100000", "--crop takes a whole number from 1 to 4,096"),
        ("--crop 4096 --batch-size 4096", "pixels a batch"),
        ("--model unet --weights missing.pth", "no file missing.pth"),
        ("--device tpu", "--device tpu is not available"),
        ("--score train", "Unknown --score"),
        ("--set weight=1", "KIND.OPTION=VALUES"),
        ("--set loss.weight", "KIND.OPTION=VALUES"),
        ("--loss ca --set loss.wieght=1", "Did you mean 'weight'"),
        ("--loss ca --set loss.weight=heavy", "cannot be 'heavy'"),
        ("--loss ce,ca --set loss.weight=-1", "0 or more"),
        ("--set loss.class_weights=[1,2", "unmatched bracket"),
        ("--set loss.class_weights=[1,2]", "2 values for 3 classes"),
        ("--loss faulty", "--set loss.how=VALUE"),
        ("--out taken/runs", "Choose another --out"),
        (f"--seed {','.join(map(str, range(200)))} --steps {','.join(map(str, range(1, 200)))}", "limit is 10,000"),
    ],
    ids=lambda value: value[:40],
)
def test_run_rejects_invalid_options_before_training(options, message, cli, tmp_path):
    (tmp_path / "taken").touch()
    assert message in cli(f"run --dataset tiny {options}", status=1).stderr
    assert not (tmp_path / "runs").exists()


def test_python_run_matches_cli_run(run_json):
    dataframe = rslossbench.run(
        dataset="tiny", loss=["ce", "ca"], steps=5, seed=range(1), set={"loss.weight": [0.5, 2]}
    )
    results = run_json("--dataset tiny --loss ce,ca --steps 5 --set loss.weight=0.5,2")
    assert [result["status"] for result in results] == ["cached"] * 3
    assert dataframe["miou"].tolist() == [result["metrics"]["miou"] for result in results]
    assert dataframe["loss.weight"].tolist()[1:] == [0.5, 2]


def test_help_list_and_cached_grid_import_no_torch(tmp_path):
    for installed in (tmp_path / "site").glob("*/entry_points.txt"):
        installed.unlink()
    options = "--model unet,light-unet,elm --loss ca+dice --set loss.weight=2 --set model.encoder_depth=5"
    options += " --augment flips+color --set augment.shift=0.1"
    grid = ["run", "--steps", "1", "--score", "val", *options.split()]
    assert run_cli_process(*grid).returncode == 0
    for args in (["--help"], ["list"], ["plugins"], grid):
        process = run_cli_process(*args, python_options=["-X", "importtime"])
        imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
        assert process.returncode == 0
        assert "click" in imported
        assert not imported & {"torch", "rasterio", "pandas"}


def test_run_routes_options_to_terms_of_loss_sum(run_json):
    def get_loss_options(args):
        return [
            result["config"]["options"]["loss"] for result in run_json(f"--dataset tiny --steps 1 --score val {args}")
        ]

    swept = get_loss_options("--loss dice+tversky --set loss.smooth=0,1")
    assert [(result["dice.smooth"], result["tversky.smooth"]) for result in swept] == [(0, 0), (1, 1)]
    single, summed = get_loss_options("--loss dice,dice+tversky --set loss.dice.smooth=5 --set loss.smooth=1")
    assert (single["smooth"], summed["dice.smooth"], summed["tversky.smooth"]) == (5, 5, 1)
