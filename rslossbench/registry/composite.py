"""A component that consists of several others of its type."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from rslossbench.errors import UserError
from rslossbench.registry.component import Component
from rslossbench.registry.option import ComponentOption

_PLUS_PATTERN = re.compile(r"(?<![\d.][eE])\+")  # not the one in 1e+3


@dataclass(frozen=True, eq=False)
class CompositeComponent(Component):
    """The options and identity of the components in `terms`."""

    terms: tuple[Component, ...] = ()

    @property
    def is_built_in(self) -> bool:
        """Whether every term is built in."""
        return all(term.is_built_in for term in self.terms)

    @property
    def is_declared_capturable(self) -> bool:
        """Whether every term is declared capturable."""
        return all(term.is_declared_capturable for term in self.terms)

    @cached_property
    def options(self) -> dict[str, ComponentOption]:
        """The options of all terms, as TERM.OPTION."""
        return {
            f"{term.name}.{name}": replace(option, name=f"{term.name}.{name}")
            for term in self.terms
            for name, option in term.options.items()
        }

    def resolve_option_names(self, key: str) -> list[str]:
        """Return the options that `key` refers to. Without a term's name, that is the option of every term."""
        return [name for name in self.option_names if key in (name, name.rpartition(".")[2])]

    def split_options(self, options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """Return each term's options, by the term's name. `options` has the keys of `self.options`."""
        term_options: dict[str, dict[str, Any]] = {term.name: {} for term in self.terms}
        for key, value in options.items():
            term_name, _, name = key.rpartition(".")  # not get_option, which imports torch
            term_options[term_name][name] = value
        return term_options

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The identity of each term, by name."""
        return {term.name: term.identity for term in self.terms}

    def get_result_key(self, options: Mapping[str, Any]) -> Any:
        """Return the result keys of the terms, in order."""
        term_options = self.split_options(options)
        return [term.get_result_key(term_options[term.name]) for term in self.terms]


@dataclass(frozen=True, eq=False)
class WeightedComposite(CompositeComponent):
    """A composite whose name has the form "a+0.5*b". `weights` holds the weight of each term."""

    weights: tuple[float, ...] = ()

    def get_result_key(self, options: Mapping[str, Any]) -> Any:
        """Return the weights and result keys of the terms, in order."""
        return [[weight, key] for weight, key in zip(self.weights, super().get_result_key(options), strict=True)]


def parse_weighted_terms(expression: str, noun: str, example: str) -> list[tuple[float, str]]:
    """Return the weight and the name of each term of `expression`. `noun` and `example` are for the error message.

    Raises:
        UserError: If the syntax is invalid, or a weight is not positive.
    """
    terms = [_parse_term(text) for text in _PLUS_PATTERN.split(expression)]
    if None in terms:
        raise UserError(f"Cannot parse the {noun} {expression!r}. Write {example}, with weights above 0.")
    return [term for term in terms if term]


def format_weighted_terms(weights: Iterable[float], terms: Iterable[Component]) -> str:
    """Return the canonical spelling of an expression."""
    pairs = zip(weights, terms, strict=True)
    return "+".join(term.name if weight == 1 else f"{weight:.15g}*{term.name}" for weight, term in pairs)


def _parse_term(text: str) -> tuple[float, str] | None:
    factors = [factor.strip() for factor in text.split("*")]
    if len(factors) == 1 and factors[0]:
        return 1.0, factors[0]
    if len(factors) == 2:
        for weight, name in (factors, factors[::-1]):
            with suppress(ValueError):
                if name and 0 < float(weight) < math.inf:
                    return float(weight), name
    return None
