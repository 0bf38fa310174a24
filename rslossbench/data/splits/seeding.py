"""Enumerates permutations and combinations, so that different seeds give different splits of few items.

Independent random draws would often repeat: one seed in five holds out the same one of five images.
"""

import math
from collections.abc import Sequence
from itertools import combinations, islice

# A prime above every count is coprime to it, so its multiples visit each rank once, in a scrambled order.
_RANK_MULTIPLIER = 2**89 - 1


def get_permutation[Item](items: Sequence[Item], seed: int) -> list[Item]:
    """Return a permutation of `items`: the identity for seed 0, and another for each seed until all are used."""
    remaining, permutation, rank = list(items), [], seed * _RANK_MULTIPLIER
    while remaining:
        rank, index = divmod(rank, len(remaining))
        permutation.append(remaining.pop(index))
    return permutation


def select_two_subsets[Item](items: Sequence[Item], size: int, seed: int) -> list[Item]:
    """Return `items`, reordered to start with two disjoint subsets of `size` items. Seed 0 preserves the order.

    Consecutive seeds use every first subset before they repeat one, which is then followed by another second subset.
    """
    remaining = list(range(len(items)))
    selected: list[int] = []
    for _ in range(2):
        count = math.comb(len(remaining), size)
        subset = next(islice(combinations(remaining, size), seed * _RANK_MULTIPLIER % count, None))
        selected += subset
        remaining = [index for index in remaining if index not in subset]
        seed = sum(divmod(seed, count))
    return [items[index] for index in (*selected, *remaining)]
