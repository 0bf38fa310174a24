"""Saves and loads training state, so that an interrupted run resumes."""

import hashlib
import io
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from shutil import rmtree
from typing import Any

import torch

from rslossbench._utils.filesystem import write_bytes_durably
from rslossbench._utils.scheduling import read_clock, release_host_lock
from rslossbench.errors import UserError, format_error
from rslossbench.training.device import DeviceConfig

_CHECKSUM_BYTES = 32


@dataclass
class CheckpointManager:
    """Keeps one checkpoint file for each training of a run, that is, for each of its stages and networks.

    A file is the output of `torch.save` followed by its SHA-256, since `torch.load` does not verify tensor data.

    Attributes:
        directory: The directory of the files, which are numbered in the order of the trainings.
        run_id: The id of the run. A checkpoint with another id is ignored.
        interval_seconds: The wall time between checkpoints.
        log_message: Receives the messages for the user.
        resumed_seconds: The training time that the loaded checkpoints account for.
    """

    directory: Path
    run_id: str
    interval_seconds: float
    log_message: Callable[[str], None]
    resumed_seconds: float = 0
    _training_count: int = 0
    _signature: list[str] = field(default_factory=list)
    _last_save_wall_time: float = field(default_factory=time.monotonic)
    _last_save_run_time: float = field(default_factory=read_clock)

    @property
    def _path(self) -> Path:
        return self.directory / f"{self._training_count}.pt"

    def load_next(self, device_config: DeviceConfig) -> dict[str, Any] | None:
        """Advance to the run's next training, and return its saved state, or None if there is no usable one."""
        self._training_count += 1
        self._signature = [self.run_id, self._path.name, device_config.precision, str(device_config.memory_format)]
        if not self._path.exists():
            return None
        try:
            state: dict[str, Any] = torch.load(self._read_verified_file(), "cpu", weights_only=True)
            if state.get("signature") != self._signature:
                return None
        except Exception as error:  # torch raises many exception types for a corrupt file
            self.log_message(f"Cannot use {self._path} ({format_error(error)}). Training restarts from step 0.")
            return None
        self.log_message(f"Resuming from step {state['step']:,}.")
        self.resumed_seconds += state["seconds"]
        return state

    def _read_verified_file(self) -> io.BytesIO:
        content = self._path.read_bytes()
        if hashlib.sha256(memoryview(content)[:-_CHECKSUM_BYTES]).digest() != content[-_CHECKSUM_BYTES:]:
            raise UserError("it is damaged, and does not match its checksum")
        buffer = io.BytesIO(content)
        buffer.truncate(len(content) - _CHECKSUM_BYTES)
        return buffer

    def remove_all(self) -> None:
        """Delete the checkpoints of all trainings of the run."""
        rmtree(self.directory, ignore_errors=True)

    def is_due(self, is_last_step: bool) -> bool:
        """Return whether to save now. The interval is shorter at the last step, since scoring has no checkpoints."""
        if is_last_step and read_clock() - self._last_save_run_time >= self.interval_seconds / 10:
            return True
        return time.monotonic() - self._last_save_wall_time >= self.interval_seconds

    def save(self, state: dict[str, Any]) -> None:
        """Replace the current training's checkpoint atomically. A failure is logged, not raised."""
        try:
            buffer = io.BytesIO()
            torch.save({**state, "signature": self._signature}, buffer)
            with release_host_lock():
                buffer.write(hashlib.sha256(buffer.getbuffer()).digest())
                write_bytes_durably(self._path, buffer.getbuffer())
        except Exception as error:  # a full disk, or plugin state that cannot be serialized
            self.log_message(f"Cannot save {self._path} ({format_error(error)}). Training continues.")
        self._last_save_wall_time = time.monotonic()
        self._last_save_run_time = read_clock()
