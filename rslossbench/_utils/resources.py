"""The cores and the memory that this process may use."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_CGROUP_MEMORY_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
"""For the controller of cgroup v2 and v1: the files of the limit and the usage, and the key of the reclaimable part."""


def count_usable_cores() -> int:
    """Return the physical cores within the affinity mask, the cgroup quota, OMP_NUM_THREADS and Slurm's allocation.

    If torch has been imported, its thread count is a limit too.
    """
    from loky import cpu_count

    slurm_count = _read_count("SLURM_CPUS_PER_TASK") or _read_count("SLURM_CPUS_ON_NODE")
    torch_count = torch.get_num_threads() if (torch := sys.modules.get("torch")) else None
    limits = list(filter(None, [_read_count("OMP_NUM_THREADS"), slurm_count, torch_count]))
    return 1 if 1 in limits else min([cpu_count(only_physical_cores=True), *limits])


def get_available_memory() -> int:
    """Return the bytes that new processes may use, within the limits of the cgroups and of Slurm's allocation."""
    import psutil

    byte_counts = [psutil.virtual_memory().available, *_iter_cgroup_available_bytes()]
    per_core_megabytes = _read_count("SLURM_MEM_PER_CPU") * _read_count("SLURM_CPUS_ON_NODE")
    if megabytes := _read_count("SLURM_MEM_PER_NODE") or per_core_megabytes:
        byte_counts.append(megabytes * 2**20 - get_resident_bytes())
    return max(0, int(min(byte_counts)))


def get_resident_bytes(pid: int | None = None) -> int:
    """Return the resident set size of the process `pid`, or else of this process."""
    import psutil

    return int(psutil.Process(pid).memory_info().rss)


def _read_count(name: str) -> int:
    """Return the first integer in the environment variable `name`, or 0 if it has none."""
    text = os.getenv(name, "").partition(",")[0].strip()
    return int(text) if text.isdecimal() else 0


def _iter_cgroup_available_bytes() -> Iterator[int]:
    """Yield the unused part of the memory limit of this process's cgroup, and of each ancestor."""
    with suppress(OSError):
        for line in _CGROUP_MEMBERSHIP_PATH.read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if controller not in _CGROUP_MEMORY_FILES:
                continue
            limit_name, usage_name, reclaimable_key = _CGROUP_MEMORY_FILES[controller]
            for path in (Path(name), *Path(name).parents):
                directory = _CGROUP_ROOT / controller / path.relative_to("/")
                with suppress(OSError, ValueError):  # a cgroup without a limit has no file, or the value "max"
                    limit, usage = (int((directory / file_name).read_text()) for file_name in (limit_name, usage_name))
                    statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                    yield limit - usage + int(statistics.get(reclaimable_key, 0))
