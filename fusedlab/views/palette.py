"""Colours that read on white and on near-black, and under the common colour blindnesses."""

INK = "currentColor"  # the page's own text colour, so that a drawing follows the theme
GREY = "#8a8a8a"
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
    "fused, save output": TEAL,
    "torch.compile": PURPLE,
    "floor": GREY,
    "forum": GREY,
    "right": GREEN,
    "wrong": RED,
}
_OTHERS = (BLUE, ORANGE, GREEN, PURPLE, TEAL, PINK, OLIVE)


def colours(names: list[str]) -> list[str]:
    """The course's variants keep their colour, also as "fused: 1 bit". Others take what is free."""
    names = [head if (head := name.partition(":")[0]) in _VARIANTS else name for name in names]
    taken = {_VARIANTS[name] for name in names if name in _VARIANTS}
    free = [colour for colour in _OTHERS if colour not in taken] or list(_OTHERS)
    others = [name for name in names if name not in _VARIANTS]
    return [_VARIANTS.get(name) or free[others.index(name) % len(free)] for name in names]
