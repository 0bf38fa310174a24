"""Measures whether a loss takes the background of a partially labelled source literally."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from rslossbench.labels.label_sets import LabelSets
from rslossbench.labels.table import LabelTable
from rslossbench.losses.adapter import WeightedSum
from rslossbench.training.device import DeviceConfig

_BLOCK_SIZE = 4
_BLOCKS_PER_SIDE = 16  # enough blocks for every label code
_MAX_SAMPLES = 8
_LOGIT_MARGIN = 10.0
_MIN_PENALTY_RATIO = 0.05


def penalizes_unannotated_classes(
    make_loss: Callable[[], nn.Module], tables: Sequence[LabelTable], background: int, device_config: DeviceConfig
) -> bool:
    """Return whether a term of a loss penalizes an unannotated class on pixels that are labelled as background.

    The penalty for that prediction is compared with the penalty under exact labels, where it is an error. The
    attributes that a loss reads would not decide this: `pl` reads `target.labels`, and has no such penalty.

    Args:
        make_loss: Creates the loss. Each evaluation gets a new instance, since a loss may have state.
        tables: The label tables of the training sources, those with a partial background label first.
        background: The index of the background class.
        device_config: The device of the loss.
    """
    device = device_config.device
    target = LabelSets.cat([_make_sample(table, background) for table in tables[:_MAX_SAMPLES]]).to(device)
    is_plain_class = target.plain[..., None] == torch.arange(target.num_classes, device=device)
    exact_members = torch.where(is_plain_class.any(dim=2, keepdim=True), is_plain_class, target.members)
    exact_target = replace(target, members=exact_members, annotated=torch.ones_like(target.annotated))

    correct_logits = -_LOGIT_MARGIN * ~exact_target.mask
    is_raised = target.mask & ~exact_target.mask
    # Only one row of each block, so that a penalty on implausibly large areas does not count.
    is_raised &= torch.arange(is_raised.shape[2], device=device)[:, None] % _BLOCK_SIZE == 0
    raised_logits = correct_logits.masked_fill(is_raised, _LOGIT_MARGIN)

    def evaluate_terms(logits: Tensor, labels: LabelSets) -> Tensor:
        with device_config.fork_rng(0):
            terms = list(_iter_terms(make_loss().to(device)))
            return torch.tensor([term(logits.clone().requires_grad_(), labels).item() for term in terms])

    penalties, exact_penalties = (
        evaluate_terms(raised_logits, labels) - evaluate_terms(correct_logits, labels)
        for labels in (target, exact_target)
    )
    return bool(((exact_penalties > 0) & (penalties > _MIN_PENALTY_RATIO * exact_penalties)).any())


def _make_sample(table: LabelTable, background: int) -> LabelSets:
    """Return one image of square blocks that has every label of `table`."""
    blocks = torch.arange(_BLOCKS_PER_SIDE**2).view(1, _BLOCKS_PER_SIDE, -1) % max(len(table.plain) - 1, 1)
    codes = (blocks + 1).clamp(max=len(table.plain) - 1)
    codes = codes.repeat_interleave(_BLOCK_SIZE, dim=1).repeat_interleave(_BLOCK_SIZE, dim=2)
    return LabelSets.from_label_table(codes, table, background)


def _iter_terms(loss: nn.Module) -> Iterator[nn.Module]:
    if isinstance(loss, WeightedSum):
        yield from (term for weight, term in zip(loss.weights, loss.losses, strict=True) if weight)
    else:
        yield loss
