import numpy as np
import pytest

from rslossbench.analysis.aggregation import group_by_seed
from rslossbench.analysis.selection import rank_candidates, select_winners
from rslossbench.storage.record import RunRecord

from report_helpers import write_fake_run


def make_candidate(lr, accuracy_by_seed, **options):
    paths = [write_fake_run(lr=lr, seed=seed, val=accuracy, **options) for seed, accuracy in accuracy_by_seed.items()]
    [group] = group_by_seed(map(RunRecord, paths), {})
    return group


def get_ranking(*candidates):
    """Return the learning rate and the compared seeds of each candidate, the winner first."""
    return [(group.settings["lr"], row.seeds) for group, row in rank_candidates(candidates, "miou").items()]


@pytest.mark.parametrize("split", ["standard", "kfold:3:1"])
def test_rank_candidates_compares_common_seeds(split):
    candidates = make_candidate(1, {0: 0.8}, split=split), make_candidate(2, {0: 0.9, 1: 0.1}, split=split)
    assert get_ranking(*candidates) == [(2, [0]), (1, [0])]


@pytest.mark.parametrize(("options", "expected"), [({}, [(2, [1]), (1, [0])]), ({"holdout": "half"}, [])])
def test_rank_candidates_without_common_seed_requires_fixed_split(options, expected):
    assert get_ranking(make_candidate(1, {0: 0.5}, **options), make_candidate(2, {1: 0.9}, **options)) == expected


@pytest.mark.parametrize(
    "partitions",
    [[{"split": f"kfold:3:{fold}"} for fold in (1, 2, 3)], [{"split": "random:5", "seed": seed} for seed in range(3)]],
)
def test_select_winners_changed_scores_affect_only_their_partition(partitions):
    rng = np.random.default_rng(0)
    accuracies = np.array([rng.permutation([0.6, 0.75, 0.9]) for _ in partitions])
    for iteration in range(6):
        accuracies[iteration % 3] = np.roll(accuracies[iteration % 3], 1)
        paths = [
            write_fake_run(val=accuracy, test=1.5 - accuracy, directory=str(iteration), lr=index + 1, **options)
            for options, partition_accuracies in zip(partitions, accuracies, strict=True)
            for index, accuracy in enumerate(partition_accuracies)
        ]
        winners = select_winners(group_by_seed(map(RunRecord, paths), {}), "miou").pooled_winners
        assert [run.metadata.config.lr for run in winners.runs] == list(accuracies.argmax(axis=1) + 1)


def test_rank_candidates_without_validation_scores_has_no_winner():
    assert get_ranking(make_candidate(1, {0: None}), make_candidate(2, {0: 0.9})) == []
    assert get_ranking() == []


def test_rank_candidates_breaks_tie_by_run_id_not_test_score():
    for test_accuracies in ((0.1, 0.9), (0.9, 0.1)):
        candidates = [
            make_candidate(lr, {0: 1}, test=accuracy, directory=str(test_accuracies))
            for lr, accuracy in enumerate(test_accuracies, start=1)
        ]
        expected = sorted(candidates, key=lambda group: group.runs[0].metadata.id)
        assert list(rank_candidates(candidates, "miou")) == list(rank_candidates(candidates[::-1], "miou")) == expected
