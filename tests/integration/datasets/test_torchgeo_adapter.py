from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from torchgeo.datasets import PASTIS, LandCoverAI, RasterDataset

from rslossbench import UserError, from_torchgeo
from rslossbench.data.fingerprint import hash_dataset
from rslossbench.data.loading import LoadedDataset
from rslossbench.data.spec import SPLITS
from rslossbench.data.splits.images import assign_splits

from dataset_helpers import make_striped_mask, write_landcoverai
from helpers import CLASSES, EAST, FULL_LABELS, NORTH, make_georeference, write_raster
from torchgeo_helpers import make_series, write_pastis

LANDCOVERAI_LABELS = {0: "background", 1: "building", 4: "road", "2-3": "ignore"}


def test_from_torchgeo_reads_samples_and_detects_edited_files(monkeypatch):
    monkeypatch.setattr("rslossbench.data.cache.MAX_IN_MEMORY_BYTES", 0)

    def count_road_rows():
        splits = {"train": "train", "val": "test"}
        dataset = from_torchgeo(LandCoverAI, Path("root"), CLASSES, LANDCOVERAI_LABELS, splits)
        [source] = LoadedDataset(dataset, ["image"]).get_labelled_sources("test")
        [scene] = source.scenes
        assert np.array_equal(scene.imagery[:, :], LandCoverAI("root", "val")[0]["image"].permute(1, 2, 0))
        return (source.label_table.plain[scene.codes[:, 0]] == 2).sum()

    with pytest.raises(UserError, match="not in root"):
        count_road_rows()
    write_landcoverai("root")
    assert count_road_rows() == 2
    write_raster("root/output/M-33_val_m.png", make_striped_mask([0, 4]))
    assert count_road_rows() == 15


def test_from_torchgeo_hash_ignores_root_path_and_object_addresses(tmp_path):
    def make_dataset(root, split, tile_directory, transforms):
        return LandCoverAI(tile_directory.parent, split, transforms)

    def compute_hash(root, transforms):
        arguments = {"tile_directory": root / "output", "transforms": transforms}
        dataset = from_torchgeo(make_dataset, root, CLASSES, LANDCOVERAI_LABELS, {"train": "train"}, **arguments)
        return hash_dataset(dataset, ["image"])

    transforms = [lambda sample, gain=gain: {**sample, "image": sample["image"] * gain} for gain in (1, 1, 2)]
    write_landcoverai("original")
    original_hash = compute_hash(tmp_path / "original", transforms[0])
    root = Path("original").rename(tmp_path / "moved")
    assert original_hash == compute_hash(root, transforms[1]) != compute_hash(root, transforms[2])


def test_from_torchgeo_tiles_geodataset_without_gaps_or_overlap(monkeypatch):
    monkeypatch.setattr("rslossbench.datasets.torchgeo_adapter._GEO_TILE_SIZE", 20)
    rng = np.random.default_rng(0)
    image = rng.integers(256, size=(50, 70, 3), dtype=np.uint8)
    mask = rng.integers(3, size=(50, 70), dtype=np.uint8)
    write_raster("root/images/a.tif", image, **make_georeference(size=0.3))
    write_raster("root/masks/a.tif", mask, **make_georeference(size=0.3))

    class MaskDataset(RasterDataset):
        is_image = False

    def make_dataset(root):
        return RasterDataset(root / "images") & MaskDataset(root / "masks")

    data = LoadedDataset(assign_splits(from_torchgeo(make_dataset, Path("root"), CLASSES, FULL_LABELS)), ["image"])
    coverage = np.zeros(mask.shape, int)
    for split in SPLITS:
        for decoder, scene in data.get_decoded_scenes(split).items():
            [corner] = decoder.grid_pair.grid.to_map([(0, 0)], None)
            left, top = ((corner - (EAST, NORTH)) / (0.3, -0.3)).round().astype(int)
            window = slice(top, top + scene.codes.shape[0]), slice(left, left + scene.codes.shape[1])
            assert np.array_equal(scene.imagery[:, :], image[window])
            assert np.array_equal(scene.codes - 1, mask[window])
            coverage[window] += 1
    assert (coverage == 1).all()


def decode_first_scene(dataset):
    return LoadedDataset(dataset, ["image"]).decoders[0].decode_scene()


def test_from_torchgeo_with_uneven_series_needs_selection_and_survives_pickling():
    def adapt(**options):
        return from_torchgeo(PASTIS, Path("root"), CLASSES, {0: "background", 1: "road", 19: "ignore"}, **options)

    write_pastis("root")
    with pytest.raises(UserError, match="date_selection=5"):
        decode_first_scene(adapt())
    dataset = cloudpickle.loads(cloudpickle.dumps(adapt(date_selection=2)))
    expected = np.concatenate(make_series("1", 5, 10)[[0, 4]]).transpose(1, 2, 0)
    assert np.array_equal(decode_first_scene(dataset).imagery[:, :], expected)
    assert hash_dataset(dataset, ["image"]) != hash_dataset(adapt(date_selection=[0, 1]), ["image"])


def test_from_torchgeo_with_mask_per_date_uses_selected_layer_and_its_nodata():
    class SeriesMasks(RasterDataset):
        is_image = False

    def make_dataset(root):
        images, masks = RasterDataset(root / "images", time_series=True), SeriesMasks(root / "masks", time_series=True)
        return images & masks

    for date in range(3):
        image = np.full((4, 4, 2), date + 1, np.uint8)
        image[date] = 0
        write_raster(f"root/images/{date}.tif", image, nodata=0, **make_georeference())
        write_raster(f"root/masks/{date}.tif", np.full((4, 4), date, np.uint8), **make_georeference())
    with pytest.raises(UserError, match="3 different layers"):
        decode_first_scene(from_torchgeo(make_dataset, Path("root"), CLASSES, FULL_LABELS))
    dataset = from_torchgeo(make_dataset, Path("root"), CLASSES, FULL_LABELS, date_selection=[0, 2], mask_layer=-1)
    scene = decode_first_scene(dataset)
    assert scene.imagery[3:, :1].ravel().tolist() == [1, 1, 3, 3]
    assert dataset.get_label_table(dataset.sources[0]).plain[scene.codes[:, 0]].tolist() == [-100, 2, -100, 2]
