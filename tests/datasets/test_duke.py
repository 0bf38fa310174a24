import shutil
from pathlib import Path

import numpy as np
import pytest

from rslossbench.data.fingerprint import hash_dataset
from rslossbench.data.loading import LoadedDataset
from rslossbench.datasets.duke import duke

from dataset_helpers import write_duke

ROOT = Path("data/duke")


@pytest.mark.parametrize(
    "edit_table",
    [
        pytest.param(lambda text: text, id="plain"),
        pytest.param(lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"), id="bom-and-blank-lines"),
        pytest.param(lambda text: text.replace("\n", "\n\ufeff", 2), id="concatenated"),
        pytest.param(lambda text: "sep=;\n" + text.replace(",", ";").replace(".", ","), id="decimal-comma"),
    ],
)
def test_duke_rasterizes_coordinate_tables(edit_table):
    write_duke(ROOT, edit_table=edit_table)
    data = LoadedDataset(duke(ROOT), ["rgb"])
    expected = np.zeros((60, 70), int)
    expected[:20, :10] = expected[:2, 50:55] = 1
    expected[2:4, 2:4] = 0
    expected[32:47] = 2
    [test] = data.get_labelled_sources("test")
    assert np.array_equal(test.label_table.plain[test.scenes[0].codes], expected)
    assert data.training_data.bands == {"rgb": 3}
    scene_names = [source.scenes[0].name for source in data.dataset.sources]
    assert scene_names == ["Arlington_01", "Arlington_02", "Arlington_03"]


@pytest.mark.parametrize(("old", "new"), [("55.5,2.5", "55.5,x"), ("55.5,2.5", "55.5,"), ("Arlington_01,2", "Total,2")])
def test_duke_corrupt_table_reports_line_number(cli, old, new):
    write_duke(ROOT, edit_table=lambda text: text.replace(old, new))
    assert "buildingCoord.csv, line 3" in cli("data inspect duke", status=1).stderr


def test_duke_utf_16_table_reports_encoding(cli):
    write_duke(ROOT)
    path = ROOT / "Arlington_01_buildingCoord.csv"
    path.write_text(path.read_text(encoding="utf-8"), encoding="utf-16")
    assert "Save it as UTF-8" in cli("data inspect duke", status=1).stderr


def test_duke_missing_files_are_all_reported_with_directory_and_source(cli):
    write_duke(ROOT)
    for name in ("Arlington_02_roadCoord.csv", "Arlington_03.tif"):
        (ROOT / name).unlink()
    message = cli("bench table2 --profile paper", status=1).stderr
    assert f"{ROOT.absolute()}: Arlington_02_roadCoord.csv, Arlington_03.tif.\n" in message
    assert "articles/3485204" in message


def test_duke_archive_completes_nested_files_without_writing_to_data_directory():
    write_duke("staging/Arlington")
    write_duke(ROOT / "copy")
    expected_hash = hash_dataset(duke(ROOT), ["rgb"])
    shutil.make_archive(ROOT / "3485204", "zip", "staging")
    (ROOT / "copy/Arlington_01.tif").unlink()
    (ROOT / "copy/Arlington_02_roadCoord.csv").rename(ROOT / "ARLINGTON_02ROADCOORDS.CSV")
    paths = set(ROOT.rglob("*"))
    assert hash_dataset(duke(ROOT), ["rgb"]) == expected_hash
    assert set(ROOT.rglob("*")) == paths


def test_duke_truncated_archive_is_named(cli):
    write_duke("staging")
    path = Path(shutil.make_archive(ROOT / "3485204", "zip", "staging"))
    path.write_bytes(path.read_bytes()[:1000])
    assert f"Cannot unpack {path}" in cli("data inspect duke", status=1).stderr


def test_duke_rejects_only_copies_that_differ(cli):
    write_duke(ROOT)
    write_duke(ROOT / "copy")
    cli("data fetch duke")
    shutil.copy(ROOT / "Arlington_02.tif", ROOT / "copy/Arlington_01.tif")
    assert "Arlington_01.tif differ" in cli("data fetch duke", status=1).stderr


def test_duke_directory_in_other_letter_case_is_found(cli):
    write_duke("data/Duke")
    assert "3 images" in cli("data fetch duke").stdout
