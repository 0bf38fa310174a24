"""Opens torchgeo's classes on tiny files, and compares the labels and splits with those that their publishers state."""

from functools import partial
from itertools import groupby

import pytest
import torchgeo.datasets

from rslossbench.data.loading import LoadedDataset
from rslossbench.data.resolve import open_dataset
from rslossbench.datasets.torchgeo_catalog.entries import ENTRIES
from rslossbench.datasets.torchgeo_catalog.layouts import LAYOUTS
from rslossbench.registry.registry import get_registry

import torchgeo_helpers as layouts
from dataset_helpers import TILE_SIZE, write_inria, write_landcoverai

ALL = {"train": "train", "val": "val", "test": "test"}
NO_VAL = {"train": None, "test": "test"}
VAL_AS_TEST = {"train": None, "val": "test"}
TRAIN_ONLY = {"train": None}
NO_SPLITS = {"all": None}

_write_oscd100 = partial(layouts.write_oscd, splits=("Train", "Val", "Test"))
_CROPS = {0: "background", 1: "meadow", 19: "ignore", 18: "sorghum"}
_CHANGE = {0: "no-change", 255: "change"}
_CLOUDS = {0: "ignore", 64: "cloud-shadow", 128: "clear", 192: "thin-cloud", 255: "cloud"}
_LANDCOVER = {1: "building", 4: "road", 2: "woodland", 0: "background"}
_DFC2020 = {0: "ignore", 1: "forest", 10: "water"}
_BUILDING = {1: "building", 0: "background"}
_ROAD = {0: "background", 1: "road", 2: "background"}

# The writer, the label of each value in the files, the split of each source, and the number of bands
CASES = {
    "AgriFieldNet": (layouts.write_agrifieldnet, {0: "ignore", 8: "garlic", 36: "rice"}, NO_SPLITS, 12),
    "BeninSmallHolderCashews": (
        layouts.write_benin_cashews,
        {5: "background", 4: "residential", 6: "ignore"},
        NO_SPLITS,
        2,
    ),
    "BRIGHTDFC2025": (layouts.write_bright, {0: "background", 3: "destroyed"}, VAL_AS_TEST, 6),
    "CaBuAr": (layouts.write_burned_areas, {0: "no-change", 1: "burned"}, ALL, 24),
    "CaFFe": (layouts.write_caffe, {0: "ignore", 64: "rock", 127: "glacier"}, ALL, 1),
    "ChaBuD": (layouts.write_burned_areas, {0: "no-change", 1: "burned"}, VAL_AS_TEST, 24),
    "ChesapeakeCVPR": (layouts.write_chesapeake, {1: "water", 15: "ignore", 6: "impervious-road"}, ALL, 4),
    "CloudCoverDetection": (layouts.write_cloud_cover, {0: "clear", 1: "cloud"}, NO_VAL, 4),
    "CopernicusBenchCloudS2": (layouts.write_copernicus, {0: "clear", 3: "cloud-shadow"}, ALL, 13),
    "CopernicusBenchCloudS3": (layouts.write_copernicus, {0: "ignore", 1: "clear", 5: "snow-ice"}, ALL, 21),
    "CopernicusBenchDFC2020S1": (layouts.write_dfc2020, _DFC2020, ALL, 2),
    "CopernicusBenchDFC2020S2": (layouts.write_dfc2020, _DFC2020, ALL, 13),
    "CopernicusBenchFloodS1": (layouts.write_kuro_siwo, {0: "no-water", 3: "ignore", 2: "floods"}, ALL, 4),
    "CopernicusBenchLC100SegS3": (layouts.write_lc100, {0: "ignore", 20: "shrubs", 200: "oceans-seas"}, ALL, 21),
    "CV4AKenyaCropType": (layouts.write_kenya_crops, {0: "ignore", 1: "maize", 3: "common-bean"}, NO_SPLITS, 2),
    "DFC2022": (layouts.write_dfc2022, {0: "ignore", 14: "water", 15: "ignore"}, TRAIN_ONLY, 4),
    "DLRSD": (layouts.write_dlrsd, {1: "airplane", 17: "water"}, NO_SPLITS, 3),
    "EnviroAtlas": (layouts.write_enviroatlas, {0: "ignore", 10: "water", 52: "shrubs"}, ALL, 4),
    "ETCI2021": (layouts.write_etci, {0: "background", 255: "flood"}, VAL_AS_TEST, 6),
    "FLAIRHUBToy": (layouts.write_flair, {0: "building", 18: "ignore", 14: "brushwood"}, ALL, 4),
    "GeoNRW": (layouts.write_geonrw, {0: "ignore", 1: "forest", 10: "buildings"}, NO_VAL, 3),
    "GID15": (layouts.write_gid, {0: "background", 15: "pond"}, VAL_AS_TEST, 3),
    "InriaAerialImageLabeling": (lambda root, _: write_inria(root), _BUILDING, NO_VAL, 3),
    "IOBench": (layouts.write_iobench, {0: "ignore", 5: "cdl-5"}, {"preprocessed": None}, 8),
    "L7Irish": (layouts.write_l7irish, _CLOUDS, NO_SPLITS, 9),
    "L8Biome": (layouts.write_l8biome, _CLOUDS, NO_SPLITS, 11),
    "LandCoverAI": (lambda root, _: write_landcoverai(root), _LANDCOVER, ALL, 3),
    "LandCoverAI100": (lambda root, _: write_landcoverai(root), _LANDCOVER, ALL, 3),
    "LandCoverAIGeo": (layouts.write_landcoverai_geo, _LANDCOVER, NO_SPLITS, 3),
    "LEVIRCD": (layouts.write_levir, _CHANGE, ALL, 6),
    "LEVIRCDPlus": (layouts.write_levir_plus, _CHANGE, NO_VAL, 6),
    "LoveDA": (layouts.write_loveda, {0: "ignore", 2: "building", 7: "agriculture"}, VAL_AS_TEST, 3),
    "MapInWild": (
        layouts.write_mapinwild,
        {0: "background", 2: "wilderness"},
        {"train": "train", "validation": "val", "test": "test"},
        3,
    ),
    "MMFlood": (layouts.write_mmflood, {0: "background", 1: "flood"}, ALL, 4),
    "OSCD": (layouts.write_oscd, _CHANGE, NO_VAL, 26),
    "OSCD100": (_write_oscd100, _CHANGE, ALL, 26),
    "PASTIS": (layouts.write_pastis, _CROPS, ALL, 120),
    "PASTIS100": (layouts.write_pastis, _CROPS, ALL, 120),
    "RwandaFieldBoundary": (layouts.write_rwanda_fields, {0: "no-field-boundary", 1: "field-boundary"}, TRAIN_ONLY, 24),
    "SeasoNet": (layouts.write_seasonet, {1: "continuous-urban-fabric", 0: "ignore", 33: "sea-and-ocean"}, ALL, 12),
    "SEN12MS": (layouts.write_sen12ms, {0: "ignore", 13: "urban", 17: "water"}, NO_VAL, 15),
    "SolarPlantsBrazil": (layouts.write_solar_plants, {0: "background", 1: "solar-plant"}, ALL, 4),
    "SouthAfricaCropType": (layouts.write_south_africa_crops, {0: "ignore", 9: "rooibos"}, NO_SPLITS, 2),
    **{f"SpaceNet{number}": (layouts.write_spacenet, _BUILDING, TRAIN_ONLY, 3) for number in (1, 2, 4, 6, 7)},
    **{f"SpaceNet{number}": (layouts.write_spacenet, _ROAD, TRAIN_ONLY, 3) for number in (3, 5)},
    "SSL4EOLBenchmark": (layouts.write_ssl4eo, {1: "ignore", 176: "cdl-176", 5: "cdl-5"}, ALL, 7),
    "Substation": (layouts.write_substation, {1: "background", 3: "substation"}, NO_SPLITS, 52),
    "xBD": (layouts.write_xbd, {0: "background", 1: "no-damage", 4: "destroyed"}, NO_VAL, 6),
    "xBDDistShift": (layouts.write_xbd, {0: "background", 2: "building"}, NO_VAL, 3),
    "ZueriCrop": (layouts.write_zuericrop, {0: "ignore", 2: "wheat", 1: "maize"}, NO_SPLITS, 108),
}
OPTIONS = {
    "BeninSmallHolderCashews": {"dates": [0, -1], "bands": "B04"},
    "CV4AKenyaCropType": {"dates": [0, -1], "bands": "B04"},
    "MMFlood": {"include_dem": True},
    "SouthAfricaCropType": {"bands": ["VH", "VV"]},
    "SpaceNet2": {"aois": 2},
    "SpaceNet3": {"aois": 2},
    "SpaceNet5": {"aois": 7},
    "SSL4EOLBenchmark": {"classes": [0, 5, 176]},
    "ZueriCrop": {"classes": ["ignore", "maize", "wheat"]},
}


