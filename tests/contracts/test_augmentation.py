import re
from pathlib import Path

import pytest

import rslossbench

from augmentation_helpers import FULL_CHAIN

TEMPLATE = """
import dataclasses, numpy, torch

def augment(images, target):
    return {}
"""


def test_check_accepts_built_in_chain():
    rslossbench.check(FULL_CHAIN)


@pytest.mark.parametrize(
    ("expression", "failed_checks"),
    [
        ("images.flip(1), dataclasses.replace(target, codes=target.codes.flip(1))", []),
        ("images[:, 1:], target", ["shape"]),
        ("images.flip(1), target", ["label alignment"]),
        ("images.nan_to_num(), target", ["nodata"]),
        ("images - images.mean(dim=(1, 2), keepdim=True), target", ["nodata"]),
        ("images + numpy.random.default_rng().random(), target", ["reproducibility"]),
    ],
)
def test_check_reports_only_violated_requirement(expression, failed_checks, cli):
    Path("custom.py").write_text(TEMPLATE.format(expression))
    output = cli("plugins check custom.py:augment", status=len(failed_checks)).stdout
    assert "passed augmentation 'custom.py:augment'" in output
    assert re.findall(r"FAILED .*?, (.*?):", output) == failed_checks
