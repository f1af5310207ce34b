"""What a panel can show: each thing as live HTML, and as a drawing for the still picture."""

import textwrap
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from torch import Tensor

from fusedlab.draw.drawing import Box, Drawing, Text
from fusedlab.draw.grids import paragraph, value_rows
from fusedlab.draw.html import preformatted_html, prose_html, verdict_html
from fusedlab.draw.palette import MARKS
from fusedlab.draw.tables import Cell, html_table, text_table
from fusedlab.observe.notebook import cell_number
from fusedlab.observe.places import Owner, SourceLine, owner_of, where

MAX_VALUES = 8
_CHARACTERS = 104
_MAX_LINES = 200  # more than a still picture has room for


@dataclass(frozen=True)
class Content:
    html: str
    picture: Drawing | None


@dataclass(frozen=True)
class Verdict:
    text: str
    good: bool | None
    lines: tuple[SourceLine | None, ...] = ()  # that the text speaks of; they are quoted under it

    @property
    def html(self) -> str:
        return verdict_html(self.text, self.good, self._quotes())

    @property
    def picture(self) -> Drawing:
        (colour, mark), drawing = MARKS[self.good], _prose(self.text, left=28)
        if quotes := self._quotes():
            drawing = drawing.above(paragraph(quotes, 28, mono=True))
        shade = Box(0, 0, drawing.width, drawing.height, colour, opacity=0.12)
        drawing.add(shade, Text(8, 14, mark, 14, colour, bold=True))
        return drawing

    def _quotes(self) -> list[str]:
        quotes = {where(line): line.source for line in self.lines if line and line.source}
        width = max(map(len, quotes), default=0)
        return [f"{place:<{width}}  {source}" for place, source in quotes.items()]


Block = Verdict | Content


def verdict(text: str, good: bool | None = None) -> Verdict:
    """Say a result in one sentence. nbval compares it, so keep timings out.

    Args:
        text: The sentence. What stands in backticks is shown as code.
        good: True for a tick, False for a cross, None for neither.

    Returns:
        A block, for a panel to return.

    Example:
        >>> lab.verdict("It fits.", 20 <= 24).good
        True
    """
    return Verdict(text, good if good is None else bool(good))


def table(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> Content:
    """Make a table.

    Args:
        columns: The headings.
        rows: Strings, numbers, or None for "n/a". Each row has one for each column.

    Returns:
        A block, for a panel to return.

    Example:
        >>> block = lab.table(["op", "bytes"], [("relu", 4096), ("add", 0)])
    """
    rows = list(rows)
    return Content(html_table(columns, rows), code(text_table(columns, rows)).picture)


def code(text: str) -> Content:
    """Show text in a fixed-width font. A long one scrolls.

    Args:
        text: Source code, or anything else that is laid out in columns.

    Returns:
        A block, for a panel to return.

    Example:
        >>> block = lab.code("y = x.exp()")
    """
    html = f'<div style="max-height:1000px;overflow:auto">{preformatted_html(text.rstrip())}</div>'
    return Content(html, paragraph(text.splitlines()[:_MAX_LINES], mono=True))


def remark(text: str) -> Content:
    return Content(f'<p style="margin:4px 0">{prose_html(text)}</p>', _prose(text))


def folded(title: str, html: str) -> Content:
    """Detail that the reader opens. A still picture leaves it out."""
    summary = f'<summary style="cursor:pointer">{escape(title)}</summary>'
    return Content(f"<details>{summary}{html}</details>", None)


def values(tensors: Mapping[str, Tensor]) -> Drawing:
    """Draw the first eight values of some tensors, one tensor to a row.

    Args:
        tensors: By name.

    Returns:
        A drawing, for a panel to return.

    Example:
        >>> grid = lab.values({"x": torch.arange(4)})
    """
    firsts = {name: t.detach().flatten()[:MAX_VALUES] for name, t in tensors.items()}
    return value_rows({name: first.double().tolist() for name, first in firsts.items()})


def error_line(error: BaseException) -> SourceLine | None:
    """The innermost line of the user's that the error came through."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if owner_of(file := frame.filename) is Owner.USER:
            number, source = frame.lineno or 0, frame.line or ""
            return SourceLine(file, number, frame.name, source, None, None, cell=cell_number(file))
    return None


def _prose(text: str, left: float = 2) -> Drawing:
    return paragraph(textwrap.wrap(text.replace("`", ""), _CHARACTERS), left)
