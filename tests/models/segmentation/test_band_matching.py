import numpy as np
import pytest

from rslossbench.data.normalization import ValueRange
from rslossbench.models.segmentation.band_matching import SENTINEL2_BANDS, convert_statistics, match_sensor_bands

RGB = ("red", "green", "blue")


@pytest.mark.parametrize(
    ("labels", "bands", "name", "expected"),
    [
        ((*RGB, "nir"), SENTINEL2_BANDS, "SENTINEL2", [3, 2, 1, 7]),
        (RGB, ["SR_B1", "SR_B2", "SR_B3", "SR_B4"], "LANDSAT_ETM_SR", [2, 1, 0]),
        (RGB, ["B01", "B02", "B03", "B04"], "LANDSAT_OLI_SR", [3, 2, 1]),
        (("b2", "b3", "b4", "b8a"), "RGB", "NAIP", [2, 1, 0, None]),
        (("vh", "vv"), ["VV", "VH"], "SENTINEL1", [1, 0]),
        (("b4", "b4", None), ["B4", "B3", "B4"], "FTW", [0, 2, None]),
        (("red@t1", "nir@t1", "red@t2", "nir@t2"), SENTINEL2_BANDS, "SENTINEL2", [3, 7, 3, 7]),
        (("red@t1", "nir@t1", "red@t2", "nir@t2"), ["B4", "B8", "B4", "B8"], "FTW", [0, 1, 2, 3]),
        (("red", "nir"), ["nir@t1", "red@t1", "nir@t2", "red@t2"], "", [1, 0]),
    ],
)
def test_match_sensor_bands_by_name_gives_indices_of_weights(labels, bands, name, expected):
    assert match_sensor_bands(labels, bands, name) == expected


def test_match_sensor_bands_with_random_subset_recovers_it():
    rng = np.random.default_rng(0)
    for count in range(1, 14):
        indices = rng.permutation(13)[:count].tolist()
        assert match_sensor_bands(tuple(SENTINEL2_BANDS[index] for index in indices), SENTINEL2_BANDS) == indices


@pytest.mark.parametrize(
    ("statistics", "data_mean", "expected"),
    [
        ((0, 10_000), 1500, (0, 10_000)),
        ((1600, 800), 0.15, (0.16, 0.08)),
        ((0, 10_000), 100, (0, 255)),
        ((0, 255), 1500, (0, 10_000)),
        ((-12, 5), -9, (-12, 5)),
        ((-12, 5), 0.1, None),
        ((0, 255), -9, None),
    ],
)
def test_convert_statistics_expresses_them_in_units_of_data(statistics, data_mean, expected):
    value_range = ValueRange(["float32"], abs(data_mean), [data_mean], [abs(data_mean) / 4])
    assert convert_statistics([statistics], value_range)[0] == [expected and pytest.approx(expected)]
