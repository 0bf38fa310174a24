import json
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.pages import iter_outdated_pages
from benchmarks.parts import PARTS

ROOT = Path(__file__).parents[2]
EXAMPLE_PART = """
from pathlib import Path
from benchmarks.records import Table

def measure(context, name):
    if Path(f"{name}.broken").exists():
        raise SystemExit(1)
    with open("calls.txt", "a") as file:
        print(name, file=file)
    return [Table(["Part", "Seconds"], [[name, 1234.567]])]
"""


def run_git(*args):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    return subprocess.check_output(["git", *identity, *args], text=True).strip()


def commit_package_change(text):
    Path("rslossbench/notes.txt").write_text(text)
    run_git("add", "rslossbench")
    run_git("commit", "-m", text)
    return run_git("rev-parse", "HEAD")[:7]


def run_benchmarks(*args):
    return subprocess.run([sys.executable, "-m", "benchmarks", *args], capture_output=True, text=True)


@pytest.fixture
def checkout():
    """A repository in the working directory with the real command, and the parts `first` and `second`."""
    shutil.copytree(ROOT / "benchmarks", "benchmarks", ignore=shutil.ignore_patterns("*.json"))
    shutil.copytree(ROOT / "rslossbench", "rslossbench")
    Path(".gitignore").write_text("__pycache__/\n")
    Path("benchmarks/example.py").write_text(EXAMPLE_PART)
    with Path("benchmarks/parts.py").open("a") as file:
        file.write('PARTS = {name: Part("example:measure", "cpu", (name,)) for name in ("first", "second")}\n')
    Path("README.md").write_text("Before\n<!-- result: first -->\n9.99\n<!-- end -->\nAfter\n")
    run_git("init")
    return commit_package_change("initial")


def test_command_after_failed_part_resumes_with_that_part(checkout):
    Path("second.broken").touch()
    failed = run_benchmarks()
    assert failed.returncode == 1
    assert "failed, and keep their earlier results: second" in failed.stderr
    page = Path("README.md").read_text()
    assert re.fullmatch(rf"Before\n.*\| first \| 1,234.57 \|.*commit {checkout}: .*core.*After\n", page, re.DOTALL)
    assert "9.99" not in page

    Path("second.broken").unlink()
    assert run_benchmarks().returncode == 0
    assert Path("calls.txt").read_text().split() == ["first", "second"]

    commit = commit_package_change("changed")
    assert run_benchmarks("first").returncode == 0
    assert json.loads(Path("benchmarks/results/first.json").read_text())["commit"] == commit
    assert commit in Path("README.md").read_text()


def test_command_with_uncommitted_package_change_measures_nothing(checkout):
    Path("rslossbench/notes.txt").write_text("edited")
    result = run_benchmarks()
    assert result.returncode == 1
    assert "rslossbench/notes.txt" in result.stderr
    assert not Path("calls.txt").exists()


def test_pages_match_result_files():
    assert [path.name for path, _ in iter_outdated_pages()] == []


def test_each_part_has_one_block_and_each_result_file_has_a_part():
    text = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "docs").rglob("*.md"))
    assert {path.stem for path in (ROOT / "benchmarks/results").iterdir()} <= PARTS.keys()
    assert sorted(name for name in re.findall(r"<!-- result: (\S+) -->", text) if name in PARTS) == sorted(PARTS)


def test_part_targets_resolve():
    assert all(callable(pkgutil.resolve_name(f"benchmarks.{part.target}")) for part in PARTS.values())
