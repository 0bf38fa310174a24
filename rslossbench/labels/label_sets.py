"""The target of every loss: for each pixel, the set of classes that its label allows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from rslossbench.errors import UserError
from rslossbench.labels.table import IGNORE_INDEX, UNLABELLED, LabelTable


@dataclass(frozen=True, eq=False)
class LabelSets:
    """The label sets of a batch: for each pixel, the set of classes that its label allows.

    An exact label is a set of one class, and an ignored pixel has the empty set. In a source that annotates only
    buildings, the label "background" is the set of all other classes. Create instances with `from_annotated`,
    `from_labels` or `from_coarse`. Most losses need only `mask`, `labelled` and `labels`.

    The sets are stored as one integer code per pixel and one small table per sample. In the shapes, `N` is the batch
    size, `C` the number of classes and `K` the number of codes. `H, W` stands for zero or more spatial dimensions.

    Attributes:
        codes: int64 tensor of shape `[N, H, W]`: each pixel's row in the tables of its sample. Row 0 is the empty set.
        members: Boolean tensor of shape `[N, K, C]`: the classes in the set of each code.
        plain: int64 tensor of shape `[N, K]`: the class index of each code, as `labels` defines it.
        annotated: Boolean tensor of shape `[N, C]`: the classes that each sample's source annotates, including
            background.
        background: The index of the background class, or None if there is none.

    Examples:
        A source that annotates buildings (1) but not roads (2), with a background, a building and an ignored pixel:

        >>> target = LabelSets.from_annotated(torch.tensor([[[0, 1, -100]]]), torch.tensor([[True, True, False]]))
        >>> target.mask[0, :, 0].T.tolist()
        [[True, False, True], [False, True, False], [False, False, False]]
    """

    codes: Tensor
    members: Tensor
    plain: Tensor
    annotated: Tensor
    background: int | None

    @classmethod
    def from_annotated(
        cls, labels: Tensor, annotated: Tensor, background: int | None = 0, *, check: bool = True
    ) -> Self:
        """Create the label sets of samples whose sources annotate different classes.

        Args:
            labels: Class indices of shape `[N, H, W]`, with -100 for ignored pixels.
            annotated: Boolean tensor of shape `[N, C]`: the classes that each sample's source annotates.
            background: The index of the class that means "none of the annotated classes". Its label set also contains
                the unannotated classes. With None, every label is exact.
            check: Whether to validate the values of `labels`, which synchronizes with a GPU.

        Returns:
            The label sets, on the device of `labels`.

        Raises:
            UserError: If `labels` has a floating-point dtype, `annotated` has the wrong shape or `background` is out of
                range. With `check`, also if a label is out of range or not annotated.
        """
        annotated = torch.as_tensor(annotated, device=labels.device).bool()
        if annotated.ndim != 2 or annotated.shape[:1] != labels.shape[:1]:
            raise UserError(
                f"annotated must be [N, C] for labels of shape {list(labels.shape)}, not {list(annotated.shape)}."
            )
        batch_size, num_classes = annotated.shape
        _validate_background(background, num_classes)
        class_indices = torch.arange(num_classes, device=labels.device)
        members = (class_indices[:, None] == class_indices).expand(batch_size, -1, -1)
        if background is not None:
            is_background = class_indices == background
            annotated = annotated | is_background
            members = members | (is_background[:, None] & ~annotated[:, None])
        label_sets = cls(
            codes=_encode_labels(labels, num_classes, check),
            members=F.pad(members, (0, 0, 1, 0)),
            plain=F.pad(class_indices, (1, 0), value=IGNORE_INDEX).expand(batch_size, -1),
            annotated=annotated,
            background=background,
        )
        if check and (is_unannotated := label_sets.lookup(F.pad(~annotated, (1, 0)))).any():
            index = tuple(is_unannotated.nonzero()[0].tolist())
            raise UserError(
                f"Sample {index[0]} has pixels of class {int(labels[index])}, but annotated is False for that class. "
                "Mark the class as annotated, or relabel those pixels as background."
            )
        return label_sets

    @classmethod
    def from_labels(cls, labels: Tensor, num_classes: int, *, check: bool = True) -> Self:
        """Create the label sets of fully labelled samples, in which every label is exact.

        Args:
            labels: Class indices of shape `[N, H, W]`, with -100 for ignored pixels.
            num_classes: The number of classes, `C`.
            check: Whether to validate the values of `labels`, which synchronizes with a GPU.

        Returns:
            The label sets, on the device of `labels` and without a background class.

        Raises:
            UserError: If `labels` has a floating-point dtype or, with `check`, a value that is out of range.
        """
        if check:
            _validate_range(labels, num_classes)
        annotated = torch.ones(len(labels), num_classes, dtype=torch.bool, device=labels.device)
        return cls.from_annotated(labels, annotated, background=None, check=False)

    @classmethod
    def from_coarse(
        cls,
        labels: Tensor,
        sets: Sequence[int | Collection[int]],
        num_classes: int,
        background: int | None = 0,
        *,
        check: bool = True,
    ) -> Self:
        """Create the label sets of samples from one source whose labels can denote several classes.

        Args:
            labels: Indices into `sets`, of shape `[N, H, W]`, with -100 for ignored pixels.
            sets: The class or classes that each label value denotes. With `[0, 1, [0, 2]]`, the value 2 means
                "class 0 or class 2".
            num_classes: The number of classes, `C`.
            background: The index of the background class, or None. A set that contains background also contains every
                class that does not occur in `sets`.
            check: Whether to validate the values of `labels`, which synchronizes with a GPU.

        Returns:
            The label sets, on the device of `labels`.

        Raises:
            UserError: If `labels` has a floating-point dtype, or `background` or a class in `sets` is out of range.
                With `check`, also if a label is not an index into `sets`.
        """
        _validate_background(background, num_classes)
        class_sets = [[classes] if isinstance(classes, int) else classes for classes in sets]
        label_table = LabelTable.from_label_sets(class_sets, num_classes, background)
        return cls.from_label_table(_encode_labels(labels, len(sets), check), label_table, background)

    @classmethod
    def from_label_table(cls, codes: Tensor, label_table: LabelTable, background: int | None) -> Self:
        """Create the label sets of samples from one loaded source. The arguments are not validated.

        Args:
            codes: int64 tensor of shape `[N, H, W]` with row indices of `label_table`.
            label_table: The label table of the source.
            background: The index of the background class, or None.

        Returns:
            The label sets, on the device of `codes`.
        """
        members, plain, annotated = (
            torch.from_numpy(array).to(codes.device).expand(len(codes), *array.shape)
            for array in (label_table.members, label_table.plain, label_table.annotated)
        )
        return cls(codes, members, plain, annotated, background)

    @classmethod
    def cat(cls, parts: Sequence[Self]) -> Self:
        """Concatenate batches along the batch dimension.

        Args:
            parts: Batches with the same number of classes, spatial shape and device. They may come from different
                sources and constructors.

        Returns:
            One batch, whose tables are padded with empty sets to the largest `K`.

        Raises:
            UserError: If two batches have different background classes.
        """
        backgrounds = {part.background for part in parts if part.background is not None}
        if len(backgrounds) > 1:
            raise UserError(f"All parts must have the same background class, not {sorted(backgrounds)}.")
        code_count = max(part.plain.shape[1] for part in parts)
        members, plain = [], []
        for part in parts:
            padding = code_count - part.plain.shape[1]
            members.append(F.pad(part.members, (0, 0, 0, padding)))
            plain.append(F.pad(part.plain, (0, padding), value=IGNORE_INDEX))
        return cls(
            codes=torch.cat([part.codes for part in parts]),
            members=torch.cat(members),
            plain=torch.cat(plain),
            annotated=torch.cat([part.annotated for part in parts]),
            background=next(iter(backgrounds), None),
        )

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        """Move all tensors to a device.

        Args:
            device: The destination device.
            non_blocking: Whether to copy asynchronously if possible, as in `torch.Tensor.to`.

        Returns:
            A new instance. It shares the tensors that are already on `device`.
        """
        tensors = {name: tensor.to(device, non_blocking=non_blocking) for name, tensor in self.get_tensors().items()}
        return replace(self, **tensors, background=self.background)

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the attributes that are tensors, by name. The first dimension of each is the batch."""
        return {field.name: value for field in fields(self) if isinstance(value := getattr(self, field.name), Tensor)}

    @property
    def num_classes(self) -> int:
        """The number of classes, `C`."""
        return self.annotated.shape[1]

    @cached_property
    def labels(self) -> Tensor:
        """Class indices of shape `[N, H, W]`. Background counts as exact, and coarse and ignored pixels are -100."""
        return self.lookup(self.plain)

    @property
    def labelled(self) -> Tensor:
        """Boolean tensor of shape `[N, H, W]`: whether the pixel is not ignored."""
        return self.codes != UNLABELLED

    @property
    def mask(self) -> Tensor:
        """Boolean tensor of shape `[N, C, H, W]`: whether the class is in the pixel's label set."""
        return self.lookup(self.members)

    @cached_property
    def positive(self) -> Tensor:
        """Boolean table of shape `[N, K, C]`: whether the code's set contains this class and no other."""
        return self.members & (self.members.sum(dim=2, keepdim=True) == 1)

    @cached_property
    def negative(self) -> Tensor:
        """Boolean table of shape `[N, K, C]`: whether the code's set is nonempty and excludes this class."""
        return ~self.members & self.members.any(dim=2, keepdim=True)

    def count(self, table: Tensor) -> Tensor:
        """Count, for each sample and class, the pixels whose code is true in `table`.

        Args:
            table: Boolean tensor of shape `[N, K, C]`, such as `positive`.

        Returns:
            An int64 tensor of shape `[N, C]`.
        """
        return (self._pixel_counts[:, :, None] * table).sum(dim=1)

    @cached_property
    def _pixel_counts(self) -> Tensor:
        """The number of pixels with each code, of shape `[N, K]`."""
        codes = self.codes.reshape(len(self.codes), -1)
        return codes.new_zeros(self.plain.shape).scatter_add_(1, codes, codes.new_ones(()).expand_as(codes))

    def lookup(self, table: Tensor) -> Tensor:
        """Index a table with the code of each pixel.

        Computing on the small tables and looking up the result once is much faster than computing on every pixel.

        Args:
            table: Values of shape `[N, K]` or `[N, K, C]`, in any dtype.

        Returns:
            A tensor of shape `[N, H, W]` or `[N, C, H, W]`, respectively.
        """
        batch_size, *spatial_shape = self.codes.shape
        codes = self.codes.reshape(batch_size, -1)
        if table.ndim == 2:
            return table.gather(1, codes).view(self.codes.shape)
        values = table.transpose(1, 2).gather(2, codes[:, None].expand(-1, table.shape[2], -1))
        return values.view(batch_size, -1, *spatial_shape)


