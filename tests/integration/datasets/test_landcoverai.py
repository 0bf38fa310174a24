import hashlib
import shutil
from pathlib import Path

import pytest
from torchgeo.datasets import LandCoverAI100

from dataset_helpers import summarize_dataset, write_landcoverai


@pytest.mark.parametrize("name", ["landcoverai", "landcoverai100"])
def test_landcoverai_decodes_classes_and_official_split(cli, name):
    write_landcoverai(f"data/{name}")
    row_counts, splits = summarize_dataset(cli, name)
    assert row_counts == {"building": 1, "road": 2, "woodland": 3, "background": 10}
    assert splits == {split: (1, [split]) for split in ("train", "val", "test")}


def test_landcoverai100_downloads_with_torchgeo_url_and_checksum(server, monkeypatch, cli):
    write_landcoverai("staging")
    content = Path(shutil.make_archive(server.directory / "tiles", "zip", "staging")).read_bytes()
    algorithm = "sha256" if "sha256" in vars(LandCoverAI100) else "md5"
    monkeypatch.setattr(LandCoverAI100, "url", f"{server.url}/tiles.zip")
    monkeypatch.setattr(LandCoverAI100, algorithm, hashlib.new(algorithm, content).hexdigest())
    assert "3 images" in cli("data fetch landcoverai100").stdout

    shutil.rmtree("data")
    monkeypatch.setenv("RSLOSSBENCH_OFFLINE", "1")
    message = cli("data fetch landcoverai100", status=1).stderr
    assert f"{server.url}/tiles.zip into {Path.cwd()}/data/landcoverai100" in message
