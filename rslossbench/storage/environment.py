"""Collects the content of environment.json."""

import os
import platform
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from rslossbench._utils.resources import count_usable_cores
from rslossbench._utils.scheduling import get_peak_overlap
from rslossbench.storage.schema import RunEnvironment

_RECORDED_LIBRARIES = ("rslossbench", "torch", "segmentation-models-pytorch", "timm", "numpy", "rasterio")


def describe_environment(method_fields: Mapping[str, Any]) -> RunEnvironment:
    """Describe this machine, without a hostname, username or path, since run directories get published."""
    return RunEnvironment(
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        system=f"{platform.system()} {platform.machine()}",
        cores=os.cpu_count(),
        python=platform.python_version(),
        libraries={name: version(name) for name in _RECORDED_LIBRARIES},
        **{"threads": count_usable_cores(), "overlapped_cells": get_peak_overlap(), **method_fields},
    )
