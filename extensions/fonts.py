"""Finds fonts for the characters that matplotlib's default font lacks."""

import unicodedata
from functools import cache
from pathlib import Path

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

# Unifont has a glyph for every character of Unicode's Basic Multilingual Plane.
BUNDLED_FONT = Path(__file__).with_name("assets") / "unifont.otf"
BUNDLED_FAMILY = "Unifont"
BUNDLED_FONT_PIXELS = 16  # its glyphs are drawn on a grid of this height, and blur below it


def apply_font_fallback(figure: Figure) -> None:
    """Add the font families that each text needs: installed ones, or else the bundled one."""
    for text in figure.findobj(Text):
        if text.get_text().isascii():
            continue
        missing = {ord(c) for c in text.get_text() if unicodedata.category(c) not in ("Cc", "Cf")}
        missing -= _read_code_points(font_manager.findfont(text.get_fontproperties()))
        if families := _select_families(frozenset(missing)):
            text.set_fontfamily([*text.get_fontfamily(), *families])
            text.set_fontweight("normal")  # the weight that _select_families has checked
            if BUNDLED_FAMILY in families:
                size = BUNDLED_FONT_PIXELS * 72 / figure.dpi
                text.set_fontsize(max(float(text.get_fontsize()), size))


@cache
def _read_code_points(path: str) -> frozenset[int]:
    try:
        font = font_manager.get_font(path)
    except (OSError, RuntimeError):  # matplotlib's cached font list may name a removed file
        return frozenset()
    return frozenset(font.get_charmap() if font.scalable else ())


@cache
def _list_candidate_fonts() -> list[tuple[str, str]]:
    """Return the family and file of each regular font, with sans-serif families first."""
    fonts = {
        entry.name: entry.fname
        for entry in font_manager.fontManager.ttflist
        if (entry.style, entry.weight) == ("normal", 400) and entry.name != BUNDLED_FAMILY
        # A "Last Resort" font maps every character to a placeholder.
        if "lastresort" not in entry.name.replace(" ", "").casefold()
    }
    font_manager.fontManager.addfont(BUNDLED_FONT)
    installed = sorted(fonts.items(), key=lambda font: ("Sans" not in font[0], font[0]))
    return [*installed, (BUNDLED_FAMILY, str(BUNDLED_FONT))]


@cache
def _select_families(code_points: frozenset[int]) -> list[str]:
    families, missing = [], set(code_points)
    for family, path in _list_candidate_fonts() if missing else ():
        if covered := missing & _read_code_points(path):
            families.append(family)
            missing -= covered
            if not missing:
                break
    return families
