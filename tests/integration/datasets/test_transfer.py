import subprocess
import sys
from pathlib import Path

from rslossbench.datasets.download import Download, ensure_downloaded

from download_helpers import FaultyHandler
from helpers import wait_until

SCRIPT = """
import pathlib, sys
from rslossbench.datasets.download import Download, ensure_downloaded
ensure_downloaded(pathlib.Path("root"), lambda: False, [Download("a.bin", sys.argv[1])])
"""


def test_download_after_sigkill_resumes(server):
    FaultyHandler.install(server).faults = ["stall"]
    (server.directory / "a.bin").write_bytes(content := bytes(range(200)))
    url, partial_path = f"{server.url}/a.bin", Path("root/.download/a.bin.part")
    with subprocess.Popen([sys.executable, "-c", SCRIPT, url]) as process:
        try:
            wait_until(lambda: partial_path.exists() and partial_path.stat().st_size == 100)
        finally:
            process.kill()
    server.stall_ended.set()
    ensure_downloaded(Path("root"), Path("root/a.bin").exists, [Download("a.bin", url)])
    assert Path("root/a.bin").read_bytes() == content
    assert server.requests == [("a.bin", None), ("a.bin", "bytes=100-")]
