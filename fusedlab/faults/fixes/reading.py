"""What a piece of code reads and writes, as far as its syntax tells."""

import ast
import inspect

import torch

from fusedlab.faults.fixes.source import Source

TAKES_A_METHOD = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)  # with no brackets round it
_USUAL = {"torch", "nn", "F"}  # a cell uses names that another has imported


def operands(source: Source, node: ast.AST) -> list[ast.expr]:
    """What an operation reads that may be a tensor."""
    found: list[ast.expr] = []
    match node:
        case ast.Call(func=ast.Attribute(value=owner)) if not _is_namespace(source, owner):
            found = [owner, *node.args, *(each.value for each in node.keywords)]
        case ast.Call():
            found = [*node.args, *(each.value for each in node.keywords)]
        case ast.BinOp():
            found = [node.left, node.right]
        case ast.AugAssign():
            found = [node.value]
        case ast.Subscript():
            found = [node.slice]
    lists = (each.elts if isinstance(each, (ast.List, ast.Tuple)) else [each] for each in found)
    return [each for items in lists for each in items if _may_be_tensor(each)]


def is_path(node: ast.expr) -> bool:
    """A name, or attributes of one. Assigning to `.data` would be a hidden write again."""
    if isinstance(node, ast.Attribute):
        return node.attr != "data" and is_path(node.value)
    return isinstance(node, ast.Name)


def _may_be_tensor(node: ast.expr) -> bool:
    if isinstance(node, ast.UnaryOp):
        return _may_be_tensor(node.operand)
    return isinstance(node, (*TAKES_A_METHOD, ast.BinOp, ast.IfExp))


def _is_namespace(source: Source, node: ast.expr) -> bool:
    """The `self` of `self.fc(x)`, or the `nn.functional` of `nn.functional.relu(x)`."""
    imports = (each for each in ast.walk(ast.parse(source.text)) if isinstance(each, ast.alias))
    imported = {(each.asname or each.name).partition(".")[0] for each in imports}
    name = ast.unparse(node)
    return name == "self" or (is_path(node) and name.partition(".")[0] in imported | _USUAL)


def chain(node: ast.expr) -> list[ast.expr]:
    """The calls of `x.add_(1).relu_()`, the last first. Each returns the tensor that it wrote."""
    match node:
        case ast.Call(func=ast.Attribute(ast.Call(func=ast.Attribute(_, first)) as inner, then)):
            return [node, *chain(inner)] if first[-1] == then[-1] == "_" else [node]
    return [node]


def written_through(statement: ast.stmt) -> list[ast.expr]:
    """The `x.data[0]`, `x.data` and `x` of `x.data[0] += 1`, or of `x.data[0].add_(1)`."""
    match statement:
        case ast.Assign(targets=targets):
            return [part for target in targets for part in _spine(target)]
        case ast.AugAssign(target=target):
            return _spine(target)
        case ast.Expr(ast.Call(func=ast.Attribute(owner, name))) if name[-1] == "_":
            return _spine(owner)
    return []


def _spine(node: ast.expr) -> list[ast.expr]:
    match node:
        case ast.Attribute(inner) | ast.Subscript(inner) | ast.Call(func=ast.Attribute(inner)):
            return [node, *_spine(inner)]
    return [node]


def parameters_of(callee: ast.expr) -> list[str]:
    """If it is one of PyTorch's layers or their functions, as far as its name tells."""
    name = ast.unparse(callee).rpartition(".")[2]
    known = getattr(torch.nn, name, None) or getattr(torch.nn.functional, name, None)
    try:
        return list(inspect.signature(known).parameters) if callable(known) else []
    except ValueError:  # written in C++
        return []
