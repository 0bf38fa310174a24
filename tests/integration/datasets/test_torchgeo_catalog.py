import json
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torchgeo.datasets
from torchgeo.datasets import LEVIRCD, PASTIS, NonGeoDataset

from rslossbench import UserError
from rslossbench.data.fingerprint import hash_dataset
from rslossbench.data.loading import LoadedDataset
from rslossbench.data.resolve import open_dataset
from rslossbench.datasets.torchgeo_catalog.component import get_torchgeo_component

from dataset_helpers import make_striped_mask
from helpers import read_raster, run_cli_process, wait_until, write_dataset_file, write_raster
from torchgeo_helpers import make_series, write_levir, write_oscd, write_pastis, write_seasonet

LEVIR_ROOT, PASTIS_ROOT = Path("data/torchgeo/LEVIRCD"), Path("data/torchgeo/PASTIS")
RUN_OPTIONS = "--model nearest-mean --dataset torchgeo:"


def load_test_decoder(name, **options):
    return LoadedDataset(open_dataset(f"torchgeo:{name}", options, None), ["image"]).decoders[-1]


@pytest.mark.parametrize(("dates", "expected_indices"), [(3, [0, 4, 8]), ([-1, 1], [8, 1])])
def test_pastis_with_dates_stacks_them_date_by_date(dates, expected_indices):
    write_pastis(PASTIS_ROOT)
    decoder = load_test_decoder("pastis", dates=dates, bands=["B08", "B02"])
    expected = np.concatenate(make_series("5", 9, 10)[expected_indices][:, [6, 0]])
    assert np.array_equal(decoder.decode_scene().imagery[:, :], expected.transpose(1, 2, 0))
    assert decoder.readers["image"].band_names.descriptions[:3] == ("b8@t1", "b2@t1", "b8@t2")


def test_pastis_with_test_fold_rotates_disjoint_folds():
    write_pastis(PASTIS_ROOT)
    sources = open_dataset("torchgeo:PASTIS", {"test_fold": 1}, None).sources
    folds = {source.split: [int(scene.name[-1]) for scene in source.scenes] for source in sources}
    assert folds == {"train": [2, 3, 4], "val": [5], "test": [1]}


def test_seasonet_with_two_seasons_stacks_them_in_calendar_order():
    write_seasonet("data/torchgeo/SeasoNet")
    decoder = load_test_decoder("SeasoNet", concat_seasons=2, bands="10m_IR")
    assert decoder.decode_scene().imagery[:1, :1].ravel().tolist() == [1, 2]


def test_max_samples_keeps_evenly_spaced_samples_and_lifts_the_limit(monkeypatch):
    write_pastis(PASTIS_ROOT)
    monkeypatch.setattr("rslossbench.datasets.torchgeo_catalog.index.MAX_TORCHGEO_SAMPLES", 2)
    with pytest.raises(UserError, match=r"3 samples; the limit is 2\..*dataset\.max_samples"):
        open_dataset("torchgeo:PASTIS", {}, None)
    scenes = open_dataset("torchgeo:PASTIS", {"max_samples": 2}, None).sources[0].scenes
    assert [scene.name for scene in scenes] == ["train/10001", "train/10002"]


def test_data_hash_changes_with_pixels_and_options_but_not_with_location():
    def compute_hash(**options):
        return hash_dataset(open_dataset("torchgeo:PASTIS", options, None), ["image"])

    write_pastis(PASTIS_ROOT)
    shutil.copytree(PASTIS_ROOT, "copy")
    original_hash = compute_hash()
    assert compute_hash(root="copy") == original_hash
    np.save("copy/PASTIS-R/DATA_S2/S2_10003.npy", make_series("other", 7, 10))
    classes = {0: "background", 1: "crop", 19: "ignore"}
    other_hashes = [compute_hash(**options) for options in ({"root": "copy"}, {"dates": 11}, {"classes": classes})]
    assert len({original_hash, *other_hashes}) == 4


def test_run_on_two_dates_is_reproduced_by_predict_and_evaluate(run_json, cli):
    write_levir(LEVIR_ROOT)
    [result] = run_json(f"{RUN_OPTIONS}levircd")
    assert (result["config"]["dataset"], list(result["metrics"]["iou"])) == (
        "torchgeo:LEVIRCD",
        ["no-change", "change"],
    )
    cli("predict", result["path"], f"{LEVIR_ROOT}/A,{LEVIR_ROOT}/B", "-o", "maps")
    scores = json.loads(cli("evaluate --json --dataset torchgeo:LEVIRCD --predictions maps").stdout)
    assert scores["iou"] == result["metrics"]["iou"]


def test_predict_with_band_files_reads_both_dates_and_rejects_one(run_json, cli):
    write_oscd("data/torchgeo/OSCD")
    [directory] = Path("data").glob("**/*Images/dubai")
    for path in Path("data").glob("**/imgs_2_rect/B04.tif"):  # only the second date shows the change
        write_raster(path, make_striped_mask([10, 200]).astype(np.uint16) + read_raster(path) % 7)
    [result] = run_json(f"{RUN_OPTIONS}OSCD --set dataset.bands=[B04,B03]")
    cli("predict", result["path"], f"{directory}/imgs_1_rect,{directory}/imgs_2_rect", "-o", "map.tif")
    assert np.array_equal(read_raster("map.tif"), make_striped_mask([0, 1]))
    assert "b4@t2" in cli("predict", result["path"], directory / "imgs_1_rect", "-o", "one.tif", status=1).stderr


