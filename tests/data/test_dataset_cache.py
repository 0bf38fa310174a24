import os
from pathlib import Path

import numpy as np
import pytest

from rslossbench.data import dataset_cache
from rslossbench.data.fingerprint import hash_dataset
from rslossbench.data.io.gdal import GdalFile
from rslossbench.data.io.images import Reading
from rslossbench.data.label_masking import hide_labels
from rslossbench.data.resolve import open_dataset
from rslossbench.data.spec import Dataset, Scene, Source
from rslossbench.data.splits.splitter import DatasetSplitter

from chip_helpers import make_terrain
from helpers import FULL_LABELS, write_dataset_file, write_raster

TERRAIN = make_terrain(0)
PAM_NODATA = '<PAMDataset><PAMRasterBand band="1"><NoDataValue>{}</NoDataValue></PAMRasterBand></PAMDataset>'


@pytest.fixture(autouse=True)
def _write_dataset(monkeypatch):
    """Write three overlapping chips and three separate ones, whose states count although they are new."""
    monkeypatch.setattr("rslossbench._utils.hashing._TIMESTAMP_RESOLUTION_SECONDS", 0)
    for index, corner in enumerate([(0, 0), (0, 24), (24, 0), (100, 0), (100, 100), (0, 100)]):
        write_chip(index, *corner)
    Path("images/4.tif.aux.xml").write_text(PAM_NODATA.format(1))
    write_configuration()


def write_chip(index, top, left):
    pixels = TERRAIN[top : top + 48, left : left + 48]
    write_raster(f"images/{index}.tif", pixels)
    write_raster(f"masks/{index}.png", pixels[..., 0] % 3)


def write_configuration(source=None, **keys):
    globs = {"name": "all", "images": "images/*.tif", "masks": "masks/*.png", "labels": FULL_LABELS}
    write_dataset_file(globs | (source or {}), **keys)


def describe_split(labels="full"):
    dataset = hide_labels(DatasetSplitter(open_dataset("d.toml", {}, None)).split_dataset(), labels)
    scenes = [
        (source.split, scene.name, scene.zone, scene.placement) for source in dataset.sources for scene in source.scenes
    ]
    return hash_dataset(dataset, dataset.modalities), scenes


def describe_uncached_split(monkeypatch, *args):
    with monkeypatch.context() as context:
        context.setattr(dataset_cache, "_hash_version", lambda dataset: None)
        return describe_split(*args)


def edit_in_place(path, content):
    """Replace the content of a file, and keep its inode, size and modification time."""
    stat = path.stat()
    assert len(content) == stat.st_size
    while path.stat().st_ctime_ns == stat.st_ctime_ns:
        path.write_bytes(content)
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


CHANGES = {
    "pixel": lambda: edit_in_place(Path("images/3.tif"), Path("images/3.tif").read_bytes()[:-1] + b"\0"),
    "mask": lambda: write_raster("masks/3.png", np.ones((48, 48), np.uint8)),
    "added-sidecar": lambda: Path("images/3.tfw").write_text("2\n0\n0\n-2\n11\n19\n"),
    "edited-sidecar": lambda: edit_in_place(Path("images/4.tif.aux.xml"), PAM_NODATA.format(2).encode()),
    "deleted-sidecar": Path("images/4.tif.aux.xml").unlink,
    "added-file": lambda: write_chip(6, 110, 110),
    "deleted-file": lambda: (Path("images/1.tif").unlink(), Path("masks/1.png").unlink()),
    "split-seed": lambda: write_configuration(split_seed=3),
    "bands": lambda: write_configuration({"bands": [3, 2, 1]}),
    "labels": lambda: write_configuration({"labels": FULL_LABELS | {1: "ignore"}}),
}


@pytest.mark.skipif(os.name == "nt", reason="nothing is cached on Windows")
def test_split_of_unchanged_dataset_reads_no_header(monkeypatch):
    expected = describe_uncached_split(monkeypatch)
    assert describe_split() == expected
    assert any(zone and placement for *_, zone, placement in expected[1])
    monkeypatch.delattr(GdalFile, "_header")
    assert describe_split() == expected


@pytest.mark.parametrize("change", CHANGES)
def test_split_after_change_equals_uncached_split(change, monkeypatch):
    original = describe_split()
    CHANGES[change]()
    assert describe_split() == describe_uncached_split(monkeypatch) != original


def test_fingerprint_with_other_label_mode_equals_uncached_fingerprint(monkeypatch):
    original = describe_split()
    assert describe_split("shared") == describe_uncached_split(monkeypatch, "shared") != original


def test_fingerprint_of_vrt_with_tiff_suffix_changes_with_its_source():
    bands = "".join(
        f'<VRTRasterBand dataType="Byte"><SimpleSource><SourceFilename>source.tif</SourceFilename>'
        f"<SourceBand>{band}</SourceBand></SimpleSource></VRTRasterBand>"
        for band in (1, 2, 3)
    )
    Path("images/3.tif").write_text(f'<VRTDataset rasterXSize="48" rasterYSize="48">{bands}</VRTDataset>')
    fingerprints = set()
    for seed in (1, 2):
        write_raster("source.tif", make_terrain(seed, 48))
        fingerprints.add(describe_split()[0])
    assert len(fingerprints) == 2


def create_single_scene_dataset(image, bands=None):
    scene = Scene("a", {"rgb": image}, "masks/0.png", readings={"rgb": Reading(bands=bands)})
    return Dataset(["a", "b"], [Source("all", "train", [scene], {0: "a", "*": "b"})])


def test_fingerprint_with_list_of_bands_equals_fingerprint_with_tuple():
    def compute_fingerprint(bands):
        return hash_dataset(create_single_scene_dataset("images/0.tif", bands), ["rgb"])

    assert compute_fingerprint([3, 1]) == compute_fingerprint((3, 1)) != compute_fingerprint([1, 3])


def test_fingerprint_with_sidecar_added_after_opening_is_not_cached():
    dataset = create_single_scene_dataset("images/4.tif")
    assert dataset.sources[0].scenes[0].first_image.content_version
    Path("images/4.tfw").write_text("2\n0\n0\n-2\n11\n19\n")
    fingerprint = hash_dataset(dataset, ["rgb"])
    Path("images/4.tfw").unlink()
    assert hash_dataset(create_single_scene_dataset("images/4.tif"), ["rgb"]) != fingerprint
