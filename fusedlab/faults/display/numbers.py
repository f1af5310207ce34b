"""A tensor's first values, short enough for a picture or a sentence."""

from fusedlab.faults.graph import TensorValues

_CHARACTERS = 24


def short(value: float) -> str:
    if isinstance(value, complex):
        return f"{value:.1g}"
    is_plain = value == 0 or 0.005 <= abs(value) < 10_000
    digits = 2 if abs(value) < 10 else 1 if abs(value) < 100 else 0
    return f"{round(value, digits) + 0:g}" if is_plain else f"{value:.0e}"


def listed(values: TensorValues | None) -> str:
    if values is None:
        return "None"
    shown = list(map(short, values.first))
    while len(", ".join(shown)) > _CHARACTERS:
        shown.pop()
    return "[" + ", ".join(shown + ["…"] * (len(shown) < values.length)) + "]"