def test_finished_run_with_other_root_is_reused_without_torch(run_json, monkeypatch):
    write_pastis("elsewhere")
    write_pastis(PASTIS_ROOT)
    write_time = time.time()
    get_torchgeo_component.cache_clear()  # so that the options are stored in this test's cache directory
    monkeypatch.setattr("rslossbench._utils.hashing._TIMESTAMP_RESOLUTION_SECONDS", 0)
    options = "--model elm --dataset torchgeo:PASTIS --set dataset.bands=B04"
    [result] = run_json(options)
    assert run_json(f"{options} --set dataset.root=elsewhere")[0]["id"] == result["id"]
    shutil.rmtree("site")  # the toy plugin imports torch
    wait_until(lambda: time.time() > write_time + 2)  # more recent files are not trusted to be unchanged
    process = run_cli_process("run", "--json", *options.split(), python_options=["-X", "importtime"])
    assert json.loads(process.stdout)[0]["id"] == result["id"]
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert not imported_modules & {"torch", "rasterio", "pandas"}


def test_dataset_file_with_torchgeo_source_selects_its_classes(cli):
    write_pastis(PASTIS_ROOT)
    path = write_dataset_file({"dataset": "torchgeo:PASTIS"}, classes=["background", "meadow"])
    assert json.loads(cli("data inspect --json", path).stdout)["sources"][-1]["pixels"]["meadow"] == 32


def test_missing_dataset_is_downloaded_only_by_fetch_and_never_offline(cli, server, monkeypatch):
    write_pastis("published")
    shutil.make_archive(server.directory / "PASTIS-R", "zip", "published")
    monkeypatch.setattr(PASTIS, "url", f"{server.url}/PASTIS-R.zip")
    monkeypatch.setattr(PASTIS, "md5", None)
    assert "data fetch torchgeo:PASTIS" in cli("run --dataset torchgeo:PASTIS", status=1).stderr
    with monkeypatch.context() as context:
        context.setenv("RSLOSSBENCH_OFFLINE", "1")
        message = cli("data fetch torchgeo:PASTIS", status=1).stderr
    assert "PASTIS, which must contain PASTIS-R/. RSLOSSBENCH_OFFLINE forbids" in message
    assert not PASTIS_ROOT.exists()
    assert cli("data fetch torchgeo:PASTIS").stdout == "torchgeo:PASTIS is ready: 5 images.\n"


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("PASTS", "Did you mean 'PASTIS'"),
        ("EuroSAT", "its samples have no mask"),
        ("CDL", "does not pair imagery with masks"),
        ("CopernicusBenchBiomassS3", "continuous values"),
        ("PASTIS --set dataset.dates=all", "differ in length (5 and 6 dates)"),
        ("PASTIS --set dataset.dates=[7]", "has the index 7, but a sample has only 5 dates"),
        ("PASTIS --set dataset.classes=[soil,crop]", "values without a class name: 19."),
        ("PASTIS --set dataset.bands=B99", "dataset.bands=['B99']"),
        ("PASTIS --set dataset.bands=S1A_VV", "S1A_10001.npy"),
        ("PASTIS --set dataset.mode=instance", "Unknown option"),
        ("Substation --set dataset.timepoint_aggregation=random", "Use another value"),
        ("xBD", "requires a manual download"),
    ],
)
def test_inspect_with_invalid_request_states_the_cause(arguments, expected_message, cli):
    write_pastis(PASTIS_ROOT)
    assert expected_message in cli(f"data inspect torchgeo:{arguments}", status=1).stderr


def test_levir_with_missing_mask_names_the_image(cli):
    write_levir(LEVIR_ROOT)
    (LEVIR_ROOT / "label/train_1.png").unlink()
    assert "A/train_1.png" in cli("data inspect torchgeo:LEVIRCD", status=1).stderr


def test_class_with_missing_dependency_names_the_package(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert "pip install h5py" in cli("data inspect torchgeo:ChaBuD", status=1).stderr


def test_class_of_later_torchgeo_requires_class_names(cli, monkeypatch):
    class NewChange(NonGeoDataset):
        def __init__(self, root):
            self.pairs = LEVIRCD(root)

        def __len__(self):
            return len(self.pairs)

        def __getitem__(self, index):
            return {"image": self.pairs[index]["image"], "mask": self.pairs[index]["mask"] * 7}

    monkeypatch.setattr(torchgeo.datasets, "NewChange", NewChange, raising=False)
    write_levir("data/torchgeo/NewChange")
    assert "values without a class name: 0, 7." in cli("data inspect torchgeo:NewChange", status=1).stderr
    dataset = open_dataset("torchgeo:NewChange", {"classes": {0: "background", 7: "new"}}, None)
    assert (dataset.classes, dataset.background) == (["background", "new"], 0)
