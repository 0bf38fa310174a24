"""Tests a hypothesized ordering of methods against their paired differences."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, pairwise

from rslossbench.analysis.comparison import SuiteRow, find_row
from rslossbench.analysis.score_format import ScoreFormat
from rslossbench.storage.claims import ClaimConfig, ClaimRow


def evaluate_claim(claim: ClaimConfig, rows: Sequence[SuiteRow], percent: bool | None = None) -> Iterator[str]:
    """Evaluate a claim on one table.

    Args:
        claim: The hypothesized ordering.
        rows: Rows on the same dataset and split.
        percent: The table option of that name.

    Yields:
        The outcome for each combination of labels and modalities on which all rows of the claim have scores.
    """
    evaluated_orders = []
    claim_labels = {reference.labels for reference in claim.order}  # None stands for each of the table's labels
    claim_modalities = {reference.modalities for reference in claim.order}
    for labels, modalities in dict.fromkeys((row.labels, row.settings["modalities"]) for row in rows):
        if {labels, None} <= claim_labels:  # the claim compares other labels with these, not these with themselves
            continue
        names = {}
        for reference in claim.order:
            if row := find_row(rows, reference.method, reference.labels or labels, reference.modalities or modalities):
                names[row] = _format_row_name(row.method, reference, len(claim_modalities) > 1)
        order = list(names)
        if len(order) < len(claim.order) or order in evaluated_orders:
            continue
        evaluated_orders.append(order)
        subject = f"{claim.name} ({' < '.join(names.values())})"
        if None in claim_labels and any(row.labels != "full" for row in rows):
            subject += f" under {labels} labels"
        has_several_modalities = len({row.settings["modalities"] for row in rows}) > 1
        if has_several_modalities if None in claim_modalities else len(claim_modalities) == 1:
            subject += f" on {modalities if None in claim_modalities else claim.order[0].modalities}"
        collapse_notes = (
            f"{name} has collapsed on {len(row.collapsed_seeds)} of {len(row.runs)} {'runs' if row.folds else 'seeds'}."
            for row, name in names.items()
            if row.collapsed_seeds
        )
        yield "\n  ".join([f"{subject} {_format_outcome(names, percent)}", *collapse_notes])
    if not evaluated_orders:
        yield f"{claim.name} is not evaluated: not all of its rows were run."


def _format_row_name(method: str, reference: ClaimRow, shows_modalities: bool) -> str:
    details = [reference.modalities if shows_modalities else None, reference.labels and f"{reference.labels} labels"]
    return " on ".join(filter(None, [method, " with ".join(filter(None, details))]))


def _format_outcome(names: Mapping[SuiteRow, str], percent: bool | None) -> str:
    """Compare every pair of rows. `names` holds their display names, in the hypothesized order."""
    first_row = next(iter(names))
    if first_row.split == "val" and len({row.labels for row in names}) > 1:
        return "is not evaluated: validation scores under different labels are not comparable."
    differences = {}
    for lower, higher in combinations(names, 2):
        difference = higher.compute_difference(lower)
        if difference is None:
            return "is not evaluated: its rows have no seed in common."
        differences[lower, higher] = difference
    adjacent_pairs = list(pairwise(names))
    reversed_pairs = [pair for pair, difference in differences.items() if difference.verdict == "worse"]
    if reversed_pairs:
        lines = ["did not hold."]
    elif list(names)[-1].collapsed_seeds:
        lines = ["is not confirmed, since a collapsed method cannot rank first."]
    elif all(differences[pair].verdict == "better" for pair in adjacent_pairs):
        lines = ["held."]
    else:
        has_one_seed = any(differences[pair].verdict == "needs 2 seeds" for pair in adjacent_pairs)
        is_ordered = all(differences[pair].mean > 0 for pair in adjacent_pairs)
        order = "though the means are in that order" if is_ordered else "and the means are in another order"
        lines = [f"is not confirmed{' by one seed' * has_one_seed}, {order}."]
    score_format = ScoreFormat.for_metric(first_row.metric, percent)
    for lower, higher in dict.fromkeys([*adjacent_pairs, *reversed_pairs]):
        difference = differences[lower, higher]
        interval = score_format.format_difference(difference)
        lines.append(f"{names[higher]} against {names[lower]}: {difference.verdict}, {interval}")
    means = (f"{names[row]} {score_format.format(row.score)}" for row in sorted(names, key=lambda row: row.score))
    return "\n  ".join([*lines, f"Means, lowest first: {', '.join(means)}."])
