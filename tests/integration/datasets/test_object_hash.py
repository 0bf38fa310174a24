import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = """
import functools, pathlib, threading
import kornia.augmentation as K
import numpy as np
import torch
from torchvision.transforms import v2
from rslossbench.datasets.object_hash import hash_object
from rslossbench.datasets.strict_hash import hash_object_strictly

GAIN = 2
LOCK = threading.Lock()

def scale(sample, factor=3):
    with LOCK:
        return {key: value * GAIN * factor for key, value in sample.items() if key in {"image", "mask", "a", "b"}}

def make_shift(offset):
    return lambda sample: sample + offset

class Clip(torch.nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.register_buffer("limit", torch.tensor(limit))
        self.names = {"red", "green", "blue", "nir"}

    def forward(self, image):
        return image.clamp(max=self.limit)

kornia_transform = K.AugmentationSequential(K.Normalize(0.25, 0.5), K.Resize((4, 4)), data_keys=None)
transforms = [
    functools.partial(scale, factor=5),
    make_shift(np.array([6.0])),
    v2.Compose([Clip(7.0), v2.Normalize([8.0], [1.0])]),
    kornia_transform,
]

def compute_hash():
    return hash_object(transforms, pathlib.Path("root"))

def compute_strict_hash():
    return hash_object_strictly(transforms[:3])
"""


def execute_source(source):
    Path("script.py").write_text(source)
    return runpy.run_path("script.py")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("GAIN = 2", "GAIN = 1"),
        ("factor=5", "factor=1"),
        ("value * GAIN", "value + GAIN"),
        ("[6.0]", "[1.0]"),
        ("Clip(7.0)", "Clip(1.0)"),
        ("max=self", "min=self"),
        ("[8.0]", "[1.0]"),
        ("0.25", "0.75"),
        ("(4, 4)", "(8, 8)"),
    ],
)
def test_hash_object_changes_with_code_or_parameter(old, new):
    assert execute_source(SOURCE)["compute_hash"]() != execute_source(SOURCE.replace(old, new))["compute_hash"]()


def test_hash_object_is_equal_in_another_process_and_after_call():
    import torch

    namespace = execute_source(SOURCE)
    namespace["kornia_transform"]({"image": torch.ones(1, 1, 8, 8), "mask": torch.ones(1, 1, 8, 8)})
    args = [sys.executable, "-c", f"# Other line numbers.\n{SOURCE}\nprint(compute_hash(), compute_strict_hash())"]
    output = subprocess.check_output(args, env=os.environ | {"PYTHONHASHSEED": "1"}, text=True)
    assert output.split() == [namespace["compute_hash"](), namespace["compute_strict_hash"]()]
