"""Label sets in NumPy: what the label codes of a source mean to the losses and to the scorer.

`members` is always a boolean array of shape [K, C], whose row k holds the classes that a pixel with code k may be.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rslossbench.errors import UserError

IGNORE_INDEX = -100
"""The class index of a pixel that has no single class. It is the default `ignore_index` of torch."""

UNLABELLED = 0
"""The label code of a pixel whose label set is empty."""


@dataclass(frozen=True, eq=False)
class LabelTable:
    """The meaning of one source's K label codes, of which the first is `UNLABELLED`.

    Attributes:
        members: Shape [K, C]. The classes that a pixel with each code may be.
        plain: Shape [K]. The class that each label names, with background read literally, or `IGNORE_INDEX` if the
            label is coarse or empty.
        annotated: Shape [C]. The classes that have a label of their own, and background.
    """

    members: NDArray[np.bool_]
    plain: NDArray[np.int64]
    annotated: NDArray[np.bool_]

    @classmethod
    def from_label_sets(cls, labels: Sequence[Collection[int]], num_classes: int, background: int | None) -> Self:
        """Return the table in which code k + 1 means the class indices `labels[k]`.

        A label that contains `background` also contains every class that no label names.

        Raises:
            UserError: If a class index is out of range.
        """
        members = np.zeros((len(labels) + 1, num_classes), dtype=np.bool_)
        for code, label in enumerate(labels, start=1):
            if not all(0 <= index < num_classes for index in label):
                raise UserError(f"Label {sorted(label)} has a class index outside 0 to {num_classes - 1}.")
            members[code, list(label)] = True
        plain = compute_exact_classes(members)
        annotated = np.isin(np.arange(num_classes), plain)
        if background is not None:
            members[members[:, background]] |= ~members.any(axis=0)
            annotated[background] = True
        return cls(members, plain, annotated)

    @property
    def is_fully_labelled(self) -> bool:
        """Whether every labelled pixel has exactly one class."""
        return not compute_ambiguous_mask(self.members).any()


def compute_labelled_mask(members: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return a [K] mask of the codes that allow at least one class."""
    return np.asarray(members.any(axis=1))


def compute_ambiguous_mask(members: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return a [K] mask of the codes that allow several classes."""
    return np.asarray(members.sum(axis=1) > 1)


def compute_positive_mask(members: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return a [K, C] mask that is true where code k allows only class c."""
    return members & ~compute_ambiguous_mask(members)[:, None]


def compute_negative_mask(members: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return a [K, C] mask that is true where code k is labelled and excludes class c."""
    return ~members & compute_labelled_mask(members)[:, None]


def compute_exact_classes(members: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return the only class of each of the K codes, or `IGNORE_INDEX` for a code with none or several."""
    positive = compute_positive_mask(members)
    return np.where(positive.any(axis=1), positive.argmax(axis=1), IGNORE_INDEX)


def intersect_label_sets(
    members: NDArray[np.bool_], codes: NDArray[Any], other_members: NDArray[np.bool_], other_codes: NDArray[Any]
) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
    """Combine two sources' labels of the same pixels.

    A pixel that both sources label gets the classes that both allow, which may be none. Any other pixel keeps the
    label that it has.

    Args:
        members: The first source's label sets, of shape [K, C].
        codes: The first source's indices into `members`, of any shape.
        other_members: The second source's label sets, of shape [L, C].
        other_codes: The second source's indices into `other_members`, with the shape of `codes`.

    Returns:
        The label sets, with one row for each pair of codes that occurs, and each pixel's index into them. Rows may
        repeat, and row 0 need not be `UNLABELLED`.
    """
    pairs = codes.astype(np.intp) * len(other_members) + other_codes
    is_present = np.bincount(pairs.ravel()) > 0
    first_codes, second_codes = np.divmod(np.flatnonzero(is_present), len(other_members))
    first, second = members[first_codes], other_members[second_codes]
    is_labelled_twice = compute_labelled_mask(first) & compute_labelled_mask(second)
    return np.where(is_labelled_twice[:, None], first & second, first | second), (is_present.cumsum() - 1)[pairs]
