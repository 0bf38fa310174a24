"""The baseline: torchgeo's segmentation task under Lightning, on precomputed crops in memory.

As a command it trains and validates once:
python -m benchmarks.speed.baseline VARIANT DIRECTORY SEED STEPS LR DEVICE
This module does not import rslossbench, so that the baseline's time does not include that import.
"""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer, seed_everything
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchgeo.tasks import SemanticSegmentation

IGNORE_INDEX = 255
BATCH_SIZE = 16
DEFAULT_LR = 1e-3
QUIET_OPTIONS: Mapping[str, Any] = {
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": False,
}
_DUBAI_TASK_OPTIONS = {"backbone": "tu-resnet18", "weights": True, "num_classes": 3}


class CropDataset(Dataset[dict[str, Tensor]]):
    """Standardizes precomputed crops.

    Args:
        crops: A sequence of [H, W, bands + 1] uint8 arrays, whose last band is the mask.
        band_statistics: [2, bands], the mean and the standard deviation.
    """

    def __init__(self, crops: Any, band_statistics: NDArray[np.float32]) -> None:
        self.crops = crops
        self.mean, self.std = torch.from_numpy(band_statistics)[..., None, None]

    def __len__(self) -> int:
        return len(self.crops)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        bands = torch.tensor(self.crops[index]).permute(2, 0, 1).contiguous()
        return {"image": (bands[:-1] - self.mean) / self.std, "mask": bands[-1].long()}


def create_validation_loader(directory: Path) -> DataLoader[dict[str, Tensor]]:
    """Return a loader of the tiles that `baseline_data.write_validation_data` wrote to `directory`."""
    tiles = list(np.load(directory / "val.npz").values())
    return DataLoader(CropDataset(tiles, np.load(directory / "statistics.npy")))


class DefaultTask(SemanticSegmentation):
    """torchgeo's defaults. Validation accumulates a confusion matrix, because torchgeo's IoU is micro-averaged."""

    confusion: Any = 0

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Add the batch to the confusion matrix."""
        logits, mask = self(batch["image"]), batch["mask"]
        num_classes = logits.shape[1]
        pairs = (mask * num_classes + logits.max(dim=1).indices).flatten()
        self.confusion += pairs.bincount(minlength=num_classes**2)[: num_classes**2].view(num_classes, num_classes)
        self.log("val_loss", 0.0, batch_size=len(mask))  # the default scheduler reads it after the last step

    @property
    def miou(self) -> float:
        """The mean IoU of the foreground classes."""
        intersection = self.confusion.diagonal()
        union = self.confusion.sum(dim=0) + self.confusion.sum(dim=1) - intersection
        return float((intersection / union)[1:].mean())


class TunedTask(DefaultTask):
    """Adds the channels-last memory format and a one-cycle schedule."""

    def configure_models(self) -> None:
        """Build the model and convert it to channels-last."""
        super().configure_models()
        self.model.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the model to a channels-last copy of `x`."""
        return super().forward(x.contiguous(memory_format=torch.channels_last))

    def configure_optimizers(self) -> Any:
        """Return AdamW with a one-cycle schedule."""
        lr = self.hparams["lr"]
        optimizer = torch.optim.AdamW(self.parameters(), lr)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, int(self.trainer.estimated_stepping_batches))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class CompiledTask(TunedTask):
    """Adds `torch.compile`, with CUDA graphs on a GPU."""

    def configure_models(self) -> None:
        """Build the model and compile its forward pass."""
        super().configure_models()
        mode = "reduce-overhead" if torch.cuda.is_available() else None
        self._compiled_forward = torch.compile(self.model.forward, mode=mode, dynamic=False)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the compiled model in training. Validation tiles vary in size, so they run eagerly."""
        if not self.training:
            return super().forward(x)
        torch.compiler.cudagraph_mark_step_begin()
        logits: Tensor = self._compiled_forward(x.contiguous(memory_format=torch.channels_last))
        return logits


TASKS = {"defaults": DefaultTask, "tuned": TunedTask, "compiled": CompiledTask}


def create_task_and_trainer(
    variant: str,
    directory: Path,
    device: str,
    task_options: Mapping[str, Any] = _DUBAI_TASK_OPTIONS,
    **trainer_options: Any,
) -> tuple[DefaultTask, Trainer]:
    """Create the task `TASKS[variant]`, and a trainer for one epoch that logs to `directory`."""
    is_tuned = variant != "defaults"
    has_bfloat16 = device == "cuda" or torch.cpu._is_avx512_bf16_supported()  # emulation is slower than float32
    options: dict[str, Any] = {"precision": "bf16-mixed" if is_tuned and has_bfloat16 else None, "benchmark": is_tuned}
    return TASKS[variant](**task_options, ignore_index=IGNORE_INDEX), Trainer(
        accelerator=device,
        devices=1,
        max_epochs=1,
        num_sanity_val_steps=0,
        default_root_dir=directory,
        **options | trainer_options,
    )


def train_and_validate(
    variant: str, directory: Path, seed: int, steps: int, lr: float, device: str, is_timed: bool = True
) -> float:
    """Train on the crops that `baseline_data.write_training_crops` wrote to `directory`, and return the mIoU.

    Unless `is_timed`, it trains in float32, and skips the logs, autotuning and training metrics, which stall a GPU.
    """
    seed_everything(seed, verbose=False)
    task_options = _DUBAI_TASK_OPTIONS | {"lr": lr}
    trainer_options = {} if is_timed else {**QUIET_OPTIONS, "precision": None, "benchmark": False, "logger": False}
    task, trainer = create_task_and_trainer(variant, directory, device, task_options, **trainer_options)
    if not is_timed:
        task.train_metrics.forward = lambda *_: {}  # type: ignore[method-assign]
    crops = np.load(directory / f"train-{seed}.npy", "r")[: steps * BATCH_SIZE]
    train_loader = DataLoader(CropDataset(crops, np.load(directory / "statistics.npy")), BATCH_SIZE)
    trainer.fit(task, train_loader, create_validation_loader(directory))
    return task.miou


if __name__ == "__main__":
    variant, directory, seed, steps, lr, device = sys.argv[1:]
    miou = train_and_validate(variant, Path(directory), int(seed), int(steps), float(lr), device)
    Path(directory, "score.json").write_text(json.dumps(miou))
