"""Tools for plugin authors: a package template, and the contract checks of each component type."""

from collections.abc import Callable

type Checks = dict[str, Callable[[], None]]
"""Functions that raise an exception if a component violates its contract, by the name under which they are reported."""

CLASS_NAMES = ("background", "building", "road")
"""The classes of the synthetic data that the checks use."""
