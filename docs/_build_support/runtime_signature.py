"""Griffe extension that documents `rslossbench.run` from its runtime signature and docstring.

Both are generated at import time, so static analysis sees only `run(**options)`. mkdocstrings'
`force_inspection` option would apply to the whole package and discard the docstrings of attributes.
"""

import inspect
import re
from typing import Any

import griffe

import rslossbench


def _format_annotation(annotation: Any) -> str | None:
    """Return `annotation` as source text without module prefixes, or None if it is empty."""
    if annotation is inspect.Parameter.empty:
        return None
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"\b(?:\w+\.)+(?=\w)", "", text)


class RuntimeSignature(griffe.Extension):
    """Replace the static signature and docstring of `rslossbench.run` with the runtime ones."""

    def on_package(self, *, pkg: griffe.Module, loader: griffe.GriffeLoader, **kwargs: Any) -> None:
        """Update `run` after `loader` has loaded the package `pkg`."""
        if pkg.name != "rslossbench":
            return
        function = pkg["run"].final_target
        function.parameters = griffe.Parameters(
            *(
                griffe.Parameter(
                    parameter.name,
                    annotation=_format_annotation(parameter.annotation),
                    kind=griffe.ParameterKind[parameter.kind.name.lower()],
                    default=None if parameter.default is parameter.empty else repr(parameter.default),
                )
                for parameter in inspect.signature(rslossbench.run).parameters.values()
            )
        )
        function.docstring = griffe.Docstring(
            inspect.getdoc(rslossbench.run) or "",
            parent=function,
            parser=loader.docstring_parser,
            parser_options=loader.docstring_options,
        )
