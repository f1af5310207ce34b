"""Numbers as text, with enough digits to check them by hand."""

import math
from collections.abc import Sequence

_DIGITS = 4
_EXACT_DIGITS = 6
_FLOAT32_ROUNDING = 2**-23


def number_text(value: complex) -> str:
    """A short decimal is written in full. A rounded one keeps its zeros, as 4.000 does."""
    if isinstance(value, complex):
        return f"{number_text(value.real)}+{number_text(value.imag)}j".replace("+-", "-")
    if not math.isfinite(value) or isinstance(value, int):
        return str(value)
    if 10**_DIGITS <= abs(value) < 10**7 and value == round(value):
        return f"{value:.0f}"
    exact = f"{value + 0:.{_EXACT_DIGITS}g}"
    if len(exact.lstrip("-")) <= _EXACT_DIGITS and _is_float32_of(exact, value):
        return exact
    if 10 ** (_DIGITS - 1) <= abs(value) < 10**6:
        return f"{value:.1f}"
    return f"{value:#.{_DIGITS}g}"


def _is_float32_of(text: str, value: float) -> bool:
    return math.isclose(float(text), value, rel_tol=_FLOAT32_ROUNDING)


def tensor_lines(first: Sequence[float], shape: Sequence[int], width: int) -> list[str]:
    """As PyTorch prints a tensor, in lines of about this width. `first` may be only its start."""
    texts = list(map(number_text, first))
    if len(texts) < math.prod(shape):
        return _filled([f"[{texts[0]},", *(f"{text}," for text in texts[1:5]), "…]"], width)
    if not texts or not shape:
        return texts or ["[]"]
    for size in (math.prod(shape[at:]) for at in range(len(shape))):
        for start in range(0, len(texts), size):
            texts[start] = f"[{texts[start]}"
            texts[start + size - 1] += "]"
    words = [*(f"{text}," for text in texts[:-1]), texts[-1]]
    if len(line := " ".join(words)) <= width:
        return [line]
    rows = (words[start : start + shape[-1]] for start in range(0, len(words), shape[-1]))
    return [line for row in rows for line in _filled(row, width)]


def _filled(words: Sequence[str], width: int) -> list[str]:
    lines = [words[0]]
    for word in words[1:]:
        if len(lines[-1]) + len(word) < width:
            lines[-1] += f" {word}"
        else:
            lines.append(f"  {word}")
    return lines
