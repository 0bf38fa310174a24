import random
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
from PIL import Image

from draft_helpers import GeneratedDataset, make_pair, write_pairs
from format_helpers import write_safe_product
from helpers import make_box, make_georeference, write_raster, write_vectors

LAYOUTS = [
    ("images/satImage_{}.png", "groundtruth/satImage_{}.png"),
    ("Images/{}.png", "Ground-Truth/{}.png"),
    ("img_dir/{}.jpg", "ann_dir/{}.png"),
    ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
    ("sat/{}_15.tiff", "map/{}_15.tif"),
    ("train/{}.png", "trainannot/{}.png"),
    ("{}_sat.jpg", "{}_mask.png"),
    ("image_{}.png", "mask_{}.png"),
    ("{}.png", "{}_gt.png"),
    ("A/{}.png", "B/{}.png"),
    ("x_{}.png", "y_{}.png"),
    ("scene{}/image.tif", "scene{}/reference.tif"),
    ("{}_jpg.rf.0a.jpg", "{}_jpg.rf.0a_mask.png"),
]
SPLIT_LAYOUTS = [
    ("SPLIT/image/{}.tif", "SPLIT/label/{}.tif"),
    ("img_dir/SPLIT/{}.png", "ann_dir/SPLIT/{}.png"),
    ("SPLIT/{}.png", "SPLIT_labels/{}.png"),
    ("SPLIT/{}.png", "SPLITannot/{}.png"),
    ("SPLIT/SPLIT-org-img/{}.jpg", "SPLIT/SPLIT-label-img/{}_lab.png"),
    ("images/SPLIT_{}.png", "masks/SPLIT_{}.png"),
]
UNUSUAL_NAMES = ["data [2020]", "a*b?", 'it\'s "x"', "back\\slash", "line\nbreak", "fore\u0302t", "~地物", " padded "]


@pytest.mark.parametrize(("image", "mask"), LAYOUTS)
def test_init_with_usual_layout_pairs_all_files(cli, image, mask):
    pixel_count = write_pairs(image, mask, range(5))
    generated = GeneratedDataset(cli)
    assert (len(generated.sources), generated.image_count, generated.object_pixel_count) == (1, 5, pixel_count)


@pytest.mark.parametrize(("image", "mask"), SPLIT_LAYOUTS)
def test_init_with_unlabelled_test_split_tests_on_validation_images(cli, image, mask):
    pixel_counts = {
        split: write_pairs(image.replace("SPLIT", name), mask.replace("SPLIT", name), range(2), seed)
        for split, name, seed in ((None, "Train", 0), ("test", "valid", 2))
    }
    write_pairs(image.replace("SPLIT", "test"), None, range(2), 4)
    generated = GeneratedDataset(cli)
    pairs = zip(generated.sources, generated.summaries, strict=True)
    assert {source.get("split"): summary["pixels"]["object"] for source, summary in pairs} == pixel_counts
    assert "No labels were found for" in generated.text


