"""Go through a run's allocations again with its books beside them, and say who had each byte."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fusedlab.memory.books import Block, Change, Hold, Stream
from fusedlab.memory.data import Part, Sample

_HELD = list(Part).index(Part.HELD)


class History(NamedTuple):
    over_time: tuple[Sample, ...]
    stacks: tuple[tuple[int, ...], ...]
    layers: tuple[tuple[int, str], ...]


@dataclass(slots=True, eq=False)
class _Piece:
    """An allocation of the run, or a storage that the run found."""

    bytes: int
    is_new: bool
    owner: Part | None = None
    is_alive: bool = False
    holds: int = 0

    @property
    def part(self) -> Part:
        if self.owner or self.holds:
            return self.owner or Part.HELD
        return Part.TEMPORARIES if self.is_new else Part.INPUTS


class _Event(NamedTuple):
    tick: float
    piece: _Piece
    is_alive: bool | None = None
    holds: int = 0
    layer: str | None = None  # "" for a save outside every module


def replay(stream: Stream, blocks: list[Block], holds: list[Hold]) -> History:
    steps, pieces = _join(stream, blocks)
    events = deque(sorted(_events(pieces, holds), key=lambda event: event.tick))
    totals = dict.fromkeys(Part, 0)
    samples = [Sample(0, False)]
    layers: list[tuple[int, str]] = []

    def apply(event: _Event) -> None:
        piece = event.piece
        totals[piece.part] -= piece.bytes * piece.is_alive
        piece.holds += event.holds
        piece.is_alive = piece.is_alive if event.is_alive is None else event.is_alive
        totals[piece.part] += piece.bytes * piece.is_alive
        if event.layer is not None and not (layers and layers[-1][1] == event.layer):
            layers.append((len(samples) - 1, event.layer))

    def catch_up(tick: int) -> None:
        while events and events[0].tick <= tick:
            apply(events.popleft())

    catch_up(-1)
    stacks = [tuple(totals.values())]
    for step in steps:
        if isinstance(step, int):
            catch_up(step)
            # A tensor is saved just after it is allocated, and let go of just before it is freed.
            stacks[-1] = max(stacks[-1], tuple(totals.values()), key=lambda s: (sum(s), s[_HELD]))
        else:
            change, piece = step
            apply(_Event(0, piece, is_alive=change.size > 0))
            samples.append(Sample(samples[-1].live_bytes + change.size, change.in_backward))
            stacks.append(tuple(totals.values()))
    return History(tuple(samples), tuple(stacks), tuple(layers))


def at_the_most(holds: list[Hold]) -> list[Hold]:
    """The first hold on each storage, at the moment when most was held."""
    changes = [(float(hold.start), 1, hold.block) for hold in holds]
    changes += [(hold.end, -1, hold.block) for hold in holds]
    holders: Counter[Block] = Counter()
    total, most, moment = 0, 0, 0.0
    for tick, step, block in sorted(changes, key=lambda change: change[0]):
        was_held = holders[block] > 0
        holders[block] += step
        total += block.bytes * ((holders[block] > 0) - was_held)
        if total > most:
            most, moment = total, tick
    first: dict[Block, Hold] = {}
    for hold in holds:
        if hold.start <= moment < hold.end:
            first.setdefault(hold.block, hold)
    return list(first.values())


def _join(
    stream: Stream, blocks: list[Block]
) -> tuple[list[int | tuple[Change, _Piece]], dict[Block, _Piece]]:
    """A storage is the allocation that lay at its address when it was first seen, if any did."""
    steps: list[int | tuple[Change, _Piece]] = []
    pieces: dict[Block, _Piece] = {}
    living: dict[int | None, _Piece] = {}
    waiting = deque(block for block in blocks if block.address is not None)
    for step in stream:
        if isinstance(step, int):
            steps.append(step)
            while waiting and waiting[0].first_seen <= step:
                block = waiting.popleft()
                piece = pieces[block] = living.get(block.address) or _Piece(block.bytes, False)
                piece.owner = piece.owner or block.part
        elif step.size > 0:
            living[step.address] = _Piece(step.size, True)
            steps.append((step, living[step.address]))
        elif step.address in living:  # or it was allocated before the run
            piece = living.pop(step.address)
            steps.append((step._replace(size=-piece.bytes), piece))
    return steps, pieces


def _events(pieces: dict[Block, _Piece], holds: list[Hold]) -> Iterator[_Event]:
    for block, piece in pieces.items():
        if not piece.is_new:
            # An input may have arrived during the run, from NumPy or another process.
            yield _Event(-1 if block.part else block.first_seen, piece, is_alive=True)
            yield _Event(block.freed, piece, is_alive=False)
    named = set()
    for hold in holds:
        if held := pieces.get(hold.block):
            place = None if hold.save in named else hold.save.place
            named.add(hold.save)
            yield _Event(hold.start, held, holds=1, layer=(place.module or "") if place else None)
            yield _Event(hold.end, held, holds=-1)
