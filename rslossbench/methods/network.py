"""The `Method` that trains a network with a loss."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rslossbench._utils.allocator import disable_malloc_trim
from rslossbench._utils.scheduling import get_peak_overlap, is_overlapped, reserve_memory
from rslossbench.config import RunConfig
from rslossbench.data.sampling import CropSampler
from rslossbench.data.scenes import TrainingData, TrainingPixels
from rslossbench.methods.base import MethodState, PredictionChunk, PredictionInput
from rslossbench.methods.device_chunks import make_device_chunks
from rslossbench.methods.feature_cache import FeatureCache
from rslossbench.methods.tiling import Tiling, get_balanced_tile_size
from rslossbench.methods.training_setup import TrainingSetup, prepare_training
from rslossbench.metrics import ParameterCounts
from rslossbench.models.frozen.base import FrozenEncoderNetwork
from rslossbench.models.patch.base import PatchNetwork, ScanningNetwork
from rslossbench.training.augmenter import Augmenter
from rslossbench.training.batches import BatchLoader
from rslossbench.training.checkpoints import CheckpointManager
from rslossbench.training.compilation import compile_heads
from rslossbench.training.device import DeviceConfig
from rslossbench.training.device_cache import load_pixels
from rslossbench.training.graphs import GraphUsage
from rslossbench.training.normalized_network import NormalizedNetwork, estimate_training_bytes, measure_margin
from rslossbench.training.step import HeadsFunction
from rslossbench.training.trainer import CurvePoint, StepCallback, Trainer
from rslossbench.training.validation import CurveValidator, SelectionValidator, Validator

_STATISTICS_PIXEL_COUNT = 2**17
_STATISTICS_RUN_LENGTH = 32  # adjacent pixels take a single read, which matters for scenes on disk
_MIN_AUTOTUNE_STEPS = 2000

# Prediction keeps no activations, so three training batches fit. A GPU takes up to eight small ones, to save launches.
_MIN_PREDICTION_BATCH_FACTOR = 3
_MAX_PREDICTION_BATCH_FACTOR = 8
_GPU_PIXELS_PER_BATCH = 2**21

_PATCH_TILE_SIZE = 4
_PATCH_TILES_PER_BATCH = 64
_SCANNED_TILE = 64
_NETWORK_STRIDE = 32

_statistics_cache: WeakKeyDictionary[TrainingData, TrainingPixels] = WeakKeyDictionary()


@dataclass
class NetworkMethod:
    """Trains a network with a loss, and predicts scenes tile by tile.

    Attributes:
        make_network: Creates the network. Its argument is whether it will be trained, and so needs initial weights.
        make_loss: Creates the loss from the class names.
        band_count: The number of input bands.
        num_classes: The number of output channels.
        device_config: The device and the precision.
        config: The options of the run.
        on_step: Receives the progress of each stage.
        on_encode: Receives the number of batches that a frozen encoder has encoded, and their total.
        caches_features: Whether a frozen encoder's features are stored on disk for other runs, if on a CPU.
        checkpoints: Loads and saves the training state, if given.
        is_compiled: Whether training uses `torch.compile`.
        network_key: Equal for methods whose networks differ only in their weights.
        graphs: Which part of a training step is replayed as a CUDA graph.
        curve: The learning curve, which `fit` sets.
        network: The network, which `build_network` sets.
        margin: The pixels that the network's output lacks at each edge of its input, which `build_network` sets.
    """

    make_network: Callable[[bool], nn.Module]
    make_loss: Callable[[Sequence[str]], nn.Module]
    band_count: int
    num_classes: int
    device_config: DeviceConfig
    config: RunConfig
    on_step: StepCallback = lambda step, point: None
    on_encode: Callable[[int, int], None] = lambda count, total: None
    caches_features: bool = False
    checkpoints: CheckpointManager | None = None
    is_compiled: bool = False
    network_key: Hashable = None
    graphs: GraphUsage = field(default_factory=lambda: GraphUsage("none"))
    curve: list[CurvePoint] = field(default_factory=list)

    def build_network(self, seed: int, for_training: bool) -> None:
        """Create the network on the device. `fit` and `restore` call this.

        Args:
            seed: Seeds the initial weights.
            for_training: Whether to load the encoder's initial weights.

        Raises:
            Unsuitable: If the network's output has an invalid shape.
        """
        with self.device_config.fork_rng(seed):
            self.network = NormalizedNetwork(self.make_network(for_training), self.band_count)
            self.margin = measure_margin(self.network, self.config.crop, self.num_classes)
        if is_overlapped():
            reserve_memory(estimate_training_bytes(self.network, self.config.crop, self.config.batch_size))
        self.network.move_to(self.device_config)
        model = self.network.network
        if isinstance(model, FrozenEncoderNetwork) and self.caches_features and self.device_config.device.type == "cpu":
            model.encode_cached = FeatureCache(model)

    def describe_environment(self) -> dict[str, Any]:
        """Return the fields of environment.json that record how the network was trained."""
        environment = self.device_config.describe()
        environment |= {"compiled": self.is_compiled, "overlapped_cells": get_peak_overlap()}
        if self.device_config.supports_graphs:
            environment["cuda_graph"] = asdict(self.graphs)
        return environment

    def count_parameters(self) -> ParameterCounts:
        """Count the network's parameters after `fit`, which freezes some. Buffers and the loss's are excluded."""
        sizes = [(parameter.numel(), parameter.requires_grad) for parameter in self.network.parameters()]
        return ParameterCounts(sum(size for size, _ in sizes), sum(size for size, is_trained in sizes if is_trained))

    @property
    def receptive_radius(self) -> float:
        """The maximum distance between an output pixel and an input pixel of one tile."""
        return self._max_input_size - 1 - self.margin

    @property
    def stages(self) -> Mapping[str, float]:
        """The learning rate factor of each training stage, by name."""
        model = self.network.network
        return model.stages if isinstance(model, PatchNetwork) else PatchNetwork.stages

    @property
    def total_steps(self) -> int:
        """The training steps of all stages, if none stops early."""
        return self.config.steps * len(self.stages)

    def fit(self, data: TrainingData, seed: int) -> None:
        """Build the network, and train each of its stages for at most `config.steps` steps.

        Args:
            data: The training sources, and the validation sources for the learning curve and checkpoint selection.
            seed: Seeds the initial weights, the crops and dropout.

        Raises:
            DivergenceError: If the loss or the network's output is not finite.
        """
        self.build_network(seed, for_training=True)
        self.network.fit_statistics(_sample_statistics_pixels(data))
        self.curve = []
        with self.device_config.enable_fast_kernels(autotune=self.config.steps >= _MIN_AUTOTUNE_STEPS):
            setup = prepare_training(self, data, seed, self.config.steps)
            for stage, lr_factor in self.stages.items():
                self._set_stage(stage)
                points = self._train_stage(setup, data, seed, stage, lr_factor)
                self.curve += [{"stage": stage, **point} for point in points] if len(self.stages) > 1 else points
        self._set_stage(None)

    def create_batch_loader(self, data: TrainingData, seed: int) -> BatchLoader:
        """Return a loader of random crops from `data.train`."""
        sampler = CropSampler(
            data.train,
            self.config.batch_size,
            self.config.crop,
            self.margin,
            seed,
            alternating=self.config.batches == "alternating",
            is_balanced=self.config.sampling == "balanced",
        )
        sample_pixels = partial(_sample_statistics_pixels, data)
        augmenter = Augmenter.from_config(self.config, data.bands_by_date, sample_pixels, self.device_config)
        return BatchLoader(sampler, data.background, self.device_config, augmenter)

    def count_encoded_batches(self, steps: int) -> int:
        """Return how many batches a frozen encoder encodes for `steps` steps, which is 0 for other networks."""
        model = self.network.network
        crop_count = model.cached_crops if isinstance(model, FrozenEncoderNetwork) else 0
        return min(steps, math.ceil(crop_count / self.config.batch_size))

    def create_validator(self, data: TrainingData) -> Validator | None:
        """Return the validator of the network, or None if `data` has no validation sources."""
        if not data.val:
            return None
        config, classify, batch_size = self.config, self.predict_probabilities, self._prediction_batch_size
        if config.selects_checkpoint:
            return SelectionValidator(data, classify, config.crop, self.margin, batch_size)
        sampler = CropSampler(data.val, config.batch_size, config.crop, self.margin, seed=0)
        return CurveValidator(data, classify, sampler, self.device_config.to_device, batch_size)

    def _set_stage(self, stage: str | None) -> None:
        if isinstance(self.network.network, PatchNetwork):
            self.network.network.stage = stage

    def _train_stage(
        self, setup: TrainingSetup, data: TrainingData, seed: int, stage: str, lr_factor: float
    ) -> list[CurvePoint]:
        config = self.config.model_copy(update={"lr": self.config.lr * lr_factor})
        fully_labelled = all(source.label_table.is_fully_labelled for source in data.train)
        with self.device_config.fork_rng(seed):
            loss = self.make_loss(data.classes).to(self.device_config.device)
            setup.fit_loss(loss)
        # Reseed, so that dropout does not depend on the random numbers that the loss's constructor consumed.
        with self.device_config.fork_rng(seed + 1), torch.enable_grad():
            heads: HeadsFunction = NormalizedNetwork.heads
            if self.is_compiled:
                heads = compile_heads((self.network_key, stage), with_cuda_graphs=self.graphs.scope == "compiler")
            trainer = Trainer(setup.network, loss, self.device_config, config, fully_labelled, self.graphs, heads)
            if config.early_stopping:  # a stage's first reported step may exceed the previous stage's last one
                self.on_step(0, None)
            return trainer.train(setup.batches, setup.validator, self.on_step, self.checkpoints)

    @property
    def _prediction_batch_size(self) -> int:
        """The number of crops per forward pass in prediction."""
        factor = _MIN_PREDICTION_BATCH_FACTOR
        if self.device_config.is_asynchronous:
            factor = max(factor, _GPU_PIXELS_PER_BATCH // (self.config.batch_size * self.config.crop**2))
        return self.config.batch_size * min(factor, _MAX_PREDICTION_BATCH_FACTOR)

    @property
    def _max_input_size(self) -> int:
        """The crop size, unless the network declares a larger `prediction_tile`."""
        crop = self.config.crop
        return _extend_by_strides(crop, getattr(self.network.network, "prediction_tile", None) or crop)

    @property
    def _is_patch_classifier(self) -> bool:
        return self.config.crop == 2 * self.margin + 1

    @property
    def _supports_scan(self) -> bool:
        return self._is_patch_classifier and isinstance(self.network.network, ScanningNetwork)

    def get_tiling(self, shape: tuple[int, int]) -> Tiling:
        """Return the tile size, overlap and batch size for scenes of `shape`."""
        crop, margin = self.config.crop, self.margin
        if self._supports_scan:
            # Large tiles, so that the margins are a small fraction of the work.
            height, width = (get_balanced_tile_size(length, max(_SCANNED_TILE, 10 * margin)) for length in shape)
            overlap, batch_size = 0, _SCANNED_TILE**2 // (height * width)
        elif self._is_patch_classifier:
            # Small tiles, so that few patches are classified that no label needs.
            height = width = _PATCH_TILE_SIZE
            overlap, batch_size = 0, _PATCH_TILES_PER_BATCH
        else:
            height = width = output_size = crop - 2 * margin
            overlap = min(output_size // 4, getattr(self.network.network, "prediction_overlap", output_size))
            if self._max_input_size > crop:
                max_output_size = self._max_input_size - 2 * margin
                height, width = (
                    _extend_by_strides(output_size, get_balanced_tile_size(length, max_output_size, overlap))
                    for length in shape
                )
            batch_size = self._prediction_batch_size * output_size**2 // (height * width)
        device, pads_batches = self.device_config.device, self.device_config.is_asynchronous
        return Tiling((height, width), margin, overlap, max(1, batch_size), self.num_classes, device, pads_batches)

    @torch.no_grad()
    def predict_probabilities(self, pixels: Tensor | NDArray[np.float32]) -> Tensor:
        """Return the float32 [N, C, H - 2 margin, W - 2 margin] probabilities of [N, H, W, bands] pixel values."""
        inputs = self.device_config.to_device(torch.as_tensor(pixels))
        # A scan is cheap, and half precision would change up to 1% of its predicted classes.
        with nullcontext() if self._supports_scan else self.device_config.autocast():
            logits: Tensor = (
                self.network.scan(inputs, self.config.crop) if self._is_patch_classifier else self.network(inputs)
            )
        return logits.to(torch.float32, memory_format=torch.contiguous_format).softmax(dim=1)

    def predict_chunks(self, scenes: Sequence[PredictionInput], tta: bool = False) -> Iterator[PredictionChunk]:
        """Yield the chunks of scenes of equal shape, which have classes and scores."""
        self.network.eval()
        scene_cache = load_pixels([imagery for imagery, _ in scenes], self.device_config, may_evict=False)
        with nullcontext() if self.device_config.is_cuda else disable_malloc_trim():
            tiling = replace(self.get_tiling(scenes[0][0].shape), tta=tta)
            blocks = tiling.blend_tiles(scenes, self.predict_probabilities, scene_cache)
            yield from make_device_chunks(blocks, self.device_config)

    def state(self) -> MethodState:
        """Return the network's weights and band statistics."""
        return {name: tensor.cpu().numpy() for name, tensor in self.network.state_dict().items()}

    def restore(self, state: MethodState) -> None:
        """Build the network, and load a result of `state()` into it."""
        self.build_network(seed=0, for_training=False)
        self.network.load_state_dict({name: torch.from_numpy(array) for name, array in state.items()})


def _extend_by_strides(size: int, min_size: int) -> int:
    """Add the fewest strides to `size` that reach `min_size`. A network that accepts `size` accepts the result."""
    return size + _NETWORK_STRIDE * max(0, math.ceil((min_size - size) / _NETWORK_STRIDE))


def _sample_statistics_pixels(data: TrainingData) -> TrainingPixels:
    """Return the pixels for the band statistics. Consecutive runs on the same data share them."""
    if data not in _statistics_cache:
        _statistics_cache.clear()
        _statistics_cache[data] = data.sample_training_pixels(
            _STATISTICS_PIXEL_COUNT, run_length=_STATISTICS_RUN_LENGTH
        )
    return _statistics_cache[data]
