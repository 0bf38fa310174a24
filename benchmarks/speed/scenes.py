"""Times a patch network's prediction of a full real scene against a float32 loop over its patches."""

import numpy as np
import torch

from benchmarks.records import Cell, Table
from benchmarks.speed.timing import BenchmarkContext

_STEPS = 40  # enough for distinct predictions; the time of a prediction does not depend on the weights
_PATCHES_PER_BATCH = 256
_MAX_PATCH_PIXELS = 2**22  # above this the loop classifies a sample of the pixels, and its time is extrapolated


def _measure_case(context: BenchmarkContext, model: str, dataset: str, modalities: str) -> list[Cell]:
    run = context.plan_run(dataset=dataset, modalities=modalities, model=model, steps=_STEPS)
    method = context.build_method(run)
    method.fit(run.data.loaded.training_data, seed=0)
    imagery = next(iter(run.data.loaded.get_normalized_scenes("test").values())).imagery
    height, width = imagery.shape
    crop, margin, pixel_count = run.config.crop, run.config.crop // 2, height * width
    sample_indices = np.sort(np.random.default_rng(0).permutation(pixel_count)[: _MAX_PATCH_PIXELS // crop**2])
    predictions = {}

    def predict_scene() -> None:
        chunks = method.predict_chunks([(imagery, lambda *_: True)])
        predictions["scene"] = np.concatenate([chunk.classes for chunk in chunks])

    @torch.inference_mode()
    def predict_patches() -> None:
        padded = imagery.read_window(-margin, -margin, height + 2 * margin, width + 2 * margin)
        scene = method.network.normalize(torch.from_numpy(padded[None]).to(context.device))[0]
        patches = scene.unfold(1, crop, 1).unfold(2, crop, 1).permute(1, 2, 0, 3, 4)
        network = method.network.network.eval()
        batches = torch.from_numpy(sample_indices).split(_PATCHES_PER_BATCH)
        classes = [network(patches[indices // width, indices % width]).argmax(1) for indices in batches]
        predictions["patches"] = torch.cat(classes).numpy(force=True)

    predict_scene()
    sample_size = len(sample_indices)
    rounds = 3 if sample_size == pixel_count else 1
    seconds, loop_seconds = context.time_interleaved([predict_scene, predict_patches], rounds=rounds, warmup_rounds=0)
    speedup = loop_seconds * pixel_count / sample_size / seconds
    agreement = np.mean(predictions["scene"].ravel()[sample_indices] == predictions["patches"])
    return [f"`{model}`", dataset, seconds, speedup, f"{agreement:.2%} of {sample_size:,}"]


def measure_scene_prediction(context: BenchmarkContext) -> list[Table]:
    """Return the speedup and the label agreement for each scanning network and scene."""
    rows = [
        _measure_case(context, model, dataset, modalities)
        for model in ("cascaded-attention", "profile-net")
        for dataset, modalities in (("indian-pines", "hsi"), ("trento", "lidar"))
    ]
    return [Table(["Model", "Scene", "Time (s)", "Speedup", "Label agreement"], rows)]
