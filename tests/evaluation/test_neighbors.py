import numpy as np
import pytest
from scipy import ndimage

from rslossbench.evaluation.scoring import score_split
from rslossbench.methods.base import HostChunk

from chip_helpers import ChipWriter, make_grid_boxes, make_terrain
from helpers import load_dataset
from split_helpers import compute_coverage, make_noise_image, write_tiles


def measure_proximity(data, radius):
    def predict(images):
        for scenes in images:
            height, width = next(iter(scenes.values())).imagery.shape
            yield iter([HostChunk(slice(0, height), np.ones((height, width), np.uint8))])

    test, train = data.get_decoded_scenes("test"), data.get_decoded_scenes("train")
    return score_split(data.dataset, "test", test, predict, lambda *_: None, 0, train, radius).proximity.as_json()


def assert_matches_distances(proximity, train_coverage, test_coverage):
    distances = ndimage.distance_transform_cdt(train_coverage == 0)[test_coverage > 0]
    assert proximity["within_reach"] == pytest.approx((distances <= proximity["reach"]).mean())
    expected_counts, _ = np.histogram(distances, [1, 3, 5, 9, 17, 33, 65, np.inf])
    assert [distance_bin["pixels"] for distance_bin in proximity["by_distance"]] == expected_counts.tolist()
    assert proximity["unknown"]["pixels"] == 0


@pytest.mark.parametrize("radius", [10, 100])
def test_score_split_measures_distances_across_georeferenced_tiles(radius):
    image = make_noise_image(0)
    train = write_tiles("a", image, [(0, 0)], 50, split="train")
    data = load_dataset(train, write_tiles("b", image, [(0, 50), (50, 50), (0, 130), (150, 150)], 50, split="test"))
    coverages = [compute_coverage(data, split, (200, 200)) for split in ("train", "test")]
    assert_matches_distances(measure_proximity(data, radius), *coverages)


def test_score_split_measures_distances_across_rotated_chips_without_georeference():
    writer = ChipWriter()
    data = load_dataset(writer.write_source("a", make_terrain(0), make_grid_boxes(160, 64, 48), augment=True))
    coverages = [writer.compute_coverage(data, split) for split in ("train", "test")]
    assert_matches_distances(measure_proximity(data, 10), *coverages)


def test_score_split_with_training_image_of_unknown_position_counts_far_pixels_as_unknown():
    image = make_noise_image(0)
    data = load_dataset(
        write_tiles("a", image, [(0, 0)], 100, split="train"),
        ChipWriter().write_source("b", make_noise_image(1), [(0, 0, 50, 50)]) | {"split": "train"},
        write_tiles("c", image, [(0, 100)], 100, split="test"),
    )
    proximity = measure_proximity(data, 10)
    assert proximity["within_reach"] == pytest.approx(0.1)
    assert (proximity["by_distance"][-1]["pixels"], proximity["unknown"]["pixels"]) == (0, 100 * 36)
