"""Writers of tiny datasets in the layouts that torchgeo's classes read. Each mask has stripes of the given values."""

import json
import zlib
from itertools import count, product
from pathlib import Path

import h5py
import numpy as np
import shapely
import torchgeo.datasets

from dataset_helpers import TILE_SIZE, make_striped_mask, write_random_image, write_spacenet_area
from helpers import make_box, make_georeference, write_raster, write_vectors

SPLITS = ("train", "val", "test")
SENTINEL2_BANDS = torchgeo.datasets.OSCD.all_bands
_tile_positions = count(0, 100)


def write_text(path, text=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_scene(image_paths, mask_path, values, band_count=3, dtype=np.uint8):
    """Write one or more images and their mask. GeoTIFFs get a position that no other scene has."""
    profile = make_georeference(next(_tile_positions))
    for path in [image_paths] if isinstance(image_paths, str) else image_paths:
        write_random_image(path, band_count, dtype, **({} if path.endswith((".png", ".jpg")) else profile))
    write_raster(mask_path, make_striped_mask(values), **({} if mask_path.endswith(".png") else profile))
    return profile


def make_series(name, date_count, band_count):
    """Return [dates, bands, H, W] noise below 100, plus 100 times the index of the date."""
    noise = np.random.default_rng(zlib.crc32(name.encode())).integers(1, 100, (1, band_count, TILE_SIZE, TILE_SIZE))
    return (noise + 100 * np.arange(date_count).reshape(-1, 1, 1, 1)).astype(np.int16)


def write_pastis(root, values=(0, 1, 19)):
    """Write the patch 1000N into the fold N, with N + 4 dates."""
    directory = Path(root, "PASTIS-R")
    for name in ("DATA_S2", "ANNOTATIONS"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    folds = np.arange(1, 6)
    for fold in folds:
        np.save(directory / f"DATA_S2/S2_1000{fold}.npy", make_series(str(fold), fold + 4, 10))
        np.save(directory / f"ANNOTATIONS/TARGET_1000{fold}.npy", np.stack([make_striped_mask(values)] * 3))
    write_vectors(directory / "metadata.geojson", [make_box(0, 0, 1, 1)] * 5, Fold=folds, ID_PATCH=folds + 10000)


def write_oscd(root, values=(0, 255), splits=("Train", "Train", "Train", "Test")):
    prefix = f"{root}/Onera Satellite Change Detection dataset -"
    for split, city in zip(splits, ("paris", "nantes", "rennes", "dubai"), strict=False):
        directory = f"{prefix} Images/{city}"
        paths = [f"{directory}/imgs_{date}_rect/{band}.tif" for date, band in product((1, 2), SENTINEL2_BANDS)]
        write_scene(paths, f"{prefix} {split} Labels/{city}/cm/cm.png", values, 1, np.uint16)
        write_text(f"{directory}/dates.txt", "date_1: 20161130\ndate_2: 20170829\n")


def write_levir(root, values=(0, 255)):
    for split, number in product(SPLITS, (1, 2)):
        name = f"{split}_{number}.png"
        write_scene([f"{root}/A/{name}", f"{root}/B/{name}"], f"{root}/label/{name}", values)


def write_levir_plus(root, values):
    for split in ("train", "test"):
        directory = f"{root}/LEVIR-CD+/{split}"
        write_scene([f"{directory}/A/1.png", f"{directory}/B/1.png"], f"{directory}/label/1.png", values)


def write_seasonet(root, values=(1, 33, 0)):
    """Write one location per split, in winter and in spring. The infrared band is 1 in spring and 2 in winter."""
    rows = ["Index,Season,Grid,Latitude,Longitude,Path"]
    for (position, split), (infrared, season) in product(enumerate(SPLITS), ((2, "Winter"), (1, "Spring"))):
        name = f"32UMC_2018_5{position}_8"
        prefix = f"{root}/{season.lower()}/grid1/{name}/{name}"
        for group, band_count in (("10m_RGB", 3), ("20m", 6), ("60m", 2)):
            write_random_image(f"{prefix}_{group}.tif", band_count, np.uint16)
        write_raster(f"{prefix}_10m_IR.tif", np.full((120, 120), infrared, np.uint16))
        write_raster(f"{prefix}_labels.tif", make_striped_mask(values).repeat(8, 0).repeat(8, 1)[:120, :120])
        rows.append(f"{len(rows) - 1},{season},1,5{position},8,{season.lower()}/grid1/{name}")
        write_text(f"{root}/splits/{split}.csv", f"{2 * position}\n{2 * position + 1}\n")
    write_text(f"{root}/meta.csv", "\n".join(rows))
    for season in ("summer", "fall", "snow"):
        Path(root, season).mkdir(exist_ok=True)


def write_xbd(root, values):
    for split, disaster in (("train", "hurricane-matthew"), ("test", "mexico-earthquake")):
        for time, mask_values in (("pre", np.minimum(values, 1)), ("post", values)):
            name = f"{disaster}_00000001_{time}_disaster"
            write_scene(f"{root}/{split}/images/{name}.png", f"{root}/{split}/targets/{name}_target.png", mask_values)


def write_bright(root, values):
    directory = f"{root}/dfc25_track2_trainval"
    for name in ("train", "holdout"):
        mask = f"{directory}/train/target/{name}_building_damage.tif"
        write_scene(f"{directory}/train/pre-event/{name}_pre_disaster.tif", mask, values)
        write_random_image(f"{directory}/train/post-event/{name}_post_disaster.tif", 1)
    for name in ("train", "holdout", "val"):
        write_text(f"{directory}/{name}_setlevel.txt", f"{name}\n")


def write_burned_areas(root, values):
    Path(root).mkdir(parents=True)
    for name in ("512x512.hdf5", "chabud_test.h5", "train_eval.hdf5"):
        with h5py.File(f"{root}/{name}", "w") as file:
            for fold in ["chabud"] if "test" in name else [0, 1]:
                group = file.create_group(f"uuid-{fold}")
                group.attrs["fold"], group["mask"] = fold, make_striped_mask(values)[..., None]
                group["pre_fire"], group["post_fire"] = make_series(str(fold), 2, 12).transpose(0, 2, 3, 1)


def write_caffe(root, values):
    for split in SPLITS:
        name = f"{split}/Crane_2002-11-09_ERS_20_2_061{{}}__93_102_0_0_0.png"
        write_raster(f"{root}/caffe/sar_images/{name.format('')}", make_series(split, 1, 1)[0, 0].astype(np.uint8))
        write_raster(f"{root}/caffe/zones/{name.format('_zones')}", make_striped_mask(values))
        write_raster(f"{root}/caffe/fronts/{name.format('_front')}", make_striped_mask([0, 255]))


def write_cloud_cover(root, values):
    for split, directory in (("train", f"{root}/public"), ("test", f"{root}/private")):
        paths = [f"{directory}/{split}_features/adwp/{band}.tif" for band in ("B02", "B03", "B04", "B08")]
        write_scene(paths, f"{directory}/{split}_labels/adwp.tif", values, 1)
        write_text(f"{directory}/{split}_metadata.csv", "chip_id,location\nadwp,Chifunfu\n")


def write_copernicus(root, values):
    for split in SPLITS:
        write_scene(f"{root}/cloud_s2/s2_toa/{split}.tif", f"{root}/cloud_s2/cloud/{split}.tif", values, 13)
        write_text(f"{root}/cloud_s2/{split}.csv", split)
        write_scene(f"{root}/cloud_s3/s3_olci/{split}.tif", f"{root}/cloud_s3/cloud_multi/{split}.tif", values, 21)
        write_text(f"{root}/cloud_s3/{split}.csv", f"{split}.tif")


def write_dfc2020(root, values):
    directory = f"{root}/dfc2020_s1s2"
    for split, (sensor, band_count) in product(SPLITS, (("s1", 2), ("s2", 13))):
        write_scene(
            f"{directory}/{sensor}/{split}_{sensor}.tif", f"{directory}/dfc/{split}_dfc.tif", values, band_count
        )
        write_text(f"{directory}/dfc-{split}-new.csv", f"{split}_dfc.tif")


def write_kuro_siwo(root, values):
    for split in SPLITS:
        directory = f"{root}/flood_s1/data/{split}"
        paths = [f"{directory}/{name}_I{band}_1.tif" for name, band in product(("SL1", "MS1"), ("VV", "VH"))]
        write_scene(paths, f"{directory}/MK0_MLU_1.tif", values, 1)
        write_text(f"{root}/flood_s1/grid_dict_{split}.json", json.dumps({split: {"path": split}}))


def write_lc100(root, values):
    directory = f"{root}/lc100_s3"
    for split in SPLITS:
        write_raster(f"{directory}/s3_olci/{split}/a.tif", make_series(split, 1, 21)[0, :, :5, :5].transpose(1, 2, 0))
        write_raster(f"{directory}/lc100/{split}.tif", make_striped_mask(values))
        write_text(f"{directory}/multilabel-{split}.csv", f"PID,unknown\n{split},0\n")
        write_text(f"{directory}/static_fnames-{split}.csv", f"{split},a.tif\n")


def write_dfc2022(root, values):
    directory = f"{root}/labeled_train/Nice"
    write_scene(f"{directory}/BDORTHO/06.tif", f"{directory}/UrbanAtlas/06_UA2012.tif", values)
    write_random_image(f"{directory}/RGEALTI/06_RGEALTI.tif", 1)
    for name in ("unlabeled_train", "val"):
        Path(root, name).mkdir()


def write_dlrsd(root, values):
    write_scene(f"{root}/DLRSD/Images/harbor/harbor00.tif", f"{root}/DLRSD/Labels/harbor/harbor00.png", values)


def write_etci(root, values):
    """Only the tile y-1 has `values`. Its images and its masks have different positions in sorted order."""
    for split, (row, flood_values) in product(("train", "test"), ((1, values), (10, [0]))):
        directory, name = f"{root}/{split}/region/tiles", f"region_x-0_y-{row}"
        paths = [f"{directory}/{band}/{name}_{band}.png" for band in ("vv", "vh")]
        write_scene(paths, f"{directory}/flood_label/{name}.png", flood_values)
        write_raster(f"{directory}/water_body_label/{name}.png", make_striped_mask([255]))


def write_flair(root, values):
    directory, patches = f"{root}/FLAIR-HUB_TOY", np.array([f"D004-2021_AA-S1-32_{row}-1" for row in range(3)], object)
    for patch in patches:
        template = f"{directory}/D004-2021_{{0}}/AA-S1-32/{patch.replace('_', '_{0}_', 1)}.tif"
        write_scene(template.format("AERIAL_RGBI"), template.format("AERIAL_LABEL-COSIA"), values, 4)
    Path(directory, "GLOBAL_ALL_MTD").mkdir()
    fields = {"patch_id": patches, "split_toy": np.array(["train", "valid", "test"], object)}
    write_vectors(f"{directory}/GLOBAL_ALL_MTD/GLOBAL_ALL_MTD_SPLIT.gpkg", [make_box(0, 0, 1, 1)] * 3, **fields)


def write_geonrw(root, values):
    for city in (*torchgeo.datasets.GeoNRW.train_list, *torchgeo.datasets.GeoNRW.test_list):
        Path(root, city).mkdir(parents=True)
    for prefix in (f"{root}/aachen/288_5626", f"{root}/neuss/336_5670"):
        write_scene(f"{prefix}_dem.tif", f"{prefix}_seg.tif", values, 1)
        write_random_image(f"{prefix}_rgb.png")
        Path(f"{prefix}_rgb.png").rename(f"{prefix}_rgb.jp2")  # Pillow detects the format by content


def write_gid(root, values):
    for split in ("train", "val"):
        write_scene(f"{root}/GID/img_dir/{split}/GF2.tif", f"{root}/GID/ann_dir/{split}/GF2_15label.png", values)


def write_loveda(root, values):
    for split, domain in product(("Train", "Val"), ("Urban", "Rural")):
        directory = f"{root}/{split}/{domain}"
        write_scene(f"{directory}/images_png/{domain}.png", f"{directory}/masks_png/{domain}.png", values)


def write_mapinwild(root, values):
    for number in (1, 2, 3):
        paths = [f"{root}/{name}/{number}.tif" for name in ("ESA_WC", "VIIRS", "s2_summer")]
        write_scene(paths, f"{root}/mask/{number}.tif", values, 1)
    for part in (1, 2):
        Path(root, f"s2_summer_part{part}").mkdir()
    write_text(f"{root}/split_IDs.csv", "train,validation,test\n1,2,3\n")


def write_sen12ms(root, values):
    for split, scene in (("train", 1), ("test", 2)):
        template = f"{root}/ROIs1158_spring/{{0}}_{scene}/ROIs1158_spring_{{0}}_{scene}_p30.tif"
        write_scene(template.format("s2"), template.format("lc"), values, 13)
        write_random_image(template.format("s1"), 2)
        write_text(f"{root}/{split}_list.txt", Path(template.format("s2")).name)
    for name in ("ROIs1868_summer", "ROIs1970_fall", "ROIs2017_winter"):
        Path(root, name).mkdir()


def write_solar_plants(root, values):
    for split, number in product(SPLITS, (1, 10)):
        write_scene(f"{root}/{split}/input/img({number}).tif", f"{root}/{split}/labels/target({number}).tif", values, 4)


def write_ssl4eo(root, values):
    for number in range(7):
        scene = f"000000{number}/LC08_045030_20190814"
        image = f"{root}/ssl4eo_l_oli_sr_benchmark/{scene}/all_bands.tif"
        write_scene(image, f"{root}/ssl4eo_l_oli_cdl/{scene}/cdl_2019.tif", values, 7)


def write_substation(root, values):
    for name, array in (("image_stack", make_series("a", 5, 13)), ("mask", make_striped_mask(values))):
        Path(root, name).mkdir(parents=True)
        np.savez(f"{root}/{name}/lat_1.5_lon_2.5.npz", array)


def write_zuericrop(root, values):
    write_text(f"{root}/labels.csv")
    with h5py.File(f"{root}/ZueriCrop.hdf5", "w") as file:
        file["data"] = make_series("a", 20, 9).transpose(0, 2, 3, 1)[None].astype(float)
        file["gt"] = file["gt_instance"] = make_striped_mask(values)[None, ..., None].astype(np.int16)


def write_kenya_crops(root, values):
    """Write only the dates that `dates=[0,-1]` selects. The caller sets the tile size."""
    write_text(f"{root}/FieldIds.csv")
    dataset_class = torchgeo.datasets.CV4AKenyaCropType
    for tile in dataset_class.tiles:
        dates = dataset_class.dates[0], dataset_class.dates[-1]
        paths = [f"{root}/data/{tile}/{date}/{tile}_B04_{date}.tif" for date in dates]
        write_scene(
            [*paths, f"{root}/data/{tile}/{tile}_field_id.tif"], f"{root}/data/{tile}/{tile}_label.tif", values, 1
        )


def write_benin_cashews(root, values):
    """Write only the dates that `dates=[0,-1]` selects. The caller sets the tile size."""
    for date in ("20191105", "20201030"):
        write_random_image(f"{root}/imagery/00/00_{date}/00_{date}_B04_10m.tif", 1, **make_georeference())
    boxes = [shapely.geometry.mapping(make_box(0, row, TILE_SIZE, row + 1)) for row in range(len(values))]
    features = [{"geometry": box, "properties": {"class": value}} for box, value in zip(boxes, values, strict=True)]
    write_text(f"{root}/labels/00.geojson", json.dumps({"features": features}))


def write_rwanda_fields(root, values):
    """Write one chip. The caller sets the number of chips."""
    dataset_class = torchgeo.datasets.RwandaFieldBoundary
    paths = [
        f"{root}/source/train/{date}/00_{band}.tif" for date in dataset_class.dates for band in SENTINEL2_BANDS[:4]
    ]
    write_scene(paths, f"{root}/labels/train/00.tif", values, 1)


def write_l7irish(root, values):
    directory = f"{root}/austral/p226_r98"
    write_scene(f"{directory}/L71226098_09820011112.TIF", f"{directory}/L7_p226_r98_newmask2015.TIF", values, 9)


def write_l8biome(root, values):
    prefix = f"{root}/barren/LC80420082013220LGN00/LC80420082013220LGN00"
    write_scene(f"{prefix}.TIF", f"{prefix}_fixedmask.TIF", values, 11)


def write_mmflood(root, values):
    for number in range(3):
        template = f"{root}/activations/EMSR10{number}-0/{{}}/EMSR10{number}-0-0.tif"
        write_scene([template.format("s1_raw"), template.format("DEM")], template.format("mask"), values, 2)
    write_text(
        f"{root}/activations.json", json.dumps({f"EMSR10{i}": {"subset": name} for i, name in enumerate(SPLITS)})
    )


def write_landcoverai_geo(root, values):
    write_scene(f"{root}/images/M-33.tif", f"{root}/masks/M-33.tif", values)


def write_agrifieldnet(root, values):
    prefix = "ref_agrifieldnet_competition_v1"
    for chip, split in (("001c1", "train"), ("0023c", "test")):
        bands = [band for band in SENTINEL2_BANDS if band != "B10"]
        paths = [f"{root}/source/{prefix}_source_{chip}/{prefix}_source_{chip}_{band}_10m.tif" for band in bands]
        write_scene(paths, f"{root}/{split}_labels/{prefix}_labels_{split}_{chip}.tif", values, 1)


def write_south_africa_crops(root, values):
    dates = ("2017_07_10", "2017_07_20")
    paths = [f"{root}/train/imagery/s1/12/{date}/12_{date}_{band}_10m.tif" for date in dates for band in ("VH", "VV")]
    write_scene(paths, f"{root}/train/labels/12.tif", values, 1)


def write_iobench(root, values):
    prefix = f"{root}/preprocessed/LC09_L2SP_023032_20230620_20230622_02_T1_SR"
    paths = [f"{prefix}_{band}.TIF" for band in (*(f"B{number}" for number in range(1, 8)), "QA_AEROSOL")]
    write_scene(paths, f"{root}/preprocessed/2023_30m_cdls.tif", values, 1)


def _write_layer_index(directory, values, split_prefix, image_layer, required_paths):
    for path in required_paths:
        write_text(Path(directory, path)) if Path(path).suffix else Path(directory, path).mkdir(parents=True)
    fields = {"split": [f"{split_prefix}-{split}" for split in SPLITS]}
    fields |= {layer: [f"{split}_{layer}.tif" for split in SPLITS] for layer in (image_layer, "lc")}
    for image, mask in zip(fields[image_layer], fields["lc"], strict=True):
        write_scene(f"{directory}/{image}", f"{directory}/{mask}", values, 4)
    Path(directory, "spatial_index.geojson").unlink()
    arrays = {name: np.array(column, object) for name, column in fields.items()}
    write_vectors(f"{directory}/spatial_index.geojson", [make_box(0, 0, 1, 1)] * 3, "EPSG:3857", **arrays)


def write_chesapeake(root, values):
    _write_layer_index(root, values, "de", "naip-new", torchgeo.datasets.ChesapeakeCVPR._files["base"])


def write_enviroatlas(root, values):
    required_paths = torchgeo.datasets.EnviroAtlas._files
    _write_layer_index(f"{root}/enviroatlas_lotp", values, "pittsburgh_pa-2010_1m", "naip", required_paths)


SPACENET_LAYOUTS = {
    "SpaceNet1": ("SN1_buildings/train", "3band/3band_AOI_1_RIO", "geojson/Geo_AOI_1_RIO", "img"),
    "SpaceNet2": ("SN2_buildings/train/AOI_2_Vegas_Train", "RGB-PanSharpen/RGB", "geojson/buildings/buildings", "img"),
    "SpaceNet3": ("SN3_roads/train/AOI_2_Vegas", "PS-RGB/SN3_PS-RGB", "geojson_roads/SN3_roads", "img"),
    "SpaceNet4": ("SN4_buildings/train", "nadir7/Pan-Sharpen/Pan", "geojson/spacenet-buildings/buildings", "7335_"),
    "SpaceNet5": ("SN5_roads/train/AOI_7_Moscow", "PS-RGB/SN5_PS-RGB", "geojson_roads_speed/SN5_roads", "chip"),
    "SpaceNet6": ("SN6_buildings/train/AOI_11_Rotterdam", "PS-RGB/SN6", "geojson_buildings/SN6_Buildings", "tile_"),
    "SpaceNet7": ("SN7_buildings/train/L15", "images/global_monthly", "labels/global_monthly", "2018_0"),
}


def write_spacenet(root, values):
    directory, image_prefix, label_prefix, chip_prefix = SPACENET_LAYOUTS[Path(root).name]
    write_spacenet_area(f"{root}/{directory}", image_prefix, label_prefix, chip_prefix, chip_count=1)
    for path in Path(root).glob("SN7*/**/*.geojson"):
        path.rename(path.with_stem(f"{path.stem}_Buildings"))
