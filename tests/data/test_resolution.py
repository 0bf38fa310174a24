import numpy as np
import pytest
from rasterio import Affine

from rslossbench import UserError

from helpers import FULL_LABELS, load_dataset, make_georeference, write_dataset_file, write_raster

US_FOOT_M = 1200 / 3937


def write_source(name, *georeferences, **keys):
    """Write one 16 x 16 image for each georeference, and return the source's entry for a dataset file."""
    for index, georeference in enumerate(georeferences):
        rng = np.random.default_rng([index, *name.encode()])
        write_raster(f"{name}/img/{index}.tif", rng.integers(256, size=(16, 16, 3), dtype=np.uint8), **georeference)
        write_raster(f"{name}/gt/{index}.png", rng.integers(3, size=(16, 16), dtype=np.uint8))
    return {
        "name": name,
        "images": f"{name}/img",
        "masks": f"{name}/gt",
        "labels": FULL_LABELS,
        "split": "train",
        **keys,
    }


@pytest.mark.parametrize(
    ("georeference", "keys"),
    [
        (make_georeference(1000, size=10), {}),
        (make_georeference(size=10), {}),  # the same ground in another source
        ({"crs": "EPSG:4326", "transform": Affine(9e-5, 0, 10, 0, -9e-5, 0)}, {}),
        ({"crs": "EPSG:2263", "transform": Affine(10 / US_FOOT_M, 0, 987_000, 0, -10 / US_FOOT_M, 200_000)}, {}),
        ({}, {"pixel_size_m": 10}),
    ],
)
def test_sources_with_very_different_pixel_sizes_require_resolution(georeference, keys):
    sources = write_source("a", make_georeference(size=0.5)), write_source("b", georeference, **keys)
    with pytest.raises(
        UserError, match=r"'a' has 0.5 m pixels, but .*0.tif in the source 'b' has (10|9.99) m.*resolution_m"
    ):
        load_dataset(*sources).get_labelled_sources("train")
    for resolution_m, expected_sizes in (("native", [16, 16]), (2, [4, 80])):
        loaded_sources = load_dataset(*sources, resolution_m=resolution_m).get_labelled_sources("train")
        assert [source.scenes[0].imagery.shape[0] for source in loaded_sources] == expected_sizes


@pytest.mark.parametrize("command", ["run --model nearest-mean --dataset", "data inspect"])
def test_command_with_mixed_pixel_sizes_in_one_source_names_both_files(cli, command):
    source = write_source("a", make_georeference(size=0.5), make_georeference(1000, size=2), split=None)
    del source["split"]
    stderr = cli(command, write_dataset_file(source), status=1).stderr
    assert "0.tif in the source 'a' has 0.5 m pixels" in stderr
    assert "1.tif in the source 'a' has 2 m pixels" in stderr


@pytest.mark.parametrize(
    "georeferences",
    [
        [make_georeference(size=10), make_georeference(1000, size=20)],
        [make_georeference(size=size) for size in (1, 2, 4, 8)],  # zoom levels that extend beyond the finest
        [make_georeference(size=3), *(make_georeference(16 * (index % 3), 16 * (index // 3)) for index in range(9))],
    ],
)
def test_source_with_factor_of_two_or_coarser_copies_loads(georeferences):
    assert load_dataset(write_source("a", *georeferences)).get_labelled_sources("train")