@pytest.mark.parametrize("seed", range(12))
def test_init_with_random_layout_drafts_exactly_the_usable_pairs(cli, seed):
    generator = random.Random(seed)
    root, directory, prefix = (generator.choice(["plain", *UNUSUAL_NAMES]) for _ in range(3))
    templates = (template.replace("{}", f"{prefix}{{}}") for template in generator.choice(LAYOUTS))
    image, mask = (f"{directory}/{template}" for template in templates)
    count = generator.choice([2, 3, 10])
    pixel_count = write_pairs(image, mask, range(count))
    if generator.random() < 0.5:
        write_pairs(image, None, [50], 50)
    if generator.random() < 0.5:
        write_pairs("orphan.bak.png", mask, [60], 60)
        Path("project/orphan.bak.png").unlink()
    if generator.random() < 0.5:
        write_pairs(image, mask, [70], 70)
        path = Path("project", generator.choice([image, mask]).replace("{}", "70"))
        path.write_bytes(path.read_bytes()[: generator.choice([0, path.stat().st_size // 2])])
    for path in ("dataset-sheet.png", "runs/a/pictures/1.png", "__MACOSX/1.png", f"{directory}/previews/1.png"):
        write_pairs(path, None, [0])
    shutil.move("project", root + "x")
    generated = GeneratedDataset(cli, Path(root + "x").absolute(), generator.choice([None, "d.toml"]))
    assert (len(generated.sources), generated.image_count, generated.object_pixel_count) == (1, count, pixel_count), (
        generated.text
    )


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
def test_init_with_path_that_is_not_utf8_excludes_it(cli):
    write_pairs("img/{}.png", "gt/{}.png", ["a\udce9", "ab", "c"])
    generated = GeneratedDataset(cli)
    assert (generated.image_count, "not UTF-8" in generated.text) == (2, True)


def test_init_with_many_city_directories_drafts_one_source(cli):
    pixel_count = write_pairs("{}/images/{}_1.tif", "{}/labels/{}_1.tif", [letter * 3 for letter in "abcdefghi"])
    generated = GeneratedDataset(cli)
    assert ([source["images"] for source in generated.sources], generated.object_pixel_count) == (
        ["*/images/*.tif"],
        pixel_count,
    )


def test_init_with_several_products_per_scene_prefers_rgb_and_class_masks(cli):
    pixel_count = write_pairs("images/{}_rgb.tif", "SegmentationClass/{}.png", range(3))
    write_pairs("images/{}_cir.tif", "SegmentationObject/{}.png", range(3), 3)
    generated = GeneratedDataset(cli)
    assert ([source["images"] for source in generated.sources], generated.object_pixel_count) == (
        ["images/*_rgb.tif"],
        pixel_count,
    )


def test_init_with_few_values_in_image_directory_drafts_images(cli):
    _, mask = make_pair(0)
    write_raster("project/images/a.png", mask // 2)
    write_raster("project/masks/a.png", mask)
    assert GeneratedDataset(cli).sources[0]["images"] == "images/a.png"


def test_init_with_value_in_one_mask_lists_it(cli):
    write_pairs("img/{}.png", "gt/{}.png", range(12))
    write_raster("project/gt/5.png", np.pad(np.array([[7]], np.uint8), ((0, 19), (0, 23))))
    assert list(GeneratedDataset(cli).sources[0]["labels"]) == ["0", "7", "255"]


@pytest.mark.parametrize("nodata", [np.nan, np.finfo("float32").min, -9999])
@pytest.mark.parametrize("is_soft", [False, True])
def test_init_with_nodata_in_float_mask_ignores_it(cli, nodata, is_soft):
    image, mask = make_pair(0)
    values = (mask / 255).astype(np.float32)
    if is_soft:
        values = abs(values - np.linspace(0, 0.4, 24, dtype=np.float32))
    values[10:] = nodata
    write_raster("project/img/a.tif", image)
    write_raster("project/gt/a.tif", values, nodata=nodata)
    [summary] = GeneratedDataset(cli).summaries
    assert (summary["pixels"]["object"], summary["pixels"]["ignore"]) == (np.count_nonzero(mask[:10]), 240)


def test_init_with_transparent_overlay_drafts_transparency_as_background(cli):
    image, mask = make_pair(0)
    write_raster("project/img/a.png", image)
    write_raster("project/gt/a.png", np.dstack([mask, 0 * mask, 0 * mask, mask]))
    generated = GeneratedDataset(cli)
    assert generated.sources[0]["labels"] == {"#FF0000": "?", "transparent": "background"}
    assert generated.summaries[0]["pixels"]["background"] == (mask == 0).sum()


@pytest.mark.parametrize("instance_count", [0, 400])
def test_init_with_antialiased_or_instance_mask_drafts_threshold(cli, instance_count):
    mask = np.zeros((40, 40), np.uint16 if instance_count else np.uint8)
    mask[:10] = np.arange(1, 401).reshape(10, 40) if instance_count else 255
    mask[10:13] = 0 if instance_count else np.arange(0, 240, 2).reshape(3, 40)
    write_raster("project/images/a.png", np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8))
    write_raster("project/groundtruth/a.png", mask)
    assert GeneratedDataset(cli).object_pixel_count == (mask >= (1 if instance_count else 128)).sum()


def test_init_with_different_bands_units_and_pixel_sizes_drafts_their_keys(cli):
    for seed, (name, size, convert) in enumerate(
        [
            ("train", 1, lambda image: image),
            ("gray", 1, lambda image: image[..., 0]),
            ("test", 3, lambda image: image[..., [0, 1, 2, 0, 1]].astype(np.uint16) * 100),
        ]
    ):
        image, mask = make_pair(seed)
        write_raster(f"project/{name}/image.tif", convert(image), **make_georeference(1000 * seed, size=size))
        write_raster(f"project/{name}/mask.png", mask)
    generated = GeneratedDataset(cli, output_path="d.toml")
    assert [source.get("bands") for source in generated.sources] == [[1, 1, 1], [1, 2, 3], None]
    assert generated.sources[1]["scale"] == pytest.approx(0.01, rel=0.3)
    assert generated.config["resolution_m"] == pytest.approx(3, rel=0.01)


def test_init_with_orthomosaic_reports_alpha_band(cli):
    image, mask = make_pair(0)
    pixels = np.dstack([image, np.full_like(mask, 255)])
    pixels[10:] = 0
    write_raster("project/ortho.tif", pixels, photometric="RGB", alpha="YES")
    write_raster("project/mask.png", mask)
    generated = GeneratedDataset(cli)
    assert "bands: 3, uint8, and an alpha band" in generated.text
    assert generated.summaries[0]["pixels"]["ignore"] == 240


@pytest.mark.parametrize("template", ["{scene}/{scene}_SR_{band}.TIF", "{band}/{scene}.tif", "img/{scene}_{band}.tif"])
def test_init_with_band_files_drafts_one_scene_per_stack(cli, template):
    for seed in range(3):
        image, mask = make_pair(seed)
        for index, band in enumerate(("B2", "B3", "B4")):
            path = template.format(scene=f"scene{seed}", band=band)
            write_raster(f"project/{path}", image[..., index], **make_georeference(1000 * seed))
        if seed:
            write_raster(f"project/masks/scene{seed}.png", mask)
    [summary] = GeneratedDataset(cli).summaries
    assert (summary["images"], summary["bands"]) == (2, 3)
    assert summary["pixels"]["object"] == sum(np.count_nonzero(make_pair(seed)[1]) for seed in (1, 2))


def test_init_with_sentinel_2_product_skips_quality_masks(cli):
    image, _ = make_pair(0)
    layers = {f"{band}_10m": image[..., index] for index, band in enumerate(("B02", "B03", "B04"))}
    write_safe_product("project/S2A.SAFE", layers, offset=0)
    write_raster("project/S2A.SAFE/GRANULE/L2A_1/QI_DATA/MSK_CLDPRB.tif", make_pair(0)[1], **make_georeference(size=10))
    write_vectors("project/fields.gpkg", [make_box(0, 0, 40, 40)])
    write_vectors("project/S2A.SAFE/GRANULE/L2A_1/QI_DATA/MSK_CLOUDS.geojson", [make_box(0, 0, 90, 90)])
    [summary] = GeneratedDataset(cli).summaries
    assert (summary["bands"], summary["pixels"]["object"]) == (3, 16)


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


@pytest.mark.parametrize(
    "write_files",
    [
        lambda index, image, mask: [
            write_hdf5(f"image_{index}.h5", {"img": image}),
            write_hdf5(f"mask_{index}.h5", {"mask": mask}),
        ],
        lambda index, image, mask: write_hdf5(f"{index}.h5", {"data": image, "label": mask}),
        lambda index, image, mask: scipy.io.savemat(f"{index}.mat", {"cube": image, "gt": mask}),
        lambda index, image, mask: np.savez(f"{index}.npz", x=image, y=mask),
        lambda index, image, mask: [
            np.save(f"{index}.npy", image.transpose(2, 0, 1)),
            np.save(f"{index}_gt.npy", mask),
        ],
        lambda index, image, mask: [write_raster(f"{index}.dat", image, "ENVI"), write_raster(f"{index}_gt.png", mask)],
    ],
)
def test_init_with_array_format_finds_images_and_masks(cli, write_files):
    pairs = [make_pair(seed) for seed in range(3)]
    for index, (image, mask) in enumerate(pairs):
        write_files(index, image, mask)
    [summary] = GeneratedDataset(cli, ".").summaries
    assert (summary["bands"], summary["pixels"]["object"]) == (3, sum(np.count_nonzero(mask) for _, mask in pairs))


def test_init_with_rotated_jpeg_drafts_orientation(cli):
    image, mask = make_pair(0)
    exif = Image.Exif()
    exif[0x0112] = 6
    write_raster("project/img/a.jpg", np.rot90(image), exif=exif)
    write_raster("project/gt/a.png", mask)
    generated = GeneratedDataset(cli)
    assert (generated.sources[0]["orientation"], generated.object_pixel_count) == ("apply", np.count_nonzero(mask))


def test_init_with_infrared_in_alpha_channel_keeps_four_bands(cli):
    image, mask = make_pair(0)
    write_raster("project/img/a.png", np.dstack([image, np.full_like(mask, 90)]))
    write_raster("project/gt/a.png", mask)
    assert GeneratedDataset(cli).summaries[0]["bands"] == 4


def test_init_with_training_and_test_masks_of_one_scene_skips_their_union(cli):
    image, mask = make_pair(0)
    is_top = np.arange(len(mask))[:, None] < 10
    for name, array in {"cube": image, "TRLabel": mask * is_top, "TSLabel": mask * ~is_top, "all": mask}.items():
        np.save(f"{name}.npy", array)
    sources = GeneratedDataset(cli, ".").sources
    assert {source["split"]: source["masks"] for source in sources} == {"train": "TRLabel.npy", "test": "TSLabel.npy"}


def test_init_with_mask_mosaic_labels_every_tile(cli):
    pairs = [make_pair(seed) for seed in range(3)]
    for index, (image, _) in enumerate(pairs):
        write_raster(f"project/tiles/{index}.tif", image, **make_georeference(24 * index))
    mosaic = np.hstack([mask for _, mask in pairs])
    write_raster("project/landcover.tif", mosaic, **make_georeference())
    generated = GeneratedDataset(cli)
    assert (generated.image_count, generated.object_pixel_count) == (3, np.count_nonzero(mosaic))


@pytest.mark.parametrize("template", ["site{site}/{role}/{{}}.png", "{role}/site{site}/{{}}.png"])
def test_init_with_masks_for_one_numbered_directory_pairs_that_directory(cli, template):
    write_pairs(template.format(site=1, role="images"), None, [0, 1, 10], 3)
    write_pairs(template.format(site=2, role="images"), template.format(site=2, role="masks"), [0, 1, 10])
    [source] = GeneratedDataset(cli).sources
    assert source["images"] == template.format(site=2, role="images").format("*")


def test_init_with_mask_tiles_at_several_zoom_levels_pairs_highest_level(cli):
    for seed, path in enumerate(["18/140000/90000", "18/140001/90000", "17/70000/45000"]):
        for directory, pixels in zip(("images", "labels"), make_pair(seed), strict=True):
            write_raster(f"project/{directory}/{path}.png", pixels[:, :20])
    [source] = GeneratedDataset(cli).sources
    assert (source["images"], source["masks"]) == ("images/18/*/*.png", "labels/18/*/*.png")


@pytest.mark.parametrize(
    ("mask", "derived_mask"),
    [
        ("Labels/{}_label.png", "Labels_noBoundary/{}_label_noBoundary.png"),
        ("patches/{}_cl.png", "patches/{}_conf.png"),
        ("Semantic_masks/images/{}_instance_color_RGB.png", "Instance_masks/images/{}_instance_id_RGB.png"),
    ],
)
def test_init_with_derived_masks_skips_them(cli, mask, derived_mask):
    pixel_count = write_pairs("images/{}.png", mask, range(3))
    write_pairs("images/{}.png", derived_mask, range(3))
    generated = GeneratedDataset(cli)
    assert (generated.object_pixel_count, mask.split("/")[0] in generated.sources[0]["masks"]) == (pixel_count, True)


def test_init_with_training_and_validation_masks_of_one_scene_sets_both_splits(cli):
    image, mask = make_pair(0)
    for name, array in {"cube": image, "train_gt": mask, "val_gt": mask[::-1]}.items():
        np.save(f"{name}.npy", array)
    assert [source["split"] for source in GeneratedDataset(cli, ".").sources] == ["train", "test"]
