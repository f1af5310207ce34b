"""The edits that may fix a mechanical fault. They are only candidates: `search.py` proves one.

1. An edit makes the write out of place, switches an `inplace` flag off, or adds a copy.
2. `candidates` lists the smallest and likeliest first.
3. Only the user's own lines are edited: that of the write, the save or an alias, the one that built
   an in-place layer, or a line that calls one of these.
4. A method of `EditSite` returns None if the code does not have the shape that its edit needs.
"""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fusedlab.autofix.source import Edit, Source, Splice, insertion
from fusedlab.faults.causes import Cause
from fusedlab.faults.data import Finding
from fusedlab.observe.places import Owner, Place, SourceLine, owner_of
from fusedlab.observe.syntax import nodes_around, operator_of

TAKES_A_METHOD = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)  # with no brackets around it
_CALLERS = 2  # how many calling lines are tried too, as the write may be in a shared helper
_USUAL = {"torch", "nn", "F"}  # taken for modules, as another cell may have imported them


@dataclass(frozen=True)
class EditSite:
    """A place to edit: the syntax node that was running there, and the statement around it."""

    source: Source
    node: ast.AST
    statement: ast.stmt

    @classmethod
    def at(cls, line: SourceLine | None) -> "EditSite | None":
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
        """Change `x += y` to `x = x + y`, or `x.mul_(y)` to `x = x.mul(y)`."""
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
        """Change `xs[i] += y` to `xs[i] = xs[i] + y`, if reading the item twice has no effect."""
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
        """Change `inplace=True` or `inplace=flag` to `inplace=False`."""
        return self._edit(splice) if (splice := self._flag()) else None

    def calling(self, node: ast.AST, method: str = "clone") -> Edit | None:
        """Add a method call to an expression, as from `x[0]` to `x[0].clone()`."""
        if not isinstance(node, ast.expr) or isinstance(getattr(node, "ctx", None), ast.Store):
            return None
        if node in written_through(self.statement):  # the write would go to the copy, and be lost
            return None
        end = self.source.end(node)
        if isinstance(node, TAKES_A_METHOD):
            return self._edit(insertion(end, f".{method}()"))
        return self._edit(insertion(self.source.start(node), "("), insertion(end, f").{method}()"))

    def clone_first(self, target: ast.expr) -> Edit | None:
        """Insert a line `x = x.clone()` above the statement."""
        start = self.source.start(self.statement)
        indent = self.source.between(start - self.statement.col_offset, start)
        if not is_path(target) or indent.strip():
            return None
        name = ast.unparse(target)
        line = f"{name} = {name}.clone(){self.source.line_end}{indent}"
        return self._edit(insertion(start, line))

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
            splices += [insertion(self.source.start(statement.value), "("), insertion(end, ")")]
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
        """Make the splice, and assign the call's result if it was made only for its effect."""
        if not (isinstance(self.statement, ast.Expr) and call in chain(self.statement.value)):
            return self._edit(splice)
        target = self._written(call)
        if target is None or not is_path(target):
            return None
        start = self.source.start(self.statement)
        return self._edit(insertion(start, f"{ast.unparse(target)} = "), splice)

    def _written(self, call: ast.Call) -> ast.expr | None:
        """The expression that a call writes to: the `x` of `x.add_(1).relu_()` or `F.relu_(x)`."""
        return next(iter(operands(self.source, chain(call)[-1])), None)

    def _edit(self, *splices: Splice) -> Edit:
        return Edit(self.source, splices)


def candidates(finding: Finding, writer_built_at: Place | None) -> list[Edit]:
    """The edits to try for a finding, in order (rule 2).

    `writer_built_at` is where the module that wrote was given `inplace=True`.
    """
    writes, saves = _sites(finding.written_at), _sites(finding.saved_at)
    edits = [site.flag_off() for site in _sites(writer_built_at)]
    edits.sort(key=_replaces_a_setting)
    if finding.cause is Cause.AUGMENTED_ASSIGNMENT:
        edits += [site.item_out_of_place() for site in writes[:1]]
    edits += [site.out_of_place() for site in writes[:1] if not site.writes_attribute()]
    edits += _copies_at_save(saves[:1], finding)
    for alias in reversed(finding.aliases):
        method = "copy" if alias.op == "numpy" else "clone"
        edits += [site.calling(site.node, method) for site in _sites(alias.place)[:1]]
    # Last, since others may hold the tensor that an attribute names, as a state dict does.
    edits += [site.out_of_place() for site in writes[:1]]
    edits += _copies_at_write(writes)
    edits += _copies_at_save(saves[1:], finding)
    return [edit for edit in dict.fromkeys(edits) if edit]


def _replaces_a_setting(edit: Edit | None) -> bool:
    """Whether the edit replaces `inplace=flag`. It is better to change a caller's `True`."""
    return edit is not None and edit.source.between(*edit.splices[0][:2]) != "True"


def _sites(place: Place | None) -> list[EditSite]:
    """The user's own lines that led here, innermost first. An installed package is never edited."""
    lines: tuple[SourceLine, ...] = (place, *place.callers[:_CALLERS]) if place else ()
    sites = (EditSite.at(line) for line in lines if owner_of(line.file) is Owner.USER)
    return [site for site in sites if site]


def _copies_at_save(sites: list[EditSite], finding: Finding) -> Iterator[Edit | None]:
    written = finding.written_at.source if finding.written_at else ""
    for site in sites:
        inputs = operands(site.source, site.node)
        inputs.sort(key=lambda node: ast.unparse(whole(node)) not in written)
        is_output = (finding.slot or "").startswith(("result", "output"))
        yield from map(site.calling, [site.node, *inputs] if is_output else [*inputs, site.node])


def _copies_at_write(sites: list[EditSite]) -> Iterator[Edit | None]:
    for site in sites:
        match site.node, site.statement:
            case ast.Call() as call, ast.Expr():
                targets = [each.value for each in call.keywords if each.arg == "out"]
                targets = targets or operands(site.source, call)
                yield from (site.clone_first(whole(target)) for target in targets)
            case ast.Call() as call, _:
                yield from map(site.calling, operands(site.source, call))
            case _, ast.Assign(targets=[target]) | ast.AugAssign(target=target):
                yield site.clone_first(whole(target))


def whole(node: ast.expr) -> ast.expr:
    """The expression without its subscripts: the `x` of `x[0][1]`."""
    return whole(node.value) if isinstance(node, ast.Subscript) else node


# What a piece of code reads and writes, as far as its syntax tells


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
    """Whether this is a name or `a.b.c`. Not with `.data`: assigning to that is a hidden write."""
    if isinstance(node, ast.Attribute):
        return node.attr != "data" and is_path(node.value)
    return isinstance(node, ast.Name)


def _may_be_tensor(node: ast.expr) -> bool:
    if isinstance(node, ast.UnaryOp):
        return _may_be_tensor(node.operand)
    return isinstance(node, (*TAKES_A_METHOD, ast.BinOp, ast.IfExp))


def _is_namespace(source: Source, node: ast.expr) -> bool:
    """Whether this is no tensor but the `self` of `self.fc(x)`, or the `F` of `F.relu(x)`."""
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
    """The expressions that a statement writes through, such as `x.data[0]`, `x.data` and `x`."""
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
    """The callee's parameter names, if it has the name of one of PyTorch's layers or functions."""
    name = ast.unparse(callee).rpartition(".")[2]
    known = getattr(torch.nn, name, None) or getattr(torch.nn.functional, name, None)
    try:
        return list(inspect.signature(known).parameters) if callable(known) else []
    except ValueError:  # written in C++
        return []
