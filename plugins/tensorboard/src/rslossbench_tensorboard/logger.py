"""A listener that writes TensorBoard event files. Each hook declares only the arguments that it uses."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch.utils.tensorboard import SummaryWriter

from rslossbench import Run, hookimpl

_METRIC_NAMES = ("miou", "oa", "aa", "kappa")
_MAX_NAME_BYTES = 200  # most file systems allow 255, and the run id follows


class TensorBoardLogger:
    """Logs each run's settings, curves, scores and sample predictions. View them with `tensorboard --logdir runs`.

    Args:
        folder: The log directory, with one subdirectory per run. The default is tensorboard/ in the output directory.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._log_directory = folder

    @hookimpl
    def run_started(self, run: Run) -> None:
        """Open an event file, and log the run's settings as hyperparameters."""
        log_directory = (self._log_directory or run.path.parent / "tensorboard").expanduser()
        self._last_step: int = run.settings["steps"] or 0  # a run that is only scored has no step events
        # purge_step=0 hides the events of an interrupted attempt. A run whose directory exists has finished training.
        purge_step = None if run.path.exists() else 0
        self._writer = SummaryWriter(str(_find_run_logs(log_directory, run)), purge_step=purge_step, flush_secs=10)
        # Not `add_hparams`, which declares the columns, so that TensorBoard would show only those of one run.
        hparams = {
            key: value if isinstance(value, int | float) else str(value)
            for key, value in run.settings.items()
            if value is not None
        }
        self._writer._get_file_writer().add_summary(hparams_pb(hparams, trial_id=f"{run.name} {run.id}"), 0)

    @hookimpl
    def step_finished(self, step: int, loss: float, lr: float) -> None:
        """Log the training loss and the learning rate."""
        self._last_step = step
        self._writer.add_scalar("train/loss", loss, step)
        self._writer.add_scalar("train/lr", lr, step)

    @hookimpl
    def validated(self, step: int, miou: float, iou: dict[str, float | None]) -> None:
        """Log the scores of the validation crops."""
        self._writer.add_scalar("val/crops_miou", miou, step)
        self._log_scalars("val_crops_iou", iou, step)

    @hookimpl
    def run_ended(self, run: Run, result: dict[str, Any]) -> None:
        """Log the final scores and the previews of each scored split, and close the event file."""
        with self._writer:
            for split, metrics in (("val", result["val_metrics"]), ("test", result["metrics"])):
                if not metrics:  # the split was not scored, or the run failed
                    continue
                scores = {name: metrics.get(name) for name in _METRIC_NAMES} | metrics.get("extra", {})
                self._log_scalars(split, scores, self._last_step)
                self._log_scalars(f"{split}_iou", metrics["iou"], self._last_step)
                for path in sorted(run.path.glob(f"pictures/{split}-*.png")):
                    with Image.open(path) as image:
                        pixels = np.array(image.convert("RGB"))
                    self._writer.add_image(f"predictions/{path.stem}", pixels, self._last_step, dataformats="HWC")

    def _log_scalars(self, group: str, values: dict[str, float | None], step: int) -> None:
        for name, value in values.items():
            if value is not None:
                self._writer.add_scalar(f"{group}/{name}", value, step)


def _find_run_logs(log_directory: Path, run: Run) -> Path:
    """Return the run's existing directory, which another grid may have named differently, or else a new one."""
    name = re.sub(r"[^\w.=+-]+", "_", run.name).lstrip(".").encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    return next(log_directory.glob(f"*_{run.id}"), log_directory / f"{name}_{run.id}")
