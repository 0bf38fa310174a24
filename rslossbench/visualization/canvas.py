"""A matplotlib figure of a fixed width that grows downward, with coordinates in points from its top left corner.

Constrained layout would neither wrap long names nor keep labels apart, and it draws each figure once more.
"""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import accumulate
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ft2font import LoadFlags
from matplotlib.patches import Rectangle
from matplotlib.textpath import text_to_path
from PIL import Image

from rslossbench._utils.text import replace_unprintable
from rslossbench.visualization.colors import Color, format_hex_color
from rslossbench.visualization.content import Label, LineStyle, MarkerStyle, Point

FONT_SIZE = 7.5
LINE_HEIGHT = 9.5
_POINTS_PER_INCH = 72
_PNG_DPI = 300
_FONT_FAMILY = "DejaVu Sans"  # part of matplotlib
_MAX_LABEL_LENGTH = 600  # more than fits in any label
_OUTLINE_STYLE: dict[str, Any] = {"edgecolor": "0.45", "linewidth": 0.3}
_STYLE = {
    "font.size": FONT_SIZE,
    "pdf.fonttype": 42,  # TrueType, since publishers reject Type 3
    "text.hinting": "none",  # the same widths in both formats
    "image.composite_image": False,  # it would resample the images of a PDF
    "lines.scale_dashes": False,
}
_FORMULA = r"(?<!\\)\$[^$]+\$"
_MATH_PATTERN = re.compile(rf"(?:[^\\${{}}~^_%&#]|\\[_%&#]|{_FORMULA})+")  # mathtext has no commands outside formulas
_TEXT_ESCAPE_PATTERN = re.compile(rf"({_FORMULA})|\\(?=[_%&#])")


class MathText(str):
    """A line that is typeset by mathtext. Any other string is drawn literally."""

    __slots__ = ()


@contextmanager
def use_paper_style() -> Iterator[None]:
    """Replace the user's matplotlib settings within the block, in which a `Canvas` must be drawn and saved."""
    with matplotlib.style.context(["default", _STYLE]):
        yield


class Canvas:
    """A figure that is being drawn. `height` is the space used so far, which the drawing code increases."""

    def __init__(self) -> None:
        self.width = self.height = 0.0
        self.figure = Figure(dpi=_PNG_DPI)
        FigureCanvasAgg(self.figure)
        self._axes = self.figure.add_axes((0, 0, 1, 1), autoscale_on=False)
        self._axes.set_axis_off()

    def add_text(self, point: Point, lines: Sequence[str], align: str = "left", is_vertical: bool = False) -> None:
        """Draw `lines`, of which the first is centered vertically on `point`."""
        x, y = point
        baseline_offset = 0.36 * FONT_SIZE  # half the height of a digit
        for index, line in enumerate(lines):
            offset = baseline_offset + index * LINE_HEIGHT
            glyphs = [_find_glyph(character) for character in line]
            self._axes.text(
                *((x + offset, y) if is_vertical else (x, y + offset)),
                line,
                fontfamily=list(dict.fromkeys([_FONT_FAMILY, *(glyph[0] for glyph in glyphs if glyph)])),
                horizontalalignment=align,
                rotation=90 * is_vertical,
                rotation_mode="anchor",
                parse_math=isinstance(line, MathText),
                fontfeatures=["-liga"],  # ligatures need a second font subset, which doubles the time of a PDF
            )

    def add_line(self, points: Sequence[Point], style: LineStyle, scale: float) -> None:
        """Draw a polyline, with the lengths of `style` multiplied by `scale`."""
        self._axes.plot(
            *zip(*points, strict=True),
            color=format_hex_color(style.color),
            linewidth=scale * style.width,
            linestyle=(0, tuple(scale * length for length in style.dashes)) if style.dashes else "-",
            marker="." if len(points) == 1 else "",
            solid_capstyle="round",
            dash_capstyle="round",
            clip_on=False,
        )

    def add_markers(self, points: Sequence[Point], style: MarkerStyle, scale: float) -> None:
        """Draw a marker at each point, with the radius of `style` multiplied by `scale`."""
        self._axes.plot(
            *zip(*points, strict=True),
            linestyle="",
            marker="x" if style.shape == "cross" else "o",
            markersize=2 * scale * style.radius,
            color=format_hex_color(style.color),
            markerfacecolor="white" if style.shape == "hollow" else "auto",
            clip_on=False,
        )

    def add_rectangle(self, corner: Point, width: float, height: float, color: Color | None, **style: Any) -> None:
        """Draw an outlined rectangle from its top left `corner`. `style` overrides the properties of the patch."""
        face_color = format_hex_color(color) if color else "none"
        self._axes.add_artist(Rectangle(corner, width, height, facecolor=face_color, **(_OUTLINE_STYLE | style)))

    def add_image(self, corner: Point, width: float, image: Image.Image) -> None:
        """Draw `image` from its top left `corner`, without interpolation. A PDF holds its original pixels."""
        (x, y), height = corner, width * image.height / image.width
        pixels = np.asarray(image.convert("RGB"))
        self._axes.imshow(pixels, extent=(x, x + width, y + height, y), interpolation="none", aspect="auto")
        self.add_rectangle(corner, width, height, None)

    def apply_size(self) -> None:
        """Give the figure the size of the drawing."""
        self.figure.set_size_inches(self.width / _POINTS_PER_INCH, self.height / _POINTS_PER_INCH)
        self._axes.set(xlim=(0, self.width), ylim=(self.height, 0))

    def save(self, file_format: str) -> bytes:
        """Return a "pdf" or "png" file, whose bytes depend only on the drawing and the libraries' versions."""
        options: dict[str, Any] = {"metadata": {"CreationDate": None}}
        if file_format == "png":
            options = {"pil_kwargs": {"compress_level": 3}}
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format=file_format, dpi=_PNG_DPI, **options)
        return buffer.getvalue()


