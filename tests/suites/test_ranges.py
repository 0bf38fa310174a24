import pytest

from rslossbench.errors import UserError
from rslossbench.storage.tuning import SearchRange
from rslossbench.suites.ranges import parse_ranges

LOG_RANGE = SearchRange(1e-4, 1e-2, log=True)


@pytest.mark.parametrize(
    ("raw_ranges", "expected"),
    [
        ("lr=1e-4:1e-2:log", {"lr": LOG_RANGE}),
        ({"lr": (1e-4, 1e-2, "log")}, {"lr": LOG_RANGE}),
        ({"LR": {"low": 1e-4, "high": 1e-2, "log": True}}, {"lr": LOG_RANGE}),
        ({"loss": {"dice": {"smooth": {"low": 0, "high": 0.5}}}}, {"loss.dice.smooth": SearchRange(0, 0.5)}),
        (["batch-size=8,16"], {"batch_size": SearchRange(choices=[8, 16])}),
        ("schedule=constant,one-cycle", {"schedule": SearchRange(choices=["constant", "one-cycle"])}),
        ("model.neighbourhood=1,[3,5]", {"model.neighbourhood": SearchRange(choices=[1, [3, 5]])}),
    ],
)
def test_parse_ranges_each_syntax_gives_range(raw_ranges, expected):
    assert parse_ranges(raw_ranges) == expected


def test_parse_ranges_run_option_type_decides_integers():
    ranges = parse_ranges(["weight_decay=0:1", "steps=1e2:1e3"])
    assert (ranges["weight_decay"].is_integer, ranges["steps"].is_integer) == (False, True)


@pytest.mark.parametrize(
    ("raw_ranges", "message"),
    [
        ("lr", "The range of lr: '' is not a range"),
        ("lr=0.1", "'0.1' is not a range"),
        ("lr=0.1:inf", "'0.1:inf' is not a range"),
        ("lr=0.1:1:lin", "'0.1:1:lin' is not a range"),
        ("lr=1:0.1", "must be below the upper bound"),
        ("lr=0:1", "--lr takes a number above 0"),
        ("loss.weight=0:1:log", "needs a lower bound above 0"),
        ("seed=0:4", "Unknown option to tune 'seed'"),
        ("dataset.size=1:4", "Unknown option to tune 'dataset.size'"),
        (["lr=1:2", "lr=2:3"], "two ranges for lr"),
        ({"lr": {"low": 1}}, "Expected the keys low, high"),
    ],
)
def test_parse_ranges_invalid_range_names_cause(raw_ranges, message):
    with pytest.raises(UserError, match=message):
        parse_ranges(raw_ranges)
