"""Join a run's allocations with its trace, and say who had each byte at each moment.

The figures are for every step, and not only the first. So what the run leaves for the next step
counts from the start: the optimizer's state throughout, and gradients until the step clears them.
A run that neither steps nor clears is taken to leave that to its caller.
"""

import math
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fusedlab.memory.data import BudgetPart, Sample, Temporary
from fusedlab.memory.trace import (
    Allocation,
    AllocationLog,
    CallStart,
    HeldSpan,
    MemoryTrace,
    SeenStorage,
)
from fusedlab.observe.places import Place

_HELD, _STATE, _GRADIENTS = map(
    list(BudgetPart).index, (BudgetPart.HELD, BudgetPart.OPTIMIZER, BudgetPart.GRADIENTS)
)


class MemoryHistory(NamedTuple):
    over_time: tuple[Sample, ...]
    stacks: tuple[tuple[int, ...], ...]
    layers: tuple[tuple[int, str], ...]
    temporaries: tuple[Temporary, ...]


@dataclass(slots=True, eq=False)
class _Bytes:
    """An allocation of the run, or a storage that the run found."""

    bytes: int
    is_new: bool
    owner: BudgetPart | None = None
    is_alive: bool = False
    spans: int = 0

    @property
    def part(self) -> BudgetPart:
        if self.owner or self.spans:
            return self.owner or BudgetPart.HELD
        return BudgetPart.TEMPORARIES if self.is_new else BudgetPart.INPUTS


class _Update(NamedTuple):
    tick: float
    piece: _Bytes
    is_alive: bool | None = None
    spans: int = 0
    layer: str | None = None  # "" for a save outside every module


def history_of(
    log: AllocationLog, trace: MemoryTrace, storages: list[SeenStorage], spans: list[HeldSpan]
) -> MemoryHistory:
    steps, pieces = _join(log, storages)
    events = deque(sorted(_events(pieces, spans), key=lambda event: event.tick))
    totals = dict.fromkeys(BudgetPart, 0)
    samples = [Sample(0, False)]
    layers: list[tuple[int, str]] = []
    now, before_clearing = -1, 1  # a tick, and a number of samples
    made: dict[_Bytes, tuple[Allocation, int]] = {}
    changes: list[tuple[int, _Bytes, bool]] = []  # from this sample on, is it a temporary?

    def apply(event: _Update) -> None:
        piece = event.piece
        totals[piece.part] -= piece.bytes * piece.is_alive
        piece.spans += event.spans
        piece.is_alive = piece.is_alive if event.is_alive is None else event.is_alive
        totals[piece.part] += piece.bytes * piece.is_alive
        is_temporary = piece.is_alive and piece.part is BudgetPart.TEMPORARIES
        is_saved_late = event.is_alive is None and not is_temporary  # see the loop below
        changes.append((len(samples) - is_saved_late, piece, is_temporary))
        if event.layer is not None and not (layers and layers[-1][1] == event.layer):
            layers.append((len(samples) - 1, event.layer))

    def catch_up(tick: int) -> None:
        while events and events[0].tick <= tick:
            apply(events.popleft())

    catch_up(-1)
    stacks = [tuple(totals.values())]
    for step in steps:
        if isinstance(step, int):
            catch_up(now := step)
            # A tensor is saved just after it is allocated, and let go of just before it is freed.
            stacks[-1] = max(stacks[-1], tuple(totals.values()), key=lambda s: (sum(s), s[_HELD]))
        else:
            change, piece = step
            apply(_Update(0, piece, is_alive=change.size > 0))
            samples.append(Sample(samples[-1].live_bytes + change.size, change.in_backward))
            stacks.append(tuple(totals.values()))
            made.setdefault(piece, (change, now))
            before_clearing += now < trace.gradients_cleared
    left = sum(p.bytes for s, p in pieces.items() if s.part is BudgetPart.GRADIENTS and s.stays)
    is_whole_step = trace.has_stepped or trace.gradients_cleared < math.inf
    stacks = _as_in_a_later_step(stacks, left * is_whole_step, before_clearing)
    peak = stacks.index(max(stacks, key=sum))
    at_peak = {piece: is_temporary for at, piece, is_temporary in changes if at <= peak}
    temporaries = _by_maker([made[piece] for piece, is_it in at_peak.items() if is_it], trace.calls)
    return MemoryHistory(tuple(samples), tuple(stacks), tuple(layers), temporaries)


