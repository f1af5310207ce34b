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
    """One colour a name: the course's variants keep theirs, and other names take what is free."""
    taken = {_VARIANTS[name] for name in names if name in _VARIANTS}
    free = [colour for colour in _OTHERS if colour not in taken] or list(_OTHERS)
    others = [name for name in names if name not in _VARIANTS]
    return [_VARIANTS.get(name) or free[others.index(name) % len(free)] for name in names]
