"""Parses an ensemble of models, such as "cocnn+0.5*svm", into a component."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rslossbench.errors import UserError
from rslossbench.registry.component import Component
from rslossbench.registry.composite import WeightedComposite, format_weighted_terms, parse_weighted_terms
from rslossbench.registry.objects import ObjectComponent


@dataclass(frozen=True, eq=False)
class ModelEnsemble(WeightedComposite):
    """The members of an ensemble, in `terms`. A model may be among them several times."""

    @cached_property
    def is_network(self) -> bool:
        """Whether any member is a network."""
        return any(term.is_network for term in self.terms)

    @property
    def description(self) -> str:
        """The summary of each member."""
        summaries = (f"{term.name}: {term.summary}" for term in list_members(self))
        return "\n\n".join(["An ensemble: the weighted mean of the class probabilities of these models.", *summaries])

    def create(self, *arguments: Any, options: Mapping[str, Any], **injected_arguments: Any) -> Any:
        """Raise `UserError`, since each member is created and trained separately."""
        raise UserError(f"The {self} is an ensemble, and not a single model. Name one of its members.")


def parse_model_ensemble(expression: str, get_model: Callable[[str], Component]) -> Component:
    """Return the ensemble that `expression` describes, or the model itself if there is one member.

    Raises:
        UserError: If the syntax is invalid, a weight is not positive, or a member is unknown or a Python object.
    """
    terms = parse_weighted_terms(expression, "model", 'an ensemble as "cocnn+0.5*svm"')
    weights, members = tuple(weight for weight, _ in terms), tuple(get_model(name) for _, name in terms)
    for member in members:
        if isinstance(member, ObjectComponent):  # only the objects of a request reach its workers
            raise UserError(f"The member {member.name} of {expression!r} is a Python object. Name it as FILE.py:NAME.")
    if len(members) == 1:
        return members[0]
    name, target = format_weighted_terms(weights, members), "rslossbench.methods.ensemble:EnsembleMethod"
    return ModelEnsemble("model", name, target, members[0].package_info, terms=members, weights=weights)


def list_members(model: Component) -> list[Component]:
    """Return the distinct members of an ensemble, or a single model itself."""
    return list(dict.fromkeys(model.terms)) if isinstance(model, ModelEnsemble) else [model]
