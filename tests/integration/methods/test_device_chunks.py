import numpy as np
import pytest
import torch

from rslossbench.training.device import DeviceConfig
from rslossbench.training.transfers import Download

from helpers import parametrize_devices, read_losses


@parametrize_devices
@pytest.mark.parametrize(
    "options",
    [
        "--dataset tiny --labels shared --set dataset.rows=75",
        "--dataset tiny --networks per-class --model unpadded",
        "--dataset fields --model cocnn",
    ],
)
def test_gpu_code_path_gives_same_scores_as_host_path(device, options, run_json, monkeypatch):
    """The GPU code path has delayed curve points, cached scenes, padded batches and joined chunks."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    def run(is_gpu_path):
        monkeypatch.setattr(DeviceConfig, "is_asynchronous", is_gpu_path)
        monkeypatch.setattr(DeviceConfig, "has_free_memory", lambda self, byte_count: is_gpu_path)
        monkeypatch.setattr(Download, "is_ready", not is_gpu_path and device == "cpu")
        monkeypatch.setattr("rslossbench.training.trainer._MAX_QUEUED_STEPS", 10)
        common_options = f"--steps 35 --batch-size 4 --precision float32 --device {device}"
        [result] = run_json(f"{options} {common_options} --out {is_gpu_path}")
        return result

    actual, expected = run(is_gpu_path=True), run(is_gpu_path=False)
    assert read_losses(actual) == pytest.approx(read_losses(expected), rel=1e-4)
    for key in ("val_metrics", "metrics"):
        if expected[key]:
            np.testing.assert_allclose(actual[key]["confusion"], expected[key]["confusion"], atol=3)
            assert actual[key]["pixels"] == expected[key]["pixels"]
