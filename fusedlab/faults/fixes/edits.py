"""The shapes of edit. Each gives None where the code does not have the shape that it needs."""

import ast
import os
from dataclasses import dataclass

import torch

from fusedlab.faults.fixes.reading import (
    TAKES_A_METHOD,
    chain,
    is_path,
    operands,
    parameters_of,
    written_through,
)
from fusedlab.faults.fixes.source import Edit, Source, Splice
from fusedlab.observe.places import SourceLine
from fusedlab.observe.syntax import nodes_around, operator_of


@dataclass(frozen=True)
class Site:
    """The node at work on a line, with the statement around it."""

    source: Source
    node: ast.AST
    statement: ast.stmt

    @classmethod
    def at(cls, line: SourceLine | None) -> "Site | None":
        if line is None or line.span is None:
            return None
        try:
            source = Source.of(line)
        except OSError:  # code from a string
            return None
        nodes = nodes_around(source.text, line.span)
        statement = next((node for node in nodes if isinstance(node, ast.stmt)), None)
        return cls(source, nodes[0], statement) if statement else None

    def out_of_place(self) -> Edit | None:
        """`x += y` to `x = x + y`, and `x.mul_(y)` to `x = x.mul(y)`."""
        match self.node, self.statement:
            case ast.Call(func=ast.Attribute(attr=name) as method) as call, _ if name[-1] == "_":
                if hasattr(torch.Tensor, name[:-1]) or hasattr(torch.nn.functional, name[:-1]):
                    end = self.source.end(method)
                    return self._keeping_result(call, Splice(end - 1, end, ""))
            case ast.Call() as call, _:
                return self._keeping_result(call, splice) if (splice := self._flag()) else None
            case _, ast.AugAssign(target=target) as statement if is_path(target):
                return self._spelled_out(statement)
        return None

    def item_out_of_place(self) -> Edit | None:
        """`xs[i] += y` to `xs[i] = xs[i] + y`, where reading the item twice has no effect."""
        match self.statement:
            case ast.AugAssign(target=ast.Subscript() as target) as statement:
                has_effect = any(isinstance(n, (ast.Call, ast.NamedExpr)) for n in ast.walk(target))
                return None if has_effect else self._spelled_out(statement)
        return None

    def writes_attribute(self) -> bool:
        if isinstance(self.node, ast.Call):
            return isinstance(self._written(self.node), ast.Attribute)
        return isinstance(getattr(self.statement, "target", None), ast.Attribute)

    def flag_off(self) -> Edit | None:
        """`nn.ReLU(inplace=True)` or `nn.ReLU(inplace=flag)` to `nn.ReLU(inplace=False)`."""
        return self._edit(splice) if (splice := self._flag()) else None

    def copy_of(self, node: ast.AST, method: str = "clone") -> Edit | None:
        """`x[0]` to `x[0].clone()`."""
        if not isinstance(node, ast.expr) or isinstance(getattr(node, "ctx", None), ast.Store):
            return None
        if node in written_through(self.statement):  # that would delete the write, in disguise
            return None
        end = self.source.end(node)
        if isinstance(node, TAKES_A_METHOD):
            return self._edit(_insert(end, f".{method}()"))
        return self._edit(_insert(self.source.start(node), "("), _insert(end, f").{method}()"))

    def copy_first(self, target: ast.expr) -> Edit | None:
        """A line `x = x.clone()` above the statement."""
        line = self.source.lines[self.statement.lineno - 1].decode()
        start = self.source.start(self.statement)
        indent = self.source.between(start - self.statement.col_offset, start)
        if not is_path(target) or indent.strip():
            return None
        name = ast.unparse(target)
        first_line = self.source.lines[0].decode()
        ending = line[len(line.rstrip("\r\n")) :] or first_line[len(first_line.rstrip("\r\n")) :]
        return self._edit(_insert(start, f"{name} = {name}.clone(){ending or os.linesep}{indent}"))

    def _spelled_out(self, statement: ast.AugAssign) -> Edit:
        operator, target = operator_of(statement), statement.target
        name = self.source.between(self.source.start(target), self.source.end(target))
        name = ast.unparse(target) if "\n" in name else name
        start, end = self.source.end(statement.target), self.source.end(statement)
        gap = self.source.between(start, self.source.start(statement.value))
        before, _, after = gap.partition(operator)
        start += len(before.encode())
        text = f"={' ' * before.endswith(' ')}{name}{before}{operator[:-1]}"
        splices = [Splice(start, start + len(operator), text)]
        # `unparse` knows when the value needs brackets to stay one operand.
        joined = ast.unparse(ast.BinOp(statement.target, statement.op, statement.value))
        if joined.endswith(f" ({ast.unparse(statement.value)})") and "(" not in after:
            splices += [_insert(self.source.start(statement.value), "("), _insert(end, ")")]
        return self._edit(*splices)

    def _flag(self) -> Splice | None:
        if not isinstance(self.node, ast.Call):
            return None
        arguments = dict(zip(parameters_of(self.node.func), self.node.args, strict=False))
        arguments.update((each.arg or "", each.value) for each in self.node.keywords)
        value = arguments.get("inplace")
        if value is not None and ast.unparse(value) != "False":
            return Splice(self.source.start(value), self.source.end(value), "False")
        return None

    def _keeping_result(self, call: ast.Call, splice: Splice) -> Edit | None:
        """A call that was made for its effect must now be assigned."""
        if not (isinstance(self.statement, ast.Expr) and call in chain(self.statement.value)):
            return self._edit(splice)
        target = self._written(call)
        if target is None or not is_path(target):
            return None
        start = self.source.start(self.statement)
        return self._edit(_insert(start, f"{ast.unparse(target)} = "), splice)

    def _written(self, call: ast.Call) -> ast.expr | None:
        """The `x` of `x.add_(1).relu_()` or of `F.relu_(x)`."""
        return next(iter(operands(self.source, chain(call)[-1])), None)

    def _edit(self, *splices: Splice) -> Edit:
        return Edit(self.source, splices)


def _insert(offset: int, text: str) -> Splice:
    return Splice(offset, offset, text)
