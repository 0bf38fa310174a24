import pytest

from rslossbench.errors import UserError
from rslossbench.split_spec import expand_folds, is_random_split, normalize_split


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Random: 5.0%", "random:5%"),
        ("random:0.7%", "random:0.7%"),
        ("random:57%", "random:57%"),
        ("random:1", "random:1"),
        ("kfold", "kfold:5"),
        ("KFold:3:2", "kfold:3:2"),
    ],
)
def test_normalize_split_returns_stable_canonical_spelling(text, expected):
    assert normalize_split(text) == normalize_split(expected) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("random:0%", "above 0% and below 100%, not '0%'"),
        ("random:100%", "above 0% and below 100%"),
        ("random:nan%", "above 0% and below 100%"),
        ("random:0.05", "or a percentage such as 5%"),
        ("kfold:1", "K is a whole number from 2 to 20, not '1'"),
        ("kfold:21", "from 2 to 20"),
        ("kfold:5:6", "FOLD is a whole number from 1 to 5, not '6'"),
        ("kfold:5:0", "FOLD is a whole number from 1 to K"),
    ],
)
def test_normalize_split_with_invalid_parameter_names_valid_range(text, message):
    with pytest.raises(UserError, match=message):
        normalize_split(text)


def test_expand_folds_expands_only_kfold_without_fold():
    assert expand_folds("kfold:2") == ["kfold:2:1", "kfold:2:2"]
    assert (expand_folds("kfold:5:3"), expand_folds("random:5")) == (["kfold:5:3"], ["random:5"])


def test_is_random_split_is_false_for_folds():
    assert [is_random_split(split, "none") for split in ("kfold:5:1", "random:5%")] == [False, True]
