"""Estimates the time and memory of a run without executing it, so that the local executor can size its workers.

The constants are orders of magnitude for the built-in models, in float32 on one x86 core.
"""

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from rslossbench._utils.hashing import hash_json
from rslossbench.executors.allocation import JobCost
from rslossbench.methods.factory import build_network_method, get_training_tasks
from rslossbench.runs.data_views import DataView
from rslossbench.runs.planner import PlannedRun
from rslossbench.runs.training_reuse import find_reusable_training

_NETWORK_STARTUP_SECONDS = 6
_NETWORK_SETUP_SECONDS = 0.5
_STEP_OVERHEAD_SECONDS = 3e-3
_SECONDS_PER_ACTIVATION_BYTE = 4e-9
_SERIAL_BYTES_PER_STEP = 2**23  # a step with fewer activations gains nothing from threads
_PREDICTION_COST_RATIO = 0.4  # of a training step, with overlapping tiles
_ACTIVATION_COPIES = 4
_WEIGHT_COPIES = 8
_WORKSPACE_BYTES = 2**29
_FROZEN_FEATURE_BYTES = 2**30

_ESTIMATOR_STARTUP_SECONDS = 3
_ESTIMATOR_SECONDS_PER_PIXEL = 1e-3
_ESTIMATOR_MAX_PIXELS = 20_000  # estimators subsample a large training set
_ESTIMATOR_BYTES = 2**31


@dataclass(frozen=True)
class _NetworkSize:
    """The properties that determine a network's cost. `activation_bytes` is what one crop's backward pass needs."""

    activation_bytes: int
    weight_bytes: int
    stage_count: int
    is_frozen: bool


_sizes_by_view: WeakKeyDictionary[DataView, dict[str, _NetworkSize]] = WeakKeyDictionary()


def estimate_run_cost(run: PlannedRun) -> JobCost:
    """Return the cost of a run that has passed the preflight check."""
    is_trained = run.directory.is_trained() or find_reusable_training(run) is not None
    costs = [_estimate_model_cost(member, is_trained) for member in run.members or [run]]
    return JobCost(
        sum(cost.serial_seconds for cost in costs),
        sum(cost.parallel_seconds for cost in costs),
        max(cost.startup_seconds for cost in costs),
        sum(cost.memory_bytes for cost in costs),
        "".join(cost.cache_key for cost in costs),
    )


def _estimate_model_cost(run: PlannedRun, is_trained: bool) -> JobCost:
    config, data = run.config, run.data.loaded
    if not config.is_network:
        pixel_count = sum(source.labelled_pixel_count for source in data.training_data.train)
        seconds = _ESTIMATOR_SECONDS_PER_PIXEL * min(pixel_count, _ESTIMATOR_MAX_PIXELS)
        return JobCost(seconds / 2, seconds / 2, _ESTIMATOR_STARTUP_SECONDS, _ESTIMATOR_BYTES)

    sizes, key = _sizes_by_view.setdefault(run.data, {}), hash_json(config.network_signature)
    size = sizes[key] = sizes.get(key) or _measure_network(run)
    network_count = len(get_training_tasks(config, data.training_data)) if config.networks == "per-class" else 1
    step_count = 0 if is_trained else config.steps * size.stage_count
    scored_sources = [source for split in run.request.splits for source in data.get_labelled_sources(split)]
    scored_crop_count = sum(source.labelled_pixel_count for source in scored_sources) / config.crop**2
    crop_count = step_count * config.batch_size + _PREDICTION_COST_RATIO * scored_crop_count
    step_bytes = config.batch_size * size.activation_bytes
    serial_bytes = step_count * min(step_bytes, _SERIAL_BYTES_PER_STEP)
    overhead_seconds = _NETWORK_SETUP_SECONDS + step_count * _STEP_OVERHEAD_SECONDS
    cost = JobCost(
        network_count * (overhead_seconds + serial_bytes * _SECONDS_PER_ACTIVATION_BYTE),
        network_count * (crop_count * size.activation_bytes - serial_bytes) * _SECONDS_PER_ACTIVATION_BYTE,
        _NETWORK_STARTUP_SECONDS,
        _ACTIVATION_COPIES * step_bytes + _WEIGHT_COPIES * network_count * size.weight_bytes + _WORKSPACE_BYTES,
    )
    if not size.is_frozen:
        return cost
    crop_options = config.model_dump(include={"weights", "augment", "sampling", "batches"})
    cache_key = hash_json([key, crop_options, config.options.get("augment"), run.data.block_key, config.split])
    return replace(cost, memory_bytes=cost.memory_bytes + _FROZEN_FEATURE_BYTES, cache_key=cache_key)


def _measure_network(run: PlannedRun) -> _NetworkSize:
    """Build the run's network on the CPU, and record the tensors that autograd saves in one forward pass."""
    import torch

    from rslossbench.models.frozen.base import FrozenEncoderNetwork
    from rslossbench.models.patch.base import DescribingNetwork

    data, crop = run.data.loaded.training_data, run.config.crop
    method = build_network_method(run.config, data.bands, len(data.classes), "cpu")
    method.build_network(seed=0, for_training=False)
    network, byte_counts = method.network, {}

    def record_tensor(tensor: torch.Tensor) -> torch.Tensor:
        byte_counts[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with (
        method.device_config.fork_rng(0),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor),
    ):
        network(network.mean.expand(1, crop, crop, -1))
    weights = {tensor.data_ptr(): tensor.nbytes for tensor in (*network.parameters(), *network.buffers())}
    activations = [byte_count for address, byte_count in byte_counts.items() if address not in weights]
    return _NetworkSize(
        0 if isinstance(network.network, DescribingNetwork) else sum(activations),  # only its small head trains
        sum(weights.values()),
        len(method.stages),
        isinstance(network.network, FrozenEncoderNetwork),
    )
