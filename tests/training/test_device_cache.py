import numpy as np
import pytest

from rslossbench import Imagery
from rslossbench.training.device import DeviceConfig
from rslossbench.training.device_cache import load_pixels

from helpers import parametrize_devices


@parametrize_devices
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "float64"])
def test_read_windows_equals_host_windows(device, dtype, monkeypatch):
    monkeypatch.setattr(DeviceConfig, "has_free_memory", lambda self, byte_count: True)
    rng = np.random.default_rng(0)
    rasters = {"a": rng.integers(200, size=(7, 9, 2)).astype(dtype), "b": rng.random((7, 9, 1), np.float32)}
    plain = Imagery(rasters)
    masked = Imagery(rasters, [rng.random((7, 9)) > 0.3], rng.random((2, 3), np.float32))
    cache = load_pixels([plain, masked, plain], DeviceConfig.select(device), may_evict=True)
    assert len(cache.values) == 2 * 7 * 9
    windows = cache.read_windows([(0, 5, 1), (1, 0, 6), (2, 3, 3)], 4, 20, margin=2).cpu()
    expected = [plain.read_window(3, -1, 8, 24), masked.read_window(-2, 4, 8, 24), plain.read_window(1, 1, 8, 24)]
    np.testing.assert_array_equal(windows, np.stack(expected))
