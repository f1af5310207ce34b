"""A file or cell as its author saved it, and small edits that leave the rest of it alone."""

import ast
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


class Edit(NamedTuple):
    """One change, such as `+=` to `= x +`. It adds to the text, so edits can nest."""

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
        """The new text at the old positions, so that what a run finds refers to the old text."""
        tree = ast.parse(self.new.text)
        nodes: Iterable[Any] = (node for node in ast.walk(tree) if hasattr(node, "end_lineno"))
        for node in nodes:
            start, end = self.new.start(node), self.new.end(node)
            node.lineno, node.col_offset = self._old_position(start)
            node.end_lineno, node.end_col_offset = self._old_position(end)
        return tree

    def _old_position(self, offset: int) -> tuple[int, int]:
        for start, end, text in self.splices:
            if offset <= start:
                break
            offset = max(offset - len(text.encode()), start) + end - start
        return self.old.position(offset)


def changes_of(edits: Iterable[Edit]) -> list[Change]:
    splices: dict[Source, list[Splice]] = {}
    for edit in edits:
        splices.setdefault(edit.source, []).extend(edit.splices)
    return [
        Change(source, tuple(sorted(each, key=lambda splice: splice[:2])))
        for source, each in splices.items()
    ]
