"""Tests with a real single-node Slurm, which needs root. Namespaces keep its ports and processes private."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import get_run_artifacts
from process_helpers import install_process_plugin

UNSHARE_ARGS = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
GRID = "--dataset tiny --loss ce,ca --steps 30 --device cpu"
SCENARIO = f"""
{sys.executable} -m rslossbench run --json {GRID} --model pixel,stub --set model.fault=SIGSEGV --listener pause-once \
  --checkpoint-seconds 0 --executor slurm --set executor.gpus=0 --set executor.cpus=1 > results.json &
(until [ -e paused-ce ]; do sleep 0.1; done; scontrol requeue 1_0) &
(until [ -e paused-ca ]; do sleep 0.1; done; scancel --signal USR2 1_1) &
wait
"""


def test_slurm_resumes_preempted_runs_and_isolates_crash(run_json, monkeypatch):
    if not shutil.which("slurmctld") or os.geteuid() or subprocess.call([*UNSHARE_ARGS, "true"]):
        pytest.skip("needs Slurm's daemons, and root permission to create namespaces")
    import torch

    install_process_plugin()
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    script_path = Path(__file__).with_name("with_slurm.sh")
    subprocess.run([*UNSHARE_ARGS, "bash", script_path, "bash", "-c", SCENARIO], check=True, timeout=280)
    requeued, signaled, crashed = json.loads(Path("results.json").read_text())
    assert "Segmentation fault" in crashed["reason"]
    for task_index in (0, 1):
        assert "Resuming from step" in Path(f"runs/slurm/1_{task_index}_0_log.err").read_text()
    assert get_run_artifacts([requeued, signaled]) == get_run_artifacts(run_json(f"{GRID} --out expected"))


def test_slurm_executor_requires_sbatch(cli, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "needs sbatch" in cli("run --dataset tiny --executor slurm", status=1).stderr
