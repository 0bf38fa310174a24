"""Tests of scripts that lack `if __name__ == "__main__":`."""

import subprocess
import sys
from pathlib import Path

import pytest

import rslossbench

from process_helpers import install_process_plugin


def run_script(source):
    install_process_plugin()
    Path("script.py").write_text(f"import multiprocessing, rslossbench\n{source}")
    return subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=200)


def test_dask_script_without_guard_executes_once():
    process = run_script("print(len(rslossbench.run(dataset='tiny', model='stub', executor='dask', jobs=1)))")
    assert process.stdout.splitlines().count("1") == 1, process.stderr
    assert "Traceback" not in process.stderr


def test_run_in_child_that_imports_script_names_guard():
    process = run_script(
        "rslossbench.run(dataset='tiny', model='stub')\n"
        "multiprocessing.get_context('spawn').Process(target=print).start()"
    )
    assert "A script starts runs while it is imported" in process.stderr


@pytest.mark.parametrize("options", ["loss='script.py:loss'", "model='stub'"])
def test_run_in_imported_loss_file_names_guard(options):
    install_process_plugin()
    Path("script.py").write_text(f"import rslossbench\nrslossbench.run(dataset='tiny', {options})")
    with pytest.raises(rslossbench.UserError, match='if __name__ == "__main__"'):
        rslossbench.run(dataset="tiny", loss="script.py:loss")
