import zipfile
from pathlib import Path

import pytest

from rslossbench.datasets.local_archives import iter_archived_files


@pytest.mark.parametrize("damaged_content", [b"1,2", b"1,2,4"])
def test_iter_archived_files_damaged_cache_entry_is_extracted_again(damaged_content):
    with zipfile.ZipFile("data.zip", "w") as archive:
        archive.writestr("tables/a.csv", b"1,2,3")
    [path] = iter_archived_files(Path(), "a.csv".__eq__)
    path.write_bytes(damaged_content)
    [path] = iter_archived_files(Path(), "a.csv".__eq__)
    assert path.read_bytes() == b"1,2,3"
