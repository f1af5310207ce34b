"""Run a function once under the recorder, and take a picture of the graph at each step."""

import contextlib
import io
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedlab.faults.explain import Explanation, recording
from fusedlab.faults.graph import GradientFlow, Graph
from fusedlab.faults.graph_reader import GraphReader, readable_values
from fusedlab.lab.blocks import Block, Verdict, code
from fusedlab.lab.outcomes import Kind, conclude
from fusedlab.lab.results import details_of
from fusedlab.lab.stepping.statements import Statements
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call, Interceptor, Observer
from fusedlab.observe.internals import Node
from fusedlab.observe.patches import observing

MAX_MOMENTS = 200
MAX_NODES = 12  # in one picture
_MAX_ITEMS = 6  # of a list, or of a module's parameters


@dataclass(frozen=True)
class GraphMoment:
    """After a statement, at the start of backward (no flows yet), or after the `running` node."""

    lines: range
    graph: Graph
    flows: Mapping[int, GradientFlow] | None = None
    running: int | None = None
    has_raised: bool = False


class Run(NamedTuple):
    lines: dict[int, str]
    moments: list[GraphMoment]
    kind: Kind
    verdict: Verdict
    details: list[Block]


def run_in_steps(function: Callable[..., Any], adds_backward: bool = True) -> Run:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        follower, report = _record(function, adds_backward)
    kind, (verdict,) = conclude(report, partial(_record, function, adds_backward), checks=[])
    details = details_of(report) + [code(text) for text in [printed.getvalue()] if text]
    return Run(follower.lines, follower.moments, kind, verdict, details)


def _record(function: Callable[..., Any], adds_backward: bool) -> tuple["_Follower", Explanation]:
    follower, report = _Follower(Statements(function)), Explanation()
    first_node = internals.next_node_number()
    try:
        with (
            recording(report, sys._getframe()) as recorder,
            contextlib.closing(GraphReader(recorder.trace)) as reader,
        ):
            follower.follow(reader, adds_backward)
    except Exception as error:
        if report.error is not error:
            raise
    graph.break_cycles(list(follower.variables().values()), first_node)
    report.blind_spots += follower.interceptor.blind_spots
    return follower, report


