import itertools
import math

import numpy as np
import pytest

from rslossbench.reporting.charts import Axis, _build_frame, _position_point_labels
from rslossbench.visualization.content import CHART_HEIGHT, CHART_WIDTH

from figure_helpers import find_overlaps


@pytest.mark.parametrize("allow_log_scale", [False, True])
def test_axis_with_extreme_values_encloses_them_with_distinct_tick_labels(allow_log_scale):
    magnitudes = [0, 5e-324, 1e-15, 1e-7, 0.01, 0.03, 0.1 + 0.2, 1, 12345.678, 1e30]
    for magnitude, sign, span in itertools.product(magnitudes, (1, -1), magnitudes):
        low = sign * magnitude
        for high in (low + span, math.nextafter(low, math.inf), low * (1 + sign * 2e-4)):
            axis = Axis.from_values([low, high], 0, 100, allow_log_scale)
            assert 0 <= axis.to_coordinate(low) <= axis.to_coordinate(high) <= 100
            assert len({f"{tick:g}" for tick in axis.ticks}) == len(axis.ticks) > 1


@pytest.mark.parametrize("seed", range(8))
def test_chart_with_clustered_points_of_any_magnitude_has_no_overlapping_texts(seed):
    rng = np.random.default_rng(seed)
    center, spread = 10.0 ** rng.integers(-2, 7, 2), 10.0 ** rng.integers(-4, 3, 2)
    values = (center * (1 + spread * rng.choice([0, 0, 0, 0.01, 1], (20, 1)))).tolist()
    frame = _build_frame(values, "x", "y", allow_log_x=True)
    ranks, _ = _position_point_labels(list(map(str, range(10, 25))), frame.to_coordinates(values), frame.x_axis)
    boxes = []
    for text in (*frame.texts, *ranks):
        (x, y), width = text.point, 7.7 * len(text.text)  # a digit of DejaVu Sans
        left = x - (width if text.anchor == "end" else width / 2)
        boxes.append((text.text, left, y - 7, left + width, y + 7))
    assert find_overlaps(boxes, tolerance=0) == []
    corners = np.array([box[1:] for box in boxes]).reshape(-1, 2)
    assert ((corners >= 0) & (corners <= (CHART_WIDTH, CHART_HEIGHT))).all()
