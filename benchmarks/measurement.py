"""Measures one part, in a process of its own so that no part inherits another's caches or memory."""

import pkgutil
import platform
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.parts import PARTS
from benchmarks.records import Record, write_record
from benchmarks.speed.timing import BenchmarkContext, silence_baseline_logs
from rslossbench._utils.allocator import allow_allocator_tuning
from rslossbench._utils.text import format_count


def describe_hardware(device: str) -> str:
    """Return the GPU's name, or the processor's name, core count and vector instructions."""
    if device == "cuda":
        return f"one {torch.cuda.get_device_name()}"
    processor = torch.cpu.get_capabilities()["cpu_name"].strip()
    bfloat16 = "with" if torch.cpu._is_avx512_bf16_supported() else "without"
    instructions = f"{torch.backends.cpu.get_cpu_capability()}, {bfloat16} bfloat16"
    return f"{format_count(torch.get_num_threads(), 'core')} of an {processor} ({instructions})"


def measure_part(name: str, device: str, directory: Path, commit: str) -> None:
    """Run the part `name` with the scratch `directory`, and write its result file."""
    allow_allocator_tuning()  # as the rslossbench command does
    silence_baseline_logs()
    part, hardware = PARTS[name], describe_hardware(device)
    context = BenchmarkContext(directory, device, commit)
    result = pkgutil.resolve_name(f"benchmarks.{part.target}")(context, *part.arguments)
    libraries = [f"{library} {version(library).partition('+')[0]}" for library in ("torch", "torchgeo")]
    software = ", ".join([f"Python {'.'.join(platform.python_version_tuple()[:2])}", *libraries])
    write_record(name, Record(commit, hardware, software, result))


if __name__ == "__main__":
    name, device, directory, commit = sys.argv[1:]
    measure_part(name, device, Path(directory), commit)
