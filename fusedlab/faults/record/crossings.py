"""Where a graph that has seen a backward goes on into a new one, and under which names.

Only that moment shows the names: by the time of the next backward, `h = cell(x, h)` has moved on.
"""

from torch import Tensor

from fusedlab.faults.record.ledger import Ledger
from fusedlab.faults.record.nodes import Nodes, Origin
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call
from fusedlab.observe.internals import Node
from fusedlab.observe.places import Place
from fusedlab.observe.variables import Variable, variables_holding

_ARGUMENTS = 8  # that are told apart; a longer row of them comes from one list


class Crossings:
    """Looks through the program's variables once for each pair of lines."""

    def __init__(self, ledger: Ledger, nodes: Nodes) -> None:
        self._ledger, self.nodes = ledger, nodes
        self._mark = object()
        self._known: dict[tuple[Place | None, Place, int], list[Variable]] = {}

    def note(self, call: Call, made: list[Node], place: Place) -> None:
        positions: dict[tuple[Node, int], int] = {}
        for node in made:
            for edge in node.next_functions:
                origin = edge[0] and self.nodes.origin_of(edge[0])
                if origin and origin.backwards < self._ledger.backwards and call.tensors:
                    positions = positions or _positions(call.tensors)
                    # No argument has that history any more if the call wrote to it, as its first.
                    names = self._names(call, positions.get(edge), origin, place)
                    node.metadata.setdefault(self._mark, {})[edge] = names

    def names_for(self, node: Node, edge: tuple[Node, int]) -> list[Variable]:
        """The variables in which the node got this input, the innermost frame's first."""
        return node.metadata.get(self._mark, {}).get(edge, [])

    def _names(self, call: Call, at: int | None, origin: Origin, place: Place) -> list[Variable]:
        key = (origin.place, place, min(at or 0, _ARGUMENTS))
        if key not in self._known:
            tensor = internals.base_of(call.tensors[0]) if at is None else call.tensors[at]
            self._known[key] = variables_holding(lambda each: each is tensor, place)
        return self._known[key]


def _positions(tensors: list[Tensor]) -> dict[tuple[Node, int], int]:
    return {
        (node, tensor.output_nr): at
        for at, tensor in enumerate(tensors)
        for node in graph.nodes_of([tensor])
    }
