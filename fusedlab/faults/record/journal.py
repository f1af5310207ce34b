"""The order of things in one recording: its events, and the backward passes that are running."""

from collections import deque
from types import FrameType
from typing import Any, NamedTuple

from fusedlab.faults.data import Event, Step, Timeline
from fusedlab.observe.calls import Op
from fusedlab.observe.internals import Node
from fusedlab.observe.places import Place

MAX_EVENTS = 10_000


class Pass(NamedTuple):
    """A backward pass that is running."""

    event: Event
    repeats_since: int | None  # when its place last ran one
    roots: list[Node]
    frame: FrameType  # that waits for it
    keeps_graph: bool
    makes_graph: bool


class Reach(NamedTuple):
    """What lay behind a loss."""

    nodes: set[int]  # by number
    weights: set[int]  # by id


class Journal:
    """The part of the ledger that knows no tensor."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self.clock = 0
        self.backwards = 0
        self.steps = 0  # of all optimizers
        self.passes: list[Pass] = []  # outermost first
        self.last_run: dict[Place | None, int] = {}  # when each place last saved or ran backward
        self.last_made: dict[Place | None, int] = {}  # the backwards before its last node
        self.last_reach = Reach(set(), set())  # of the last backward that ended

    @property
    def backward_place(self) -> Place | None:
        return self.passes[0].event.place if self.passes else None

    def timeline(self) -> Timeline:
        return Timeline(tuple(self.events), self.clock - len(self.events))

    def log(self, kind: Step, op: str, place: Place | None, *rest: Any) -> Event:
        event = Event(self.clock, kind, op, place, *rest)
        self.clock += 1
        self.events.append(event)
        return event

    def begin_backward(
        self, place: Place | None, roots: list[Node], frame: FrameType, keeps: bool, makes: bool
    ) -> None:
        event = self.log(Step.BACKWARD, Op.BACKWARD, place)
        self.passes.append(Pass(event, self.last_run.get(place), roots, frame, keeps, makes))
        self.last_run[place] = event.number
        self.backwards += 1

    def end_backward(self) -> None:
        self.passes.pop()

    def end_step(self) -> None:
        self.steps += 1
