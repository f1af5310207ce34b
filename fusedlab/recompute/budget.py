"""Which more tensors to free, while the forward pass holds more than its budget.

1. A candidate is any saved tensor with a step that the program has let go of, and that the
   planner has kept. The one with the least cost for each byte goes first.
2. Freed tensors that come from each other are a segment, and backward brings a segment back as a
   whole. So a candidate's cost includes that of the segments which it would join.
3. The peak is what is kept, plus the largest segment. It is least where the two are about equal,
   so the largest may not outgrow what is kept. Where segments end depends on when freeing began,
   so this can stop short of a budget that another plan meets. If the pass ends near its budget,
   segments grow as far as it takes to meet it.
4. Some sources stay in use, as weights and masks do. They get a snapshot (`snapshots.py`).
5. Only shapes and the order of calls count, so the plan is the same in each step and on each rank.
"""

import heapq
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import count
from typing import NamedTuple

from torch import Tensor, UntypedStorage

from fusedlab.observe import internals
from fusedlab.observe.storages import StorageTable
from fusedlab.recompute.costly import CostlyStep
from fusedlab.recompute.planner import StorageState, has_to_raise
from fusedlab.recompute.report import KeptBecause
from fusedlab.recompute.saved import (
    DeepRecomputation,
    Formula,
    FreeableTensor,
    Recomputation,
    Users,
)
from fusedlab.recompute.snapshots import as_weight, snapshot_of, tensor_on

FLOPS_PER_BYTE = 10  # what it costs to write a byte, beside arithmetic
TINY = 16  # a tensor this many times smaller than one on its route is not worth that route
PATIENCE = 32  # saves for which a candidate waits, if it would need a snapshot of an activation
NEAR = 2  # times the budget. In a chain, to keep half as much adds about a quarter to the peak.
_CHECKS_PER_SAVE = 8


@dataclass(slots=True, eq=False)
class Segment:
    """Rule 2, as a union-find."""

    nbytes: int = 0
    cost: float = 0
    merged_into: "Segment | None" = None

    def whole(self) -> "Segment":
        segment = self
        while (parent := segment.merged_into) is not None:
            segment.merged_into = parent.merged_into or parent
            segment = parent
        return segment


@dataclass(slots=True, eq=False)
class StoragePlan:
    """What a budget adds to a `StorageState`."""

    is_weight: bool = False
    is_candidate: bool = False
    waits_until: int = 0  # as a count of saves
    distance: int = 0  # the most steps since a tensor that was saved
    reads: int = 0  # by steps
    segment: Segment | None = None  # once it is recomputed
    read_by: list[Segment] = field(default_factory=list)  # while it is kept
    snapshot: Tensor | None = None
    snapshot_readers: Users = field(default_factory=Users)
    readers: Users = field(default_factory=Users)  # that need it recomputed, if no node saves it
    output: int | None = None  # which of its one source's outputs it is

    def snapshots_on(self, storage: UntypedStorage | None) -> int:
        """A fake tensor's are views of the storage itself."""
        is_view = self.snapshot is not None and self.snapshot.untyped_storage() is storage
        return 1 + len(self.snapshot_readers) if is_view else 0

    def hand_over(self, recomputation: Recomputation) -> None:
        """It has been freed, and so its snapshot goes too."""
        self.snapshot = None
        for reader in (*self.snapshot_readers.alive(), *self.readers.alive()):
            reader.tensor, reader.recomputation = None, recomputation
            recomputation.users.join(reader)


def plan_of(state: StorageState) -> StoragePlan:
    if state.plan is None:
        state.plan = StoragePlan()
    return state.plan


class _Stage(IntEnum):
    FIXED = 0  # it has no step
    IN_USE = 1
    CANDIDATE = 2


@dataclass(slots=True, eq=False)
class _HeldStorage:
    nbytes: int
    stage: _Stage | None = _Stage.FIXED  # None once it is gone
    is_saved: bool = False
    storages: int = 1  # a snapshot is a second one on the same memory


