"""The syntax tree at a place, so that nobody has to guess from the text of a line."""

import ast
import linecache
from dataclasses import replace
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
    """Such as "x", "self.h" and "batch['x']": what the statement reads, or what it assigns."""
    return _names(statement, use) if (statement := statement_at(place)) else set()


def names_in_next_step(place: SourceLine) -> set[str]:
    """The "opt" of the first `opt.step()` or `scaler.step(opt)` further down in the function."""
    around = nodes_at(place)
    if not around or place.span is None:
        return set()
    function = next((node for node in around if isinstance(node, ast.FunctionDef)), None)
    scope = function or ast.parse("".join(linecache.getlines(place.file)))
    steps = [
        ((node.lineno, node.col_offset), {ast.unparse(n) for n in (node.func.value, *node.args)})
        for node in ast.walk(scope)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
        if node.func.attr == "step" and (node.lineno, node.col_offset) > place.span[:2]
    ]
    return min(steps)[1] if steps else set()


def lines_reading(name: str, after: SourceLine, until: SourceLine) -> list[int]:
    """One for each read of the name between two statements of a file, or in the last.

    A statement that only logs does not count.
    """
    first, last = statement_at(after), statement_at(until)
    if first is None or last is None or after.file != until.file:
        return []
    nodes = _nodes("".join(linecache.getlines(after.file)))
    idle = (node for node in nodes if _is_a_log(node) and node.lineno != last.lineno)
    lines = set(range(_lines(first).stop, _lines(last).stop)).difference(*map(_lines, idle))
    reads = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Load))
    return [node.lineno for node in reads if node.lineno in lines and ast.unparse(node) == name]


def lines_of_statement(place: SourceLine) -> range:
    return _lines(statement) if (statement := statement_at(place)) else range(0)


def outside_inner_loops(place: SourceLine, other: SourceLine | None) -> SourceLine:
    """The head of the outermost loop around a line that leaves the other out, or else the line."""
    inner = [loop for loop in _loops_around(place) if not (other and other.line in _lines(loop))]
    return replace(place, line=inner[-1].lineno, span=None) if inner else place


def last_word_on(name: str, start: SourceLine, end: SourceLine) -> SourceLine | None:
    """The last line that assigns the name as a loop leads from `end` round to `start`.

    That is `end` if no line always does. None if there is no such loop.
    """
    if not (loops := [loop for loop in _loops_around(end) if start.line in _lines(loop)]):
        return None
    if start.line > end.line:  # the way is straight down
        return end
    assignments = [
        statement
        for statement in loops[0].body
        if isinstance(statement, ast.Assign) and name in _names(statement, ast.Store)
    ]
    on_the_way = [each for each in assignments if each.lineno > end.line]
    on_the_way += [each for each in assignments if each.lineno < start.line]
    return replace(end, line=on_the_way[-1].lineno, span=None) if on_the_way else end


def can_run_again(lines: list[SourceLine], use: SourceLine) -> bool:
    """Not if one is in a loop of its own, or reads what they overwrote, as `x = 2 * x` does."""
    statements = {each.lineno: each for line in lines if (each := statement_at(line))}
    overwritten = {name for each in statements.values() for name in _names(each, ast.Store)}
    for _, statement in sorted(statements.items()):
        reads = _names(statement, ast.Load)
        if isinstance(statement, ast.AugAssign):
            reads.add(ast.unparse(statement.target))
        if (reads - _bound_inside(statement)) & overwritten:
            return False
        overwritten -= _names(statement, ast.Store)
    return all(outside_inner_loops(line, use) is line for line in lines)


def _names(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {ast.unparse(n) for n in ast.walk(node) if isinstance(getattr(n, "ctx", None), use)}


def _is_a_log(node: ast.AST) -> bool:
    """A call for its effect that prints, or takes a number out of a tensor."""
    calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
    names = (ast.unparse(call.func).rpartition(".")[2] for call in calls)
    return isinstance(node, ast.Expr) and not {"print", "item"}.isdisjoint(names)


def _bound_inside(statement: ast.stmt) -> set[str]:
    loops = (node for node in ast.walk(statement) if isinstance(node, ast.comprehension))
    return {name for loop in loops for name in _names(loop.target, ast.Store)}


def _loops_around(place: SourceLine) -> list[ast.For | ast.While]:
    return [node for node in nodes_at(place) if isinstance(node, (ast.For, ast.While))]


def _lines(node: Any) -> range:
    return range(node.lineno, node.end_lineno + 1)


@lru_cache(maxsize=1024)
def callee_at(place: SourceLine | None) -> str | None:
    """Such as "self.fc" or "x.add_", if a call is at work."""
    return ast.unparse(node.func) if isinstance(node := node_at(place), ast.Call) else None


@lru_cache(maxsize=1024)
def assigned_name(place: SourceLine | None, *callers: SourceLine) -> str | None:
    """The name that the expression's own storage is given, by this line or after a `return`."""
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
