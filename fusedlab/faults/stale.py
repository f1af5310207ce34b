"""The part of a loss's graph that is older than a step or a backward, and how it got in."""

import ast
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from fusedlab.faults.data import Event
from fusedlab.faults.record.crossings import Crossings
from fusedlab.faults.record.journal import Pass
from fusedlab.faults.record.ledger import Ledger
from fusedlab.faults.record.nodes import Nodes, Origin
from fusedlab.observe import graph
from fusedlab.observe.internals import Node, node_number
from fusedlab.observe.places import Place, SourceLine
from fusedlab.observe.syntax import names_in
from fusedlab.observe.variables import (
    Holding,
    Variable,
    variables_holding,
    weights_of_optimizers,
    weights_stepped_next,
)

Weights = dict[int, Tensor]  # by id
_SCALINGS = ("Mul", "Neg", "Sum", "Mean")


class Link(NamedTuple):
    """An edge from the new part of the graph into the stale one."""

    made: Origin
    used: Origin | None  # None if the loss itself is old
    variable: Variable | None
    is_recurrent: bool  # the line that made it has run again since
    is_a_term: bool  # it is only added to the loss, so as a constant it would do nothing


@dataclass
class Survey:
    backward: Pass
    links: list[Link]  # in the order of their use
    old_places: list[Place]  # of the whole forward pass behind the links
    old: Weights  # reached through the links
    afresh: Weights  # reached by any other way
    steps: dict[int, Event]  # for each weight that has been written since, the first write
    earlier_backward: Event | None  # that ran some of the old nodes
    follows_a_backward: bool  # another has run since the old forward pass, through it or not
    earlier_weights: set[int]  # that the backward before this one reached
    # If this loss is old itself: the survey as if it had been computed after the earlier backward.
    fork: "Survey | None" = None

    @property
    def lost(self) -> Weights:
        """What would get no gradient if the links were cut."""
        return {key: weight for key, weight in self.old.items() if key not in self.afresh}

    @property
    def is_for_another_network(self) -> bool:
        """The old graph's weights have had their step, and the next one is for others."""
        place = self.backward.event.place
        if place is None or not self.old.keys() <= self.steps.keys():
            return False
        stepped = weights_stepped_next(place, self.backward.frame)
        return bool(stepped & self.afresh.keys()) and not stepped & self.old.keys()

    @property
    def comes_from_inputs(self) -> bool:
        """The old graph's leaves are no weights: the program may want derivatives by them."""
        is_input = (
            k not in self.steps and not isinstance(w, nn.Parameter) for k, w in self.lost.items()
        )
        return bool(self.lost) and all(is_input)

    @property
    def will_be_stepped(self) -> bool:
        return any(self.old.keys() & group for group in weights_of_optimizers(self.backward.frame))

    @property
    def shares_a_whole_network(self) -> bool:
        """The old graph's weights have an optimizer to themselves, and others have another."""
        ours = self.earlier_weights | self.old.keys() | self.afresh.keys()
        groups = [group & ours for group in weights_of_optimizers(self.backward.frame)]
        is_apart = any(group and not group & self.old.keys() for group in groups)
        return is_apart and self.old.keys() in groups


def survey(ledger: Ledger, crossings: Crossings, moment: int) -> Survey | None:
    """What was made up to that moment is old. None if the recording has not seen it made."""
    nodes, backward = crossings.nodes, ledger.passes[0]
    every = graph.behind(backward.roots)
    origins = {node: origin for node in every if (origin := nodes.origin_of(node))}
    is_old = {node for node, origin in origins.items() if origin.clock <= moment}
    spoiled = [node for node in is_old if _is_spoiled(nodes, node, backward)]
    found = _survey(ledger, crossings, origins, is_old, _leading_to(spoiled, is_old))
    if found and any(link.used is None for link in found.links):
        shared = {node for node in origins if node_number(node) in ledger.last_reach.nodes}
        if shared.issuperset(spoiled):
            fork = _survey(ledger, crossings, origins, is_old, shared)
            found.fork = fork if fork and all(map(_is_a_named_tensor, fork.links)) else None
    return found


