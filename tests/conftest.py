import json
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from click.testing import CliRunner

from rslossbench.cli.main import main
from rslossbench.registry.registry import get_registry

from helpers import write_dataset_file, write_distribution

REAL_DATA = os.environ.get("RSLOSSBENCH_DATA")


def pytest_itemcollected(item):
    if item.path.is_relative_to(Path(__file__).parent / "integration"):
        item.add_marker(pytest.mark.slow)


def pytest_collection_modifyitems(items):
    # The tests that raise the timeout are the longest. Started last, they would leave the other workers idle.
    items.sort(key=lambda item: not item.get_closest_marker("timeout"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    """Run each test offline, in a temporary directory, with the components of toy_plugin installed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RSLOSSBENCH_OFFLINE", "1")
    monkeypatch.setenv("RSLOSSBENCH_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("RSLOSSBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("RSLOSSBENCH_MAX_FIGURES", "0")  # a report's PDF and PNG files take seconds
    monkeypatch.setenv("COLUMNS", "200")
    write_distribution(tmp_path / "site", "toy-plugin", "toy_plugin")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join([str(tmp_path / "site"), str(Path(__file__).parent / "support")]), os.pathsep
    )
    get_registry.cache_clear()


@pytest.fixture
def real_data():
    def get_directory(name):
        if not (REAL_DATA and Path(REAL_DATA, name).is_dir()):
            pytest.skip(f"needs {name} in RSLOSSBENCH_DATA")
        return Path(REAL_DATA, name)

    return get_directory


@pytest.fixture
def cli():
    """Run the real command line in this process. `command` is split at spaces. A traceback fails the test."""

    def invoke(command, *args, status=0):
        result = CliRunner().invoke(main, [*command.split(), *map(str, args)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke


@pytest.fixture
def run_json(cli):
    return lambda options, *args, status=0: json.loads(cli(f"run --json {options}", *args, status=status).stdout)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback web server, with downloads allowed. It has the `directory` that it serves and its `url`."""
    monkeypatch.delenv("RSLOSSBENCH_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (directory := tmp_path / "served").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as http_server:
        http_server.directory, http_server.url = directory, f"http://127.0.0.1:{http_server.server_port}"
        threading.Thread(target=http_server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield http_server
        http_server.shutdown()


@pytest.fixture
def inspect(cli):
    """Return the JSON of `data inspect` on these sources, or its error message if `status` is not 0."""

    def invoke(*sources, status=0, **keywords):
        result = cli("data inspect --json", write_dataset_file(*sources, **keywords), status=status)
        return result.stderr if status else json.loads(result.stdout)

    return invoke
