"""The plain data of one run's memory."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from fusedlab.observe.places import Place


class Sample(NamedTuple):
    """The state after one allocation or release."""

    live_bytes: int
    in_backward: bool


class Held(NamedTuple):
    """One storage held for backward. It counts for the first node that saved it."""

    bytes: int
    node: str
    place: Place | None


@dataclass(frozen=True, repr=False)
class Usage:
    """`held` is the moment when most was held for backward. Parameters are not in it."""

    device: str
    estimated: bool
    over_time: tuple[Sample, ...]
    held: tuple[Held, ...]

    @property
    def peak_bytes(self) -> int:
        """The most that was alive at once of what the run allocated."""
        return max((sample.live_bytes for sample in self.over_time), default=0)

    @property
    def saved_bytes(self) -> int:
        return sum(each.bytes for each in self.held)

    @property
    def by_node(self) -> dict[str, int]:
        return self._by(lambda each: each.node)

    @property
    def by_module(self) -> dict[str, int]:
        return self._by(lambda each: (each.place and each.place.module) or "no module")

    @property
    def by_line(self) -> dict[str, int]:
        return self._by(lambda each: f"{p.file}:{p.line}" if (p := each.place) else "unknown")

    def _by(self, key: Callable[[Held], str]) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for each in self.held:
            totals[key(each)] += each.bytes
        return dict(totals.most_common())
