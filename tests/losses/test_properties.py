"""Properties of the built-in losses, on seeded random batches."""

import functools
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from rslossbench import LabelSets, UserError
from rslossbench.losses.base import sum_by_code

from helpers import BUILT_IN_LOSSES
from loss_helpers import (
    assert_matches_reference_on_full_labels,
    assert_same_value_and_gradient,
    get_cached_loss,
    make_batch,
)

parametrize_losses = pytest.mark.parametrize("name", [*BUILT_IN_LOSSES, "marginal+0.5*dice"])
parametrize_seeds = pytest.mark.parametrize("seed", range(8))


def compute_binary_cross_entropy(logits, labels):
    valid_mask = labels != -100
    rows = logits.movedim(1, -1)[valid_mask]
    return F.binary_cross_entropy_with_logits(rows, F.one_hot(labels[valid_mask], rows.shape[1]).to(rows.dtype))


@pytest.mark.parametrize(
    ("name", "options", "reference"),
    [
        *((name, {}, F.cross_entropy) for name in ("ce", "pl", "ca", "marginal")),
        ("focal", {"gamma": 0}, F.cross_entropy),
        ("bce", {}, compute_binary_cross_entropy),
    ],
)
@parametrize_seeds
def test_loss_on_full_labels_matches_torch(name, options, reference, seed):
    assert_matches_reference_on_full_labels(get_cached_loss(name, **options), reference, seed)


@pytest.mark.slow
@parametrize_losses
@pytest.mark.parametrize("seed", range(3))
def test_gradient_matches_finite_differences(name, seed):
    logits, target = make_batch(seed, shape=(2, 3))
    assert not target.labelled.all()
    options = {"boost": 1} if name == "infill" else {}  # its pixel weights depend on the logits but are detached
    assert torch.autograd.gradcheck(functools.partial(get_cached_loss(name, **options), target=target), logits)


@pytest.mark.parametrize("name", ["pl", "ca", "marginal", "focal"])
def test_second_derivative_matches_finite_differences(name):
    logits, target = make_batch(seed=0, shape=(1, 2))
    assert torch.autograd.gradgradcheck(functools.partial(get_cached_loss(name), target=target), logits)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pl", "ca", "marginal", "focal"])
def test_torch_func_transforms_match_autograd(name):
    logits, target = make_batch(seed=0, shape=(1, 2))
    loss = functools.partial(get_cached_loss(name), target=target)
    torch.testing.assert_close(torch.func.grad(loss)(logits), *torch.autograd.grad(loss(logits), logits))
    torch.testing.assert_close(torch.func.hessian(loss)(logits), torch.autograd.functional.hessian(loss, logits))
    torch.testing.assert_close(torch.vmap(loss)(logits[None])[0], loss(logits))


@parametrize_losses
@parametrize_seeds
def test_ignored_pixels_affect_neither_value_nor_gradient(name, seed):
    logits, target = make_batch(seed)
    loss = get_cached_loss(name)
    is_ignored = ~target.labelled[:, None].expand_as(logits)
    value = loss(logits, target)
    [gradient] = torch.autograd.grad(value, logits)
    assert is_ignored.any()
    assert not gradient[is_ignored].any()
    assert gradient[~is_ignored].any()
    torch.testing.assert_close(loss(logits + 50 * torch.randn_like(logits) * is_ignored, target), value)


@parametrize_seeds
def test_marginal_is_invariant_to_distribution_within_label_set(seed):
    logits, target = make_batch(seed)
    probabilities = logits.softmax(dim=1)
    weights = torch.rand_like(logits) * target.mask
    set_probability = (probabilities * target.mask).sum(dim=1, keepdim=True)
    redistributed = torch.where(target.mask, set_probability * weights / weights.sum(1, keepdim=True), probabilities)
    assert not torch.allclose(redistributed, probabilities)
    expected = -set_probability[:, 0][target.labelled].log().mean()
    torch.testing.assert_close(get_cached_loss("marginal")(redistributed.log(), target), expected)


@pytest.mark.parametrize("name", ["marginal", "focal", "dice", "tversky", "lovasz", "infill", "marginal+dice"])
@parametrize_seeds
def test_loss_is_zero_for_any_class_in_label_set(name, seed):
    logits, target = make_batch(seed)
    prediction = (torch.rand_like(logits) * target.mask).argmax(dim=1)
    saturated_logits = 40.0 * F.one_hot(prediction, target.num_classes).movedim(-1, 1)
    assert (prediction != target.labels)[target.labelled].any()
    assert get_cached_loss(name)(saturated_logits, target).item() == pytest.approx(0, abs=1e-6)


