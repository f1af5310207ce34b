"""What a run trains: which loss term gives gradient to which parameter.

1. A loss is split into terms at each sum, through the means and constant factors above it. A term
   is known by its code, so it stays the same term when an edit moves or copies it.
2. Before each backward, every term gets a backward of its own, which leaves `.grad` alone.
3. A gradient counts once its parameter has a step. If `zero_grad` comes first, it trains nothing.
4. Gradients that add up to zero before that step count with a norm of 0.
"""

import ast
import re
import textwrap
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.optim import Optimizer

from fusedlab.autofix.programs import Trees
from fusedlab.observe import graph
from fusedlab.observe.calls import Call, Observer
from fusedlab.observe.fingerprints import Sketch, checksum_of, sketch_of
from fusedlab.observe.internals import Node, base_of
from fusedlab.observe.objects import tensors_in, walk
from fusedlab.observe.places import Locator, Place, SourceLine, lines_to
from fusedlab.observe.syntax import nodes_at
from fusedlab.observe.variables import state_in, user_frames, variables_of

Term = tuple[str, ...]  # a loss term's code, and that of its callers
_SUMS = ("Add", "Sub", "Stack", "Cat")
_SCALINGS = ("Mul", "Div", "Neg", "Rsub", "Sum", "Mean", "Squeeze", "Unsqueeze", "View")
UNNAMED = "other tensors"
NEGLIGIBLE = 1e-4  # a gradient this much smaller than another is only rounding


class Parameter(NamedTuple):
    network: str  # the variable that holds the network
    path: str  # the parameter's name in that network

    @property
    def parts(self) -> list[str]:
        return [self.network, *filter(None, self.path.split("."))]

    @property
    def layer(self) -> str:
        return ".".join(self.parts[:-1]) or self.network


class Gradient(NamedTuple):
    """What one term gave one parameter, in one backward pass."""

    backward: int
    term: Term
    parameter: Parameter
    norm: float
    is_carried: bool  # the term is older than the last time that this line ran backward
    is_outdated: bool  # it was computed from the parameter as it was before a step


@dataclass
class Training:
    gradients: list[Gradient] = field(default_factory=list)  # only those that count (rule 3)
    losses: list[list[Sketch]] = field(default_factory=list)  # one list for each backward pass
    labels: dict[Term, str] = field(default_factory=dict)


class _Origin(NamedTuple):
    place: Place | None
    backward: int  # how many backward passes came before the node
    read: dict[int, int | None]  # the checksum of each leaf that it uses, by id


@dataclass
class _Leaf:
    tensor: Tensor
    name: Parameter
    checksum: int | None
    had_gradient: bool = False  # `.grad` was not zero after the last backward; terms may cancel
    waiting: list[Gradient] = field(default_factory=list)  # gradients that await a step
    total: Tensor | None = None  # their sum

    def add(self, gradient: Gradient, values: Tensor) -> None:
        self.waiting.append(gradient)
        self.total = values.to_dense() if self.total is None else self.total + values

    def take(self) -> list[Gradient]:
        """The waiting gradients, by rule 4."""
        taken, total, self.waiting, self.total = self.waiting, self.total, [], None
        if total is not None and sketch_of(total).norm < NEGLIGIBLE * max(g.norm for g in taken):
            return [each._replace(norm=0.0) for each in taken]
        return taken


