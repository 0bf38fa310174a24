import runpy
import tomllib
from pathlib import Path

import pytest

from rslossbench.registry.registry import get_registry

from helpers import write_distribution


@pytest.mark.parametrize(
    ("name", "message"),
    [("ca", "already registers a loss named 'ca'"), ("2 b", "not a valid package name"), ("site", "already exists")],
)
def test_plugins_new_rejects_unusable_name(name, message, cli):
    assert message in cli("plugins new", name, status=1).stderr


@pytest.mark.parametrize(("arguments", "component_type"), [("my-net --type model", "model"), ("my-dataset", "dataset")])
def test_plugins_new_writes_package_whose_tests_pass(arguments, component_type, cli, monkeypatch):
    name = arguments.split()[0]
    assert f"run --{component_type} {name}" in cli(f"plugins new {arguments}").stdout
    [module] = tomllib.loads(Path(name, "pyproject.toml").read_text())["project"]["entry-points"][
        "rslossbench"
    ].values()
    write_distribution(Path(name, "src"), name, module)
    monkeypatch.syspath_prepend(Path(name, "src").absolute())
    get_registry.cache_clear()
    namespace = runpy.run_path(f"{name}/tests/test_{module}.py")
    assert [function() for key, function in namespace.items() if key.startswith("test_")] == [None, None]
