import io
import warnings

import matplotlib as mpl
import numpy as np
import pytest
from PIL import Image

from rslossbench.visualization.canvas import MathText, use_paper_style, wrap_label
from rslossbench.visualization.colors import WHITE, get_class_colors
from rslossbench.visualization.content import Label, Matrix, MatrixCell, PanelGrid, PanelRow, PaperFigure
from rslossbench.visualization.layout import encode_png
from rslossbench.visualization.paper import draw_figure

from figure_helpers import assert_fits_page
from report_helpers import SPECIAL_CHARACTER_NAMES

MARKS = ("collapsed 2/5", "literal background")


def make_class_maps(labels, shape=(9, 9), num_classes=16):
    colors = get_class_colors(num_classes, None)
    pixels = np.array(colors, np.uint8)[np.random.default_rng(0).integers(num_classes, size=shape)]
    panels = [(label, encode_png(Image.fromarray(pixels))) for label in labels]
    return PanelGrid([PanelRow(panels)], [(Label(f"class {index}"), color) for index, color in enumerate(colors)])


@pytest.mark.parametrize(("panel_count", "shape"), [(4, (9, 9)), (24, (9, 5)), (14, (7, 38))])
def test_class_maps_with_long_titles_fit_page_and_keep_marks(panel_count, shape):
    grid = make_class_maps(
        [Label("long name " * 30 + "v2", MARKS)] + [Label(str(i)) for i in range(1, panel_count)], shape
    )
    assert "v2 (collapsed 2/5, literal background)" in assert_fits_page(PaperFigure(grid))


def test_confusion_matrix_with_24_classes_fits_page():
    labels = [Label("long class name " * 4, prefix=f"{number} ") for number in range(1, 25)]
    cells = [
        [MatrixCell(Label("100"), 1) if abs(row - column) < 2 else None for column in range(24)] for row in range(24)
    ]
    matrix = Matrix(Label("title"), labels, [Label(label.prefix) for label in labels], cells)
    assert assert_fits_page(PaperFigure(matrix)).count("100") == 70


def test_render_writes_truetype_and_unsmoothed_pixels_whatever_the_user_settings():
    grid = make_class_maps([Label("map")] * 3)
    figure = PaperFigure(grid)
    pdf, png = figure.render("pdf"), Image.open(io.BytesIO(figure.render("png")))
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf
    assert b"/CreationDate" not in pdf
    assert (pdf.count(b"/Width 9"), pdf.count(b"/Interpolate true")) == (3, 0)
    assert (png.width, png.info["dpi"]) == (2148, pytest.approx((300, 300), abs=0.01))
    panel_colors = {color for _, color in png.convert("RGB").crop((20, 80, 680, 700)).getcolors()}
    assert len(panel_colors) > 10
    assert panel_colors <= {WHITE, *get_class_colors(16, None)}
    with mpl.rc_context({"text.usetex": True, "font.size": 30, "savefig.bbox": "tight", "pdf.fonttype": 3}):
        other_figure = PaperFigure(grid)
        assert (other_figure.render("pdf"), other_figure.render("png")) == (pdf, figure.render("png"))


def test_render_with_markup_and_non_latin_names_draws_them_as_text():
    names = [
        *SPECIAL_CHARACTER_NAMES,
        r"$\unknown{$",
        "$x^2$",
        "Дорога طريق",
        "\N{MATHEMATICAL SCRIPT CAPITAL A}",
        "\U000f0001\x00\udc80",
        "",
    ]
    figure = PaperFigure(make_class_maps([Label("")], num_classes=2), names)
    with warnings.catch_warnings(action="error"):  # matplotlib warns of a missing glyph
        figure.render("pdf")
        text = assert_fits_page(figure)
    assert r"$\unknown{$ $x^2$ Дорога طريق" in text
    assert "\N{MATHEMATICAL SCRIPT CAPITAL A}" in text  # from a fallback font
    with use_paper_style():
        assert not any(artist.get_parse_math() for artist in draw_figure(figure).figure.axes[0].texts)


def test_wrap_label_without_glyph_in_any_font_gives_code_point():
    assert wrap_label(Label("a\N{CJK UNIFIED IDEOGRAPH-323AF}"), 100) == ["a[U+323AF]"]


@pytest.mark.parametrize(
    ("latex", "expected"),
    [
        (r"$\mathcal{L}_\mathrm{CA}$ (ours)", r"1. $\mathcal{L}_\mathrm{CA}$ (ours) (collapsed)"),
        (r"my\_net $\cdot$ $a\_b$", r"1. my_net $\cdot$ $a\_b$ (collapsed)"),
        (r"$\unknown{L}$", "1. name (collapsed)"),
        (r"\textsc{Ours}", "1. name (collapsed)"),
        ("$" + "x" * 100 + "$", "1. name (collapsed)"),
    ],
)
def test_wrap_label_with_latex_uses_it_only_if_mathtext_can(latex, expected):
    [line] = wrap_label(Label("name", ("collapsed",), "1. ", latex), 200)
    assert (line, isinstance(line, MathText)) == (expected, "$" in expected)
