"""Walks over the autograd graph."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import increment_version

from fusedlab.observe import internals
from fusedlab.observe.calls import tensors_in
from fusedlab.observe.internals import Node

CTX = "ctx."
_EARLIER = "fusedlab: next_functions"


def nodes_of(tensors: Iterable[Tensor]) -> list[Node]:
    """The `grad_fn` of each tensor, of its tangent, and of what it wraps under `torch.func`."""
    nodes = []
    for tensor in tensors:
        try:
            nodes += [layer.grad_fn for layer in internals.layers_of(tensor)]
            if (tangent := internals.tangent_of(tensor)) is not None:
                nodes.append(tangent.grad_fn)
        except RuntimeError:  # a view that PyTorch will refuse once the program uses it
            continue
    return nodes


def roots_of(ends: tuple[Any, ...]) -> list[Node]:
    """The nodes at which a backward pass from these tensors or gradient edges starts."""
    edges = [end.node for end in ends if not isinstance(end, Tensor)]
    return [node for node in edges + nodes_of(tensors_in(ends)) if node is not None]


def is_leaf(tensor: Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # a view made under no_grad, whose base has been written since
        return False


def unvisited(roots: list[Node], mark: object) -> Iterator[Node]:
    """Yield the roots and the nodes behind them that no walk with this `mark` has visited.

    Nodes do not support weak references, so a visit is noted in the node's own `metadata`.
    """
    while roots:
        node = roots.pop()
        if node is not None and mark not in node.metadata:
            node.metadata[mark] = None
            # Once Python has seen the nodes of a chain, each frees the next by recursion, and a
            # deep graph overflows the stack. Nested containers are freed in a loop, so use one.
            node.metadata[_EARLIER] = edges = node.next_functions
            roots.extend(earlier for earlier, _ in edges)
            yield node


def behind(roots: Iterable[Node], stops_at: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The roots and the nodes behind them, but none behind a node at which the walk stops."""
    found = list(dict.fromkeys(roots))
    seen = {None, *found}
    for node in found:
        for earlier, _ in () if stops_at(node) else node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                found.append(earlier)
    return found


def leaf_of(node: Node) -> Tensor | None:
    """The leaf into whose `.grad` an AccumulateGrad node adds. None for any other node."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def leaves_among(nodes: Iterable[Node]) -> dict[int, Tensor]:
    """The leaves that these nodes accumulate into, keyed by id."""
    return {id(leaf): leaf for leaf in map(leaf_of, nodes) if leaf is not None}


def wraps_a_node(node: Node) -> bool:
    """Whether this is a CopySlices, which wraps the op's own node after a write through a view."""
    return type(node).__name__ == "CopySlices"


def hides_saves(node: Node) -> bool:
    """Whether Python cannot read what the node saved, as for a Function written in C++."""
    return type(node).__name__ in ("CopySlices", "CppFunction")


def after_next_run(node: Node, callback: Callable[[tuple[Any, ...]], None]) -> None:
    """Call back once, after the node's next run, with the gradients that it has computed."""

    def once(gradients: tuple[Any, ...], _: Any) -> None:
        hook.remove()
        callback(gradients)

    hook = node.register_hook(once)


def saved_by(node: Node) -> list[tuple[str, Any]]:
    """What a node keeps for backward, by slot: a tensor, or what a saved-tensor hook made of one.

    A slot that starts with CTX is an attribute of a Function's ctx, which PyTorch never checks.
    """
    attributes = vars(node) if isinstance(node, BackwardCFunction) else {}
    on_ctx = [(CTX + name, t) for name, value in attributes.items() for t in tensors_in(value)]
    return [*internals.raw_saves(node), *on_ctx]


def arrays_on(node: Node) -> list[np.ndarray]:
    """The NumPy arrays that a Function keeps as attributes of its ctx."""
    attributes = vars(node).values() if isinstance(node, BackwardCFunction) else ()
    return [value for value in attributes if isinstance(value, np.ndarray)]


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
    found = behind(node for node in roots if node is not None)
    ordered: dict[Node, None] = {}
    for node in sorted(found, key=internals.node_number):
        leaves = [each for each, _ in node.next_functions if hasattr(each, "variable")]
        ordered |= dict.fromkeys([*leaves, node])
    return list(ordered)


def nearest(nodes: list[Node], centre: Node, limit: int) -> list[Node]:
    """The `limit` nodes that are the fewest edges from the centre, in the order of `nodes`."""
    if len(nodes) <= limit:
        return nodes
    neighbours: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for earlier in (each for each, _ in node.next_functions if each in neighbours):
            neighbours[node].append(earlier)
            neighbours[earlier].append(node)
    near = [centre]
    for node in near:  # the list grows during the loop: a breadth-first search
        near += [each for each in dict.fromkeys(neighbours.get(node, ())) if each not in near]
        del near[limit:]
    return [node for node in nodes if node in near]
