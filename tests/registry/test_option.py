from pathlib import Path

import pytest

from rslossbench import UserError
from rslossbench.registry.registry import get_registry

SUM = "marginal+0.5*mine.py:loss"


@pytest.fixture(autouse=True)
def _write_loss_file():
    Path("mine.py").write_text("def loss(logits, labels, power=2.0, count=1, square=True, alpha: float = None): ...")


def serialize_option(name, value):
    key = f"mine.py:loss.{name}"
    return get_registry().get("loss", SUM).serialize_options({key: value})[key]


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [("power", 3, 3.0), ("power", [1, 2], [1, 2]), ("count", 3.0, 3), ("count", 0.5, 0.5), ("square", "no", False)],
)
def test_loss_option_without_annotation_takes_type_of_default(name, value, expected):
    assert repr(serialize_option(name, value)) == repr(expected)


@pytest.mark.parametrize(("name", "value"), [("power", "abc"), ("count", True), ("square", 2), ("alpha", True)])
def test_loss_option_of_wrong_type_is_rejected(name, value):
    with pytest.raises(UserError, match=f"{name}.* cannot be"):
        serialize_option(name, value)


def test_parse_options_of_sum_resolves_keys_and_checks_types():
    parse_options = get_registry().get("loss", "dice+tversky").parse_options
    assert parse_options({"dice.smooth": "5", "smooth": 1}) == {"dice.smooth": 5, "tversky.smooth": 1}
    with pytest.raises(UserError, match=r"'dice\.smooth' \(float\) cannot be 'abc'"):
        parse_options({"smooth": "abc"})