def _validate_background(background: int | None, num_classes: int) -> None:
    if background is not None and not 0 <= background < num_classes:
        raise UserError(f"background must be a class index from 0 to {num_classes - 1}, or None, not {background}.")


def _validate_range(labels: Tensor, value_count: int) -> None:
    labels = _cast_to_int64(labels)
    minimum, maximum = torch.aminmax(labels)
    if minimum == IGNORE_INDEX:
        minimum = labels.masked_fill(labels == IGNORE_INDEX, 0).amin()
    if minimum < 0 or maximum >= value_count:
        raise UserError(
            f"labels contains the value {int(minimum if minimum < 0 else maximum)}. "
            f"Use 0 to {value_count - 1}, and {IGNORE_INDEX} for ignored pixels."
        )


def _cast_to_int64(labels: Tensor) -> Tensor:
    if labels.is_floating_point():
        raise UserError(f"labels must contain integer class indices, not {labels.dtype}.")
    return labels.long()


def _encode_labels(labels: Tensor, value_count: int, check: bool) -> Tensor:
    """Return the code of each label: its value plus 1, or `UNLABELLED` for an ignored pixel."""
    if check:
        _validate_range(labels, value_count)
    return (_cast_to_int64(labels) + 1).clamp_(min=UNLABELLED)
