import numpy as np
import pytest

from helpers import FAST_RUN_OPTIONS, write_dataset_file, write_separable_source


@pytest.mark.parametrize("band_count", [1, 4, 144])
def test_run_learns_16_bit_imagery_with_constant_bands(run_json, band_count):
    def convert_image(image):
        level = image.argmax(axis=2) * 9000 + 20_000
        return np.dstack([level, *[np.full_like(level, 7)] * (band_count - 1)]).astype(np.uint16)

    [result] = run_json(
        FAST_RUN_OPTIONS, "--dataset", write_dataset_file(write_separable_source("a", range(5), convert=convert_image))
    )
    assert result["metrics"]["miou"] == 1


def test_run_normalizes_sources_of_different_bit_depths(run_json):
    def convert_to_16_bit(image):
        return image.astype(np.uint16) * 8 + 300

    # The nearest class mean is correct for the 8-bit source only if both sources are normalized to one range.
    sources = (
        write_separable_source("a", [0], "train"),
        write_separable_source("b", [1, 2, 3], "train", convert_to_16_bit),
    )
    for test_source in (
        write_separable_source("c", [4], "test"),
        write_separable_source("d", [5], "test", convert_to_16_bit),
    ):
        assert (
            run_json("--model nearest-mean --dataset", write_dataset_file(*sources, test_source))[0]["metrics"]["miou"]
            == 1
        )


def test_run_with_test_source_in_other_units_requires_scale(cli, run_json):
    train, test = (
        write_separable_source("a", [0], "train"),
        write_separable_source("b", [1], "test", lambda image: image / 255),
    )
    assert (
        "State what to multiply"
        in cli("run --model nearest-mean --dataset", write_dataset_file(train, test), status=1).stderr
    )
    [result] = run_json("--model nearest-mean --dataset", write_dataset_file(train, {**test, "scale": 255}))
    assert result["metrics"]["miou"] == 1
