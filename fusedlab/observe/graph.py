"""Find the nodes that a call has added to the autograd graph."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from fusedlab.observe import internals
from fusedlab.observe.internals import Node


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


def name_of(node: Node) -> str:
    return node.name().rpartition("::")[2]
