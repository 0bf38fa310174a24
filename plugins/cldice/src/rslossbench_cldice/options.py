"""Resolves the option `of`, which the loss and the metric share."""

from collections.abc import Sequence

from rslossbench import Unsuitable


def get_class_index(name: str, class_names: Sequence[str], component_type: str) -> int:
    """Return the index of the class `name`, or raise `Unsuitable`, so that a grid skips datasets without that class."""
    if name not in class_names:
        raise Unsuitable(
            f"cldice requires a class named {name!r}. "
            f"Choose one of {', '.join(class_names)} with --set {component_type}.of=NAME."
        )
    return class_names.index(name)
