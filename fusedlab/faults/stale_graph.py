"""Stale graphs: a loss leads back into nodes that a backward has freed, or a step has invalidated.

1. A node is stale if it is freed or one of its saved tensors was written, or if it is as old as
   such a node and leads to it. The rest of the loss's graph is new.
2. A carrier is the variable on an edge from the new part into the stale one. Its name is noted as
   the program runs: by the next backward, `h = cell(x, h)` has given it to another tensor.
3. Each repair trains something else, and only the author knows which is meant. So the finding lists
   those that may apply, in alphabetical order. `--diff` tries them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from fusedlab.faults.causes import Cause, row_of
from fusedlab.faults.data import Action, Carrier, Choice, Finding, FindingKind
from fusedlab.faults.detectors.base import Detector
from fusedlab.faults.trace import NodeOrigin
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call
from fusedlab.observe.internals import Node
from fusedlab.observe.places import Place, SourceLine, lines_to
from fusedlab.observe.variables import Variable, variables_holding

_FREED_ERROR = "Trying to backward through the graph a second time"
_MAX_CARRIERS = 6
_ARGUMENTS = 8  # so many of a call's arguments are named; any further ones come from one list
Edge = tuple[Node, int]  # an item of `next_functions`

# What to do, and what the program then trains.
_REPAIRS = {
    Action.DETACH: (
        "Detach {carriers} before this loss uses it.",
        "The old values are then constants, and no gradient reaches what computed them.",
    ),
    Action.DETACH_EARLIER: (
        "Detach what the two losses share, where the earlier loss uses it.",
        "Only this loss then trains what computed it.",
    ),
    Action.FORWARD_AGAIN: (
        "Compute {carriers} again for this loss.",
        "The gradient then reaches all weights, at their present values.",
    ),
    Action.ONE_BACKWARD: (
        "Add up the losses, and run one backward and one step after the last of them.",
        "That step has each loss's whole gradient, and all graphs stay in memory until then.",
    ),
    Action.RETAIN_GRAPH: (
        "Pass `retain_graph=True` to the earlier backward.",
        "The gradients of the losses then add up. No step may come between them.",
    ),
    Action.START_AFRESH: (
        "Reset {carriers} in each iteration.",
        "Each loss then holds its own iteration alone.",
    ),
    Action.STEP_LAST: (
        "Move the step after this backward. Pass `inputs=` if this loss is for other weights.",
        "The gradient then goes through the weights as they were before the step.",
    ),
}


class _StaleEdge(NamedTuple):
    made: NodeOrigin
    used: NodeOrigin | None  # None if the loss itself is stale
    variable: Variable | None


class StaleGraphs(Detector):
    def start(self) -> None:
        self._searched: dict[tuple[Place | None, Place, int], list[Variable]] = {}
        self._key = object()  # in a node's metadata
        self.checker.on_finding.append(self._add_carriers)

    def after(self, call: Call, result: Any) -> None:
        """Note the names of the arguments whose nodes are older than the last backward (rule 2)."""
        trace, place = self.trace, call.notes.place
        if not (trace.backward_count and place and call.tensors) or trace.passes:
            return
        positions: dict[Edge, int] = {}
        for node in call.notes.nodes:
            for edge in node.next_functions:
                origin = edge[0] and trace.origin_of(edge[0])
                if origin and origin.backward_count < trace.backward_count:
                    positions = positions or _positions(call.tensors)
                    names = self._names(call, positions.get(edge), origin)
                    node.metadata.setdefault(self._key, {})[edge] = names

    def explain_error(self, error: RuntimeError) -> None:
        if _FREED_ERROR not in str(error) or not self.trace.passes:
            return
        finding = Finding(FindingKind.FREED, Cause.SECOND_BACKWARD, "all that the node saved")
        events = []
        # Only the last node counts, as this very pass may have freed those before it. If it is
        # not known to be freed, that happened before the recording.
        record = next(iter(self.checker.latest), None)
        if record and record.is_freed and record.ran_in:
            finding.node = record.name
            if record.ran_in.number > self.trace.passes[0].event.number:  # by a nested pass
                finding.cause = Cause.SHARED_BY_CHECKPOINTS
            if record.origin:
                finding.saved_by, finding.saved_at, clock, _ = record.origin
                finding.earlier_iteration = self.checker.is_in_later_iteration(clock - 1)
            events = [save.event for save in record.saves[:1]]
            finding.save_event = events[0].number if events else None
            finding.blame(record.ran_in)
            events.append(record.ran_in)
        self.checker.add(finding, *events, error=error)

    def _names(self, call: Call, position: int | None, origin: NodeOrigin) -> list[Variable]:
        """The variables that hold an argument. The search is made once for each pair of lines."""
        key = (origin.place, call.notes.place, min(position or 0, _ARGUMENTS))
        if key not in self._searched:
            tensor = call.tensors[position or 0]
            if position is None:  # the call wrote to its first argument, and replaced its history
                tensor = internals.base_of(tensor)
            self._searched[key] = variables_holding(lambda each: each is tensor, call.notes.place)
        return self._searched[key]

    def _add_carriers(self, finding: Finding) -> None:
        trace = self.trace
        if not (row_of(finding).has_choices and trace.backward_place and finding.write_event):
            return
        roots = trace.passes[0].roots
        origins = {node: each for node in graph.behind(roots) if (each := trace.origin_of(node))}
        old = {node for node, origin in origins.items() if origin.clock <= finding.write_event}
        stale = _leading_to(list(filter(self._is_invalid, old)), old)
        rest = [node for node in graph.behind(roots, stale.__contains__) if node not in stale]
        edges = sorted(
            self._edges_into(stale, rest, origins),
            key=lambda edge: edge.used.clock if edge.used else trace.clock,
        )
        if not edges:  # the recording has not seen the stale nodes made
            return
        carriers: dict[object, Carrier] = {}
        for carrier in map(_carrier, edges[:_MAX_CARRIERS]):
            carriers.setdefault(carrier.name or carrier.made_at, carrier)
        finding.carriers = tuple(carriers.values())
        new_places = {origins[node].place for node in rest if node in origins and node not in old}
        is_state = any(edge.made.place in new_places for edge in edges)
        weights = map(trace.storage_of, graph.leaves_among(graph.behind(stale)).values())
        since = min(edge.made.clock for edge in edges)
        is_stepped = any(w.event.number >= since for weight in weights for w in weight.writes)
        finding.choices = _choices(finding, is_state, is_stepped)
        finding.fix = " Or: ".join(f"{each.do} {each.trains}" for each in finding.choices)

    def _is_invalid(self, node: Node) -> bool:
        """Whether an earlier backward freed the node, or one of its saves was written (rule 1)."""
        record = self.trace.record_of(node)
        if record and record.is_freed and record.ran_in is not self.trace.passes[0].event:
            return True
        saves = (*self.trace.saves_of(node), *(record.forward_reads if record else ()))
        return any(save.overwritten_by or save.changed_by for save in saves)

    def _edges_into(
        self, stale: set[Node], rest: list[Node], origins: dict[Node, NodeOrigin]
    ) -> Iterator[_StaleEdge]:
        """The edges from the rest of the graph into the stale part, once per lines and variable."""
        edges: list[tuple[Node, Edge]] = [(None, (r, 0)) for r in self.trace.passes[0].roots]
        edges += [(node, edge) for node in rest for edge in node.next_functions]
        seen = set()
        for node, edge in (each for each in edges if each[1][0] in stale):
            made, used = origins[edge[0]], origins.get(node)
            names = node.metadata.get(self._key, {}).get(edge, []) if node else []
            if (key := (made.place, used and used.place, *(v.name for v in names))) not in seen:
                seen.add(key)
                names = names or self._names_now(edge[0], used)
                yield _StaleEdge(made, used, self._in_the_training_loop(names, made))

    def _names_now(self, node: Node, used: NodeOrigin | None) -> list[Variable]:
        """The variables that still hold the node's result, each with the line that used it."""
        place, frame = self.trace.backward_place, self.trace.passes[0].frame
        assert place is not None
        names = variables_holding(lambda tensor: node in graph.nodes_of([tensor]), place, frame)
        use = used.place if used else None
        return [each._replace(line=_line_beside(use, each.line) or each.line) for each in names]

    def _in_the_training_loop(self, names: list[Variable], made: NodeOrigin) -> Variable | None:
        """Pick the variable in the function that calls both this backward and the old forward."""
        places = (self.trace.backward_place, made.place)
        return min(
            names,
            key=lambda each: [not _line_beside(place, each.line) for place in places],
            default=None,
        )


