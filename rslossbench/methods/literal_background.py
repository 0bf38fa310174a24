"""Determines whether a method learns the classes that a source does not annotate as background."""

from contextlib import suppress
from functools import partial

from rslossbench.data.scenes import TrainingData
from rslossbench.labels.table import LabelTable
from rslossbench.methods.base import EstimatorMethod, Method
from rslossbench.methods.ensemble import EnsembleMethod


def takes_background_literally(method: Method, data: TrainingData) -> bool:
    """Return whether `method`, fitted on `data`, treated a background label that allows other classes as exact."""
    if isinstance(method, EnsembleMethod):
        return any(takes_background_literally(member, data) for member in method.members)
    background = data.background
    if background is None:
        return False
    partial_tables = [
        source.label_table for source in data.train if _has_partial_background(source.label_table, background)
    ]
    if not partial_tables:
        return False
    if isinstance(method, EstimatorMethod):
        return not method.reads_label_sets

    from rslossbench.methods.loss_probe import penalizes_unannotated_classes
    from rslossbench.methods.network import NetworkMethod

    if not isinstance(method, NetworkMethod):  # a per-class network has exact binary labels
        return False
    tables = list(dict.fromkeys([*partial_tables, *(source.label_table for source in data.train)]))
    # A plugin loss that fails on the synthetic batch must not discard the trained network.
    with suppress(Exception):
        make_loss = partial(method.make_loss, data.classes)
        return penalizes_unannotated_classes(make_loss, tables, background, method.device_config)
    return False


def _has_partial_background(table: LabelTable, background: int) -> bool:
    return bool((table.members[table.plain == background].sum(axis=1) > 1).any())
