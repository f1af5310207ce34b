"""The syntax tree at a place, so that nobody has to guess from the text of a line."""

import ast
import linecache
from functools import lru_cache
from itertools import pairwise
from typing import Any

from fusedlab.observe.places import SourceLine


@lru_cache(maxsize=1024)
def nodes_at(place: SourceLine | None) -> tuple[ast.AST, ...]:
    """The expression or statement at work, then each one around it. Empty with no source."""
    if place is None or place.span is None:
        return ()
    return nodes_around("".join(linecache.getlines(place.file)), place.span)


@lru_cache(maxsize=1024)
def nodes_around(source: str, span: tuple[int, int, int, int]) -> tuple[ast.AST, ...]:
    path: list[ast.AST] = []
    for node in _nodes(source):
        start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
        if start <= span[:2] and span[2:] <= end:
            path.insert(0, node)
    return tuple(path)


def node_at(place: SourceLine | None) -> ast.AST | None:
    return next(iter(nodes_at(place)), None)


def statement_at(place: SourceLine | None) -> ast.stmt | None:
    return next((node for node in nodes_at(place) if isinstance(node, ast.stmt)), None)


def names_in(place: SourceLine | None, use: type[ast.expr_context] = ast.Load) -> set[str]:
    """The names that the statement reads, or assigns: such as "x", "self.h" and "batch['x']"."""
    return _names(statement, use) if (statement := statement_at(place)) else set()


def lines_of_statement(place: SourceLine) -> range:
    return _lines(statement) if (statement := statement_at(place)) else range(0)


def _names(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {ast.unparse(n) for n in ast.walk(node) if isinstance(getattr(n, "ctx", None), use)}


def _lines(node: Any) -> range:
    return range(node.lineno, node.end_lineno + 1)


@lru_cache(maxsize=1024)
def callee_at(place: SourceLine | None) -> str | None:
    """The code of the function that is called at the place, such as "self.fc" or "x.add_"."""
    return ast.unparse(node.func) if isinstance(node := node_at(place), ast.Call) else None


@lru_cache(maxsize=1024)
def assigned_name(place: SourceLine | None, *callers: SourceLine) -> str | None:
    """The variable that the expression's result is assigned to, here or after a `return`."""
    for inner, outer in pairwise(nodes_at(place)):
        match outer:
            case ast.Assign([ast.Name() | ast.Attribute() as name]) if inner is outer.value:
                return ast.unparse(name)
            case ast.Return() | ast.Lambda() if callers:
                return assigned_name(*callers)
            case ast.IfExp() if inner is not outer.test:
                continue
            case ast.Attribute(attr=method) if method.endswith("_"):  # it returns its tensor
                continue
            case ast.Call() if inner is outer.func:
                continue
        break
    return None


def operator_of(statement: ast.AugAssign) -> str:
    return ast.unparse(ast.AugAssign(ast.Name(""), statement.op, ast.Name(""))).strip()


@lru_cache(maxsize=32)
def _nodes(source: str) -> list[ast.expr | ast.stmt]:
    try:
        return [n for n in ast.walk(ast.parse(source)) if isinstance(n, (ast.expr, ast.stmt))]
    except SyntaxError:  # the file was edited while it ran
        return []
