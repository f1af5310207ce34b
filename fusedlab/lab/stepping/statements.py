"""A copy of a function that reports after each statement, with its line numbers unchanged."""

import ast
import linecache
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

_REPORT = "_after_statement"
_SILENT = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Pass, ast.Global)


class Statements:
    """The function's source. `lines` has its body, by line number."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        code = getattr(function, "__code__", None)
        source = linecache.getlines(code.co_filename) if code else []
        found: list[Any] = [
            node for node in ast.walk(ast.parse("".join(source))) if _defines(node, code)
        ]
        if not found:
            raise TypeError("the stepper needs a function that is written with `def`, in a cell")
        self._definition = found[0]
        first, last = self._definition.body[0], self._definition.end_lineno
        indent = min(first.col_offset, self._definition.col_offset + 4)
        self.lines = {n: source[n - 1].rstrip()[indent:] for n in range(first.lineno, last + 1)}
        self._spans = [_span(node) for node in ast.walk(self._definition) if _is_simple(node)]

    def around(self, line: int) -> range:
        """The lines of the statement that this line is part of."""
        return next((span for span in self._spans if line in span), range(line, line + 1))

    def reporting(self, report: Callable[..., Any]) -> Callable[[], Any]:
        """It calls `report(None)` first, then `report(line)`, or `report(line, returned)`."""
        function, definition = self._function, self._definition
        definition.decorator_list = []
        definition.body = [ast.Expr(_report(None)), *_Reporting().each(definition.body)]
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        cells[_REPORT] = CellType(report)
        # Inside a function with these arguments, the names compile as free variables again.
        module: Any = ast.parse(f"def outer({', '.join(cells)}): pass")
        module.body[0].body = [definition]
        if definition.name not in cells:
            module.body[0].body.insert(0, ast.Global([definition.name]))
        compiled = compile(ast.fix_missing_locations(module), function.__code__.co_filename, "exec")
        code = _inner(_inner(compiled, "outer"), definition.name)
        closure = tuple(cells[name] for name in code.co_freevars)
        copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy


class _Reporting(ast.NodeTransformer):
    def each(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return self.generic_visit(ast.Module(body, [])).body  # type: ignore[attr-defined]

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, (*_SILENT, ast.Nonlocal, ast.expr)):
            return node
        if isinstance(node, ast.Return):
            node.value = node.value and _report(node.lineno, node.value)
            return node
        if isinstance(node, ast.stmt) and _is_simple(node):
            return [node, ast.copy_location(ast.Expr(_report(node.lineno)), node)]
        return self.generic_visit(node)


def _report(line: int | None, *values: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(_REPORT, ast.Load()), [ast.Constant(line), *values], [])


def _defines(node: ast.AST, code: CodeType | None) -> bool:
    if not isinstance(node, ast.FunctionDef) or code is None:
        return False
    first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
    return (node.name, first) == (code.co_name, code.co_firstlineno)


def _is_simple(node: ast.AST) -> bool:
    return isinstance(node, ast.stmt) and not hasattr(node, "body") and not hasattr(node, "cases")


def _span(node: Any) -> range:
    return range(node.lineno, node.end_lineno + 1)


def _inner(code: CodeType, name: str) -> CodeType:
    return next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
