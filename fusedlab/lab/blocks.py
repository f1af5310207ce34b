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
    """One sentence. The notebooks' tests compare it, so it must be the same on every machine."""
    return Verdict(text, good if good is None else bool(good))


def table(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> Content:
    rows = list(rows)
    return Content(html_table(columns, rows), code(text_table(columns, rows)).picture)


def code(text: str) -> Content:
    return Content(preformatted_html(text.rstrip()), paragraph(text.splitlines(), mono=True))


def remark(text: str) -> Content:
    return Content(f'<p style="margin:4px 0">{prose_html(text)}</p>', _prose(text))


def folded(title: str, html: str) -> Content:
    """Detail that the reader opens. A still picture leaves it out."""
    summary = f'<summary style="cursor:pointer">{escape(title)}</summary>'
    return Content(f"<details>{summary}{html}</details>", None)


def values(tensors: Mapping[str, Tensor]) -> Drawing:
    """The first few values of each tensor, one tensor a row."""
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