def _choices(finding: Finding, is_state: bool, is_stepped: bool) -> tuple[Choice, ...]:
    """The repairs that may apply (rule 3).

    `is_state`: the carrier is computed in each iteration from the last one's, as a hidden state is.
    """
    is_freed, is_in_one_iteration = finding.kind is FindingKind.FREED, not finding.earlier_iteration
    applies = {
        Action.DETACH: True,
        Action.DETACH_EARLIER: is_freed and is_in_one_iteration,
        Action.FORWARD_AGAIN: not is_state,
        Action.ONE_BACKWARD: is_state or is_in_one_iteration,
        Action.RETAIN_GRAPH: is_freed and not is_stepped,
        Action.START_AFRESH: is_state,
        Action.STEP_LAST: not is_freed and is_in_one_iteration,
    }
    # A loss that is detached itself would train nothing. The cut goes somewhere before it.
    names = " and ".join(f"`{each.name}`" for each in finding.carriers if each.name)
    used = " and ".join(f"`{each.name}`" for each in finding.carriers if each.name and each.used_at)
    return tuple(
        Choice(action, do.format(carriers=carriers or "the old result"), trains)
        for action, (do, trains) in _REPAIRS.items()
        for carriers in [used if action is Action.DETACH else names]
        if applies[action]
    )


def _carrier(edge: _StaleEdge) -> Carrier:
    made_at, used_at = edge.made.place, edge.used and edge.used.place
    if edge.variable is None:
        return Carrier(None, made_at, used_at)
    if line := _line_beside(made_at, edge.variable.line):
        # A line that builds a model says nothing of a tensor that its `__init__` made.
        lines = lines_to(made_at)
        if all(inner.function != "__init__" for inner in lines[: lines.index(line)]):
            made_at = Place.of(line)
    return Carrier(edge.variable.name, made_at, edge.used and Place.of(edge.variable.line))


def _line_beside(place: Place | None, other: SourceLine) -> SourceLine | None:
    """The line on the way to `place` that is in the same function as the other."""
    function = (other.file, other.function)
    return next((line for line in lines_to(place) if (line.file, line.function) == function), None)


def _leading_to(targets: list[Node], among: set[Node]) -> set[Node]:
    users: dict[Node, list[Node]] = {}
    for node in among:
        for earlier, _ in node.next_functions:
            users.setdefault(earlier, []).append(node)
    found = set(targets)
    while targets:
        fresh = set(users.get(targets.pop(), ())) - found
        found |= fresh
        targets += fresh
    return found


def _positions(tensors: list[Tensor]) -> dict[Edge, int]:
    return {
        (node, tensor.output_nr): at
        for at, tensor in enumerate(tensors)
        for node in graph.nodes_of([tensor])
    }
