"""The facts about each dataset class of torchgeo 0.10.1 that has imagery and masks, checked against its source."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from rslossbench.data.spec import IGNORE, SPLITS
from rslossbench.datasets.torchgeo_catalog import class_names, corrections, scene_files
from rslossbench.datasets.torchgeo_catalog.entry import CatalogEntry, SplitArguments, map_splits

_ALL_SPLITS = map_splits(val="val", test="test")
_NO_VAL = map_splits(test="test")
_VAL_AS_TEST = map_splits(test="val")
_TRAIN_ONLY = map_splits()
_RGB = ("red", "green", "blue")
_SENTINEL2 = ("B01", "B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B09", "B11", "B12")
_SEASONET_BANDS = {
    "10m_RGB": ("B04", "B03", "B02"),
    "10m_IR": ("B08",),
    "20m": ("B05", "B06", "B07", "B8A", "B11", "B12"),
    "60m": ("B01", "B09"),
}
_PLANET_BANDS = {"B01": "blue", "B02": "green", "B03": "red", "B04": "nir"}
_PITTSBURGH = "pittsburgh_pa-2010_1m"


def _select_pastis_folds(test_fold: Literal[1, 2, 3, 4, 5] = 5) -> SplitArguments:
    val_fold = (test_fold - 2) % 5 + 1
    train_folds = [fold for fold in range(1, 6) if fold not in (val_fold, test_fold)]
    return {"train": {"folds": train_folds}, "val": {"folds": [val_fold]}, "test": {"folds": [test_fold]}}


def _select_chesapeake_states(states: tuple[str, ...] = ("de",)) -> SplitArguments:
    return {split: {"splits": [f"{state}-{split}" for state in states]} for split in SPLITS}


def _select_enviroatlas_cities(test_cities: tuple[str, ...] = (_PITTSBURGH,)) -> SplitArguments:
    cities = {"train": [_PITTSBURGH], "val": [_PITTSBURGH], "test": test_cities}
    return {split: {"splits": [f"{city}-{split}" for city in cities[split]]} for split in SPLITS}


def _list_files(key: str) -> Callable[[Any], list[Any]]:
    return lambda dataset: [files[key] for files in dataset.files]


def _list_sen12ms_files(dataset: Any) -> list[Path]:
    all_parts = (name.split("_") for name in dataset.ids)
    return [
        Path(dataset.root, f"{area}_{season}", f"s2_{scene}", f"{area}_{season}_s2_{scene}_{patch}")
        for area, season, _, scene, patch in all_parts
    ]


def _make_spacenet_entry(label: str, image: str, **fields: Any) -> CatalogEntry:
    list_scenes = scene_files.iter_spacenet_scenes
    return CatalogEntry(
        _TRAIN_ONLY, ("background", label), defaults={"image": image}, list_scenes=list_scenes, **fields
    )


_CHANGE = CatalogEntry(_ALL_SPLITS, class_names.CHANGE, background="no-change")
_LEVIR = replace(_CHANGE, list_names=_list_files("image1"), band_names=_RGB)
_OSCD = replace(_CHANGE, list_names=_list_files("region"))
_BURNED_AREA = replace(_CHANGE, classes=("no-change", "burned"), list_names=lambda dataset: dataset.uuids)
_PASTIS = CatalogEntry(
    _select_pastis_folds,
    ignored_values=[19],
    list_names=lambda dataset: dataset.idxs,
    dates=12,
    fixed_arguments={"mode": "semantic"},
    note="`test_fold` is the test set, and the fold before it the validation set. Unlike the official score, mIoU "
    "excludes background.",
)
_XBD = CatalogEntry(
    _NO_VAL,
    list_names=_list_files("image2"),
    band_names=_RGB,
    read_sample=corrections.read_xbd_sample,
    note="The labels are those of the post-disaster mask.",
)
_TILE_SERIES = CatalogEntry(
    has_date_list=True, fixed_arguments={"chip_size": 1, "stride": 2**20}, prepare=corrections.select_whole_tiles
)
_COPERNICUS = CatalogEntry(_ALL_SPLITS, list_names=lambda dataset: dataset.files)
_LANDCOVERAI = CatalogEntry(_ALL_SPLITS, list_names=lambda dataset: map(str.strip, dataset.ids), band_names=_RGB)
_LANDSAT_CLOUDS = CatalogEntry(classes=class_names.LANDSAT_CLOUDS, list_scenes=scene_files.iter_cloud_scenes)
_FLAIR = CatalogEntry(
    _ALL_SPLITS,
    class_names.get_flair_classes,
    list_names=_list_files("patch_id"),
    band_names=(*_RGB, "nir"),
    defaults={"bands": ["AERIAL_RGBI"]},
    read_sample=corrections.read_multimodal_sample,
)

ENTRIES = {
    "AgriFieldNet": CatalogEntry(
        classes=class_names.get_agrifieldnet_classes, list_scenes=scene_files.iter_agrifieldnet_scenes
    ),
    "BeninSmallHolderCashews": replace(_TILE_SERIES, classes=class_names.BENIN_CASHEWS, dates=12),
    "BigEarthNetV2": CatalogEntry(
        _ALL_SPLITS,
        lambda dataset: dataset.class_set,
        class_names.BIGEARTHNET_IGNORED_VALUES,
        list_names=lambda dataset: dataset.metadata_df["patch_id"],
        band_names=lambda dataset: {"s1": ("VH", "VV"), "s2": _SENTINEL2}.get(dataset.bands, ("VH", "VV", *_SENTINEL2)),
        read_sample=corrections.read_multimodal_sample,
        note="torchgeo rounds the Sentinel-1 bands to whole decibels.",
    ),
    "BRIGHTDFC2025": CatalogEntry(
        _VAL_AS_TEST, list_names=lambda data: [row["image_pre"] for row in data.sample_paths]
    ),
    "CaBuAr": _BURNED_AREA,
    "CaFFe": CatalogEntry(
        _ALL_SPLITS,
        (IGNORE, "rock", "glacier", "ocean-and-ice-melange"),
        list_names=lambda dataset: [Path(path).name.replace("_zones_", "_") for path in dataset.fpaths],
        read_sample=corrections.read_caffe_sample,
    ),
    "ChaBuD": replace(_BURNED_AREA, splits=_VAL_AS_TEST),
    "ChesapeakeCVPR": CatalogEntry(
        _select_chesapeake_states,
        class_names.CHESAPEAKE,
        [15],
        list_scenes=partial(scene_files.iter_layer_scenes, label_layers=["buildings"]),
    ),
    "CloudCoverDetection": CatalogEntry(
        _NO_VAL, ("clear", "cloud"), background="clear", list_names=lambda dataset: dataset.metadata.iloc[:, 0]
    ),
    "CopernicusBenchCloudS2": _COPERNICUS,
    "CopernicusBenchCloudS3": replace(_COPERNICUS, ignored_values=[0]),
    "CopernicusBenchDFC2020S1": replace(_COPERNICUS, ignored_values=[0]),
    "CopernicusBenchDFC2020S2": replace(_COPERNICUS, ignored_values=[0]),
    "CopernicusBenchFloodS1": replace(_COPERNICUS, ignored_values=[3], background="no-water"),
    "CopernicusBenchLC100SegS3": CatalogEntry(
        _ALL_SPLITS,
        ignored_values=[0],
        list_names=lambda dataset: dataset.files.iloc[:, 0],
        read_sample=corrections.read_resized_sample,
    ),
    "CV4AKenyaCropType": replace(_TILE_SERIES, classes=class_names.KENYA_CROPS, dates=4),
    "DeepGlobeLandCover": CatalogEntry(named_dataset="deepglobe:deepglobe"),
    "DFC2022": CatalogEntry(
        _TRAIN_ONLY, ignored_values=[0, 15], list_names=_list_files("image"), band_names=(*_RGB, "dem")
    ),
    "DL4GAMAlps": CatalogEntry(
        _ALL_SPLITS,
        ("background", "glacier"),
        list_names=lambda dataset: dataset.fp_patches,
        band_names=lambda dataset: [*dataset.bands, *(dataset.extra_features or ())],
        read_sample=corrections.read_glacier_sample,
    ),
    "DLRSD": CatalogEntry(list_names=lambda dataset: dataset.image_fns, band_names=_RGB),
    "EnviroAtlas": CatalogEntry(
        _select_enviroatlas_cities,
        class_names.get_enviroatlas_classes,
        defaults={"layers": ["naip", "lc"]},
        fixed_arguments={"prior_as_input": False},
        list_scenes=partial(scene_files.iter_layer_scenes, directory="enviroatlas_lotp"),
    ),
    "ETCI2021": CatalogEntry(
        _VAL_AS_TEST,
        ("background", "flood"),
        list_names=_list_files("vv"),
        band_names=(),
        prepare=corrections.pair_etci_files,
        read_sample=corrections.read_etci_sample,
    ),
    "FieldsOfTheWorld": CatalogEntry(
        _ALL_SPLITS,
        class_names.get_field_classes,
        list_names=lambda dataset: [f"{Path(row['mask']).parts[-4]}-{Path(row['mask']).name}" for row in dataset.files],
        band_names=(*_RGB, "nir"),
        rejected_values={"target": ["instance"]},
        read_sample=corrections.read_field_sample,
        note="The first date is window_b, and the second is window_a.",
    ),
    "FLAIRHUB": _FLAIR,
    "FLAIRHUBToy": _FLAIR,
    "GeoNRW": CatalogEntry(
        _NO_VAL,
        ignored_values=[0],
        list_names=lambda dataset: dataset.file_list,
        band_names=_RGB,
        read_sample=corrections.read_geonrw_sample,
    ),
    "GID15": CatalogEntry(_VAL_AS_TEST, list_names=_list_files("image"), band_names=_RGB),
    "InriaAerialImageLabeling": CatalogEntry(named_dataset="inria:inria"),
    "IOBench": CatalogEntry(
        {None: {"split": "preprocessed"}}, class_names.get_iobench_classes, list_scenes=scene_files.iter_iobench_scenes
    ),
    "L7Irish": _LANDSAT_CLOUDS,
    "L8Biome": _LANDSAT_CLOUDS,
    "LandCoverAI": _LANDCOVERAI,
    "LandCoverAI100": _LANDCOVERAI,
    "LandCoverAIGeo": CatalogEntry(list_scenes=scene_files.iter_landcoverai_scenes),
    "LEVIRCD": replace(_LEVIR, prepare=corrections.pair_levir_files),
    "LEVIRCDPlus": replace(_LEVIR, splits=_NO_VAL),
    "LoveDA": CatalogEntry(
        _VAL_AS_TEST, lambda dataset: [IGNORE, *dataset.classes[:-1]], list_names=_list_files("image"), band_names=_RGB
    ),
    "MapInWild": CatalogEntry(
        map_splits(val="validation", test="test"), ("background", "wilderness"), list_names=lambda dataset: dataset.ids
    ),
    "MMFlood": CatalogEntry(_ALL_SPLITS, ("background", "flood"), [255], list_scenes=scene_files.iter_flood_scenes),
    "OSCD": replace(_OSCD, splits=_NO_VAL),
    "OSCD100": _OSCD,
    "PASTIS": _PASTIS,
    "PASTIS100": _PASTIS,
    "Potsdam2D": CatalogEntry(named_dataset="isprs:potsdam"),
    "RwandaFieldBoundary": CatalogEntry(
        _TRAIN_ONLY,
        background="no-field-boundary",
        band_names=lambda dataset: [_PLANET_BANDS[band] for band in dataset.bands],
        has_date_list=True,
    ),
    "SeasoNet": CatalogEntry(
        _ALL_SPLITS,
        ignored_values=[255],  # 0 in the files
        list_names=lambda dataset: map(min, dataset.files),
        band_names=lambda dataset: [band for group in dataset.bands for band in _SEASONET_BANDS[group]],
        read_sample=corrections.read_seasonet_sample,
        note="`concat_seasons` takes the first seasons that a location has, from spring to winter and then snow.",
    ),
    "SEN12MS": CatalogEntry(
        _NO_VAL,
        class_names.IGBP,
        [255],
        list_names=_list_sen12ms_files,
        is_georeferenced=True,
        defaults={"checksum": False},  # True requires the archives even if they are extracted
    ),
    "SolarPlantsBrazil": CatalogEntry(
        _ALL_SPLITS,
        ("background", "solar-plant"),
        list_names=lambda dataset: dataset.image_paths,
        prepare=corrections.pair_solar_plant_files,
    ),
    "SouthAfricaCropType": CatalogEntry(
        classes=class_names.SOUTH_AFRICA_CROPS,
        fixed_arguments={"classes": list(range(10))},  # torchgeo does not apply it
        list_scenes=scene_files.iter_south_africa_scenes,
    ),
    "SpaceNet1": _make_spacenet_entry("building", "3band"),
    "SpaceNet2": _make_spacenet_entry("building", "RGB-PanSharpen"),
    "SpaceNet3": _make_spacenet_entry("road", "PS-RGB"),
    "SpaceNet4": _make_spacenet_entry("building", "Pan-Sharpen"),
    "SpaceNet5": _make_spacenet_entry("road", "PS-RGB"),
    "SpaceNet6": _make_spacenet_entry("building", "PS-RGB"),
    "SpaceNet7": _make_spacenet_entry("building", "images", rejected_values={"mask": ["labels_match_pix"]}),
    "SSL4EOLBenchmark": CatalogEntry(
        _ALL_SPLITS,
        class_names.get_ssl4eo_classes,
        list_names=lambda dataset: ["-".join(Path(image).parts[-3:-1]) for image, _ in dataset.sample_collection],
    ),
    "Substation": CatalogEntry(
        classes=("background", "substation"),
        list_names=lambda dataset: dataset.image_filenames,
        fixed_arguments={"mask_2d": False},
        rejected_values={"timepoint_aggregation": ["random"]},
    ),
    "Vaihingen2D": CatalogEntry(named_dataset="isprs:vaihingen"),
    "xBD": _XBD,
    "xBDDistShift": CatalogEntry(
        _NO_VAL,
        list_names=_list_files("image"),
        band_names=_RGB,
        note="As in torchgeo, buildings with major damage and destroyed ones are background.",
    ),
    "ZueriCrop": CatalogEntry(
        classes=None,
        dates=12,
        read_sample=corrections.read_instance_sample,
        note="Its labels.csv has several levels of class names, so `classes` is required.",
    ),
}

_REGRESSION = "its masks are continuous values"
UNSUPPORTED_REASONS = {
    "CopernicusBench": "it is a wrapper. Name one of its datasets, such as torchgeo:CopernicusBenchCloudS2",
    "CopernicusBenchAQNO2S5P": _REGRESSION,
    "CopernicusBenchAQO3S5P": _REGRESSION,
    "CopernicusBenchBiomassS3": _REGRESSION,
    "MDAS": "it has one raster for each sensor and label type. List those to use in a dataset file",
    "MMEarth": "it is for pretraining, with no single image and mask. Select them in a transform of `from_torchgeo`",
    "SatlasPretrain": "it returns a random acquisition at each read",
    "SpaceNet8": "its masks merge roads with buildings, flooded or not. List its GeoJSON files in a dataset file",
    "VHR10": "its masks are instances",
    "XView2": "it is a deprecated name. Use torchgeo:xBD",
}
