import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from rslossbench.data.sampling import CropSampler

from helpers import (
    FAST_RUN_OPTIONS,
    FULL_LABELS,
    load_dataset,
    write_dataset_file,
    write_raster,
    write_separable_source,
)


def get_cache_mtimes():
    return {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.npy")}


@pytest.mark.parametrize("model_options", [FAST_RUN_OPTIONS, "--model nearest-mean"], ids=["network", "estimator"])
def test_disk_cache_matches_memory_and_is_reused_unless_truncated(run_json, cli, monkeypatch, model_options):
    source = write_separable_source("a", [0, 1], convert=lambda image: image[..., :1], nodata=0)
    options = f"{model_options} --dataset {write_dataset_file(source)}"
    [expected] = run_json(options)
    assert not get_cache_mtimes()

    monkeypatch.setattr("rslossbench.data.cache.MAX_IN_MEMORY_BYTES", 0)
    assert run_json(f"{options} --out second")[0]["metrics"] == expected["metrics"]
    mtimes = get_cache_mtimes()
    run_json(f"{options} --out third")
    assert get_cache_mtimes() == mtimes != {}

    for path in mtimes:
        path.write_bytes(path.read_bytes()[:-9])
    assert run_json(f"{options} --out fourth")[0]["metrics"] == expected["metrics"]
    cli("data clear-cache")
    assert not get_cache_mtimes()


def test_disk_cache_peak_memory_is_independent_of_image_size(monkeypatch):
    monkeypatch.setattr("rslossbench.data.cache.MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr("rslossbench.data.io.grid.VALUES_PER_CHUNK", 2**16)

    def measure_peak_bytes(row_count):
        write_raster("image.tif", np.ones((row_count, 4000, 3), np.uint8))
        write_raster("mask.tif", np.ones((row_count, 4000), np.uint8))
        tracemalloc.start()
        data = load_dataset({"images": "image.tif", "masks": "mask.tif", "labels": FULL_LABELS, "split": "train"})
        CropSampler(data.training_data.train, 4, 64, 0, 0).sample_crops(0)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    small_peak, large_peak = measure_peak_bytes(300), measure_peak_bytes(3000)
    assert large_peak < small_peak + 2**20  # the imagery grows by 32 MB
