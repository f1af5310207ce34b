"""Drawings made of cells: outcomes of pairs, small tensors, and a program at one of its lines."""

from collections.abc import Mapping, Sequence

from fusedlab.draw.drawing import MONO_WIDTH, Box, Drawing, Text
from fusedlab.draw.numbers import number_text
from fusedlab.draw.palette import BLUE, GREEN, GREY, ORANGE, RED

_OUTCOMES = {"right": (GREEN, "✓"), "error": (RED, "✗ error"), "wrong": (ORANGE, "≠ wrong")}
_ROW = 24
_VALUE_WIDTH = 60


def matrix(outcomes: Mapping[tuple[str, str], str]) -> Drawing:
    """Draw a grid of outcomes.

    Args:
        outcomes: "right", "error" or "wrong", for each (row, column).

    Returns:
        A drawing, for a panel to return.

    Example:
        >>> grid = lab.matrix({("exp", "add_"): "error", ("exp", "add"): "right"})
    """
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*outcomes, strict=True))
    left = 14 + 11.5 * MONO_WIDTH * max(map(len, rows))
    width = max(70, 8 + 11 * MONO_WIDTH * max(map(len, columns)))
    drawing = Drawing(left + width * len(columns), _ROW * (len(rows) + 1) + 4, "Outcome of pairs")
    for at, name in enumerate(columns):
        drawing.add(Text(left + width * (at + 0.5), 12, name, 11, anchor="middle", mono=True))
    for at, name in enumerate(rows):
        drawing.add(Text(left - 8, _ROW * (at + 1.5), name, 11.5, anchor="end", mono=True))
    for (row, column), outcome in outcomes.items():
        colour, mark = _OUTCOMES[outcome]
        x, y = left + width * columns.index(column), _ROW * (rows.index(row) + 1)
        drawing.add(
            Box(x + 1, y + 1, width - 2, _ROW - 2, colour, radius=3, opacity=0.22),
            Text(x + width / 2, y + _ROW / 2, mark, 12, anchor="middle"),
        )
    return drawing


def value_rows(rows: Mapping[str, Sequence[float]]) -> Drawing:
    left = 14 + 7.2 * max([16, *map(len, rows)])
    width = left + _VALUE_WIDTH * max(map(len, rows.values()), default=0) + 8
    drawing = Drawing(width, _ROW * len(rows) + 6, "Values of small tensors")
    for at, (name, values) in enumerate(rows.items()):
        y = _ROW * (at + 0.5) + 3
        drawing.add(Text(left - 8, y, name, 12, anchor="end"))
        for column, value in enumerate(values):
            x = left + _VALUE_WIDTH * column
            drawing.add(
                Box(x + 1, y - 10, _VALUE_WIDTH - 2, 20, GREY, radius=3, opacity=0.2),
                Text(x + _VALUE_WIDTH - 5, y, number_text(value), 11.5, anchor="end"),
            )
    return drawing


def listing(lines: Mapping[int, str], current: range) -> Drawing:
    """Source lines by their numbers, with an arrow at the statement at work."""
    width = 56 + 12 * MONO_WIDTH * max(map(len, lines.values()))
    drawing = Drawing(width, 18 * len(lines) + 10, "The program")
    for at, (number, line) in enumerate(lines.items()):
        y = 18 * at + 12
        if number in current:
            drawing.add(Box(0, y - 9, width, 18, BLUE, opacity=0.18))
            drawing.add(Text(4, y, "→" * (number == current.start), 12, BLUE, bold=True))
        drawing.add(
            Text(38, y, str(number), 11, GREY, "end", mono=True), Text(48, y, line, 12, mono=True)
        )
    return drawing


def paragraph(lines: Sequence[str], left: float = 2, mono: bool = False) -> Drawing:
    size, lines = 11.5 if mono else 13, [line[:130] for line in lines]
    width = size * MONO_WIDTH * max(map(len, lines), default=0) + 8 if mono else 700
    drawing = Drawing(width, 18 * len(lines) + 10, "")
    drawing.add(*(Text(left, 14 + 18 * at, line, size, mono=mono) for at, line in enumerate(lines)))
    return drawing
