"""Parses a chain of augmentations, such as "flips+scale+color", into a component."""

from collections.abc import Callable, Mapping
from typing import Any

from rslossbench.errors import UserError
from rslossbench.registry.component import Component
from rslossbench.registry.composite import CompositeComponent

SAMPLER_AUGMENTATIONS = ("flips", "none")
"""The values of `--augment` that the crop sampler implements. The run id has their name, and `RUNNER_VERSION`."""

# These apply in a fixed order, so their position in a chain must not change the run id. All others have the rank 0.
_RANKS = {"flips": -3, "scale": -2, "rotation": -1, "cutmix": 1}


def parse_augmentation_chain(chain: str, get_augmentation: Callable[[str], Component]) -> Component:
    """Return the chain in its canonical order.

    Raises:
        UserError: If a term is empty, unknown, repeated or "none".
    """
    names = [name.strip() for name in chain.split("+")]
    terms = sorted(map(get_augmentation, filter(None, names)), key=lambda term: _RANKS.get(term.name, 0))
    if len({term.name for term in terms} - {"none"}) < len(names):
        raise UserError(
            f"Cannot parse --augment {chain!r}. Join different augmentations other than none with +, as in "
            "flips+scale+color. To compare augmentations, separate them with commas."
        )
    name = "+".join(term.name for term in terms)
    target = "rslossbench.training.augmenter:Augmenter"
    return CompositeComponent("augment", name, target, terms[0].package_info, terms=tuple(terms))


def list_augmentations(component: Component, options: Mapping[str, Any]) -> list[tuple[Component, Mapping[str, Any]]]:
    """Return each term of a chain, or a single augmentation, with its part of `options`."""
    if not isinstance(component, CompositeComponent):
        return [(component, options)]
    return list(zip(component.terms, component.split_options(options).values(), strict=True))
