"""Selects the label of each feature of a layer by the value of one of its attributes."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rslossbench.data.io.masks import WILDCARD_KEY
from rslossbench.data.io.vector.shapes import Label
from rslossbench.data.io.vector.vector_file import ENCODING_HINT, normalize_attribute_value
from rslossbench.errors import UserError

_MAX_LISTED_VALUES = 5


class LabelSelector:
    """Maps normalized attribute values to labels.

    Attributes:
        field: The name of the attribute, if it was specified.
        keys: The normalized attribute values, and possibly `WILDCARD_KEY`.
        labels: The label of each key.
        is_constant: Whether every feature has the same label regardless of its attributes.
    """

    def __init__(self, label: Label | None, field: str | None, labels: Mapping[Any, Label] | None, name: str) -> None:
        if label is not None and field is None and not labels:
            labels_by_key = {WILDCARD_KEY: label}
        elif label is None and labels:
            labels_by_key = {normalize_attribute_value(value): labels[value] for value in labels}
        else:
            raise UserError(f"For {name}, specify either label, or field and labels.")
        self.field, self.is_constant = field, label is not None
        self.keys, self.labels = list(labels_by_key), list(labels_by_key.values())
        self._indices = {key: index for index, key in enumerate(self.keys)}
        self._name = name

    @property
    def wildcard_indices(self) -> list[int]:
        """The index in `labels` of the key "*", if `labels` was specified with it."""
        return [self._indices[WILDCARD_KEY]] if WILDCARD_KEY in self._indices and not self.is_constant else []

    def get_label_indices(self, values: Sequence[str]) -> NDArray[np.intp]:
        """Return the index in `labels` of each value. Raises `UserError` if no key matches a value."""
        wildcard_index = self._indices.get(WILDCARD_KEY)
        unknown_counts = Counter(value for value in values if value not in self._indices)
        if wildcard_index is None and unknown_counts:
            text = ", ".join(
                f"{value!r} ({count:,} geometries)" for value, count in unknown_counts.most_common(_MAX_LISTED_VALUES)
            )
            subject = f"The field {self.field!r} of {self._name}" if self.field else self._name
            hint = "" if text.isascii() else f" If the values are garbled: {ENCODING_HINT}"
            raise UserError(
                f"{subject} contains {text}, which no key of labels matches. Map each value to a class, to the "
                f"background class or to 'ignore'; the key '*' matches all other values.{hint}"
            )
        return np.array([self._indices.get(value, wildcard_index) for value in values], dtype=np.intp)

    def validate_encoding(self, values: Collection[str], encoding: str | None, is_unicode: bool) -> list[str]:
        """Detect values that would match "*" only because they are decoded wrongly.

        Args:
            values: The values of the files that were decoded in the same way.
            encoding: The encoding that the user specified.
            is_unicode: Whether the files are Unicode by definition, unlike a shapefile.

        Returns:
            A warning instead of an error, if no choice of encoding is in doubt.
        """
        keys = {key for key in self.keys if not key.isascii()}
        non_ascii_values = {value for value in values if not value.isascii()}
        unmatched_values = non_ascii_values - keys
        for key in sorted(keys):
            if encoding and normalize_attribute_value(key.encode().decode(encoding, "ignore")) in unmatched_values:
                raise UserError(
                    f"In {self._name}, {key!r} is stored as UTF-8, but encoding = {encoding!r}. Remove encoding, "
                    "or use a separate entry of vectors for the UTF-8 files."
                )
        if not keys or not unmatched_values or keys & non_ascii_values:
            return []
        key_text, value_text = (
            ", ".join(map(repr, sorted(texts)[:_MAX_LISTED_VALUES])) for texts in (keys, unmatched_values)
        )
        mismatch = f"no value matches the keys {key_text} of labels, and no key matches the values {value_text}"
        if is_unicode and not encoding:
            return [f"In {Path(self._name).name}, {mismatch}. If these are garbled, export them in the right encoding."]
        raise UserError(
            f"In {self._name}, {mismatch}, so the text may be decoded wrongly. {ENCODING_HINT} "
            "If the values are right, remove those keys."
        )
