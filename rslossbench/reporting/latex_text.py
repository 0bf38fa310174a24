"""Escapes text for pdfLaTeX, and estimates its width."""

import re
import unicodedata

_GREEK_NAMES = re.findall(r"\w+", "alpha beta gamma delta epsilon eta theta kappa lambda mu rho sigma tau phi omega")
_ESCAPES = {
    **{character: rf"\{character}" for character in "#$%&_{}"},
    "`": "{`}",  # otherwise it forms ligatures
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "×": r"$\times$",
    "±": r"$\pm$",
    "²": "$^2$",
    "·": r"$\cdot$",
    **{unicodedata.lookup(f"GREEK SMALL LETTER {name.replace('mbda', 'mda')}"): f"$\\{name}$" for name in _GREEK_NAMES},
    "Δ": r"$\Delta$",
    **{character: character for character in "\u2013\u2014\u2018\u2019\u201c\u201d"},  # dashes and quotation marks
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
    # The default font encoding, OT1, lacks these characters.
    **{character: rf"{{\fontencoding{{T1}}\selectfont {character}}}" for character in '"ðÐþÞąĄęĘįĮųŲ'},
}
_TRANSLATION = str.maketrans(_ESCAPES)
_NON_DECOMPOSABLE_LATIN_LETTERS = "ßæÆøØłŁœŒ"
_NUMBERS = re.compile(r"(?:[\[ ]*(?<![\d.,])[-+]?[\d.,]++\]?(?: to| ±)?)+", re.ASCII)
_NARROW_CHARACTERS = " .,:;'()[]-|fijltI"
_WIDE_CHARACTERS = "mw#%&+@×±"
# Widths in points, for Computer Modern at 8 pt.
_NARROW_WIDTH, _NORMAL_WIDTH, _WIDE_WIDTH = 2.9, 4.4, 6.9


def escape_latex(text: str, max_word_length: int | None = None) -> str:
    """Return LaTeX code that prints `text` literally. A line may break after each `max_word_length` of a word."""
    text = replace_unsupported_characters(text)
    if _NUMBERS.fullmatch(text):
        code = text.translate(_TRANSLATION).replace("-", "$-$")
    else:
        parts = re.findall(rf".*?\S{{{max_word_length}}}(?=\S)|.+", text) if max_word_length else [text]
        code = r"\allowbreak{}".join(part.translate(_TRANSLATION) for part in parts)
    code = re.sub(r"(?<![^ (])'(?=\w)", "`", code)  # an opening quotation mark
    # At the start of a row, [ and * would be arguments of the preceding command. Doubled, - , and ' are ligatures.
    return re.sub(r"^[\[*]|([-,'])(?=\1)", r"{\g<0>}", code)


def estimate_width(text: str) -> float:
    r"""Return the approximate width of `text` in points, at the size \footnotesize."""
    return sum(map(_estimate_character_width, replace_unsupported_characters(text)))


def _estimate_character_width(character: str) -> float:
    if character in _NARROW_CHARACTERS:
        return _NARROW_WIDTH
    return _WIDE_WIDTH if character.isupper() or character in _WIDE_CHARACTERS else _NORMAL_WIDTH


def strip_latex_commands(code: str) -> str:
    """Return text that is about as wide as the output of `code`."""
    arguments = re.sub(r"\\[a-zA-Z]+(?=\{)", "", code)
    return re.sub(r"[${}_^]", "", re.sub(r"\\[a-zA-Z]+", "n", arguments))  # other commands print about one letter


def replace_unsupported_characters(text: str) -> str:
    """Collapse whitespace, and write as a code point each character that would stop pdfLaTeX for lack of a glyph."""
    return "".join(
        character if _is_latex_character(character) else f"[U+{ord(character):04X}]"
        for character in unicodedata.normalize("NFC", " ".join(text.split()))
    )


def _is_latex_character(character: str) -> bool:
    if " " <= character <= "~" or character in _NON_DECOMPOSABLE_LATIN_LETTERS or character in _ESCAPES:
        return True
    return "\u00c0" <= character <= "\u017e" and unicodedata.normalize("NFD", character)[0].isascii()