class TrainingObserver(Observer):
    def __init__(self, edited: Trees, known_terms: frozenset[Term]) -> None:
        self._edited, self._known_terms = edited, known_terms
        self._training, self._locator = Training(), Locator()
        self._leaves: dict[int, _Leaf] = {}
        self._names: dict[int, tuple[Tensor, Parameter]] = {}
        self._terms: dict[Place | None, Term] = {}
        self._targets: dict[str, str] = {}  # what the first statement with each label assigns
        self._last_run: dict[Place | None, int] = {}
        self._unused: list[Gradient] = []
        self._depth, self._has_stepped, self._mark = 0, False, object()

    def before(self, call: Call) -> None:
        if call.kind == "backward":
            self._depth += 1
            if self._depth == 1:
                self._note_steps()
                # A device's thread would wait for the lock that this observer holds.
                with torch.autograd.set_multithreading_enabled(False):
                    self._measure(call)

    def after(self, call: Call, result: Any) -> None:
        self._depth -= call.kind == "backward"
        if self._depth:
            return
        for each in self._leaves.values() if call.kind == "backward" else ():
            each.had_gradient = _has_gradient(each)
        # An in-place call writes to its first argument, and the new node goes on that one's base.
        tensors = [*tensors_in(result), *map(base_of, call.tensors[:1])]
        place = None
        for node in graph.unvisited(graph.nodes_of(tensors), self._mark):
            leaves = graph.leaves_among(each for each, _ in node.next_functions)
            for key, leaf in leaves.items():
                if key not in self._leaves:
                    self._leaves[key] = _Leaf(leaf, self._name(leaf), checksum_of(leaf))
            place = place or self._locator.here()
            read = {key: checksum_of(leaf) for key, leaf in leaves.items()}
            node.metadata[self._mark] = _Origin(place, len(self._training.losses), read)

    def finish(self) -> Training:
        self._note_steps()
        if not self._has_stepped:  # the program only looks at its gradients
            waiting = (each for leaf in self._leaves.values() for each in leaf.take())
            self._training.gradients += [*self._unused, *waiting]
        return self._training

    def stepped(self, optimizer: Optimizer) -> None:
        self._has_stepped = True
        self._note_steps({id(each) for group in optimizer.param_groups for each in group["params"]})

    def _note_steps(self, stepped: Container[int] = ()) -> None:
        """Count the waiting gradients of each parameter that has had a step (rule 3).

        A change with no optimizer is a step by hand, which may have cleared `.grad` already.
        """
        for key, leaf in self._leaves.items():
            before, leaf.checksum = leaf.checksum, checksum_of(leaf.tensor)
            is_cleared = leaf.tensor.grad is None or (leaf.had_gradient and not _has_gradient(leaf))
            if not is_cleared if key in stepped else leaf.checksum != before:
                self._has_stepped = True
                self._training.gradients += leaf.take()
            elif is_cleared:
                self._unused += leaf.take()

    def _measure(self, call: Call) -> None:
        """Run a backward for each term of the loss, and note each gradient's norm (rule 2)."""
        roots, root_gradients, _, _, inputs = call.args[:5]
        number = len(self._training.losses)
        self._training.losses.append(list(map(sketch_of, tensors_in(roots))))
        place = self._locator.here()
        terms = dict(self._terms_of(map(_edge, roots), self._last_run.get(place, -1)))
        self._last_run[place] = number
        weights = _weights(roots, root_gradients, list(terms))
        parts: dict[tuple[Term, bool], dict[GradientEdge, Tensor]] = {}
        for (edge, kind), weight in zip(terms.items(), weights, strict=True):
            if weight is not None:
                parts.setdefault(kind, {})[edge] = weight
        wanted = {_edge(each).node for each in inputs}
        for (term, is_carried), edges in parts.items():
            nodes = graph.behind(edge.node for edge in edges)
            keys = graph.leaves_among(node for node in nodes if node in wanted or not inputs)
            leaves = [self._leaves[key] for key in keys if key in self._leaves]
            leaves = [each for each in leaves if each.tensor.requires_grad]  # not frozen since
            reads = (item for node in nodes for item in self._origin(node).read.items())
            outdated = {key for key, then in reads if then != self._leaves[key].checksum}
            found = _gradients(list(edges), [each.tensor for each in leaves], [*edges.values()])
            for leaf, values in zip(leaves, found, strict=True):
                if values is not None:
                    norm, is_outdated = sketch_of(values).norm, id(leaf.tensor) in outdated
                    gradient = Gradient(number, term, leaf.name, norm, is_carried, is_outdated)
                    leaf.add(gradient, values)

    def _terms_of(
        self, roots: Iterable[GradientEdge], last_run: int
    ) -> Iterator[tuple[GradientEdge, tuple[Term, bool]]]:
        """Split a loss into terms (rule 1), and say of each if it predates the pass `last_run`."""
        waiting, seen = list(roots)[::-1], set()
        module = self._module_of(waiting[0].node)
        while waiting:
            if (edge := waiting.pop()) in seen:
                continue
            seen.add(edge)
            node = self._unscaled(edge.node)
            term = self._term(node)
            while _op(node) in _SCALINGS and len(inner := _inputs(node)) == 1:
                if _op(node) == "Div" and node.next_functions[0][0] is None:
                    break
                node = inner[0].node
            is_whole = term in self._known_terms or self._module_of(node) != module
            if _is_a_sum(node) and not is_whole:
                waiting += _inputs(node)[::-1]
            else:
                yield edge, (term, self._origin(node).backward <= last_run)

    def _unscaled(self, node: Node) -> Node:
        """The user's own loss, below the factor that a `GradScaler` or a package puts on it."""
        place, inner = self._origin(node).place, _inputs(node)
        if not (place and _op(node) in ("Mul", "Div") and len(inner) == 1):
            return node
        is_foreign = place.library or re.match(r"[\w.]+\.scale\(", self._term(node)[1])
        return self._unscaled(inner[0].node) if is_foreign else node

    def _origin(self, node: Node) -> _Origin:
        return node.metadata.get(self._mark) or _Origin(None, 0, {})

    def _module_of(self, node: Node) -> str | None:
        """The module that made a node. A residual sum inside a layer is no sum of losses."""
        place = self._origin(node).place
        return place.module if place else None

    def _term(self, node: Node) -> Term:
        if (place := self._origin(node).place) not in self._terms:
            codes = [self._code_at(line) for line in lines_to(place)]
            term = self._terms[place] = tuple(part for code in codes for part in code)
            # The caller's line tells apart the losses that one function computes.
            at = 1 if place and len(codes) > 1 and codes[0][0] == "Return" else 0
            label = textwrap.shorten(codes[at][1], 60, placeholder=" ...") if codes else "the loss"
            target = codes[at][0] if codes else "Expr"
            if self._targets.setdefault(label, target) != target and target.isidentifier():
                label = f"{target} = {label}" if target != "Expr" else label
            self._training.labels.setdefault(term, label)
        return self._terms[place]

    def _code_at(self, line: SourceLine) -> tuple[str, str]:
        """What the statement assigns, and the expression at work without its detach calls."""
        nodes = list(nodes_at(line))
        if line.span and (tree := self._edited.get(line.file)):
            nodes = _around(tree, line.span)
        statement = next((node for node in nodes if isinstance(node, ast.stmt)), None)
        if statement is None:
            return "", line.source
        targets = getattr(statement, "targets", None)
        target = ast.unparse(targets[0]) if targets else type(statement).__name__
        return target, ast.unparse(nodes[0]).replace(".detach()", "")

    def _name(self, leaf: Tensor) -> Parameter:
        """Name a parameter after the smallest network that has it, trying outer frames first."""
        for frame in [] if id(leaf) in self._names else list(user_frames())[::-1]:
            found = (
                each
                for name, value in variables_of(frame).items()
                for each in walk({name: value}, _outside_modules, limit=50, depth=2)
            )
            owners = [(each.path, each.value) for each in found]
            networks = [each for each in owners if issubclass(type(each[1]), nn.Module)]
            for name, network in sorted(networks, key=lambda each: len([*each[1].parameters()])):
                for path, tensor in network.named_parameters():
                    self._names.setdefault(id(tensor), (tensor, Parameter(name, path)))
            if name := next((name for name, value in owners if value is leaf), ""):
                self._names.setdefault(id(leaf), (leaf, Parameter(name, "")))
            if id(leaf) in self._names:
                break
        return self._names.setdefault(id(leaf), (leaf, Parameter(UNNAMED, "")))[1]