class _Entry(NamedTuple):
    cost_per_byte: float  # as last seen. It mostly grows, so only the lowest has to be up to date.
    order: int
    state: weakref.ref[StorageState]


class Budget:
    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._storages = StorageTable[_HeldStorage](self._let_go)
        self._bytes = [0] * len(_Stage)
        self._largest_segment = 0
        self._in_use: list[tuple[weakref.ref[StorageState], _HeldStorage]] = []
        self._credit = 0  # so that many tensors in use cost no more for each save than a few
        self._candidates: list[_Entry] = []  # a heap
        self._too_large: list[tuple[int, _Entry]] = []  # a heap, by the segment that each makes
        self._order, self._saves = count(), 0

    def hold(self, storage: UntypedStorage, is_saved: bool = False) -> _HeldStorage:
        """Count the storage for as long as it lives."""
        if (held := self._storages.get(storage)) is None:
            held = self._storages[storage] = _HeldStorage(storage.nbytes())
            self._bytes[_Stage.FIXED] += held.nbytes
        held.is_saved |= is_saved
        return held

    def add(self, state: StorageState, storage: UntypedStorage) -> None:
        held, plan = self.hold(storage), plan_of(state)
        self._saves, self._credit = self._saves + 1, self._credit + _CHECKS_PER_SAVE
        if state.step and not plan.is_candidate:
            plan.is_candidate, plan.waits_until = True, self._saves + PATIENCE
            self._move(held, _Stage.IN_USE)
            self._in_use.append((weakref.ref(state), held))

    def meet(self, is_last_chance: bool = False) -> None:
        """Until the last chance, what the program still has does not count: most of it will go."""
        if sum(self._bytes) <= self._nbytes:
            return
        if is_last_chance or self._credit >= len(self._in_use):
            self._credit = 0
            self._in_use = [each for each in self._in_use if not self._takes_up(*each)]
        room = self._nbytes + (0 if is_last_chance else self._bytes[_Stage.IN_USE])
        waiting = []
        while sum(self._bytes) > room:
            while self._too_large and self._too_large[0][0] <= self._most_for_segment():
                heapq.heappush(self._candidates, heapq.heappop(self._too_large)[1])
            if not self._candidates:
                break
            if not self._try(entry := heapq.heappop(self._candidates), not is_last_chance):
                waiting.append(entry)
        for entry in waiting:
            heapq.heappush(self._candidates, entry)

    def finish(self, held_bytes: Callable[[], int]) -> None:
        """The end of rule 3: allow the smallest segment that was too large, and go on."""
        self.meet(is_last_chance=True)
        while self._too_large and self._larger_segments_would_meet_it(held_bytes()):
            self._largest_segment = self._too_large[0][0]
            self.meet(is_last_chance=True)

    def _larger_segments_would_meet_it(self, held: int) -> bool:
        states = (entry.state() for _, entry in self._too_large)
        freeable = sum(state.row.nbytes for state in states if state is not None)
        is_missed = min(held, sum(self._bytes)) > self._nbytes  # `meet` goes by the second
        return is_missed and held - freeable <= self._nbytes and held <= NEAR * self._nbytes

    def _most_for_segment(self) -> int:
        """Rule 3."""
        return max(self._bytes[_Stage.CANDIDATE], self._largest_segment)

    def close(self) -> None:
        self._storages.clear()

    def _let_go(self, held: _HeldStorage) -> None:
        held.storages -= 1
        if not held.storages:
            self._move(held, None)

    def _move(self, held: _HeldStorage, stage: _Stage | None) -> None:
        if held.stage is not None:
            self._bytes[held.stage] -= held.nbytes
            held.stage = stage
            if stage is not None:
                self._bytes[stage] += held.nbytes

    def _takes_up(self, reference: weakref.ref[StorageState], held: _HeldStorage) -> bool:
        """False if the program still has the tensor."""
        if (state := reference()) is not None:
            is_spare_part = state.users and not state.row.is_needed
            if is_spare_part or state.is_in_use():
                return False
        self._move(held, _Stage.CANDIDATE)
        if state is not None and state.is_freed:
            _segment_of(state)
        else:
            heapq.heappush(self._candidates, _Entry(0, next(self._order), reference))
        return True

    def _try(self, entry: _Entry, may_wait: bool) -> bool:
        """Free it, drop it or bring its cost up to date. False if it waits for a source."""
        state = entry.state()
        if state is None or not state.is_saved or has_to_raise(state.users.alive()):
            return True
        if state.is_freed:
            _segment_of(state)
        elif (
            (route := _BudgetRoute(state, self._is_saved)).would_wait
            and may_wait
            and self._saves < state.plan.waits_until
        ):
            return False
        elif route.obstacle:
            state.row.kept_because = route.obstacle
        elif route.cost_per_byte > entry.cost_per_byte:
            heapq.heappush(self._candidates, entry._replace(cost_per_byte=route.cost_per_byte))
        elif route.segment_bytes > self._most_for_segment():
            state.row.kept_because = KeptBecause.PEAK
            heapq.heappush(self._too_large, (route.segment_bytes, entry))
        elif self._take_snapshots(state, route):
            self._free(state, route)
        else:
            heapq.heappush(self._candidates, entry)
        return True

    def _take_snapshots(self, state: StorageState, route: "_BudgetRoute") -> bool:
        """False if a source turns out to be written, and so the route has changed."""
        like = state.users.alive()[0].tensor
        return all(
            self.take_snapshot(source, like)
            for source in route.kept
            if plan_of(source).snapshot is None and source.is_in_use()
        )

    def take_snapshot(self, source: StorageState, like: Tensor) -> bool:
        """It takes the place of an earlier one. False if the source turns out to be written."""
        plan, storage = plan_of(source), source.storage()
        assert storage is not None
        source.check_for_writes(tensor := tensor_on(storage, source.dtype, like))
        snapshot = snapshot_of(tensor) if internals.has_values(like) else tensor
        if not source.is_valid or snapshot is None:
            source.invalidate()
            return False
        plan.snapshot = as_weight(snapshot) if plan.is_weight else snapshot
        source.keeps_mark = True
        for reader in plan.snapshot_readers.alive():
            reader.tensor = snapshot.detach()
        if not plan.is_weight:
            held = self.hold(storage)
            if snapshot.untyped_storage() is not storage:
                self._storages[snapshot.untyped_storage()] = held
                held.storages += 1
        return True

    def hold_apart(self, snapshot: UntypedStorage) -> None:
        """It has got memory of its own."""
        if held := self._storages.get(snapshot):
            self._let_go(held)
        self._storages[snapshot] = _HeldStorage(snapshot.nbytes())
        self._bytes[_Stage.FIXED] += snapshot.nbytes()

    def _free(self, state: StorageState, route: "_BudgetRoute") -> None:
        segment = _merged(route.segments, state.row.nbytes, route.cost)
        self._largest_segment = max(self._largest_segment, segment.nbytes)
        for tensor in route.private:
            self.hold(tensor.untyped_storage(), is_saved=True)
        for source in route.kept:
            plan_of(source).read_by.append(segment)
            source.row.is_needed |= source.is_saved and source.is_released
        for source in (state, *route.unsaved):
            plan_of(source).segment = segment
        recomputation = DeepRecomputation(_formula(state), state.users)
        for saved in state.users.alive():
            saved.free(recomputation)
        state.row.kept_because = None
        plan_of(state).hand_over(recomputation)
        state.step, state.sources, state.parts = None, (), ()

    def _is_saved(self, tensor: Tensor) -> bool:
        held = self._storages.get(tensor.untyped_storage())
        return held is not None and held.is_saved


