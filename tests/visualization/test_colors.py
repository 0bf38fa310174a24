from itertools import combinations

import numpy as np
import pytest
from skimage.color import deltaE_ciede2000, rgb2lab

from rslossbench.limits import MAX_CLASSES
from rslossbench.visualization.colors import DARK_GRAY, RESERVED_COLORS, get_class_colors, get_legacy_color_mapping


@pytest.mark.parametrize(
    ("num_classes", "min_distance"), [(15, 20), (16, 20), (20, 20), (24, 18), (48, 7), (MAX_CLASSES, 2.5)]
)
def test_class_colors_differ_from_each_other_and_from_reserved_colors(num_classes, min_distance):
    colors = get_class_colors(num_classes, None)
    assert len(colors) == num_classes
    pairs = [*combinations(colors, 2), *((color, reserved) for color in colors for reserved in RESERVED_COLORS)]
    lab_pairs = rgb2lab(np.array(pairs, np.uint8))
    assert deltaE_ciede2000(lab_pairs[:, 0], lab_pairs[:, 1]).min() > min_distance


@pytest.mark.parametrize("num_classes", [3, 25, MAX_CLASSES])
def test_class_colors_with_background_keep_order_of_other_classes(num_classes):
    colors = get_class_colors(num_classes, background=1)
    assert colors.pop(1) == DARK_GRAY
    assert colors == get_class_colors(MAX_CLASSES, None)[: num_classes - 1]


def test_legacy_color_mapping_changes_no_present_color():
    assert get_legacy_color_mapping().keys().isdisjoint([*get_class_colors(MAX_CLASSES, None), *RESERVED_COLORS])
