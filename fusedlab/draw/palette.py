"""Colours that read on white and on near-black, and under the common colour blindnesses."""

from itertools import cycle

INK = "currentColor"  # the page's own text colour, so that a drawing follows the theme
GREY = "#858585"  # also for text in a PNG, which cannot follow the theme
SLATE = "#6f8296"
RED = "#e5484d"
BLUE = "#3b8bd9"
GREEN = "#1a9e77"
ORANGE = "#e08a00"
PURPLE = "#a173d1"
TEAL = "#2bb3c0"
PINK = "#d473a8"
OLIVE = "#9a9a2e"

# For good, bad and neither. The mark is for readers who cannot tell the colours apart.
MARKS = {True: (GREEN, "✓"), False: (RED, "✗"), None: (BLUE, "•")}

_VARIANTS = {
    "stock": BLUE,
    "eager": BLUE,
    "out of place": BLUE,
    "in place": ORANGE,
    "swapped": PINK,
    "fused": GREEN,
    "torch.compile": PURPLE,
    "floor": GREY,
    "right": GREEN,
    "wrong": RED,
}
_OTHERS = (BLUE, ORANGE, GREEN, PURPLE, TEAL, PINK, OLIVE)


def variant_colour(name: str) -> str | None:
    """The colour that a variant has throughout the course, also as in "fused: one bit"."""
    return _VARIANTS.get(name.partition(":")[0])


def colours(names: list[str]) -> list[str]:
    """One colour a name: variants keep theirs, and other names take what is free."""
    taken = set(map(variant_colour, names))
    free = cycle([colour for colour in _OTHERS if colour not in taken] or _OTHERS)
    return [variant_colour(name) or next(free) for name in names]
