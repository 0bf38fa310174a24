"""Times the forward and backward pass of the losses on 16 crops of 128 × 128 pixels."""

import itertools
from collections.abc import Callable, Sequence

import torch
from segmentation_models_pytorch import losses as smp
from torch import Tensor
from torch.nn import functional as F

from benchmarks.records import Cell, Table
from benchmarks.speed.timing import BenchmarkContext
from rslossbench import LabelSets, get_loss
from rslossbench._utils.allocator import disable_malloc_trim
from rslossbench.registry.registry import get_registry
from rslossbench.registry.result_versions import COMPONENT_VERSIONS
from rslossbench.training.device import DeviceConfig
from rslossbench.training.normalized_network import NormalizedNetwork

type _Loss = Callable[[Tensor, Tensor], Tensor]
type _Workload = Callable[[], object]

_PARTIAL_LABEL_LOSSES = ("pl", "ca", "marginal", "focal")
_SMP_LOSSES = {"dice": smp.DiceLoss, "focal": smp.FocalLoss, "lovasz": smp.LovaszLoss}
_MEMORY_FORMATS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
_CLASS_COUNTS = (3, 12)
_BATCH_SIZE, _CROP, _BAND_COUNT = 16, 128, 3
_BLOCK_SIZE = 8  # real masks consist of regions of one class


class _Batch:
    """Random logits with full labels, and with partial labels in which each sample annotates one foreground class."""

    def __init__(self, num_classes: int, memory_format: torch.memory_format, device: str) -> None:
        with torch.device(device):
            logits = torch.randn(_BATCH_SIZE, num_classes, _CROP, _CROP)
            blocks = torch.randint(num_classes, (_BATCH_SIZE, _CROP // _BLOCK_SIZE, _CROP // _BLOCK_SIZE))
            annotated_class = 1 + torch.arange(_BATCH_SIZE) % (num_classes - 1)
        self.logits = logits.contiguous(memory_format=memory_format).requires_grad_()
        self.full_labels = blocks.repeat_interleave(_BLOCK_SIZE, dim=1).repeat_interleave(_BLOCK_SIZE, dim=2)
        self.partial_labels = self.full_labels * (self.full_labels == annotated_class[:, None, None])
        self.annotated = F.one_hot(annotated_class, num_classes).bool()

    def make_label_sets(self) -> LabelSets:
        return LabelSets.from_annotated(self.partial_labels, self.annotated, check=False)

    def make_workload(self, loss: _Loss, labels: Tensor) -> _Workload:
        return lambda: torch.autograd.grad(loss(self.logits, labels), self.logits)

    def make_label_set_workload(self, loss_name: str) -> _Workload:
        """Return a forward and backward pass that includes the construction of the label sets."""
        loss = get_loss(loss_name)
        return lambda: torch.autograd.grad(loss(self.logits, self.make_label_sets()), self.logits)


def _make_unet_step(batch: _Batch, device_config: DeviceConfig) -> _Workload:
    """Return an eager training step of a ResNet-18 U-Net with `ce`."""
    num_classes = batch.logits.shape[1]
    unet = get_registry().get("model", "unet")
    model = unet.create(_BAND_COUNT, num_classes, options={}, encoder="resnet18", weights="none", crop=_CROP)
    network = NormalizedNetwork(model, _BAND_COUNT).move_to(device_config).train()
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    images = torch.randn(_BATCH_SIZE, _CROP, _CROP, _BAND_COUNT, device=device_config.device)
    loss = get_loss("ce")

    def run_step() -> None:
        with device_config.autocast():
            logits = network(images)
        loss(logits.float(), batch.make_label_sets()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def _measure_overheads(context: BenchmarkContext, num_classes: int, loss_names: Sequence[str]) -> list[str]:
    """Return the time of a U-Net step with `ce`, and the percentage of it that each loss takes beyond `ce`."""
    device_config = DeviceConfig.select(context.device)
    batch = _Batch(num_classes, device_config.memory_format, context.device)
    # The losses are timed alone, because the variance of a whole step exceeds their differences.
    workloads = [batch.make_label_set_workload(name) for name in ("ce", *loss_names)]
    step_seconds, ce_seconds, *loss_seconds = context.time_interleaved(
        [_make_unet_step(batch, device_config), *workloads], rounds=15
    )
    overheads = [f"{(seconds - ce_seconds) / step_seconds:+.1%}" for seconds in loss_seconds]
    return [f"{1000 * step_seconds:.0f} ms in {device_config.precision}", *overheads]


def _measure_loss_ratios(context: BenchmarkContext, num_classes: int, format_name: str) -> list[Cell]:
    """Return a row with the time ratios of the losses to torch's cross-entropy, and of smp's losses to them."""
    batch = _Batch(num_classes, _MEMORY_FORMATS[format_name], context.device)
    baseline = batch.make_workload(F.cross_entropy, batch.partial_labels)
    candidates = [batch.make_label_set_workload(name) for name in _PARTIAL_LABEL_LOSSES]
    baseline_seconds, *loss_seconds = context.time_interleaved([baseline, *candidates], rounds=40)
    ratios = [seconds / baseline_seconds for seconds in loss_seconds]
    for name, smp_class in _SMP_LOSSES.items():
        workloads = [batch.make_workload(loss, batch.full_labels) for loss in (get_loss(name), smp_class("multiclass"))]
        seconds, smp_seconds = context.time_interleaved(workloads, rounds=7)
        ratios.append(smp_seconds / seconds)
    return [num_classes, format_name, *ratios]


def measure_losses(context: BenchmarkContext) -> list[Table]:
    """Return the overhead of each built-in loss in a training step, and the time ratios of the losses alone.

    `infill` is timed without its teacher, which needs a further forward pass.
    """
    loss_names = [name for name in COMPONENT_VERSIONS["loss"] if name != "ce"]
    with torch.random.fork_rng(), disable_malloc_trim():
        torch.manual_seed(0)
        overheads = [_measure_overheads(context, num_classes, loss_names) for num_classes in _CLASS_COUNTS]
        ratios = [_measure_loss_ratios(context, *case) for case in itertools.product(_CLASS_COUNTS, _MEMORY_FORMATS)]
    titles = ["U-Net step with `ce`", *(f"`{name}` adds" for name in loss_names)]
    ratio_columns = [f"`{name}` / cross-entropy" for name in _PARTIAL_LABEL_LOSSES]
    ratio_columns += [f"smp / `{name}`" for name in _SMP_LOSSES]
    return [
        Table(["Loss", *(f"{count} classes" for count in _CLASS_COUNTS)], list(zip(titles, *overheads, strict=True))),
        Table(["Classes", "Memory format", *ratio_columns], ratios),
    ]