class _Follower(Observer):
    """Forward reports its statements. In backward, hooks on the nodes report the gradients."""

    _reader: GraphReader

    def __init__(self, statements: Statements) -> None:
        self.interceptor = Interceptor(self)
        self.lines, self.moments = dict(statements.lines), list[GraphMoment]()
        self._statements, self._frame = statements, None
        self._returned: dict[str, Any] = {}
        self._added_line: int | None = None
        self._has_backward = self._keeps_graph = False
        self._roots: list[list[Node]] = []  # of each backward pass that is running
        self._hooks = contextlib.ExitStack()
        self._flows: dict[int, GradientFlow] = {}
        self._running: Node | None = None

    def follow(self, reader: GraphReader, adds_backward: bool) -> None:
        self._reader = reader
        with observing(self.interceptor):
            try:
                self._statements.reporting(self._after_statement)()
                if adds_backward and not self._has_backward:
                    self._add_backward()
            except Exception as error:
                if not (self.moments and self.moments[-1].has_raised):
                    lines = [
                        n for f, n in traceback.walk_tb(error.__traceback__) if f is self._frame
                    ]
                    self.interceptor.tell(self._take, *lines[-1:] or [self._line()], True)
                raise
        if not self.moments:
            self.moments.append(GraphMoment(range(0), Graph()))

    def variables(self) -> dict[str, Tensor]:
        frame: FrameType | None = self._frame
        named = dict(_named(frame.f_locals if frame else {}))
        unnamed = {
            n: t for n, t in _named(self._returned) if all(t is not o for o in named.values())
        }
        leaves = ((name, t) for name, t in named.items() if graph.is_leaf(t))
        return (
            named | unnamed | {f"{name}.grad": t.grad for name, t in leaves if t.grad is not None}
        )

    def before(self, call: Call) -> None:
        if call.kind != "backward":
            return
        self._finish_node()
        roots = graph.roots_of(call.args[0])
        self._roots.append(roots)
        self._has_backward, self._keeps_graph = True, call.args[2]
        for node in graph.in_order(roots):
            enter, leave = (partial(self.interceptor.tell, m) for m in (self._enter, self._leave))
            self._hooks.callback(node.register_prehook(enter).remove)
            self._hooks.callback(node.register_hook(leave).remove)
        self._take(self._line())

    def after(self, call: Call, result: Any) -> None:
        if call.kind == "backward":
            self._end_backward(has_raised=False)

    def failed(self, call: Call, error: BaseException) -> None:
        if call.kind == "backward":
            self._end_backward(has_raised=True)

    def _after_statement(self, line: int | None, returned: Any = None) -> Any:
        self._frame, self._returned = sys._getframe(1), {"result": returned}  # type: ignore[assignment]
        last = self.moments[-1] if self.moments else None
        shown = last.graph if last and last.flows is not None and line in last.lines else None
        is_new = returned is None or "result" in self.interceptor.tell(self.variables)
        if line is not None and is_new:
            self.interceptor.tell(self._take, line, False, shown)
        return returned

    def _add_backward(self) -> None:
        if ends := self.interceptor.tell(self._ends):
            total = " + ".join(f"{name}.sum()" for name in ends)
            self._added_line = max(self.lines) + 1
            self.lines[self._added_line] = f"{total if len(ends) == 1 else f'({total})'}.backward()"
            self.lines[self._added_line] += "  # added by the stepper"
            first, *others = (tensor.sum() for tensor in ends.values())
            sum(others, first).backward()

    def _ends(self) -> dict[str, Tensor]:
        """What the function returned, or else the tensors that no other one was computed from."""
        variables = self.variables()
        tips = {name: graph.nodes_of([tensor])[:1] for name, tensor in variables.items()}
        named = {tip[0]: name for name, tip in reversed(tips.items()) if any(tip)}
        inner = {each for node in graph.in_order(list(named)) for each, _ in node.next_functions}
        returned = graph.nodes_of(tensor for _, tensor in _named(self._returned))
        nodes = [node for node in returned if node] or [n for n in named if n not in inner]
        return {name: variables[name] for name in variables if name in map(named.get, nodes)}

    def _enter(self, received: tuple[Tensor | None, ...]) -> None:
        self._finish_node()
        self._running = node = internals.running_node()
        self._flows[self._reader.number(node)] = GradientFlow(tuple(map(readable_values, received)))

    def _leave(self, passed: tuple[Tensor | None, ...], _: object) -> None:
        number = self._reader.number(node := internals.running_node())
        self._finish_node(unless=node)
        self._running = node
        self._flows[number] = self._flows[number]._replace(
            passed=tuple(map(readable_values, passed))
        )

    def _finish_node(self, unless: Node | None = None) -> None:
        """Only now, after its hooks, has the node freed what it saved."""
        node = self._running
        if node not in (None, unless) and self._flows[self._reader.number(node)].passed is not None:
            if not self._keeps_graph:
                self._reader.note_freed(node)
            self._take(self._line())
        self._running = None

    def _end_backward(self, has_raised: bool) -> None:
        if has_raised:
            self._take(self._line(), has_raised)
        else:
            self._finish_node()
        self._roots.pop()
        if not self._roots:
            self._hooks.close()
            self._flows, self._running = {}, None

    def _line(self) -> int:
        frame: FrameType | None = self._frame
        return self._added_line or (frame.f_lineno if frame else min(self.lines))

    def _take(self, line: int, has_raised: bool = False, shown: Graph | None = None) -> None:
        """A statement whose backward was `shown` gets one more picture only if it did more."""
        variables = self.variables()
        roots = [node for each in self._roots for node in each]
        every = graph.in_order(roots + graph.nodes_of(variables.values()))
        near = graph.nearest(every, self._running or next(reversed(every), None), MAX_NODES)
        moment = GraphMoment(
            self._statements.around(line),
            self._reader.read(near, variables, len(every)),
            dict(self._flows) if self._roots else None,
            self._running and self._reader.number(self._running),
            has_raised,
        )
        if shown is None or _what_names_hold(shown) != _what_names_hold(moment.graph):
            self.moments[MAX_MOMENTS - 1 :] = [moment]  # a long run keeps its start and its end


def _what_names_hold(picture: Graph) -> str:
    """As text, in which a NaN equals a NaN."""
    return repr([(name, picture.storage(name.storage)) for name in picture.names])


def _named(variables: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, value in variables.items():
        members: list[tuple[str, Any]] = [(name, value)]
        if isinstance(value, nn.Module):
            members = [(f"{name}.{inner}", each) for inner, each in value.named_parameters()]
        elif isinstance(value, (list, tuple, dict)):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            members = [(f"{name}[{key!r}]", each) for key, each in items]
        yield from ((n, each) for n, each in members[:_MAX_ITEMS] if isinstance(each, Tensor))
