"""Times `rslossbench report` on 1,000 renamed copies of one run."""

import json
import tempfile
import time
from pathlib import Path

from benchmarks.records import Cell, Table
from benchmarks.speed.timing import CLI_COMMAND, BenchmarkContext, run_command

RUN_COUNT = 1000


def measure_report(run_directory: Path, leaderboard_count: int, seed_count: int) -> list[Cell]:
    """Return a table row with the time and the size of the report."""
    metadata = json.loads((run_directory / "config.json").read_bytes())
    for key in ("checksums", "method_id"):  # the copies have edited values
        metadata.pop(key, None)
    with tempfile.TemporaryDirectory() as scratch_directory:
        for index in range(RUN_COUNT):
            copy_directory = Path(scratch_directory, "runs", str(index))
            copy_directory.mkdir(parents=True)
            for path in run_directory.iterdir():
                if path.name != "config.json":
                    (copy_directory / path.name).symlink_to(path.absolute())
            row, seed = divmod(index, seed_count)
            overrides = {
                "id": str(index),
                "config": metadata["config"] | {"loss": f"loss{row // 5}", "model": f"model{row % 5}", "seed": seed},
                "provenance": metadata["provenance"] | {"data": str(row % leaderboard_count)},
            }
            (copy_directory / "config.json").write_text(json.dumps(metadata | overrides))
        durations = []
        for _ in range(2):  # the second report finds its figures unchanged
            start_time = time.perf_counter()
            run_command(*CLI_COMMAND, "report", directory=Path(scratch_directory))
            durations.append(f"{time.perf_counter() - start_time:.1f}")
        megabytes = Path(scratch_directory, "report/index.html").stat().st_size / 1e6
    return [leaderboard_count, f"{RUN_COUNT // seed_count:,}", *durations, f"{megabytes:.1f}"]


def measure_reports(context: BenchmarkContext) -> list[Table]:
    """Return the time and the size of reports with several shapes."""
    options = ["--dataset", "dubai", "--preset", "fast", "--steps", 20, "--device", context.device, "--json"]
    [run] = json.loads(run_command(*CLI_COMMAND, "run", *options, "--out", context.get_run_directory("report")))
    rows = [measure_report(Path(run["path"]), *counts) for counts in ((1, 1), (200, 5))]
    return [Table(["Leaderboards", "Rows", "First report (s)", "Unchanged report (s)", "Page (MB)"], rows)]
