import numpy as np
import pytest

from rslossbench import UserError
from rslossbench.datasets.torchgeo_dates import LayerSelection


def test_select_dates_with_any_count_spans_the_series_evenly():
    for date_count, selected_count in np.random.default_rng(0).integers(2, 70, (200, 2)).tolist():
        indices = LayerSelection(selected_count).select_dates(date_count)
        assert (len(indices), indices[0], indices[-1]) == (selected_count, 0, date_count - 1)
        assert np.ptp(np.diff(indices)) <= 1
        assert len(set(indices)) == min(date_count, selected_count)


def test_select_dates_with_one_date_gives_the_middle():
    assert LayerSelection(1).select_dates(5) == [2]


@pytest.mark.parametrize("dates", [0, [], "first", 5000])
def test_layer_selection_with_invalid_dates_is_rejected(dates):
    with pytest.raises(UserError, match="date_selection takes"):
        LayerSelection(dates)
