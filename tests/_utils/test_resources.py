import os
from types import SimpleNamespace

import pytest

from rslossbench._utils import resources


@pytest.fixture(autouse=True)
def _simulate_machine(tmp_path, monkeypatch):
    """Simulate 16 cores and 2**36 available bytes, without cgroups, Slurm or torch."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "OMP_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(resources, "sys", SimpleNamespace(modules={}))
    monkeypatch.setattr("loky.cpu_count", lambda only_physical_cores: 16)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2**36))
    monkeypatch.setattr(resources, "get_resident_bytes", lambda: 2**20)
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP_PATH", tmp_path / "cgroup")


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, 16),
        ({"OMP_NUM_THREADS": "4,2"}, 4),
        ({"OMP_NUM_THREADS": "64"}, 16),
        ({"OMP_NUM_THREADS": "many"}, 16),
        ({"SLURM_CPUS_ON_NODE": "8"}, 8),
        ({"SLURM_CPUS_ON_NODE": "8", "SLURM_CPUS_PER_TASK": "2"}, 2),
    ],
)
def test_count_usable_cores_respects_environment(environment, expected, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert resources.count_usable_cores() == expected


def test_count_usable_cores_respects_torch_thread_count():
    resources.sys.modules["torch"] = SimpleNamespace(get_num_threads=lambda: 3)
    assert resources.count_usable_cores() == 3


@pytest.mark.parametrize(
    ("environment", "expected_megabytes"),
    [({}, 2**16), ({"SLURM_MEM_PER_NODE": "101"}, 100), ({"SLURM_MEM_PER_CPU": "10", "SLURM_CPUS_ON_NODE": "4"}, 39)],
)
def test_get_available_memory_respects_slurm(environment, expected_megabytes, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert resources.get_available_memory() == expected_megabytes * 2**20


@pytest.mark.parametrize(
    ("controller", "limit_name", "usage_name", "key"),
    [
        ("", "memory.max", "memory.current", "inactive_file"),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ],
)
def test_get_available_memory_respects_ancestor_cgroup(controller, limit_name, usage_name, key, tmp_path):
    (tmp_path / "cgroup").write_text(f"3:cpuset:/\n0:{controller}:/job/step\n")
    for name, limit in [("job", 1000), ("job/step", "max")]:
        (directory := tmp_path / controller / name).mkdir(parents=True)
        (directory / limit_name).write_text(f"{limit}\n")
        (directory / usage_name).write_text("700\n")
        (directory / "memory.stat").write_text(f"anon 500\n{key} 200\n")
    assert resources.get_available_memory() == 500
