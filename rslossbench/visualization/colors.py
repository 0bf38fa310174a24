"""The colors that figures, reports and predicted GeoTIFFs share."""

import colorsys
from functools import cache
from itertools import product

import numpy as np

from rslossbench.limits import MAX_CLASSES

type Color = tuple[int, int, int]

DARK_GRAY: Color = (45, 45, 45)
WHITE: Color = (255, 255, 255)
AMBIGUOUS_COLOR: Color = (140, 140, 140)
CORRECT_COLOR: Color = (200, 200, 200)
ERROR_COLOR: Color = (213, 94, 0)
RESERVED_COLORS = (DARK_GRAY, WHITE, AMBIGUOUS_COLOR, CORRECT_COLOR, ERROR_COLOR)

# Okabe and Ito's colorblind-safe palette, without the vermilion of `ERROR_COLOR`.
_OKABE_ITO_COLORS = [(230, 159, 0), (86, 180, 233), (0, 158, 115), (0, 114, 178), (240, 228, 66), (204, 121, 167)]
# Each has the largest CIEDE2000 distance from all previous and reserved colors, within 22 < L* < 92 and C* < 85.
_EXTENDED_COLORS = [
    *((135, 0, 165), (165, 0, 45), (105, 105, 0), (75, 255, 135), (0, 255, 255), (0, 90, 60)),
    *((255, 165, 150), (105, 60, 15), (150, 135, 255), (120, 165, 0), (120, 90, 105), (45, 60, 120)),
    *((255, 210, 255), (255, 45, 75), (165, 195, 150), (75, 120, 120), (255, 210, 165), (210, 0, 120)),
]
# The matrices of Ottosson's Oklab color space.
_LINEAR_RGB_TO_LMS = ((0.4122, 0.5363, 0.0514), (0.2119, 0.6807, 0.1074), (0.0883, 0.2817, 0.6300))
_LMS_TO_OKLAB = ((0.2105, 0.7936, -0.0041), (1.9780, -2.4286, 0.4506), (0.0259, 0.7828, -0.8087))


def get_class_colors(num_classes: int, background: int | None) -> list[Color]:
    """Return a color for each class: dark gray for `background`, then the colorblind-safe ones, then the others."""
    colors = [*_OKABE_ITO_COLORS, *_EXTENDED_COLORS]
    if num_classes > len(colors):
        colors += _generate_colors()
    if background is not None:
        colors.insert(background, DARK_GRAY)
    return colors[:num_classes]


@cache
def _generate_colors() -> list[Color]:
    """Continue the palette by farthest-point sampling in Oklab."""
    used_colors = [*RESERVED_COLORS, *_OKABE_ITO_COLORS, *_EXTENDED_COLORS]
    candidates = [(red, green, blue) for red, green, blue in product(range(17, 256, 17), repeat=3)]
    linear_rgb = (np.array([*used_colors, *candidates]) / 255) ** 2.2
    coordinates = np.cbrt(linear_rgb @ np.transpose(_LINEAR_RGB_TO_LMS)) @ np.transpose(_LMS_TO_OKLAB)
    used_points, points = np.split(coordinates, [len(used_colors)])
    distances = np.linalg.norm(points[:, None] - used_points, axis=2).min(axis=1)
    colors = []
    for _ in range(MAX_CLASSES):
        index = int(distances.argmax())
        colors.append(candidates[index])
        distances = np.minimum(distances, np.linalg.norm(points - points[index], axis=1))
    return colors


@cache
def get_legacy_color_mapping() -> dict[Color, Color]:
    """Map each class color that only older run directories have in their pictures to the class's present color."""
    mapping: dict[Color, Color] = {}
    for index, color in list(enumerate(get_class_colors(MAX_CLASSES, None)))[len(_OKABE_ITO_COLORS) :]:
        red, green, blue = colorsys.hsv_to_rgb(index * 0.618 % 1, 0.45 + 0.2 * (index % 3), 0.95 - 0.25 * (index % 2))
        mapping.setdefault((int(255 * red), int(255 * green), int(255 * blue)), color)
    return mapping


def format_hex_color(color: Color) -> str:
    """Return `color` as "#rrggbb"."""
    return f"#{bytes(color).hex()}"
