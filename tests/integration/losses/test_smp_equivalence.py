"""On full labels, the overlap losses equal those of segmentation-models-pytorch."""

import pytest

from loss_helpers import assert_matches_reference_on_full_labels, get_cached_loss


@pytest.mark.parametrize(
    ("name", "options", "smp_name", "smp_options"),
    [
        ("dice", {}, "DiceLoss", {}),
        ("dice", {"smooth": 1}, "DiceLoss", {"smooth": 1}),
        ("tversky", {}, "TverskyLoss", {"alpha": 0.3, "beta": 0.7}),
        ("lovasz", {}, "LovaszLoss", {}),
    ],
)
@pytest.mark.parametrize("seed", range(8))
def test_loss_on_full_labels_matches_smp(name, options, smp_name, smp_options, seed):
    from segmentation_models_pytorch import losses  # takes seconds, which collecting the fast tests must not

    reference = getattr(losses, smp_name)("multiclass", ignore_index=-100, **smp_options)
    assert_matches_reference_on_full_labels(get_cached_loss(name, **options), reference, seed)
