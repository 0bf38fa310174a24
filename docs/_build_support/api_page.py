"""MkDocs hook that fills the API reference with the names in `rslossbench.__all__`."""

import inspect
from typing import Any

import rslossbench

_PLACEHOLDER = "<!-- public API -->"
_SECTION_TITLES = ("Functions", "Classes", "Exceptions", "Decorators")


def _get_section_title(name: str) -> str:
    """Return the title of the section that documents `rslossbench.<name>`."""
    value = getattr(rslossbench, name)
    if inspect.isclass(value):
        return "Exceptions" if issubclass(value, Exception) else "Classes"
    return "Functions" if inspect.isfunction(value) else "Decorators"


def on_page_markdown(markdown: str, **kwargs: Any) -> str:
    """Replace the placeholder in `markdown` with one mkdocstrings directive per public name."""
    if _PLACEHOLDER not in markdown:
        return markdown
    blocks = []
    for title in _SECTION_TITLES:
        blocks.append(f"## {title}")
        blocks += [f"::: rslossbench.{name}" for name in rslossbench.__all__ if _get_section_title(name) == title]
    return markdown.replace(_PLACEHOLDER, "\n\n".join(blocks))
