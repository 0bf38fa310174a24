"""Parses a weighted sum of losses, such as "marginal+0.5*dice", into a component."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rslossbench.registry.component import Component
from rslossbench.registry.composite import WeightedComposite, format_weighted_terms, parse_weighted_terms


@dataclass(frozen=True, eq=False)
class LossExpression(WeightedComposite):
    """A weighted sum."""

    def create(self, *arguments: Any, options: Mapping[str, Any], **injected_arguments: Any) -> Any:
        """Create the terms and their sum."""
        term_options = self.split_options(options)
        losses = [loss.create(options=term_options[loss.name], **injected_arguments) for loss in self.terms]
        return self.factory(list(zip(self.weights, losses, strict=True)))


def parse_loss_expression(expression: str, get_loss: Callable[[str], Component]) -> Component:
    """Return the sum that `expression` describes, or the loss itself if there is one term of weight 1.

    Raises:
        UserError: If the syntax is invalid, or a weight is not positive.
    """
    weights: dict[Component, float] = {}
    for weight, name in parse_weighted_terms(expression, "loss", 'a sum as "marginal+0.5*dice"'):
        loss = get_loss(name)
        weights[loss] = weights.get(loss, 0) + weight
    first_loss = next(iter(weights))
    if weights == {first_loss: 1}:
        return first_loss
    name = format_weighted_terms(weights.values(), weights)
    target, package_info = "rslossbench.losses.adapter:WeightedSum", first_loss.package_info
    return LossExpression("loss", name, target, package_info, terms=tuple(weights), weights=tuple(weights.values()))
