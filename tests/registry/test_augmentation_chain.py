from pathlib import Path

import pytest

from rslossbench import UserError
from rslossbench.registry.registry import get_registry


def test_chain_name_orders_only_the_terms_that_have_a_fixed_position():
    Path("a.py").write_text("def blur(images, target): ...")
    chain = get_registry().get("augment", "cutmix+a.py:blur + Color+rotation+flips+scale")
    assert chain.name == "flips+scale+rotation+a.py:blur+color+cutmix"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("flips+colour", "Unknown augmentation 'colour'. Did you mean 'color'"),
        ("flips+", "Cannot parse --augment"),
        ("+", "Cannot parse --augment"),
        ("scale+Scale", "Cannot parse --augment"),
        ("none+color", "Cannot parse --augment"),
        ("flips+a.py", "that is the augmentation, as in a.py:MyName"),
    ],
)
def test_chain_with_invalid_term_is_rejected(name, message):
    with pytest.raises(UserError, match=message):
        get_registry().get("augment", name)
