from pathlib import Path

from rslossbench.analysis.leaderboard import build_leaderboards
from rslossbench.registry.objects import OBJECT_PACKAGE
from rslossbench.reporting.commands import format_row_command
from rslossbench.storage.collection import read_run_directories

from report_helpers import write_fake_run


def test_format_row_command_python_object_adds_comment():
    write_fake_run(provenance={"loss": {"package": OBJECT_PACKAGE}})
    [leaderboard] = build_leaderboards(read_run_directories([Path("runs")]))
    assert format_row_command(leaderboard.rows[0]).endswith("  # loss: Python objects, to pass to rslossbench.run")
