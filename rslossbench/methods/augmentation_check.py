"""Runs the augmentations of a run on one batch, so that an invalid run is detected before any run trains."""

from rslossbench.data.scenes import TrainingData
from rslossbench.errors import Unsuitable
from rslossbench.methods.network import NetworkMethod
from rslossbench.models.patch.base import DescribingNetwork


def dry_run_augmentations(method: NetworkMethod, data: TrainingData) -> None:
    """Load the first training batch of `method`, whose `augment` is neither "flips" nor "none".

    Raises:
        Unsuitable: If the augmentations do not apply to the network, the crop size or the bands.
        UserError: If an option or the result of an augmentation is invalid.
    """
    if not hasattr(method, "network"):
        method.build_network(seed=0, for_training=False)
    if isinstance(method.network.network, DescribingNetwork):
        raise Unsuitable(
            f"{method.config.model} trains on precomputed features of single pixels, so it cannot use "
            f"--augment {method.config.augment}. Use --augment none."
        )
    method.create_batch_loader(data, seed=0)[0]
