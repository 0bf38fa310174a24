import hashlib
import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rslossbench.data.label_masking import hide_labels
from rslossbench.data.loading import LoadedDataset
from rslossbench.data.spec import SPLITS
from rslossbench.data.splits.splitter import DatasetSplitter
from rslossbench.datasets import dubai

RUN_COMMAND = "run --dataset dubai --model pixel --steps 1 --crop 8"
ROAD_COLOR = (0x6E, 0xC1, 0xE4)


@pytest.fixture(scope="module")
def file_contents():
    """Small random images and masks, by their paths in the published archive."""
    rng = np.random.default_rng(0)
    colors = np.array([(0x3C, 0x10, 0x98), ROAD_COLOR, (0x84, 0x29, 0xF6), (0, 0, 0)], np.uint8)
    contents = {}
    for name in dubai.read_checksums():
        is_mask = name.endswith("png")
        pixels = colors[rng.integers(4, size=(8, 9))] if is_mask else rng.integers(256, size=(8, 9, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(buffer := io.BytesIO(), "PNG" if is_mask else "JPEG")
        contents[name] = buffer.getvalue()
    return contents


@pytest.fixture
def served_archive(file_contents, server, monkeypatch):
    """The path of the archive that the dataset downloads from the loopback server."""
    with zipfile.ZipFile(server.directory / "dubai.zip", "w") as archive:
        for name, content in file_contents.items():
            archive.writestr(name, content)
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in file_contents.items()}
    monkeypatch.setattr(dubai, "URL", f"{server.url}/dubai.zip")
    monkeypatch.setattr(dubai, "read_checksums", lambda: checksums)
    return server.directory / "dubai.zip"


def count_data_files():
    return sum(path.is_file() for path in Path("data").rglob("*"))


def test_dubai_variants_share_one_download(served_archive, cli):
    cli(RUN_COMMAND)
    assert count_data_files() == 144
    served_archive.unlink()
    cli(RUN_COMMAND.replace("dubai", "dubai-5"))


@pytest.mark.parametrize("fault", ["missing", "truncated", "checksum mismatch"])
def test_dubai_failed_download_stores_no_files(served_archive, cli, fault):
    if fault == "missing":
        served_archive.unlink()
    elif fault == "truncated":
        served_archive.write_bytes(served_archive.read_bytes()[:5000])
    else:
        checksums = dubai.read_checksums()
        checksums[next(iter(checksums))] = "0" * 64
    assert dubai.URL in cli(RUN_COMMAND, status=1).stderr
    assert count_data_files() == 0


def test_dubai_offline_error_names_url_and_directory(served_archive, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("RSLOSSBENCH_OFFLINE", "1")
    message = cli(RUN_COMMAND, "--data-dir", tmp_path / "custom", status=1).stderr
    assert f"unpack {dubai.URL} into {tmp_path / 'custom' / 'dubai'}" in message


def test_dubai_modified_file_is_reported_and_not_overwritten(served_archive, cli):
    cli("data fetch dubai")
    mask_path = Path("data/dubai/Semantic segmentation dataset/Tile 3/masks/image_part_004.png")
    mask_path.write_bytes(b"edited")
    assert "Tile 3/masks/image_part_004.png differs" in cli(RUN_COMMAND, status=1).stderr
    assert mask_path.read_bytes() == b"edited"


def test_dubai_real_files_have_expected_labels(real_data):
    dataset = dubai.dubai(real_data("dubai"))
    data = LoadedDataset(dataset, ["rgb"])
    pixel_counts = np.zeros(4, int)
    for split in SPLITS:
        [decoded_source], [source] = data.get_labelled_sources(split), dataset.get_sources(split)
        assert len(decoded_source.scenes) == 24
        for scene in decoded_source.scenes:
            pixel_counts += [np.count_nonzero(scene.codes == code) for code in range(4)]
        for index in (0, 3, 9):  # one RGB mask and two palette masks
            colors = np.asarray(Image.open(source.scenes[index].mask).convert("RGB"))
            is_road = decoded_source.label_table.plain[decoded_source.scenes[index].codes] == 2
            assert np.array_equal(is_road, (colors == ROAD_COLOR).all(axis=2))
    assert (pixel_counts[2:] / pixel_counts.sum()).round(3).tolist() == [0.133, 0.094]
    disjoint_sources = hide_labels(dataset, "disjoint").get_sources("train")
    assert [{scene.group[-1] for scene in source.scenes} for source in disjoint_sources] == [set("2467"), set("1358")]


def test_dubai_real_training_scenes_exclude_the_area_of_held_out_images(real_data):
    dataset = dubai.dubai(real_data("dubai"))
    scenes = {scene.name: scene for source in dataset.sources for scene in source.scenes}
    data = LoadedDataset(DatasetSplitter(dataset).split_dataset(), ["rgb"])
    decoders = {decoder.scene.name: decoder for decoder in data.decoders}
    for training_part, held_out_part, held_out_window in [
        ((7, 1), (8, 8), np.s_[786:, 1278:]),
        ((8, 9), (7, 2), np.s_[:693, :1203]),
    ]:
        name, held_out_name = (
            "Tile {}/images/image_part_00{}".format(*part) for part in (training_part, held_out_part)
        )
        scene = decoders[name].decode_scene()
        is_excluded = scene.imagery.get_nodata_mask(slice(None))
        assert not scene.codes[is_excluded].any()
        excluded_pixels = np.asarray(Image.open(scenes[name].images["rgb"]))[is_excluded]
        held_out_pixels = np.asarray(Image.open(scenes[held_out_name].images["rgb"]))[held_out_window]
        assert np.corrcoef(excluded_pixels.ravel(), held_out_pixels.ravel())[0, 1] > 0.9
