"""A statement in its block, and edits that add, move and remove whole statements."""

import ast
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fusedlab.autofix.edits import EditSite, whole
from fusedlab.autofix.source import Edit, Source, Splice, changes_of, insertion
from fusedlab.observe.places import Owner, SourceLine, owner_of

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_ADDS = ("append", "extend", "add", "appendleft")


@dataclass(frozen=True)
class Statement:
    source: Source
    node: Any

    @classmethod
    def at(cls, line: SourceLine | None) -> "Statement | None":
        """The statement that a line is in. None outside the user's own code."""
        site = EditSite.at(line) if line and owner_of(line.file) is Owner.USER else None
        if site is None:
            return None
        position = site.statement.lineno, site.statement.col_offset
        return next(each for each in cls.all_in(site.source) if each._position == position)

    @classmethod
    def all_in(cls, source: Source) -> list["Statement"]:
        return sorted(cls(source, node) for node in _blocks(source.text))

    @property
    def _position(self) -> tuple[int, int]:
        return self.node.lineno, self.node.col_offset

    def __lt__(self, other: "Statement") -> bool:
        return (self.source.cell or 0, self._position) < (other.source.cell or 0, other._position)

    def __str__(self) -> str:
        cell = "" if self.source.cell is None else f" of {self.source.name}"
        return f"line {self.node.lineno}{cell}"

    # Where it stands

    @property
    def block(self) -> list["Statement"]:
        return [Statement(self.source, node) for node in _blocks(self.source.text)[self.node][1]]

    @property
    def parent(self) -> "Statement | None":
        parent = _blocks(self.source.text)[self.node][0]
        return Statement(self.source, parent) if parent else None

    @property
    def nest(self) -> list["Statement"]:
        """This statement, and then those around it within its function."""
        parent = self.parent
        return [self] if not parent or isinstance(parent.node, _SCOPES) else [self, *parent.nest]

    @property
    def function(self) -> "Statement | None":
        return self.nest[-1].parent

    @property
    def loops(self) -> list["Statement"]:
        return [each for each in self.nest[1:] if isinstance(each.node, (ast.For, ast.While))]

    @property
    def body(self) -> list["Statement"]:
        return Statement(self.source, self.node.body[0]).block

    def shares_scope(self, other: "Statement") -> bool:
        are_cells = None not in (self.source.cell, other.source.cell)
        return self.function == other.function and (are_cells or self.source == other.source)

    def beside(self, other: "Statement") -> "Statement":
        """The outermost statement around this one that leaves the other out."""
        return [self, *(each for each in self.nest if each not in other.nest)][-1]

    # What it does

    @property
    def call(self) -> tuple[str, str]:
        """The owner and method that the statement calls: ("opt", "step") for `opt.step()`."""
        match self.node:
            case ast.Expr(ast.Call(func=ast.Attribute(owner, name))):
                return ast.unparse(owner), name
        return "", ""

    @property
    def reads(self) -> set[str]:
        names = {ast.unparse(each) for each in self._parts(ast.Load)}
        return names | {ast.unparse(n.target) for n in self._nodes(ast.AugAssign)}

    @property
    def writes(self) -> set[str]:
        """The names that it assigns, and those of the containers that it fills."""
        own = {part for each in self._nodes(ast.comprehension) for part in ast.walk(each.target)}
        targets = [whole(each) for each in self._parts(ast.Store) if each not in own]
        methods = (each.func for each in self._nodes(ast.Call))
        targets += [
            whole(each.value)
            for each in methods
            if isinstance(each, ast.Attribute) and (each.attr in _ADDS or each.attr[-1] == "_")
            if each.attr != "requires_grad_"
        ]
        return {ast.unparse(each) for each in targets if not isinstance(each, ast.Tuple)}

    @property
    def stored_values(self) -> list[ast.expr]:
        """The expressions whose results it keeps, inside any list, tuple or dict that it builds."""
        match self.node:
            case ast.Assign(value=value) | ast.AugAssign(value=value) | ast.Return(value=value):
                return list(_items(value))
            case ast.Expr(ast.Call(ast.Attribute(attr=name), values)) if name in (*_ADDS, "copy_"):
                return [item for value in values for item in _items(value)]
        return []

    def _nodes(self, kind: type) -> list[Any]:
        return [node for node in ast.walk(self.node) if isinstance(node, kind)]

    def _parts(self, use: type) -> list[ast.expr]:
        return [each for each in self._nodes(ast.expr) if isinstance(getattr(each, "ctx", 0), use)]

    # Edits. Each gives None for a statement that shares a line with another.

    def text(self, edits: Iterable[Edit] = ()) -> str:
        """The statement's code without its indent, after those of the edits that lie inside it."""
        start, end = self._lines
        inside = [
            Splice(each.start - start, each.end - start, each.text)
            for edit in edits
            for each in edit.splices
            if edit.source == self.source and start <= each.start < end
        ]
        part = Source(self.source.file, self.source.between(start, end))
        text = changes_of([Edit(part, tuple(inside))])[0].new.text
        return textwrap.dedent(text.replace("\r\n", "\n")).rstrip("\n")

    def code_of(self, node: ast.AST) -> str:
        return self.source.between(self.source.start(node), self.source.end(node))

    def preceded_by(self, texts: Iterable[str]) -> Edit | None:
        return self._edit(insertion(self._lines[0], self._indented(texts)))

    def followed_by(self, texts: Iterable[str]) -> Edit | None:
        is_ended = self.source.lines[self.node.end_lineno - 1].endswith((b"\n", b"\r"))
        text = self.source.line_end * (not is_ended) + self._indented(texts)
        return self._edit(insertion(self._lines[1], text))

    def removed(self) -> Edit | None:
        return self._edit(Splice(*self._lines, ""))

    def replacing(self, node: ast.AST, text: str) -> Edit:
        return Edit(self.source, (Splice(self.source.start(node), self.source.end(node), text),))

    @property
    def _lines(self) -> tuple[int, int]:
        first, last = self.node.lineno, self.node.end_lineno
        return self.source.offset(first, 0), self.source.offset(last + 1, 0)

    @property
    def _indent(self) -> str:
        return self.source.between(self._lines[0], self.source.start(self.node))

    def _indented(self, texts: Iterable[str]) -> str:
        text = textwrap.indent("".join(f"{each}\n" for each in texts), self._indent)
        return text.replace("\n", self.source.line_end)

    def _edit(self, splice: Splice) -> Edit | None:
        rest = self.source.between(self.source.end(self.node), self._lines[1]).strip()
        is_alone = not self._indent.strip() and rest[:1] in ("", "#")
        return Edit(self.source, (splice,)) if is_alone else None


@lru_cache(maxsize=64)
def _blocks(text: str) -> dict[ast.stmt, tuple[ast.stmt | None, list[ast.stmt]]]:
    """For each statement, the one around it and the block that it is in."""
    found: dict[ast.stmt, tuple[ast.stmt | None, list[ast.stmt]]] = {}

    def visit(node: ast.AST, around: ast.stmt | None) -> None:
        around = node if isinstance(node, ast.stmt) else around
        for _, value in ast.iter_fields(node):
            for each in value if isinstance(value, list) else ():
                if isinstance(each, ast.stmt):
                    found[each] = around, value
                if isinstance(each, (ast.stmt, ast.ExceptHandler, ast.match_case)):
                    visit(each, around)

    visit(ast.parse(text), None)
    return found


def _items(value: ast.expr | None) -> Iterator[ast.expr]:
    match value:
        case ast.Tuple(items) | ast.List(items) | ast.Dict(values=items):
            yield from (each for item in items for each in _items(item))
        case ast.ListComp(item) | ast.DictComp(value=item):
            yield from _items(item)
        case ast.expr() if not isinstance(value, ast.Constant):
            yield value
