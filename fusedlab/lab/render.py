"""Blocks as live HTML, and as the still output that a saved notebook keeps."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from fusedlab.draw.drawing import Drawing
from fusedlab.draw.palette import MARKS
from fusedlab.draw.raster import as_png
from fusedlab.lab.blocks import Block, Content, Verdict


def live_html(blocks: Sequence[Block]) -> str:
    folded_last = sorted(blocks, key=lambda block: isinstance(block, Content) and not block.picture)
    body = "".join(f"<div>{block.html}</div>" for block in folded_last)
    return f'<div class="tex2jax_ignore" style="line-height:1.4;overflow-x:auto">{body}</div>'


def verdict_text(blocks: Sequence[Block]) -> str:
    verdicts = (block for block in blocks if isinstance(block, Verdict))
    return "\n".join(f"{MARKS[each.good][1]} {each.text}" for each in verdicts)


def still(blocks: Sequence[Block]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A mime bundle with its metadata: a picture for the reader, and the verdicts for nbval."""
    page = reduce(Drawing.above, [picture for block in blocks if (picture := block.picture)])
    data = {"image/png": as_png(page), "text/plain": verdict_text(blocks)}
    return data, {"image/png": {"width": round(page.width)}}
