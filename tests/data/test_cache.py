import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from rslossbench import UserError
from rslossbench._utils.hashing import hash_file
from rslossbench.data.cache import ArrayCache

from damage_helpers import DAMAGE_FUNCTIONS, limit_file_size
from helpers import write_raster, write_separable_source

SCENES_DIRECTORY = Path("cache/derived/scenes")
VALUES = np.random.default_rng(0).integers(1, 2**16, (50, 100, 2), dtype=np.uint16)  # 20 kB


@pytest.fixture(autouse=True)
def _use_disk_cache(monkeypatch):
    monkeypatch.setattr("rslossbench.data.cache.MAX_IN_MEMORY_BYTES", 0)


def test_disk_cache_is_invalidated_by_edited_mask_or_labels(inspect):
    source = write_separable_source("a", [0])
    inspect(source)
    write_raster("a/gt/0.png", np.full((40, 48), 2, np.uint8))
    assert inspect(source)["sources"][0]["pixels"]["road"] == 40 * 48
    assert inspect({**source, "labels": {2: "building"}})["sources"][0]["pixels"]["building"] == 40 * 48


def test_cached_file_hash_detects_edit_with_same_size_and_mtime(monkeypatch):
    # A file that is younger than the timestamp resolution bypasses the cache.
    monkeypatch.setattr("rslossbench._utils.hashing._TIMESTAMP_RESOLUTION_SECONDS", 0)
    path = Path("large")
    path.write_bytes(b"a" * 2**21)
    original_hash, original_stat = hash_file(path), path.stat()
    assert list(Path("cache").rglob("values/*"))
    while path.stat().st_ctime_ns == original_stat.st_ctime_ns:
        path.write_bytes(b"b" * 2**21)
        os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert hash_file(path) != original_hash


def test_disk_cache_unwritable_directory_reports_environment_variable(inspect):
    Path("cache").touch()
    assert "RSLOSSBENCH_CACHE" in inspect(write_separable_source("a", [0]), status=1)


class CountingSource:
    """Yields `values` in chunks that do not align with the checksum blocks, and counts how often it is decoded."""

    def __init__(self, key="key"):
        self.key, self.values, self.decode_count = key, VALUES, 0

    def iter_chunks(self):
        self.decode_count += 1
        return ({"values": self.values[top : top + 7]} for top in range(0, len(VALUES), 7))

    def open_array(self):
        return ArrayCache().get_or_create(self.key, len(VALUES), self.iter_chunks, on_disk=True)["values"]


def list_entries():
    return list(SCENES_DIRECTORY.glob("[!.]*"))


@pytest.mark.parametrize("filename", ["manifest", "values.npy"])
@pytest.mark.parametrize("damage", DAMAGE_FUNCTIONS)
def test_damaged_entry_is_decoded_once_more(filename, damage):
    source = CountingSource()
    source.open_array()
    DAMAGE_FUNCTIONS[damage](*SCENES_DIRECTORY.glob(f"*/{filename}"))
    for _ in range(2):
        np.testing.assert_array_equal(source.open_array()[:], VALUES)
    assert source.decode_count == 2


