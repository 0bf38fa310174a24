import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

import rslossbench
from rslossbench import UserError
from rslossbench._utils.ownership import MANIFEST_FILE, write_files_with_manifest

from damage_helpers import limit_file_size
from report_helpers import write_fake_run


def read_report_files():
    return {path.name: path.read_bytes() for path in Path("report").iterdir()}


@pytest.mark.parametrize("name", ["index.html", "leaderboard.md", "leaderboard.tex", "leaderboard.csv"])
def test_report_with_edited_file_writes_nothing_unless_overwrite(cli, name):
    write_fake_run(seed=0)
    cli("report")
    Path("report", name).write_bytes(Path("report", name).read_bytes() + b"note")
    edited_files = read_report_files()
    write_fake_run(seed=1)
    assert f"{name} was not overwritten: it was modified" in cli("report", status=1).stderr
    assert read_report_files() == edited_files
    assert "2 runs" in cli("report --overwrite").stdout
    assert not Path("report", name).read_bytes().endswith(b"note")


def test_report_after_runs_were_added_or_deleted_replaces_files(cli):
    first_run = write_fake_run(seed=0)
    cli("report")
    write_fake_run(seed=1, loss="dice")
    cli("report --title Both")
    assert "Both" in Path("report/leaderboard.md").read_text(encoding="utf-8")
    shutil.rmtree(first_run)
    cli("report --title Second")
    assert "Second" in Path("report/leaderboard.md").read_text(encoding="utf-8")


def test_report_after_all_runs_were_replaced_or_one_was_damaged_replaces_files(cli):
    first_run = write_fake_run(seed=0)
    cli("report")
    shutil.rmtree(first_run)
    second_run = write_fake_run(seed=1)
    write_fake_run(seed=2)
    assert "2 runs" in cli("report").stdout
    Path(second_run, "metrics.json").write_text("{")
    cli("report")
    assert "unreadable" in Path("report/leaderboard.csv").read_text(encoding="utf-8")


def test_concurrent_reports_of_same_runs_have_no_conflict():
    write_files = partial(write_files_with_manifest, Path("report"), owner={}, overwrite=False)

    def write_version(index):
        write_files(dict.fromkeys("abcd", b"%d" % index), find_owner_conflict=lambda owner: None)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write_version, range(8)))
    assert len({Path("report", name).read_bytes() for name in "abcd"}) == 1


@pytest.mark.parametrize("first_directories", [["first"], ["first", "second"]])
def test_report_that_omits_reported_runs_requires_overwrite(first_directories):
    write_fake_run(directory="first", seed=0)
    write_fake_run(directory="second", seed=1)
    rslossbench.report(first_directories, "report")
    expected_files = read_report_files()
    with pytest.raises(UserError, match="reports 1 run that the new report would omit"):
        rslossbench.report("second", "report")
    assert read_report_files() == expected_files
    rslossbench.report("second", "report", overwrite=True)
    assert read_report_files() != expected_files


def test_report_without_manifest_replaces_only_identical_files(cli):
    write_fake_run(seed=0)
    cli("report")
    Path("report", MANIFEST_FILE).unlink()
    assert "stored no checksum" in cli("report --title New", status=1).stderr
    cli("report")
    cli("report --title New")


def test_report_with_failed_write_keeps_earlier_files(cli):
    write_fake_run(seed=0)
    cli("report")
    expected_files = read_report_files()
    with limit_file_size(2000):
        stderr = cli("report --title New", status=1).stderr
    assert "Cannot write report/index.html: File too large" in stderr
    assert read_report_files() == expected_files
