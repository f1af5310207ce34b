"""A limit on a block's memory: `measure` gives the figure, and `holders.py` the names."""

from collections.abc import Iterator
from contextlib import closing, suppress
from types import FrameType

from fusedlab.draw.tables import size, text_table
from fusedlab.memory.find_leaks import holdings_table
from fusedlab.memory.growth import GrowthListener, GrowthRecorder
from fusedlab.memory.leaks import Holding, holdings_of
from fusedlab.memory.measure import measuring
from fusedlab.memory.profiler import NothingAllocated
from fusedlab.observe.interrupts import interrupt_safe
from fusedlab.observe.variables import user_frames

_AGAIN = 1.25  # times the bytes at the last look


class _Looker(GrowthListener):
    """It looks up the holders when the block's tensors pass half the limit, and as they grow."""

    def __init__(self, recorder: GrowthRecorder, limit: int) -> None:
        self.holdings: list[Holding] = []
        self._recorder, self._next = recorder, limit / 2

    def call_ended(self) -> None:
        recorder = self._recorder
        if (alive := recorder.alive.total() - recorder.older.bytes) > self._next:
            self._next = _AGAIN * alive
            self.holdings = holdings_of(recorder, list(user_frames())[::-1], since_start=True)


@interrupt_safe
def checking_limit(limit: int, root: FrameType) -> Iterator[list[str]]:
    """If the block's `total_bytes` is over the limit, the list gets a text that says so."""
    problems: list[str] = []
    with closing(recorder := GrowthRecorder(root)), recorder.recording():
        recorder.listeners.append(looker := _Looker(recorder, limit))
        with suppress(NothingAllocated), measuring(root, []) as reports:
            yield problems
    for report in (each for each in reports if each.total_bytes > limit):
        blocks = [f"It needs {size(report.total_bytes)}, over its limit of {size(limit)}."]
        blocks += [text_table(*holdings_table(looker.holdings))] if looker.holdings else []
        problems.append("\n\n".join([*blocks, str(report)]))
