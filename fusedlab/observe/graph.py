"""Walks over the autograd graph."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import increment_version

from fusedlab.observe import internals
from fusedlab.observe.calls import tensors_in
from fusedlab.observe.internals import Node

CTX = "ctx."


def nodes_of(tensors: Iterable[Tensor]) -> list[Node]:
    """Where the histories of these tensors end, and those of their forward-mode tangents."""
    nodes = []
    for tensor in tensors:
        try:
            nodes.append(tensor.grad_fn)
            if (tangent := internals.tangent_of(tensor)) is not None:
                nodes.append(tangent.grad_fn)
        except RuntimeError:  # a view that PyTorch will refuse once the program uses it
            continue
    return nodes


def unvisited(roots: list[Node], mark: object) -> Iterator[Node]:
    """Each node behind the roots, once in its life. Nodes take no weak reference, but a mark."""
    while roots:
        node = roots.pop()
        if node is not None and mark not in node.metadata:
            node.metadata[mark] = None
            roots.extend(earlier for earlier, _ in node.next_functions)
            yield node


def saved_by(node: Node) -> list[tuple[str, Any]]:
    """What a node keeps for backward, by slot: a tensor, or what a saved-tensor hook made of one.

    A slot that starts with CTX is an attribute of a Function's ctx, which PyTorch never checks.
    """
    attributes = vars(node) if isinstance(node, BackwardCFunction) else {}
    on_ctx = [(CTX + name, t) for name, value in attributes.items() for t in tensors_in(value)]
    return [*internals.raw_saves(node), *on_ctx]


def break_cycles(tensors: list[Tensor], first_node: int) -> None:
    """Let the graph of a failed run be freed. Nodes older than `first_node` are left alone.

    A node that saves a view, whose base is then written, is in the history of what it holds. Only
    its own backward would end that cycle, so after an error PyTorch leaks it.
    """
    nodes = unvisited(nodes_of(tensors), object())
    for view in [saved for node in nodes for _, saved in saved_by(node)]:
        if isinstance(view, Tensor) and (base := internals.base_of(view)) is not view:
            if base.grad_fn and internals.node_number(base.grad_fn) >= first_node:
                increment_version(base.detach_())
            nodes_of([view])  # after a new version, a view takes its history from the base again


def node_name(node: Node) -> str:
    return node.name().rpartition("::")[2]


def in_order(roots: list[Node]) -> list[Node]:
    """Each node behind the roots, oldest first. A leaf's node comes just before its first user."""
    found: dict[Node, None] = {}
    waiting = list(roots)
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found[node] = None
            waiting += [earlier for earlier, _ in node.next_functions]
    ordered: dict[Node, None] = {}
    for node in sorted(found, key=internals.node_number):
        leaves = [each for each, _ in node.next_functions if hasattr(each, "variable")]
        ordered |= dict.fromkeys([*leaves, node])
    return list(ordered)


def nearest(nodes: list[Node], centre: Node, limit: int) -> list[Node]:
    """Those of the nodes that are the fewest edges from the centre, in their order."""
    if len(nodes) <= limit:
        return nodes
    neighbours: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for earlier in (each for each, _ in node.next_functions if each in neighbours):
            neighbours[node].append(earlier)
            neighbours[earlier].append(node)
    near = [centre]
    for node in near:  # which grows as we go, breadth first
        near += [each for each in dict.fromkeys(neighbours.get(node, ())) if each not in near]
        del near[limit:]
    return [node for node in nodes if node in near]
