"""clDice (Shit et al. 2021, arXiv:2003.07311), which measures how much of each mask's skeleton lies in the other."""

import rslossbench


@rslossbench.hookimpl
def register_losses(register: rslossbench.Register) -> None:
    """Register the loss by its import path, so that commands that do not use it do not import torch."""
    register(
        "cldice", "rslossbench_cldice.loss:SoftClDice", summary="Soft clDice for road connectivity; use it in a sum"
    )


@rslossbench.hookimpl
def register_metrics(register: rslossbench.Register) -> None:
    """Register the metric, whose value also depends on the version of scikit-image."""
    register(
        "cldice",
        "rslossbench_cldice.metric:ClDice",
        summary="Centerline Dice, for road connectivity",
        libraries=("scikit-image",),
    )
