import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from rslossbench._utils.filesystem import atomic_path, remove_stale_drafts
from rslossbench.data.cache import ArrayCache
from rslossbench.runs.pending import remove_stale_run_drafts

BLOCKED_WRITER = """
from pathlib import Path
import numpy as np
from rslossbench._utils.filesystem import atomic_path
from rslossbench.data.cache import ArrayCache

def iter_chunks():
    yield {"values": np.ones(9)}
    print(flush=True)
    input()

cache = ArrayCache()
cache.get_or_create("finished", 9, lambda: iter([{"values": np.ones(9)}]), on_disk=True)
with atomic_path(Path("out/map.tif")) as path:
    path.touch()
    Path(f"{path}.aux.xml").touch()
    cache.get_or_create("draft", 18, iter_chunks, on_disk=True)
"""


def list_files(directory):
    return {path for path in Path(directory).rglob("*") if path.is_file()}


def test_drafts_and_leased_entries_are_removed_only_after_their_process_is_killed(monkeypatch):
    monkeypatch.setenv("RSLOSSBENCH_CACHE_LIMIT", "0")
    Path("out").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", BLOCKED_WRITER], **pipes) as process:
        assert process.stdout.readline()
        output_files, cache_files = list_files("out"), list_files("cache/derived/scenes")
        remove_stale_drafts(Path("out"))
        cache = ArrayCache()
        cache.get_or_create("other", 9, lambda: iter([{"values": np.ones(9)}]), on_disk=True)
        assert list_files("out") == output_files
        assert list_files("cache/derived/scenes") > cache_files
        process.kill()
    with atomic_path(Path("out/other.tif")) as path:
        path.touch()
    ArrayCache()
    assert list_files("out") == {Path("out/other.tif")}
    assert not list_files("cache/derived/scenes") & cache_files


def test_remove_stale_run_drafts_without_lock_file_keeps_recent_drafts_and_user_files():
    Path("out").mkdir()
    names = [f"a_{'0' * 16}.0123abcd.draft", f"b_{'0' * 16}.0123abcd.draft", "a.20240115.draft", "a.20240115.draft.tex"]
    old_draft, recent_draft, *user_files = paths = [Path("out", f".{name}") for name in names]
    for path in paths:
        path.touch()
    for path in (old_draft, *user_files):
        os.utime(path, (0, 0))
    remove_stale_run_drafts(Path("out"))
    assert list_files("out") == {recent_draft, *user_files}
