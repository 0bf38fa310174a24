"""The command that regenerates the result files and the tables of the docs: python -m benchmarks."""

import subprocess
import sys
from pathlib import Path

import click

from benchmarks.pages import update_pages
from benchmarks.parts import PARTS
from benchmarks.records import ROOT, read_record


def get_package_commit() -> str:
    """Return the last commit that changed the package, which must have no uncommitted changes."""

    def run_git(*args: str) -> str:
        return subprocess.check_output(["git", *args, "--", "rslossbench"], cwd=ROOT, text=True).strip()

    if changes := run_git("status", "--porcelain"):
        raise click.ClickException(f"A result must name its commit. Commit these changes first:\n{changes}")
    return run_git("log", "-1", "--format=%H")[:7]


def is_current(name: str, commit: str) -> bool:
    """Return whether the result file of the part `name` was measured at `commit`."""
    record = read_record(name)
    return record is not None and record.commit == commit


def has_cuda() -> bool:
    """Return whether a CUDA device is available. This process does not import torch, so it holds no memory."""
    return not subprocess.call([sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"])


def run_part(name: str, device: str, directory: Path, commit: str) -> bool:
    """Measure the part `name` in a new process, and return whether that succeeded."""
    click.echo(f"Measuring {name} on {device}", err=True)
    directory.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "benchmarks.measurement", name, device, str(directory), commit]
    return not subprocess.call(command, cwd=ROOT)


@click.command()
@click.argument("names", metavar="[PART]...", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--device", type=click.Choice(["cpu", "cuda"]), help="Use this device instead of each part's own.")
@click.option("--scratch", "scratch_directory", type=Path, default=ROOT / "runs" / "benchmarks", help="Keeps the runs.")
@click.option("--commit", help="The commit of a copy without a git history.")
@click.option("--force", is_flag=True, help="Also measure the parts whose result is from this commit.")
@click.option("--docs-only", is_flag=True, help="Measure nothing; write the stored results into the docs.")
def main(
    names: tuple[str, ...],
    device: str | None,
    scratch_directory: Path,
    commit: str | None,
    force: bool,
    docs_only: bool,
) -> None:
    """Measure each PART (default: all) that has no result from the current code, and update the docs.

    The same command resumes after an interruption. Use an idle machine.
    """
    failed_names, skipped_names = [], []
    if not docs_only:
        commit = commit or get_package_commit()
        devices = {name: device or PARTS[name].device for name in names or PARTS}
        devices = {name: device for name, device in devices.items() if force or not is_current(name, commit)}
        if "cuda" in devices.values() and not has_cuda():
            skipped_names = [name for name, device in devices.items() if device == "cuda"]
        for name, part_device in devices.items():
            if name not in skipped_names and not run_part(name, part_device, scratch_directory.absolute(), commit):
                failed_names.append(name)
    for path in update_pages():
        click.echo(f"Updated {path}")
    if skipped_names:
        click.echo(f"Not measured, for lack of a CUDA device: {', '.join(skipped_names)}", err=True)
    if failed_names:
        raise click.ClickException(f"These parts failed, and keep their earlier results: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
