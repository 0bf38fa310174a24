"""Arranges titled panels and a legend in one PNG figure.

This uses Pillow, since matplotlib takes 170 ms for a preview instead of 50 ms, plus 0.4 s to import, and every run
draws six.
"""

import io
import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from rslossbench.visualization.colors import DARK_GRAY, WHITE, Color

type Panel = tuple[str, NDArray[np.uint8]]
"""A title and an RGB array."""
type LegendEntry = tuple[str, Color]

PANEL_SIZE = 384
_MARGIN = 8
_LINE_HEIGHT = 24
_FONT_SIZE = 15


def compose_figure(rows: Sequence[Sequence[Panel]], legend: Sequence[LegendEntry]) -> bytes:
    """Return a PNG file with a grid of panels, none of which may exceed `PANEL_SIZE` pixels, above a legend."""
    font = ImageFont.load_default(_FONT_SIZE)
    column_count = max(2, *map(len, rows))  # the legend needs a minimum width
    width = _MARGIN + column_count * (PANEL_SIZE + _MARGIN)

    positioned_panels, y = [], 0
    for row in rows:
        images = [enlarge_image(Image.fromarray(pixels)) for _, pixels in row]
        for column, ((title, _), image) in enumerate(zip(row, images, strict=True)):
            positioned_panels.append((_MARGIN + column * (PANEL_SIZE + _MARGIN), y, title, image))
        y += _LINE_HEIGHT + max(image.height for image in images) + _MARGIN
    positioned_entries, x = [], _MARGIN
    for label, color in legend:
        entry_width = _LINE_HEIGHT + int(font.getlength(label)) + 2 * _MARGIN
        if x + entry_width > width:
            x, y = _MARGIN, y + _LINE_HEIGHT
        positioned_entries.append((x, y, label, color))
        x += entry_width

    figure = Image.new("RGB", (width, y + _LINE_HEIGHT), WHITE)
    canvas = ImageDraw.Draw(figure)
    for x, y, title, image in positioned_panels:
        canvas.rectangle((x - _MARGIN, y, width, y + _LINE_HEIGHT), WHITE)  # truncates the previous title
        canvas.text((x, y + 3), title, DARK_GRAY, font)
        figure.paste(image, (x, y + _LINE_HEIGHT))
    for x, y, label, color in positioned_entries:
        canvas.rectangle((x, y, x + _FONT_SIZE, y + _FONT_SIZE), color, DARK_GRAY)
        canvas.text((x + _FONT_SIZE + 6, y - 1), label, DARK_GRAY, font)
    return encode_png(figure)


def enlarge_image(image: Image.Image) -> Image.Image:
    """Repeat each pixel by the largest integer factor that keeps both dimensions within `PANEL_SIZE`."""
    factor = max(1, PANEL_SIZE // max(image.size))
    return image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)


def encode_png(image: Image.Image) -> bytes:
    """Return `image` as a PNG file, compressed with run-length encoding, which favors speed."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1, compress_type=zlib.Z_RLE)
    return buffer.getvalue()