def _survey(
    ledger: Ledger,
    crossings: Crossings,
    origins: dict[Node, Origin],
    is_old: set[Node],
    stale: set[Node],
) -> Survey | None:
    nodes, backward = crossings.nodes, ledger.passes[0]
    rest = [node for node in graph.behind(backward.roots, stale.__contains__) if node not in stale]
    edges: list[tuple[Node | None, tuple[Node, int]]] = [(None, (r, 0)) for r in backward.roots]
    edges += [(node, edge) for node in rest for edge in node.next_functions]
    edges = [(node, edge) for node, edge in edges if edge[0] in stale]
    if not edges or backward.event.place is None:
        return None

    new_places = {origins[node].place for node in rest if node in origins and node not in is_old}
    sums = set(filter(_is_linear, graph.behind(backward.roots, lambda n: not _is_linear(n))))
    links: dict[object, Link] = {}
    for node, edge in edges:
        made, used = origins[edge[0]], origins.get(node)
        names = crossings.names_for(node, edge) if node else []
        if (key := (made.place, used and used.place, *(v.name for v in names))) not in links:
            variable = _best_name(names or _names_now(edge[0], used, backward), made, backward)
            is_recurrent = made.place in new_places or (
                bool(used) and _updates_itself(ledger, made)
            )
            links[key] = Link(made, used, variable, is_recurrent, node in sums)
    behind = graph.behind(edge[0] for _, edge in edges)
    old, afresh = graph.leaves_among(behind), graph.leaves_among(rest)
    since = min(origins[node].clock for node in behind if node in origins)
    passes = (record.ran_in for node in behind if (record := nodes.record_of(node)))
    return Survey(
        backward,
        sorted(links.values(), key=lambda link: link.used.clock if link.used else ledger.clock),
        list({each.place: None for node in behind if (each := origins.get(node)) and each.place}),
        old,
        afresh,
        _steps(ledger, old | afresh, since),
        next((event for event in passes if event and event is not backward.event), None),
        min(link.made.backwards for link in links.values()) < ledger.backwards - len(ledger.passes),
        ledger.last_reach.weights,
    )


def lines_of(place: Place | None) -> tuple[SourceLine, ...]:
    """The innermost first."""
    return (place, *place.callers) if place else ()


def line_beside(place: Place | None, other: SourceLine) -> SourceLine | None:
    """The line on the way to `place` that is in the same function as the other."""
    function = (other.file, other.function)
    return next((line for line in lines_of(place) if (line.file, line.function) == function), None)


def line_to_repeat(place: Place | None, use: SourceLine) -> SourceLine | None:
    """As `line_beside`, but no line that builds a model: to run that again would reset it."""
    lines = lines_of(place)
    if (beside := line_beside(place, use)) is None:
        return None
    is_built = any(line.function == "__init__" for line in lines[: lines.index(beside)])
    return None if is_built else beside


def _is_spoiled(nodes: Nodes, node: Node, backward: Pass) -> bool:
    record = nodes.record_of(node)
    if record and record.is_freed and record.ran_in is not backward.event:
        return True
    saves = (*nodes.saves_of(node), *(record.used if record else ()))
    return any(save.bumped_by or save.changed_by for save in saves)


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


def _is_linear(node: Node) -> bool:
    op = graph.node_name(node).partition("Backward")[0]
    varies = [earlier is not None for earlier, _ in node.next_functions]
    return op in ("Add", "Sub") or (op in _SCALINGS and sum(varies) == 1)


def _updates_itself(ledger: Ledger, made: Origin) -> bool:
    """As a running mean does after this loss has read it."""
    has_run_again = ledger.last_made.get(made.place, 0) > made.backwards
    return has_run_again and bool(names_in(made.place, ast.Store) & names_in(made.place))


def _is_a_named_tensor(link: Link) -> bool:
    variable = link.variable
    is_tensor = variable is not None and variable.holding is Holding.TENSOR
    return bool(link.used and variable and is_tensor and variable.name in names_in(variable.line))


def _names_now(node: Node, used: Origin | None, backward: Pass) -> list[Variable]:
    """The variables that still hold the node's result, each with the line that used it."""
    assert backward.event.place, "a survey has one"
    names = variables_holding(
        lambda tensor: node in graph.nodes_of([tensor]), backward.event.place, backward.frame
    )
    use = used.place if used else None
    return [each._replace(line=line_beside(use, each.line) or each.line) for each in names]


def _best_name(names: list[Variable], made: Origin, backward: Pass) -> Variable | None:
    """One in a function that leads to the backward and to the old forward: the training loop."""
    place = backward.event.place
    return min(
        names,
        key=lambda each: (
            not line_beside(place, each.line),
            not line_beside(made.place, each.line),
        ),
        default=None,
    )


def _steps(ledger: Ledger, weights: Weights, since: int) -> dict[int, Event]:
    return {
        key: write.event
        for key, weight in weights.items()
        for write in reversed(ledger.accounts.of(weight).writes)
        if write.event.number >= since
    }