class _BudgetRoute:
    """What freeing a storage would take. Unlike the planner's route, it may take any work."""

    def __init__(self, state: StorageState, is_held: Callable[[Tensor], bool]) -> None:
        self._is_held = is_held  # already, as a node holds autocast's cast of a weight
        self.obstacle: KeptBecause | None = None
        self.would_wait = False  # for a source that only the program holds, and that has a step
        self.cost = 0.0
        self.kept: list[StorageState] = []
        self.unsaved: list[StorageState] = []
        self.private: list[Tensor] = []
        plan = plan_of(state)
        self.segments = {each.whole() for each in (*plan.read_by, plan.segment) if each}
        self._seen: set[StorageState] = set()
        self._own_share = 0  # of the bytes that would be held in its place
        self._follow(state)

        nbytes = state.row.nbytes
        sizes = (each.row.nbytes for each in self._seen if not plan_of(each).is_weight)
        if 2 * self._own_share > nbytes:
            self.obstacle = KeptBecause.NO_SOURCE
        elif nbytes * TINY < max(sizes, default=0):
            self.obstacle = KeptBecause.SMALL
        self.segment_bytes = nbytes + sum(each.nbytes for each in self.segments)
        self.cost_per_byte = (self.cost + sum(each.cost for each in self.segments)) / nbytes

    def _follow(self, state: StorageState) -> None:
        flops = state.step.flops if isinstance(state.step, CostlyStep) else 0
        self.cost += flops + FLOPS_PER_BYTE * state.row.nbytes
        for source in state.sources:
            if isinstance(source, Tensor):
                self.private.append(source)
                self._own_share += 0 if self._is_held(source) else source.nbytes
            elif source not in self._seen:
                self._seen.add(source)
                self._reach(source)

    def _reach(self, source: StorageState) -> None:
        plan, is_in_use = plan_of(source), source.is_in_use()
        if source.is_saved and source.is_freed:
            self.segments.add(_segment_of(source))
        elif source.is_saved or plan.snapshot is not None:
            self.kept.append(source)
        elif plan.readers and plan.segment:
            self.segments.add(plan.segment.whole())
        elif is_in_use:
            self.would_wait |= source.step is not None
            self.kept.append(source)
            self._own_share += 0 if plan.is_weight else source.row.nbytes // max(plan.reads, 1)
        elif source.step:
            self.unsaved.append(source)
            self._follow(source)
        else:
            self.obstacle = KeptBecause.NO_SOURCE


