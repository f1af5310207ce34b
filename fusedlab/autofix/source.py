"""A file or cell as its author saved it, and small edits that leave the rest of it alone."""

import ast
import difflib
import io
import linecache
import os
import tokenize
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from fusedlab.observe.places import SourceLine

_FAR_RIGHT = 10_000


class Splice(NamedTuple):
    """Put `text` in place of these bytes. Offsets count UTF-8, as `ast` does."""

    start: int
    end: int
    text: str


@dataclass(frozen=True)
class Source:
    file: str
    text: str
    encoding: str = "utf-8"
    cell: int | None = None

    @classmethod
    def of(cls, line: SourceLine) -> "Source":
        if line.cell is not None:
            return cls(line.file, "".join(linecache.getlines(line.file)), cell=line.cell)
        data = Path(line.file).read_bytes()
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        return cls(os.path.realpath(line.file), data.decode(encoding), encoding)

    @property
    def name(self) -> str:
        if self.cell is not None:
            return f"cell [{self.cell}]"
        return self.file.removeprefix(os.getcwd() + os.sep)

    @property
    def encoded(self) -> bytes:
        return self.text.encode(self.encoding)

    @cached_property
    def lines(self) -> list[bytes]:
        return self.text.encode().splitlines(keepends=True)

    @property
    def line_end(self) -> str:
        first = self.lines[0].decode()
        return first[len(first.rstrip("\r\n")) :] or os.linesep

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *accumulate(map(len, self.lines))]

    def offset(self, line: int, column: int) -> int:
        return self._line_starts[line - 1] + column

    def position(self, offset: int) -> tuple[int, int]:
        line = bisect_right(self._line_starts, offset, hi=len(self.lines))
        return line, offset - self._line_starts[line - 1]

    def start(self, node: Any) -> int:
        return self.offset(node.lineno, node.col_offset)

    def end(self, node: Any) -> int:
        return self.offset(node.end_lineno, node.end_col_offset)

    def between(self, start: int, end: int) -> str:
        return self.text.encode()[start:end].decode()


def insertion(offset: int, text: str) -> Splice:
    return Splice(offset, offset, text)


class Edit(NamedTuple):
    """One change, such as `+=` to `= x +`. Its offsets are in the old text, so edits combine."""

    source: Source
    splices: tuple[Splice, ...]


@dataclass(frozen=True)
class Change:
    """All the edits to one source."""

    old: Source
    splices: tuple[Splice, ...]

    @cached_property
    def new(self) -> Source:
        text = self.old.text.encode()
        for start, end, insert in reversed(self.splices):
            text = text[:start] + insert.encode() + text[end:]
        return replace(self.old, text=text.decode())

    def tree(self) -> ast.Module:
        """Parse the new text, with the old positions, so that findings refer to the old text.

        What is wholly new stands far to the right, on the line where it was put in.
        """
        tree = ast.parse(self.new.text)
        nodes: Iterable[Any] = (node for node in ast.walk(tree) if hasattr(node, "end_lineno"))
        for node in nodes:
            start, end = self.new.start(node), self.new.end(node)
            old_start, old_end = self._old_offset(start), self._old_offset(end)
            node.lineno, node.col_offset = self.old.position(old_start)
            node.end_lineno, node.end_col_offset = self.old.position(old_end)
            if old_start == old_end:
                node.col_offset, node.end_col_offset = _FAR_RIGHT + start, _FAR_RIGHT + end
        return tree

    def _old_offset(self, offset: int) -> int:
        growth = 0
        for start, end, text in self.splices:
            if offset - growth <= start and (text or offset - growth < start):
                break
            growth += len(text.encode()) - (end - start)
            if offset - growth < end:
                return end
        return offset - growth


def changes_of(edits: Iterable[Edit]) -> list[Change]:
    splices: dict[Source, list[Splice]] = {}
    for edit in edits:
        splices.setdefault(edit.source, []).extend(edit.splices)
    return [Change(source, _sorted_splices(each)) for source, each in splices.items()]


def _sorted_splices(splices: list[Splice]) -> tuple[Splice, ...]:
    """Sort the splices, and drop those inside text that another one removes."""
    removals = [each for each in splices if not each.text]
    kept = (each for each in splices if not any(r.start < each.start < r.end for r in removals))
    return tuple(sorted(kept, key=lambda splice: splice[:2]))


def diff(old: Source, new: Source) -> str:
    """A unified diff, in the form that `patch -p0` reads."""
    before, after = ([line.decode() for line in each.lines] for each in (old, new))
    if old.encoding == "utf-8-sig":
        before[0], after[0] = f"\ufeff{before[0]}", f"\ufeff{after[0]}"
    name = old.name
    if old.cell is None and " " in name:
        name += "\t"  # or it would stop at its first space
    lines = difflib.unified_diff(before, after, name, name)
    unended = "\n\\ No newline at end of file\n"
    return "".join(line if line.endswith(("\n", "\r")) else line + unended for line in lines)