def _has_gradient(leaf: _Leaf) -> bool:
    return leaf.tensor.grad is not None and bool(leaf.tensor.grad.to_dense().any())


def _outside_modules(value: object) -> Iterable[tuple[object, Any]]:
    return () if issubclass(type(value), nn.Module) else state_in(value)


def _around(tree: ast.AST, span: tuple[int, int, int, int]) -> list[ast.AST]:
    """The syntax nodes around a span, the innermost first.

    All nodes are searched, since in an edited tree a node's place need not be inside its parent's.
    """
    nodes: list[Any] = [(node, ()) for node in ast.iter_child_nodes(tree)]
    innermost: list[ast.AST] = []
    for node, parents in nodes:  # the list grows during the loop: a breadth-first search
        nodes += ((child, (node, *parents)) for child in ast.iter_child_nodes(node))
        if isinstance(node, (ast.expr, ast.stmt)):
            start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
            innermost = [node, *parents] if start <= span[:2] and span[2:] <= end else innermost
    return innermost


def _edge(end: Tensor | GradientEdge) -> GradientEdge:
    return get_gradient_edge(end) if isinstance(end, Tensor) else end


def _gradients(outputs: Any, inputs: list[Any], weights: Any) -> tuple[Any, ...]:
    if not inputs:
        return ()
    return torch.autograd.grad(outputs, inputs, weights, retain_graph=True, allow_unused=True)


def _weights(roots: Any, root_gradients: Any, terms: list[GradientEdge]) -> list[Tensor | None]:
    """The factor of each term in the loss, without what reaches one term through another."""
    totals = dict(zip(terms, _gradients(roots, terms, root_gradients), strict=True))
    reached = {edge: total for edge, total in totals.items() if total is not None}
    again = _gradients(list(reached), list(reached), list(reached.values()))
    through_others = {edge: each - reached[edge] for edge, each in zip(reached, again, strict=True)}
    return [reached[edge] - through_others[edge] if edge in reached else None for edge in terms]


def _op(node: Node) -> str:
    return graph.node_name(node).partition("Backward")[0]


def _inputs(node: Node) -> list[GradientEdge]:
    return [GradientEdge(*each) for each in node.next_functions if each[0] is not None]


def _is_a_sum(node: Node) -> bool:
    """Whether the node adds terms. `a - 0.01 * b` does; `new - old` on whole tensors does not."""
    if _op(node) == "Sub" and node._input_metadata[0].shape:
        inputs = _inputs(node)
        return len(inputs) > 1 and any(_op(each.node) in ("Add", "Mul", "Neg") for each in inputs)
    return _op(node) in _SUMS
