"""Times `predict` on a GeoTIFF against a loop over torchgeo's grid sampler with the same weights, tile and overlap."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import segmentation_models_pytorch as smp
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from torchgeo.datasets import RasterDataset, stack_samples
from torchgeo.samplers import GridGeoSampler

import rslossbench
from benchmarks.records import Cell, Table
from benchmarks.speed import synthetic
from benchmarks.speed.timing import BenchmarkContext

_TILE_SIZE = 128
_STRIDE = 96
_IMAGE_SIZES = (512, 3072)


@torch.inference_mode()
def _predict_with_grid_sampler(run_directory: Path, image_path: Path, output_path: Path, device: str) -> None:
    state_dict = load_file(run_directory / "weights.safetensors", device)
    mean, std = (state_dict.pop(name)[:, None, None] for name in ("mean", "std"))
    network = smp.Unet("tu-resnet18", encoder_weights=None, classes=3).to(device).eval()
    network.load_state_dict({name.removeprefix("network."): tensor for name, tensor in state_dict.items()})
    dataset = RasterDataset([image_path])
    sampler = GridGeoSampler(dataset, _TILE_SIZE, _STRIDE)
    with rasterio.open(image_path) as file:
        profile, (height, width), to_pixels = file.profile, file.shape, ~file.transform
    # Padded, because the sampler's tiles extend past the top and right edges.
    scores = torch.zeros(3, _TILE_SIZE + height, width + _TILE_SIZE, device=device)
    corners = iter([to_pixels * (x.start, y.stop) for x, y, _ in sampler])
    for batch in DataLoader(dataset, 16, sampler=sampler, collate_fn=stack_samples):
        for tile in network((batch["image"].to(device) - mean) / std).softmax(dim=1):
            left, top = map(round, next(corners))
            scores[:, _TILE_SIZE + top : 2 * _TILE_SIZE + top, left : left + _TILE_SIZE] += tile
    with rasterio.open(output_path, "w", **profile | {"count": 1, "compress": "deflate"}) as file:
        file.write(scores[:, _TILE_SIZE:, :width].max(dim=0).indices.byte().cpu().numpy(), 1)


def measure_prediction(context: BenchmarkContext) -> list[Table]:
    """Return the speedup and the label agreement for each image size."""
    dataset, directory = synthetic.ensure_dataset(context.directory, 10, 256), context.make_empty_directory()
    options: dict[str, Any] = {"steps": 30, "batch_size": 4, "lr": 5e-3, "weights": "none", "score": "val"}
    runs = rslossbench.run(dataset=dataset, device=context.device, out=directory, progress=False, **options)
    run_directory = Path(runs["path"][0])
    output_path, baseline_path = directory / "rslossbench.tif", directory / "baseline.tif"

    def measure_size(size: int) -> list[Cell]:
        image_path = directory / f"{size}.tif"
        synthetic.write_raster(image_path, synthetic.generate_scene(size, 3, 3, seed=99)[0])
        functions: list[Callable[[], object]] = [
            partial(
                rslossbench.predict,
                run_directory,
                image_path,
                output_path,
                device=context.device,
                overwrite=True,
                progress=False,
            ),
            partial(_predict_with_grid_sampler, run_directory, image_path, baseline_path, context.device),
        ]
        seconds, baseline_seconds = context.time_interleaved(functions, rounds=3, warmup_rounds=0)
        with rasterio.open(output_path) as output, rasterio.open(baseline_path) as baseline:
            agreement = np.mean(output.read() == baseline.read())
        return [f"{size:,}²", seconds, baseline_seconds / seconds, f"{agreement:.2%}"]

    columns = ["Synthetic GeoTIFF", "Time (s)", "Speedup", "Label agreement"]
    return [Table(columns, [measure_size(size) for size in _IMAGE_SIZES])]