def _segment_of(freed: StorageState) -> Segment:
    """What the planner has freed gets its segment only here."""
    plan = plan_of(freed)
    if plan.segment is None:
        around = [*plan.read_by, *(_segment_of(each) for each in freed.needs if each.is_freed)]
        nbytes = freed.row.nbytes
        plan.segment = _merged({each.whole() for each in around}, nbytes, FLOPS_PER_BYTE * nbytes)
        for each in freed.needs:
            plan_of(each).read_by.append(plan.segment)
    return plan.segment.whole()


def _merged(segments: set[Segment], nbytes: int, cost: float) -> Segment:
    whole = Segment(nbytes, cost)
    for segment in segments:
        whole.nbytes, whole.cost = whole.nbytes + segment.nbytes, whole.cost + segment.cost
        segment.merged_into = whole
    return whole


def _formula(state: StorageState) -> Formula:
    assert state.step is not None
    output = plan_of(state).output
    sources = [
        each if isinstance(each, Tensor) else _reader(each, output) for each in state.sources
    ]
    return Formula(state.step, list(sources))


def _reader(source: StorageState, output: int | None) -> Tensor | FreeableTensor:
    """Even what no node saves is computed only once, for all the formulas that read it."""
    plan = plan_of(source)
    if source.is_saved and source.is_released:
        reader = source.users.alive()[0].another()
        source.users.join(reader)
        return reader
    if plan.snapshot is not None:
        if plan.is_weight:
            return plan.snapshot
        reader = FreeableTensor.holding(plan.snapshot)
        plan.snapshot_readers.join(reader)
        return reader
    reader = FreeableTensor.holding(None)
    others = plan.readers.alive()
    reader.recomputation = (
        others[0].recomputation if others else DeepRecomputation(_formula(source), plan.readers)
    )
    reader.output = output
    plan.readers.join(reader)
    return reader