def test_random_bit_flip_never_changes_any_index(monkeypatch):
    monkeypatch.setattr("rslossbench.data.mapped_array._MAX_BLOCK_BYTES", 1200)  # 3 rows
    source, rng = CountingSource(), np.random.default_rng(0)
    array = source.open_array()
    [path] = SCENES_DIRECTORY.glob("*/values.npy")
    for _ in range(4):
        offset = int(rng.integers(VALUES.nbytes))
        row, column, _ = np.unravel_index(offset // VALUES.itemsize, VALUES.shape)
        row_mask = np.arange(len(VALUES)) == row
        indices = [row, row - 50, np.s_[row::9], np.s_[row::-4, :], ([0, row], [0, column]), row_mask, np.s_[..., :]]
        for index in indices:
            content = bytearray(path.read_bytes())
            content[offset - VALUES.nbytes] ^= 1
            path.write_bytes(content)
            np.testing.assert_array_equal(source.open_array()[index], VALUES[index])
    np.testing.assert_array_equal(array[:], VALUES)


def test_changed_header_is_detected():
    source = CountingSource()
    source.open_array()
    [path] = SCENES_DIRECTORY.glob("*/values.npy")
    path.write_bytes(path.read_bytes().replace(b"<u2", b">u2"))
    np.testing.assert_array_equal(source.open_array()[3], VALUES[3])
    assert source.decode_count == 2


def test_cache_cleared_during_use_is_rebuilt_unless_source_changed():
    source = CountingSource()
    array = source.open_array()
    shutil.rmtree("cache")
    np.testing.assert_array_equal(array[:], VALUES)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(array))[:], VALUES)
    shutil.rmtree("cache")
    source.values = VALUES + 1
    with pytest.raises(UserError, match="have changed"):
        array[:]
    assert not list(SCENES_DIRECTORY.iterdir())


def test_damaged_labels_do_not_change_inspection(inspect):
    source = write_separable_source("a", [0], "train")
    expected = inspect(source)
    for path in SCENES_DIRECTORY.glob("*/*.npy"):
        DAMAGE_FUNCTIONS["zeroed"](path)
    assert inspect(source) == expected


def test_eviction_removes_least_recently_used_entries_of_any_version(monkeypatch):
    monkeypatch.setenv("RSLOSSBENCH_CACHE_LIMIT", "45 kB")  # two entries
    (old_entry := SCENES_DIRECTORY / ("0" * 32)).mkdir(parents=True)
    np.save(old_entry / "values.npy", VALUES)
    first, second, third = map(CountingSource, "abc")
    for source in (first, second, first, third, first, third):
        for path in list_entries():  # timestamps are coarser than this loop
            os.utime(path, (0, path.stat().st_mtime - 10))
        source.open_array()
    assert (first.decode_count, third.decode_count, len(list_entries())) == (1, 1, 2)
    assert not old_entry.exists()


def test_eviction_keeps_directory_that_is_not_an_entry(monkeypatch):
    monkeypatch.setenv("RSLOSSBENCH_CACHE_LIMIT", "0")
    (directory := SCENES_DIRECTORY / "amsterdam").mkdir(parents=True)
    np.save(directory / "values.npy", VALUES)
    CountingSource().open_array()
    assert list_entries() == [directory]


def test_entries_in_use_exceed_limit_until_released(monkeypatch, caplog):
    monkeypatch.setenv("RSLOSSBENCH_CACHE_LIMIT", "1kB")
    sources = list(map(CountingSource, "abc"))
    arrays = [source.open_array() for source in sources]
    assert all(np.array_equal(array[:], VALUES) for array in arrays)
    assert [source.decode_count for source in sources] == [1, 1, 1]
    assert "RSLOSSBENCH_CACHE_LIMIT" in caplog.text
    del arrays
    assert not list_entries()


def test_full_disk_evicts_unused_entries_below_limit(monkeypatch):
    monkeypatch.setenv("RSLOSSBENCH_CACHE_LIMIT", "1G")
    CountingSource("a").open_array()
    [entry], usage = list_entries(), shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=0) if entry.exists() else usage)
    np.testing.assert_array_equal(CountingSource("b").open_array()[:], VALUES)


@pytest.mark.parametrize("limit", ["1,5GB", "-1", "20 apples"])
def test_invalid_cache_limit_is_rejected(limit, monkeypatch, inspect):
    monkeypatch.setenv("RSLOSSBENCH_CACHE_LIMIT", limit)
    assert "RSLOSSBENCH_CACHE_LIMIT must be a size" in inspect(write_separable_source("a", [0]), status=1)


def test_failed_cache_write_names_cause_and_leaves_no_entry():
    with limit_file_size(1000), pytest.raises(UserError, match="scenes: File too large"):
        CountingSource().open_array()
    assert not list_entries() + list(SCENES_DIRECTORY.glob("*.draft"))