def wrap_label(label: Label, max_width: float, max_line_count: int = 3) -> list[str]:
    """Return the lines of `label`: at most `max_line_count` of its text, and then its marks in full."""
    text = label.prefix + label.text
    lines = wrap_text(text[:_MAX_LABEL_LENGTH], max_width)
    if len(lines) > max_line_count:  # long names tend to differ at their end
        ending = _escape_text(text[-_MAX_LABEL_LENGTH:])
        widths = accumulate(map(measure_text, reversed(ending)), initial=measure_text("…"))
        length = sum(width <= max_width for width in widths) - 1
        lines[max_line_count - 1 :] = [f"…{ending[len(ending) - length :]}"]
    if label.latex and (math_text := _convert_latex(label.prefix + label.latex, max_width)):
        lines = [math_text]
    if not label.marks:
        return lines
    marks = f"({', '.join(label.marks)})"
    if lines and measure_text(lines[-1]) + measure_text(f" {marks}") <= max_width:
        return [*lines[:-1], type(lines[-1])(f"{lines[-1]} {marks}")]
    return [*lines, *wrap_text(marks, max_width)]


def wrap_text(text: str, max_width: float) -> list[str]:
    """Break `text` after spaces, hyphens and underscores, and within a word that exceeds `max_width`.

    A final number stays with its word, as in "seed 0".
    """
    lines = [""]
    for word in re.split(r"(?<=[ _-])(?!\d+$)", _escape_text(text)):
        for part in [word] if measure_text(word.rstrip()) <= max_width else word:
            if lines[-1] and measure_text((lines[-1] + part).rstrip()) > max_width:
                lines.append("")
            lines[-1] += part
    return [line.strip() for line in lines if line.strip()]


def _escape_text(text: str) -> str:
    """Replace each character that no font has by its code point, as the LaTeX tables do."""
    characters = replace_unprintable(text)
    return "".join(character if _find_glyph(character) else f"[U+{ord(character):04X}]" for character in characters)


def measure_text(line: str) -> float:
    """Return the width of `line` in points."""
    if isinstance(line, MathText):
        return _measure_math(line)[0]
    return sum(glyph[1] for character in line if (glyph := _find_glyph(character)))


def _measure_math(line: str) -> tuple[float, float]:
    properties = font_manager.FontProperties(family=_FONT_FAMILY, size=FONT_SIZE)
    width, height, _ = text_to_path.get_text_width_height_descent(str(line), properties, ismath="$" in line)
    return width, height


def _convert_latex(latex: str, max_width: float) -> MathText | None:
    """Return `latex` for mathtext, or None if mathtext cannot typeset it in one line."""
    if _MATH_PATTERN.fullmatch(latex) and all(map(_find_glyph, latex)):
        line = MathText(_TEXT_ESCAPE_PATTERN.sub(r"\1", latex))
        with suppress(ValueError, RecursionError):  # a command that mathtext lacks
            width, height = _measure_math(line)
            return line if width <= max_width and height <= LINE_HEIGHT + 1 else None
    return None


@cache
def _find_glyph(character: str) -> tuple[str, float] | None:
    """Return the first installed font family that has `character`, and its width. PDF needs TrueType outlines."""
    for family in _iter_font_families():
        with suppress(OSError, RuntimeError, ValueError):  # an unreadable font
            path = font_manager.findfont(font_manager.FontProperties(family=[family]), fallback_to_default=False)
            font = font_manager.get_font(path)
            profile = font.get_sfnt_table("maxp")
            if font.get_char_index(ord(character)) and profile and profile["version"] == (1, 0):
                font.set_size(FONT_SIZE, _POINTS_PER_INCH)
                return family, font.load_char(ord(character), LoadFlags.NO_HINTING).linearHoriAdvance / 2**16
    return None


def _iter_font_families() -> Iterator[str]:
    yield _FONT_FAMILY
    families = {font.name for font in font_manager.fontManager.ttflist if (font.style, font.weight) == ("normal", 400)}
    # The Last Resort font has only placeholders, and those of Computer Modern do not follow Unicode.
    yield from sorted(family for family in families if not family.startswith(("Last Resort", "LastResort", "cm")))
