"""The run id of FILE.py:NAME covers the data files that it names, and the code that it imports from elsewhere."""

import os
import sys
from importlib import import_module
from pathlib import Path

import pytest

from rslossbench.registry.import_path import load_component


@pytest.fixture(autouse=True)
def _create_directories(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for directory in ("code/tables", "shared"):
        Path(directory).mkdir(parents=True)


def load_loss(body, header=""):
    Path("code/mine.py").write_text(f"from pathlib import Path\n{header}\ndef loss(logits, labels, path=''): {body}")
    return load_component("loss", "code/mine.py:loss")


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ("open('code/tables/weights.csv')", {}),
        ("open(Path(__file__).parent / 'tables' / 'weights.csv')", {}),
        ("open(path)", {"path": "code/tables/weights.csv"}),
    ],
)
def test_result_key_with_edited_data_file_changes(body, options):
    keys = []
    for content in ("1", "1", "2"):
        Path("code/tables/weights.csv").write_text(content)
        keys.append(load_loss(body).get_result_key(options))
    assert keys[0] == keys[1] != keys[2]


def test_result_key_with_output_files_is_unchanged():
    arguments = "open('steps.log', 'a')", "if __name__ == '__main__': open('results.csv', 'w')"
    before = load_loss(*arguments).get_result_key({})
    Path("steps.log").touch()
    Path("results.csv").touch()
    assert load_loss(*arguments).get_result_key({}) == before


def test_load_component_with_edited_module_on_sys_path_reads_it_again():
    keys, factors = [], []
    for factor in (1, 2):
        Path("shared/shared_factor.py").write_text(f"FACTOR = {factor}")
        component = load_loss(
            "pass", f"import sys; sys.path.append({str(Path('shared').absolute())!r}); import shared_factor"
        )
        keys.append(component.get_result_key({}))
        factors.append(sys.modules[component.package_info.module].shared_factor.FACTOR)
    assert (factors, keys[0] != keys[1]) == ([1, 2], True)


def test_load_component_keeps_unedited_module_that_caller_imported(monkeypatch):
    (path := Path("shared/shared_state.py")).write_text("FACTOR = 1")
    os.utime(path, (0, 0))
    monkeypatch.syspath_prepend(Path("shared").absolute())
    module = import_module("shared_state")
    module.FACTOR = 2  # not part of the run id, so the loss must not see it

    component = load_loss("pass", "import shared_state")

    assert sys.modules.pop("shared_state") is module
    assert sys.modules[component.package_info.module].shared_state.FACTOR == 1
