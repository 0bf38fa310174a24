import hashlib
import random
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from rslossbench import UserError
from rslossbench.datasets.download import Download, ensure_downloaded

from download_helpers import FaultyHandler
from helpers import wait_until

ROOT = Path("data/dataset")
CONTENT = random.Random(0).randbytes(4096)
CHECKSUM = f"sha256:{hashlib.sha256(CONTENT).hexdigest()}"


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    """The durations of the sleeps between attempts, which are skipped."""
    durations = []
    monkeypatch.setattr("rslossbench.datasets.transfer.time", SimpleNamespace(sleep=durations.append))
    return durations


@pytest.fixture
def server(server):
    (server.directory / "a.bin").write_bytes(CONTENT)
    yield FaultyHandler.install(server)
    server.stall_ended.set()


def fetch_content(server, checksum=None):
    ensure_downloaded(ROOT, (ROOT / "a.bin").exists, [Download("a.bin", f"{server.url}/a.bin", checksum)])
    return (ROOT / "a.bin").read_bytes()


def leave_partial_file(server):
    server.faults = ["short", 403]
    with pytest.raises(UserError, match="Repeat the command to resume"):
        fetch_content(server)
    assert not (ROOT / "a.bin").exists()
    server.requests.clear()
    return ROOT / ".download/a.bin.part"


def get_ranges(server):
    return [range_header for _, range_header in server.requests]


@pytest.mark.parametrize("fault", ["short", "reset", "stall"])
def test_download_interrupted_body_resumes(server, monkeypatch, fault):
    if fault == "stall":
        monkeypatch.setattr("rslossbench.datasets.transfer._TIMEOUT_SECONDS", 0.5)
    server.faults = [fault]
    assert fetch_content(server) == CONTENT
    assert get_ranges(server)[-1] == "bytes=2048-"
    assert [path.name for path in ROOT.iterdir()] == ["a.bin"]


def test_download_with_progress_has_no_retry_limit(server):
    server.faults = ["short"] * 8
    assert fetch_content(server) == CONTENT


def test_download_server_errors_back_off_then_fail(server, delays):
    server.faults = [500, 502, 503, 504, 408, 503]
    with pytest.raises(UserError, match=r"a\.bin failed 6 times: HTTP 503"):
        fetch_content(server)
    assert delays == [0.5, 1, 2, 4, 8]


def test_download_rate_limit_waits_for_retry_after(server, delays):
    server.faults, server.retry_after = [429], 7
    assert fetch_content(server) == CONTENT
    assert delays == [7]


@pytest.mark.parametrize(("status", "retry_after", "message"), [(404, None, "404"), (429, 3600, "3,600 seconds")])
def test_download_permanent_error_is_not_retried(server, status, retry_after, message):
    server.faults, server.retry_after = [status], retry_after
    with pytest.raises(UserError, match=message):
        fetch_content(server)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("sends_etag", "checksum", "expected_range"),
    [(True, None, "bytes=2048-"), (False, CHECKSUM, "bytes=2048-"), (False, None, None)],
)
def test_download_later_command_resumes_only_verifiable_file(server, sends_etag, checksum, expected_range):
    server.sends_etag = sends_etag
    leave_partial_file(server)
    assert fetch_content(server, checksum) == CONTENT
    assert get_ranges(server) == [expected_range]


def test_download_server_without_ranges_restarts(server):
    server.faults, server.evaluates_range = ["short"], False
    assert fetch_content(server) == CONTENT


@pytest.mark.parametrize("evaluates_if_range", [True, False])
@pytest.mark.parametrize("size", [4096, 100])
def test_download_changed_remote_file_restarts(server, evaluates_if_range, size):
    leave_partial_file(server)
    server.evaluates_if_range, new_content = evaluates_if_range, CONTENT[::-1][:size]
    (server.directory / "a.bin").write_bytes(new_content)
    assert fetch_content(server) == new_content


@pytest.mark.parametrize(
    ("partial_content", "expected_ranges"), [(bytes(2048), ["bytes=2048-", None]), (CONTENT, ["bytes=4096-"])], ids=len
)
def test_download_partial_file_restarts_only_if_corrupt(server, partial_content, expected_ranges):
    leave_partial_file(server).write_bytes(partial_content)
    assert fetch_content(server, CHECKSUM) == CONTENT
    assert get_ranges(server) == expected_ranges


def test_download_failure_and_interrupted_extraction_keep_finished_files(server, monkeypatch):
    with zipfile.ZipFile(server.directory / "b.zip", "w") as zip_file:
        zip_file.writestr("b/1", "1")
        zip_file.writestr("b/2", "2")
    downloads = [Download(name, f"{server.url}/{name}") for name in ("a.bin", "b.zip")]

    def extract_first_member(zip_file, directory, members):
        zip_file.extract(members[0], directory)
        raise OSError("No space left on device")

    server.faults = [None, 404]
    with pytest.raises(UserError, match="404"):
        ensure_downloaded(ROOT, (ROOT / "b").exists, downloads)
    with monkeypatch.context() as patch:
        patch.setattr(zipfile.ZipFile, "extractall", extract_first_member)
        with pytest.raises(UserError, match="No space left"):
            ensure_downloaded(ROOT, (ROOT / "b").exists, downloads)
    monkeypatch.setenv("RSLOSSBENCH_OFFLINE", "1")
    ensure_downloaded(ROOT, (ROOT / "b").exists, downloads)
    assert [name for name, _ in server.requests] == ["a.bin", "b.zip", "b.zip"]
    assert sorted(path.name for path in ROOT.rglob("*")) == ["1", "2", "a.bin", "b"]


def test_download_concurrent_calls_transfer_once(server, capsys):
    server.faults = ["stall"]
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(fetch_content, server) for _ in range(2)]
        try:
            wait_until(lambda: "Waiting for another command" in capsys.readouterr().err)
        finally:
            server.stall_ended.set()
    assert [future.result() for future in futures] == [CONTENT] * 2
    assert len(server.requests) == 1
