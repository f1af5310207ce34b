"""Blocks as live HTML, and as the still output that a saved notebook keeps."""

import textwrap
from collections.abc import Sequence
from functools import reduce
from html import escape
from typing import Any

from fusedlab.draw.drawing import MONO_WIDTH, Box, Drawing, Text
from fusedlab.draw.html import preformatted_html, prose_html, verdict_html
from fusedlab.draw.palette import MARKS
from fusedlab.draw.raster import as_png
from fusedlab.draw.tables import html_table, text_table
from fusedlab.lab.blocks import Block, Code, Folded, Table, Verdict

_WIDTH = 700
_CHARACTERS = 104


def live_html(blocks: Sequence[Block]) -> str:
    folded_last = sorted(blocks, key=lambda block: isinstance(block, Folded))
    body = "".join(f"<div>{_html(block)}</div>" for block in folded_last)
    return f'<div class="tex2jax_ignore" style="line-height:1.4;overflow-x:auto">{body}</div>'


def verdict_text(blocks: Sequence[Block]) -> str:
    verdicts = (block for block in blocks if isinstance(block, Verdict))
    return "\n".join(f"{MARKS[each.good][1]} {each.text}" for each in verdicts)


def still(blocks: Sequence[Block]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A mime bundle with its metadata: a picture for the reader, and the verdicts for nbval."""
    page = reduce(Drawing.above, [_picture(b) for b in blocks if not isinstance(b, Folded)])
    data = {"image/png": as_png(page), "text/plain": verdict_text(blocks)}
    return data, {"image/png": {"width": round(page.width)}}


def _html(block: Block) -> str:
    match block:
        case Verdict():
            return verdict_html(block.text, block.good)
        case Table():
            return html_table(block.columns, block.rows)
        case Code():
            return preformatted_html(block.text)
        case Folded():
            title = f'<summary style="cursor:pointer">{escape(block.title)}</summary>'
            return f"<details>{title}{block.html}</details>"
        case Drawing():
            return block.svg()
    return f'<p style="margin:4px 0">{prose_html(block)}</p>'


def _picture(block: Verdict | Table | Code | Drawing | str) -> Drawing:
    match block:
        case Verdict():
            colour, mark = MARKS[block.good]
            drawing = _lines(_wrap(block.text), left=28)
            shade = Box(0, 0, drawing.width, drawing.height, colour, opacity=0.12)
            drawing.add(shade, Text(8, 14, mark, 14, colour, bold=True))
            return drawing
        case Table():
            return _lines(text_table(block.columns, block.rows).splitlines(), mono=True)
        case Code():
            return _lines(block.text.splitlines(), mono=True)
        case Drawing():
            return block
    return _lines(_wrap(block))


def _wrap(prose: str) -> list[str]:
    return textwrap.wrap(prose.replace("`", ""), _CHARACTERS)


def _lines(lines: Sequence[str], left: float = 2, mono: bool = False) -> Drawing:
    size = 11.5 if mono else 13
    width = size * MONO_WIDTH * min(max(map(len, lines), default=0), 130) + 8 if mono else _WIDTH
    drawing = Drawing(width, 18 * len(lines) + 10, "")
    drawing.add(*(Text(left, 14 + 18 * at, line, size, mono=mono) for at, line in enumerate(lines)))
    return drawing
