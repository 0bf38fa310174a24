import hashlib
import json
import shutil
from pathlib import Path

from torchgeo.datasets import SpaceNet2

from rslossbench.datasets import spacenet

from dataset_helpers import summarize_dataset, write_inria, write_spacenet_area, write_spacenet_roads
from helpers import FAST_RUN_OPTIONS, write_dataset_file


def test_spacenet_buildings_downloads_and_verifies_archive(server, monkeypatch, cli):
    write_spacenet_area(
        "staging/AOI_2_Vegas_Train",
        "RGB-PanSharpen/RGB-PanSharpen_AOI_2_Vegas",
        "geojson/buildings/buildings_AOI_2_Vegas",
    )
    archive_stem = server.directory / "spacenet/SN2_buildings/tarballs/SN2_buildings_train_AOI_2_Vegas"
    archive_path = Path(shutil.make_archive(archive_stem, "gztar", "staging"))
    monkeypatch.setattr(spacenet, "BUCKET_URL", f"{server.url}/")
    assert "published checksum" in cli("data fetch spacenet-buildings", status=1).stderr

    monkeypatch.setitem(SpaceNet2.md5s["train"], 2, [hashlib.md5(archive_path.read_bytes()).hexdigest()])
    # The remains of a process that was killed during the extraction.
    Path("data/spacenet-buildings/SN2_buildings/train/.download/unpacked/AOI_2_Vegas/RGB-PanSharpen").mkdir(
        parents=True
    )
    row_counts, splits = summarize_dataset(cli, "spacenet-buildings")
    assert row_counts == {"background": 13, "building": 3}
    assert splits == {"train": (5, ["train", "val", "test"])}


def test_spacenet_roads_rasterizes_local_cities_with_width(cli):
    write_spacenet_roads("data/spacenet-roads")
    moscow = Path("data/spacenet-roads/SN5_roads/train/nfs/AOI_7_Moscow")
    label_prefix = "geojson_roads_speed/SN5_geojson_roads_speed"
    write_spacenet_area(moscow, "PS-RGB/SN5_PS-RGB", label_prefix, "chip", chip_count=2)
    row_counts, _ = summarize_dataset(cli, "spacenet-roads")
    assert row_counts == {"background": 12, "road": 4}

    (moscow / f"{label_prefix}_chip2.geojson").write_text('{"type": "FeatureCollection", "features": []}')
    options = ["--set", "dataset.cities=[Moscow]", "--set", "dataset.width_m=6"]
    row_counts, _ = summarize_dataset(cli, "spacenet-roads", *options)
    assert row_counts["road"] == 3

    (moscow / "PS-RGB/SN5_PS-RGB_chip1.tif").unlink()
    assert "has no PS-RGB image" in cli("data inspect spacenet-roads", status=1).stderr


def test_spacenet_roads_combined_with_inria_trains_both_classes(run_json):
    write_inria("data/inria")
    write_spacenet_roads("data/spacenet-roads")
    dataset_file = write_dataset_file({"dataset": "inria"}, {"dataset": "spacenet-roads"}, resolution_m=0.5)
    [result] = run_json(FAST_RUN_OPTIONS, "--dataset", dataset_file)
    assert result["config"]["loss"] == "infill"
    assert None not in (result["metrics"]["iou"]["building"], result["metrics"]["iou"]["road"])
    value_ranges = json.loads(Path(result["path"], "config.json").read_text())["inputs"]["value_ranges"]["rgb"]
    assert [value_range["dtypes"] for value_range in value_ranges] == [["uint8"], ["uint16"]]
