"""Random batches and reference checks for the loss tests."""

import functools

import torch

from rslossbench import LabelSets, get_loss

# Each test has a new registry, and loading it takes longer than evaluating a loss on a small batch.
get_cached_loss = functools.cache(get_loss)


def make_batch(seed, shape=(5, 4)):
    """Return float64 logits over 3 to 12 classes, and the label sets of a full, two partial and a coarse sample."""
    torch.manual_seed(seed)
    num_classes = int(torch.randint(3, 13, ()))
    annotated = torch.rand(3, num_classes) < 0.5
    annotated[:, 0] = annotated[0] = True
    labels = torch.multinomial(annotated.float(), shape[0] * shape[1], replacement=True).view(3, *shape)
    labels[torch.rand(labels.shape) < 0.2] = -100
    coarse = LabelSets.from_coarse(torch.randint(3, (1, *shape)), [0, 1, [1, num_classes - 1]], num_classes)
    target = LabelSets.cat([LabelSets.from_annotated(labels, annotated), coarse])
    return (3 * torch.randn(4, num_classes, *shape, dtype=torch.float64)).requires_grad_(), target


def assert_same_value_and_gradient(actual, expected, logits):
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, logits, retain_graph=True) for value in (actual, expected)))


def assert_matches_reference_on_full_labels(loss, reference, seed):
    """Compare `loss` with `reference`, given class indices and given the equivalent label sets."""
    logits, partial_target = make_batch(seed)
    logits, labels = logits.float(), partial_target.labels  # smp's Lovász loss does not support float64
    expected = reference(logits, labels)
    for target in (labels, LabelSets.from_annotated(labels, torch.ones_like(partial_target.annotated))):
        assert_same_value_and_gradient(loss(logits, target), expected, logits)
