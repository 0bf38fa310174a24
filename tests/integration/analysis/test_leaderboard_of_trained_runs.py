import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import rslossbench

from helpers import run_cli_process
from report_helpers import write_fake_run
from scene_helpers import write_mat, write_trento


def test_interval_on_single_scene_is_t_interval_over_seeds():
    write_trento(bands=4)
    runs = rslossbench.run(dataset="trento", model="nearest-label", split="random:3", seed=range(4), progress=False)
    [row] = rslossbench.report().itertuples()
    assert row.ranked_by == "oa"
    assert (row.low, row.high) == pytest.approx(stats.t.interval(0.95, 3, runs.oa.mean(), stats.sem(runs.oa)))


def test_report_separates_changed_test_labels():
    for seed in (0, 1):
        scene = write_trento(bands=4)
        write_mat("data/trento/TSLabel.mat", "TSLabel", np.roll(scene["all"], seed))
        rslossbench.run(dataset="trento", model="nearest-label", progress=False)
    assert rslossbench.report().board.nunique() == 2


def test_report_lists_unfinished_runs_until_they_finish(cli):
    cli("run --dataset tiny --steps 5 --model pixel,strided --loss ce,faulty --set loss.how=raise", status=1)
    cli("run --dataset tiny --steps 5 --loss faulty,ca --set loss.how=interrupt", status=1)
    table = rslossbench.report()
    assert table.status.value_counts().to_dict() == {"finished": 1, "failed": 1, "skipped": 2, "unfinished": 2}
    assert "a bug in the loss" in table.reason[table.status == "failed"].item()
    cli("report")
    assert "by downsampling" in Path("report/index.html").read_text()

    cli("run --dataset tiny --steps 5 --loss ca --out other-runs")
    assert (rslossbench.report(["runs", "other-runs"]).status == "unfinished").sum() == 1
    cli("run --dataset tiny --steps 5 --loss ca")
    assert (rslossbench.report().status == "unfinished").sum() == 1


@pytest.mark.parametrize(
    "options",
    [
        "--dataset tiny --labels disjoint --loss ca+0.5*ce --set loss.weight=0.5 --set loss.class_weights=[1,2,2] "
        "--steps 2",
        "--dataset tiny --set dataset.rows=30 --networks per-class --steps 2 --score val",
        "--dataset trento --model elm --set model.neighbourhood=[3,5] --split blocks:8 --holdout half "
        "--set model.hidden=20",
    ],
)
def test_row_command_reproduces_its_runs(options, run_json):
    write_trento(shape=(32, 40), bands=4)
    results = run_json(f"{options} --seed 0,3")
    [args] = map(shlex.split, rslossbench.report().command)
    repeated_results = run_json("", *args[2:])
    assert [(result["id"], result["status"]) for result in repeated_results] == [
        (result["id"], "cached") for result in results
    ]


def test_bench_report_has_only_its_runs_with_names_and_published_results(cli):
    write_fake_run(loss="unrelated")
    options = "--dataset tiny --model pixel --crop 16 --steps 2 --labels shared --method separate,ca --seed 0"
    options += " --trials 0"
    html_path = Path(json.loads(cli(f"bench table2 {options} --json").stdout)["report"])
    published, _, measured = html_path.read_text().partition('<section class="leaderboard"')
    assert (">separate<" in measured, "unrelated" in measured, "0.372" in published) == (True, False, True)
    assert "Synthetic data" in measured
    assert {"separate", "ca"} < set(rslossbench.report().method)

    cli(f"bench table2 {options} --score val")
    assert "validation only</h2>" in html_path.read_text()
    assert ",test," not in html_path.with_name("leaderboard.csv").read_text().replace('"', "")


def test_report_of_1000_runs_is_small_and_does_not_import_torch(run_json):
    [result] = run_json("--dataset toytown --model pixel --steps 1")
    for index in range(1000):
        path = write_fake_run(loss=f"loss{index % 50}", model=f"model{index // 50 % 10}", seed=index // 500)
        (path / "pictures").symlink_to(Path(result["path"], "pictures").absolute())
    shutil.move(result["path"] + "/config.json", "config.json")
    process = run_cli_process("report", python_options=["-X", "importtime"])
    assert "1,000 runs" in process.stdout
    assert not re.search(r"\btorch(geo)?\b", process.stderr)
    assert 10**6 < Path("report/index.html").stat().st_size < 10**7


def test_suite_sweep_over_losses_is_one_row_despite_tested_loser(cli):
    cli("run --dataset tiny --labels shared --loss ce,ca")
    Path("s.toml").write_text(
        'dataset = "tiny"\nlabels = "shared"\nseed = 0\nmethod = { name = "T", loss = ["ce", "ca"] }'
    )
    cli("bench s.toml")
    assert rslossbench.report()[["method", "loss"]].to_numpy().tolist() == [["T", "ca"]]


def test_report_ignores_moved_loss_file(run_json):
    source = "import torch\ndef loss(logits, target):\n    return torch.nn.functional.cross_entropy(logits, target)"
    for path, options in (("a.py", "--seed 0"), ("b.py", "--seed 1"), ("c.py", "--seed 0,1 --lr 1e-9")):
        Path(path).write_text(f"# {path}\n{source}")
        run_json(f"--dataset tiny --steps 10 --loss {path}:loss,ce+0.5*{path}:loss {options}")
    assert rslossbench.report()[["seeds", "lr"]].to_numpy().tolist() == [[2, 0.1]] * 2
