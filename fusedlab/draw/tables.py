"""Rows of cells as aligned text, which is also Markdown, and as HTML."""

import re
from collections.abc import Sequence
from html import escape

Cell = str | float | None  # None marks a variant that could not run
Rows = tuple[tuple[str, ...], list[tuple[Cell, ...]]]  # with the columns' names first


def text_table(columns: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    lines = [list(columns), *([format_cell(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    pads = [str.rjust if numeric else str.ljust for numeric in _numeric(columns, rows)]
    cells = (zip(pads, line, widths, strict=True) for line in lines)
    return "\n".join(
        "| " + " | ".join(pad(text, width) for pad, text, width in line) + " |" for line in cells
    )


def html_table(columns: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    sides = ["right" if numeric else "left" for numeric in _numeric(columns, rows)]

    def line(tag: str, cells: Sequence[Cell]) -> str:
        style = "padding:2px 10px;border-bottom:1px solid #8884;line-height:1.4;text-align:"
        return "".join(
            f'<{tag} style="{style}{side}">{escape(format_cell(cell))}</{tag}>'
            for side, cell in zip(sides, cells, strict=True)
        )

    body = "".join(f"<tr>{line('td', row)}</tr>" for row in rows)
    return (
        '<table style="border-collapse:collapse;margin:6px 0;font-size:13px;color:inherit">'
        f"<thead><tr>{line('th', columns)}</tr></thead><tbody>{body}</tbody></table>"
    )


def _numeric(columns: Sequence[str], rows: Sequence[Sequence[Cell]]) -> list[bool]:
    return [any(isinstance(row[at], (int, float)) for row in rows) for at in range(len(columns))]


def format_cell(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:.2f}" if abs(cell) < 10 else f"{cell:.1f}"
    return "n/a" if cell is None else str(cell)


def unit_for(largest: int) -> tuple[str, int]:
    return ("MiB", 2**20) if largest >= 2**20 else ("KiB", 2**10)


def amount(units: float) -> str:
    """One decimal, or two for a quarter: a count by hand gives 7¼, which 7.3 would hide."""
    return text if (text := f"{units:.2f}").endswith((".25", ".75")) else f"{units:.1f}"


def bytes_in(limit: int | str) -> int:
    """A number of bytes, or a size such as "24GiB" or "1.5 GB"."""
    if isinstance(limit, bool) or not isinstance(limit, (int, str)):
        raise TypeError(f"a size is bytes or a text such as '24GiB', but got {limit!r}")
    if not (parts := re.fullmatch(r"(\d+\.?\d*) *(?:([KMGT])(I?))?B?", str(limit).strip().upper())):
        raise ValueError(f"{limit!r} is no size. Give bytes, or a text such as '24GiB'")
    return int(float(parts[1]) * (1024 if parts[3] else 1000) ** " KMGT".index(parts[2] or " "))


def size(count: int) -> str:
    unit, scale = unit_for(abs(count))
    return f"{amount(count / scale)} {unit}" if abs(count) >= 2**10 else f"{count} bytes"
