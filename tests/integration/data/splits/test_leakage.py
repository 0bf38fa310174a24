import itertools

from helpers import load_dataset
from split_helpers import make_noise_image, write_tiles


def test_leakage_filter_removes_tiles_beyond_comparison_limit():
    image = make_noise_image(0, 120)
    corners = itertools.product(range(0, 60, 10), range(0, 120, 10))  # 72 tiles, of which 64 are compared
    data = load_dataset(
        write_tiles("a", image, corners, 10, split="train"), write_tiles("b", image, [(0, 0)], 120, split="test")
    )
    assert data.get_labelled_sources("test")[0].labelled_pixel_count == 60 * 120
