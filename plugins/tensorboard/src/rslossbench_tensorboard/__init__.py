"""Registers a TensorBoard listener with rslossbench."""

import rslossbench


@rslossbench.hookimpl
def register_listeners(register: rslossbench.Register) -> None:
    """Register the listener by its import path, so that commands that do not use it do not import TensorBoard."""
    register(
        "tensorboard",
        "rslossbench_tensorboard.logger:TensorBoardLogger",
        summary="Logs curves and scores for TensorBoard",
    )
