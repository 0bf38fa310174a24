"""Runs a built-in suite as a user would."""

import json
import os
import subprocess

from benchmarks.records import SuiteResult
from benchmarks.speed.timing import CLI_COMMAND, BenchmarkContext
from rslossbench._utils.filesystem import get_data_directory

_DATA_VARIABLE = "$RSLOSSBENCH_DATA"


def run_suite(context: BenchmarkContext, *args: str) -> SuiteResult:
    """Return the result of `rslossbench bench ARGS`. It resumes from the runs of the same commit."""
    data_directory = str(get_data_directory().absolute())
    resolved_args = [arg.replace(_DATA_VARIABLE, data_directory) for arg in args]
    options = ["--device", context.device, "--out", str(context.get_run_directory(" ".join(args))), "--json"]
    environment = os.environ | {"RSLOSSBENCH_MAX_FIGURES": "0"}
    output = subprocess.check_output([*CLI_COMMAND, "bench", *resolved_args, *options], env=environment, text=True)
    # A result file has no local paths.
    comparison = json.loads(output.replace(data_directory, _DATA_VARIABLE)) | {"report": None}
    for table in comparison["tables"]:
        table["maps"] = None
    return SuiteResult(f"rslossbench bench {' '.join(args)}", comparison)