@parametrize_losses
@parametrize_seeds
def test_gradient_descent_raises_logit_of_exact_label(name, seed):
    logits, target = make_batch(seed)
    is_exact = target.mask.sum(dim=1) == 1
    logits = torch.zeros_like(logits, requires_grad=True)
    get_cached_loss(name)(logits, target).backward()
    relative_update = -(logits.grad - logits.grad.mean(dim=1, keepdim=True))
    assert (relative_update * target.mask).sum(dim=1)[is_exact].min() > 0


@parametrize_losses
@parametrize_seeds
def test_loss_is_invariant_to_sample_order(name, seed):
    logits, target = make_batch(seed)
    loss = get_cached_loss(name)
    tensors = (target.codes, target.members, target.plain, target.annotated)
    reversed_target = LabelSets(*(tensor.flip(0) for tensor in tensors), target.background)
    torch.testing.assert_close(loss(logits.flip(0), reversed_target), loss(logits, target))


@parametrize_losses
def test_loss_and_gradient_are_finite_for_large_logits(name):
    logits, target = make_batch(seed=0)
    logits = (1000 * logits.detach().float()).requires_grad_()
    value = get_cached_loss(name)(logits, target)
    assert value.isfinite()
    assert torch.autograd.grad(value, logits)[0].isfinite().all()


@pytest.mark.parametrize("name", ["pl", "ca", "marginal"])
@pytest.mark.parametrize("scale", [1, 2, 3, 5, 10, 1000])
def test_loss_matches_cross_entropy_for_large_errors(name, scale):
    logits, target = make_batch(seed=0)
    logits = (scale * logits.detach().float()).requires_grad_()
    actual = get_cached_loss(name)(logits, target.labels)
    assert_same_value_and_gradient(actual, F.cross_entropy(logits, target.labels), logits)


@pytest.mark.parametrize("name", ["pl", "ca", "marginal"])
def test_loss_matches_cross_entropy_with_class_masked_by_negative_infinity(name):
    logits, labels = torch.randn(1, 3, 4), torch.tensor([[1, 2, -100, 1]])
    logits[:, 0] = -torch.inf
    torch.testing.assert_close(get_cached_loss(name)(logits, labels), F.cross_entropy(logits, labels))


@parametrize_seeds
def test_gradient_of_unannotated_classes_is_zero_for_pl_and_nonnegative_for_ca(seed):
    logits, target = make_batch(seed)
    [pl_gradient] = torch.autograd.grad(get_cached_loss("pl")(logits, target), logits)
    [ca_gradient] = torch.autograd.grad(get_cached_loss("ca")(logits, target), logits)
    assert not pl_gradient[~target.annotated].any()
    assert (ca_gradient[~target.annotated] >= 0).all()
    torch.testing.assert_close(ca_gradient[target.annotated], pl_gradient[target.annotated])


@parametrize_losses
@pytest.mark.parametrize("background", [0, None])
def test_loss_and_gradient_are_zero_for_batch_without_labels(name, background):
    logits = torch.randn(2, 3, 4, 4, requires_grad=True)
    target = LabelSets.from_annotated(torch.full((2, 4, 4), -100), torch.zeros(2, 3, dtype=torch.bool), background)
    value = get_cached_loss(name)(logits, target)
    value.backward()
    assert value.item() == 0
    assert torch.equal(logits.grad, torch.zeros_like(logits))


@pytest.fixture(scope="module")
def large_batch():
    logits, target = make_batch(seed=1, shape=(160, 128))
    assert target.labelled.sum() > torch.finfo(torch.float16).max
    return logits.detach(), target


@pytest.mark.slow
@parametrize_losses
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_logits_give_float32_result(name, dtype, large_batch):
    logits, target = large_batch
    loss = get_cached_loss(name)
    half_logits = logits.to(dtype).contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        value = loss(half_logits, target)
    assert value.dtype == torch.float32
    assert value.item() == pytest.approx(loss(half_logits.double().contiguous(), target).item(), rel=1e-5)


def test_sum_by_code_keeps_float32_precision_on_large_image():
    target = LabelSets.from_labels(torch.zeros(1, 512, 512, dtype=torch.long), num_classes=1)
    total = sum_by_code(torch.full((1, 1, 512, 512), 0.1), target).sum()
    assert total.item() == pytest.approx(0.1 * 512**2, rel=1e-5)


@parametrize_losses
def test_loss_accepts_input_without_spatial_dimensions(name):
    logits, target = make_batch(seed=0, shape=(1, 1))
    loss = get_cached_loss(name)
    flat_target = replace(target, codes=target.codes.flatten())
    torch.testing.assert_close(loss(logits.flatten(1), flat_target), loss(logits, target))


@parametrize_losses
def test_loss_rejects_mismatched_shapes(name):
    with pytest.raises(UserError, match=r"need logits of shape \[2, 3, 4, 4\], not \[2, 3, 8, 8\]"):
        get_cached_loss(name)(torch.zeros(2, 3, 8, 8), torch.zeros(2, 4, 4).long())