def _as_in_a_later_step(
    stacks: list[tuple[int, ...]], gradients_left: int, before_clearing: int
) -> list[tuple[int, ...]]:
    state = max(stack[_STATE] for stack in stacks)
    later = [list(stack) for stack in stacks]
    for at, stack in enumerate(later):
        stack[_STATE] = state
        if at < before_clearing:
            stack[_GRADIENTS] = max(stack[_GRADIENTS], gradients_left)
    return list(map(tuple, later))


def _by_maker(
    allocations: list[tuple[Allocation, int]], calls: list[CallStart]
) -> tuple[Temporary, ...]:
    """Each allocation comes with the last tick before it."""
    forward = [call for call in calls if call.next_node >= 0]
    sizes: Counter[tuple[str, Place | None]] = Counter()
    for allocation, tick in allocations:
        if (node := allocation.node) and node.number >= 0:
            at = bisect_right(forward, node.number, key=lambda call: call.next_node)
            sizes[node.name, forward[at - 1].place if at else None] += allocation.size
        elif at := bisect_right(calls, tick, key=lambda call: call.tick):
            sizes[node.name if node else calls[at - 1].name, calls[at - 1].place] += allocation.size
        else:
            sizes["unknown", None] += allocation.size
    return tuple(Temporary(count, *maker) for maker, count in sizes.most_common())


def most_held(spans: list[HeldSpan]) -> list[HeldSpan]:
    """The first save of each storage, at the moment when most was held."""
    changes = [(float(span.start), 1, span.storage) for span in spans]
    changes += [(span.end, -1, span.storage) for span in spans]
    holders: Counter[SeenStorage] = Counter()
    total, most, moment = 0, 0, 0.0
    for tick, step, storage in sorted(changes, key=lambda change: change[0]):
        was_held = holders[storage] > 0
        holders[storage] += step
        total += storage.bytes * ((holders[storage] > 0) - was_held)
        if total > most:
            most, moment = total, tick
    first: dict[SeenStorage, HeldSpan] = {}
    for span in spans:
        if span.start <= moment < span.end:
            first.setdefault(span.storage, span)
    return list(first.values())


def _join(
    log: AllocationLog, storages: list[SeenStorage]
) -> tuple[list[int | tuple[Allocation, _Bytes]], dict[SeenStorage, _Bytes]]:
    """A storage is the allocation that lay at its address when it was first seen, if any did."""
    steps: list[int | tuple[Allocation, _Bytes]] = []
    pieces: dict[SeenStorage, _Bytes] = {}
    living: dict[int | None, _Bytes] = {}
    waiting = deque(storage for storage in storages if storage.address is not None)
    for step in log:
        if isinstance(step, int):
            steps.append(step)
            while waiting and waiting[0].first_seen <= step:
                storage = waiting.popleft()
                piece = pieces[storage] = living.get(storage.address) or _Bytes(
                    storage.bytes, False
                )
                held = BudgetPart.HELD if storage.is_older_save else None
                piece.owner = piece.owner or storage.part or held
        elif step.size > 0:
            living[step.address] = _Bytes(step.size, True)
            steps.append((step, living[step.address]))
        elif step.address in living:  # or it was allocated before the run
            piece = living.pop(step.address)
            steps.append((step._replace(size=-piece.bytes), piece))
    return steps, pieces


def _events(pieces: dict[SeenStorage, _Bytes], spans: list[HeldSpan]) -> Iterator[_Update]:
    for storage, piece in pieces.items():
        if not piece.is_new:
            # An input may have arrived during the run, from NumPy or another process.
            yield _Update(-1 if storage.part else storage.first_seen, piece, is_alive=True)
            yield _Update(storage.freed, piece, is_alive=False)
    named = set()
    for span in spans:
        if held := pieces.get(span.storage):
            place = None if span.save in named else span.save.place
            named.add(span.save)
            yield _Update(span.start, held, spans=1, layer=(place.module or "") if place else None)
            yield _Update(span.end, held, spans=-1)
