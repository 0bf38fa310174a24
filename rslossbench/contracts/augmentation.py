"""The contract of an augmentation, checked on synthetic scenes in which each label set has its own color."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rslossbench.augmentations.mixing import MixedLabelSets
from rslossbench.contracts import CLASS_NAMES, Checks
from rslossbench.data.sampling import CropSampler
from rslossbench.data.scenes import Imagery, LabelledScene, LabelledSource, TrainingData
from rslossbench.errors import UserError
from rslossbench.labels.label_sets import LabelSets
from rslossbench.labels.table import LabelTable
from rslossbench.registry.component import Component
from rslossbench.training.augmenter import Augmenter
from rslossbench.training.batches import BatchLoader
from rslossbench.training.device import DeviceConfig

type _LoaderFactory = Callable[..., BatchLoader]

_STEPS = range(6)
_BLOCK_SIZE = 12
_MIN_EXPLAINED_VARIANCE = 0.5  # low enough for interpolation and moderate noise


def build_augmentation_checks(component: Component, options: Mapping[str, Any]) -> Checks:
    """Return the checks of an augmentation or chain that is created with `options`."""

    def create_loader(has_nodata: bool = False) -> BatchLoader:
        sources = [_make_source(class_index, has_nodata) for class_index in (1, 2)]
        data, device_config = TrainingData(CLASS_NAMES, 0, sources, []), DeviceConfig.select("cpu")
        augmenter = Augmenter(component, options, data.bands, partial(data.sample_training_pixels, 4096), device_config)
        return BatchLoader(CropSampler(sources, batch_size=8, crop=48, margin=0, seed=0), 0, device_config, augmenter)

    return {
        "shape": partial(_check_shape, create_loader),
        "label alignment": partial(_check_label_alignment, create_loader),
        "nodata": partial(_check_nodata, create_loader),
        "reproducibility": partial(_check_reproducibility, create_loader),
    }


def _make_source(class_index: int, has_nodata: bool) -> LabelledSource:
    """Return a source that annotates one class, and whose band `class_index` is bright on that class."""
    rng = np.random.default_rng(class_index)
    blocks = rng.integers(0 if has_nodata else 1, 3, size=(10, 10), dtype=np.uint8)
    codes = blocks.repeat(_BLOCK_SIZE, axis=0).repeat(_BLOCK_SIZE, axis=1)
    image = np.full((*codes.shape, 3), 80, dtype=np.float32)
    image[codes == 2] += 60 + 40 * np.eye(3)[class_index]
    image[codes == 1] += 60 * (class_index - 1)  # the backgrounds differ, as their label sets do
    scene = LabelledScene(
        Imagery({"rgb": image}, [codes > 0]),
        codes,
        np.count_nonzero(codes, axis=1).astype(np.int32),
        np.bincount(codes.ravel()),
    )
    label_table = LabelTable.from_label_sets([[0], [class_index]], len(CLASS_NAMES), background=0)
    return LabelledSource(CLASS_NAMES[class_index], label_table, 1.0, [scene])


def _check_shape(create_loader: _LoaderFactory) -> None:
    for images, target in create_loader().iter_batches(_STEPS):  # the loader validates the shapes
        if target.codes.min() < 0 or target.codes.max() >= target.members.shape[1]:
            raise UserError("target.codes must index the rows of target.members. Use 0 for unlabelled pixels.")
        if images.isinf().any() or images.isnan().all():
            raise UserError("The images must be finite, apart from NaN for nodata.")
        if isinstance(target, MixedLabelSets):
            sample_indices = torch.arange(len(images))[:, None, None].expand(images.shape[:3])
            if not torch.equal(target.origins.sort(dim=0).values, sample_indices):
                raise UserError("sample_origins must return, for each pixel, a permutation of the sample indices.")


def _check_label_alignment(create_loader: _LoaderFactory) -> None:
    errors = [_compute_squared_errors(*batch) for batch in create_loader().iter_batches(_STEPS)]
    residual, total = torch.stack(errors).sum(dim=0).tolist()
    if residual > (1 - _MIN_EXPLAINED_VARIANCE) * total:
        raise UserError(
            "The labels no longer match the pixels. Apply each geometric change to target.codes too, and move pixels "
            "between samples only through sample_origins."
        )


def _compute_squared_errors(images: Tensor, target: LabelSets) -> Tensor:
    """Return the squared distances of labelled pixels from the mean of their label, and from that of their sample."""
    errors = torch.zeros(2)
    for image, codes in zip(images, target.codes, strict=True):
        codes = codes * image.isfinite().all(dim=2)
        groups = [(0, image[codes == code]) for code in codes[codes > 0].unique()] + [(1, image[codes > 0])]
        for index, pixels in groups:
            errors[index] += (pixels - pixels.mean(dim=0)).square().sum()
    return errors


def _check_nodata(create_loader: _LoaderFactory) -> None:
    batches = list(create_loader(has_nodata=True).iter_batches(_STEPS))
    if not any(images.isnan().any() for images, _ in batches):
        raise UserError("Pixels without data must stay NaN.")

    def compute_labelled_nodata_fraction(has_nodata: bool) -> float:
        loader = create_loader(has_nodata)
        masks = [images.isnan().any(dim=3)[target.labelled] for images, target in loader.iter_batches(_STEPS)]
        return float(torch.cat(masks).float().mean())

    # The difference, since an augmentation may erase pixels on purpose.
    if compute_labelled_nodata_fraction(True) - compute_labelled_nodata_fraction(False) > 0.5:
        raise UserError("NaN spreads to most labelled pixels. Exclude it from statistics, as torch.nanmean does.")


def _check_reproducibility(create_loader: _LoaderFactory) -> None:
    batches = list(create_loader().iter_batches(_STEPS))
    resumed_loader = create_loader()
    for step in reversed(_STEPS):
        expected, actual = (
            [images.nan_to_num(), *target.get_tensors().values()]
            for images, target in (batches[step], resumed_loader[step])
        )
        if not all(map(torch.equal, expected, actual)):
            raise UserError(
                "A repeated step gives another batch, so runs are neither paired nor resumable. Keep no state between "
                "calls, and use the global generator of torch, NumPy or Python, which is seeded for each call."
            )