@pytest.fixture(autouse=True)
def _shrink_fixed_sizes(monkeypatch):
    for dataset_class in (torchgeo.datasets.BeninSmallHolderCashews, torchgeo.datasets.CV4AKenyaCropType):
        monkeypatch.setattr(dataset_class, "tile_height", TILE_SIZE)
        monkeypatch.setattr(dataset_class, "tile_width", TILE_SIZE)
    monkeypatch.setattr(torchgeo.datasets.RwandaFieldBoundary, "splits", {"train": 1})


@pytest.mark.parametrize("name", CASES)
def test_torchgeo_class_in_its_layout_has_published_labels_and_splits(name):
    write_files, labels, splits, band_count = CASES[name]
    write_files(f"data/torchgeo/{name}", list(labels))
    dataset = open_dataset(f"torchgeo:{name}", OPTIONS.get(name, {}), None)
    assert {source.name: source.split for source in dataset.sources} == splits
    decoder = LoadedDataset(dataset, dataset.modalities).decoders[-1]
    scene, names_by_code = decoder.decode_scene(), [{"ignore"}, *decoder.source.distinct_labels]
    assert [names_by_code[code] for code, _ in groupby(scene.codes[:, 0])] == [{label} for label in labels.values()]
    assert sum(scene.imagery.bands.values()) == band_count


def test_entries_of_all_classes_have_valid_arguments_and_layout():
    for name, entry in ENTRIES.items():
        component = get_registry().get("dataset", f"torchgeo:{name}")
        assert component.options.keys() >= {*entry.defaults, *entry.rejected_values}, name
        assert entry.named_dataset or name in LAYOUTS
