import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from rslossbench._utils.hashing import get_or_compute, is_recently_modified

from damage_helpers import DAMAGE_FUNCTIONS, limit_file_size

VALUES_DIRECTORY = Path("cache/derived/values")
VALUE = [2345] * 50


@pytest.mark.parametrize("damage", DAMAGE_FUNCTIONS)
def test_get_or_compute_replaces_damaged_value(damage):
    get_or_compute("key", lambda: VALUE)
    DAMAGE_FUNCTIONS[damage](*VALUES_DIRECTORY.iterdir())
    assert get_or_compute("key", lambda: VALUE) == VALUE
    assert get_or_compute("key", lambda: "recomputed") == VALUE


def test_get_or_compute_with_failed_write_leaves_no_file():
    with limit_file_size(10):
        value = get_or_compute("key", lambda: VALUE)
    assert value == VALUE
    assert not list(VALUES_DIRECTORY.iterdir())


def test_get_or_compute_evicts_least_recently_used_values(monkeypatch):
    monkeypatch.setattr("rslossbench._utils.hashing._MAX_VALUE_COUNT", 3)
    VALUES_DIRECTORY.mkdir(parents=True)
    for last_use_time in range(5):
        (path := VALUES_DIRECTORY / (str(last_use_time) * 32)).touch()
        os.utime(path, (last_use_time, last_use_time))
    get_or_compute("key", lambda: VALUE)
    assert [index for index in range(5) if (VALUES_DIRECTORY / (str(index) * 32)).exists()] == [3, 4]


@pytest.mark.parametrize(("age", "expected"), [(0.125, True), (0.5, False), (1, True), (3, False)])
def test_is_recently_modified_with_whole_second_timestamps_waits_longer(age, expected, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1000.0)
    seconds, nanoseconds = 1000 - age, int((1000 - age) * 10**9)
    stat = SimpleNamespace(st_mtime=seconds, st_ctime=seconds, st_mtime_ns=nanoseconds, st_ctime_ns=nanoseconds)
    assert is_recently_modified(stat) == expected
