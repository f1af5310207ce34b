"""How much of what each line made is still alive, step by step. It keeps no tensor alive.

1. A site is a place in the program. It counts its live storages and graph nodes.
2. After each step in which a site ran, its count is compared with its highest so far.
3. Only what is alive has a record, and a `Series` has a fixed size, so this never grows by itself.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

from fusedlab.observe.internals import never_compiled
from fusedlab.observe.interrupts import holds_interrupts
from fusedlab.observe.places import Place

T = TypeVar("T")
FEWEST_RISES = 4  # Adam's state, a warm-up and the last step's variables all take fewer
_MOST_POINTS = 256


class Series(Generic[T]):
    """Evenly spaced items, and the last one. When it is full, it drops every second item."""

    def __init__(self) -> None:
        self.count, self._stride = 0, 1
        self._items: list[T] = []
        self._last: list[T] = []

    def add(self, item: T) -> None:
        is_kept = self.count % self._stride == 0
        self.count += 1
        self._last = [] if is_kept else [item]
        self._items += [item] * is_kept
        if len(self._items) > _MOST_POINTS:
            self._items, self._stride = self._items[::2], 2 * self._stride

    def items(self) -> list[T]:
        return self._items + self._last


class Rise(NamedTuple):
    run: int
    level: int


class Cycle(NamedTuple):
    """A call after which a tensor's graph holds the tensor."""

    kind: str
    place: Place | None
    holder: str | None = None


@dataclass(eq=False)
class Site:
    """A run of a site is a step in which it made something."""

    place: Place | None
    bytes: int = 0
    nodes: int = 0
    runs: int = 0
    last_step: int = -1
    highest: int = 0
    most_bytes: int = 0
    most_nodes: int = 0
    rises: Series[Rise] = field(default_factory=Series)
    last_rise_step: int = 0
    was_released: bool = False  # most of it, since its last rise
    waits_for_backward: bool = False  # it grows until a backward pass uses it
    extends_itself: bool = False  # as `bank = torch.cat([bank, x])` does
    is_read_later: bool = False
    bytes_read: int = 0  # by other sites, summed over the steps
    bytes_alive: int = 0  # summed over its runs
    cycle: Cycle | None = None
    carried: dict[str, object] = field(default_factory=dict)  # the shape, by its node's name

    def end_run(self, step: int) -> bool:
        """Rule 2. True if it has more alive than ever."""
        self.runs += 1
        self.bytes_alive += self.bytes
        level = self.bytes + self.nodes
        self.was_released |= level < self.highest / 2
        if level <= self.highest:
            return False
        self.highest, self.most_bytes, self.most_nodes = level, self.bytes, self.nodes
        self.rises.add(Rise(self.runs, level))
        self.last_rise_step, self.was_released = step, False
        return True

    def wait_for_backward(self) -> None:
        """Its growth so far was one long forward pass."""
        if not self.waits_for_backward:
            self.waits_for_backward, self.rises, self.highest = True, Series(), 0

    @property
    def is_growing(self) -> bool:
        """Whether it kept its pace to its last run."""
        if self.rises.count < FEWEST_RISES:
            return False
        rises = self.rises.items()
        longest_pause = max(b.run - a.run for a, b in pairwise(rises))
        first, span = rises[0].run, self.runs - rises[0].run
        early, middle, late = (
            max(level for run, level in rises if run <= first + span * third / 3)
            for third in (1, 2, 3)
        )
        has_stopped = self.runs - rises[-1].run > longest_pause
        return not has_stopped and late - middle >= (middle - early) / 3 and late > middle


@dataclass(slots=True, eq=False)
class LiveStorage:
    site: Site
    bytes: int
    device: str
    run: int  # of its site
    step: int
    read_in: int = -1  # the last step in which another site read it
    is_saved: bool = False


@dataclass(slots=True, eq=False)
class LiveNode:
    """It stands in the node's metadata, and so lives as long as the node."""

    site: Site
    run: int
    step: int

    @never_compiled(nor_callees=True)
    @holds_interrupts
    def __del__(self) -> None:
        self.site.nodes -= 1


class StepSample(NamedTuple):
    """The bytes of all live tensors after a step, on each device."""

    step: int
    bytes: Counter[str]
