"""Which saved tensors to free, and when.

1. A storage is freed only once the program has let go of it, and of all that it is computed from.
   No write can reach any of them after that, so the recomputation is right for good.
2. Until then, a write from any thread or library is noticed (`watch_for_writes`), and the storage
   then stays, as it does in stock.
3. It has to be a few cheap steps from tensors that are held anyway: the limits are below.
4. What is held in its place must be less than half its size.

With a budget, `budget.py` goes on from there, and picks more tensors to free.
"""

import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from fusedlab.observe import storages
from fusedlab.recompute.internals import detached
from fusedlab.recompute.report import KeptBecause, ReportRow
from fusedlab.recompute.saved import Formula, FreeableTensor, Recomputation, Users
from fusedlab.recompute.steps import RecomputeStep

MAX_WORK = 10  # bytes computed to get one byte back; GELU written out by hand takes 8
MAX_STEPS = 16  # from one saved tensor to the next
MAX_DEPTH = 6  # freed tensors that wait on each other, and so come back at the same time
_CHECKS_PER_SAVE = 8


@dataclass(slots=True, eq=False, weakref_slot=True)
class StorageState:
    """The contents of one storage, from one write to the next. It keeps no memory alive."""

    row: ReportRow
    storage: Callable[[], UntypedStorage | None]  # a weak reference
    dtype: torch.dtype
    is_valid: bool = False  # the storage was made in the block, and no write to it is known
    is_watched: bool = False
    is_released: bool = False  # only its users can reach it, and so it will be from now on
    users: Users = field(default_factory=Users)

    step: RecomputeStep | None = None
    sources: Sequence["StorageState | Tensor"] = ()
    length: int = 0  # the most steps since a tensor that was saved
    parts: Sequence[FreeableTensor] = ()  # keep a join's sources alive until the planner decides

    needs: Collection["StorageState"] = ()  # once freed, the saved tensors that it comes from
    depth: int = 0  # the longest chain of freed tensors that leads here
    keeps_mark: bool = False  # it may have a snapshot, and then to take the mark off would copy it

    # Only with a budget:
    is_outside: bool = False  # made before the block, or unseen, and watched since its first use
    plan: Any = None  # what `budget.py` notes about it

    @property
    def is_freed(self) -> bool:
        return self.row.kept_because is None

    @property
    def is_saved(self) -> bool:
        return self.is_valid and bool(self.users)

    def watch(self, tensor: Tensor) -> None:
        self.is_watched = storages.watch_for_writes(tensor)
        if not self.is_watched:
            self.invalidate()

    def stop_watching(self) -> None:
        if self.is_watched and not self.keeps_mark and (storage := self.storage()) is not None:
            storages.stop_watching(storage)
        self.is_watched = False

    def check_for_writes(self, tensor: Tensor) -> None:
        if self.is_watched and not storages.is_unwritten(tensor):
            self.invalidate()

    def invalidate(self) -> None:
        """The storage may hold something else now. The step still tells what it did hold."""
        self.stop_watching()
        if self.is_valid:
            self.is_valid, self.row.kept_because = False, KeptBecause.WRITTEN

    def is_in_use(self) -> bool:
        """Whether it is valid and the program can still reach it. If not, `is_valid` is final."""
        if self.is_released or not self.is_valid:
            return False
        storage = self.storage()
        holders = [saved for saved in self.users.alive() if saved.tensor is not None]
        if originals := [saved for saved in holders if saved.is_original]:
            if any(self._has_moved(saved.tensor, storage) for saved in originals):
                self.invalidate()
                return False
            if _are_still_referenced(originals):
                return True
        ours = len(holders) + (self.plan.snapshots_on(storage) if self.plan else 0)
        if storage is not None and storages.tensors_on(storage) > ours:
            return True
        if holders:
            self.check_for_writes(holders[0].tensor)
        self.is_released = True
        return False

    def _has_moved(self, tensor: Tensor, storage: UntypedStorage | None) -> bool:
        """As by `tensor.data = other`, after which backward reads the other."""
        return tensor.untyped_storage() is not storage or tensor.dtype is not self.dtype


def _are_still_referenced(originals: list[FreeableTensor]) -> bool:
    """Let go of the program's own tensor objects, and take back those that do not die."""
    references = [weakref.ref(saved.tensor) for saved in originals]
    for saved in originals:
        saved.tensor = detached(saved.tensor)
    for saved, reference in zip(originals, references, strict=True):
        if (tensor := reference()) is None:
            saved.is_original = False
        else:
            saved.tensor = tensor
    return any(saved.is_original for saved in originals)


def is_negligible(nbytes: int, largest_saved: int) -> bool:
    """Freeing takes the same Python time at any size, so it does not pay for small tensors."""
    return nbytes < min(2**20, largest_saved // 6)


class Planner:
    """Keeps each candidate until the storage that it waits for is out of use (rule 1)."""

    def __init__(self) -> None:
        self._waiting_for: dict[StorageState, list[StorageState]] = {}
        self._credit = 0

    def add(self, state: StorageState) -> None:
        state.row.kept_because = KeptBecause.IN_USE
        self._waiting_for.setdefault(state, []).append(state)

    def sweep_now_and_then(self) -> None:
        """So that many waiting candidates cost no more for each save than a few."""
        self._credit += _CHECKS_PER_SAVE
        if self._credit >= len(self._waiting_for):
            self.sweep()

    def sweep(self) -> None:
        self._credit = 0
        for released in [state for state in self._waiting_for if not state.is_in_use()]:
            for state in self._waiting_for.pop(released):
                if in_use := _decide(state):
                    self._waiting_for.setdefault(in_use, []).append(state)


class _MustKeep(Exception):
    def __init__(self, reason: KeptBecause) -> None:
        self.reason = reason


def _decide(state: StorageState) -> StorageState | None:
    """Free the storage or decide to keep it, or return the storage that it has to wait for."""
    if state.users and state.row.kept_because is KeptBecause.IN_USE:
        if state.is_in_use():
            return state
        try:
            if state.is_valid:
                route = _Route(state)
                if route.in_use:
                    return route.in_use
                _free(state, route)
        except _MustKeep as keep:
            state.row.kept_because = keep.reason
    state.parts = ()
    if state.row.is_needed:  # or the route to a later tensor may still lead through its step
        state.length = 0
        if state.plan is None or state.is_freed:  # a budget may yet free it
            state.step, state.sources = None, ()
    return None


class _Route:
    """The steps from saved tensors and private copies to a storage. Raises if there are none."""

    def __init__(self, state: StorageState) -> None:
        self.needs: set[StorageState] = set()
        self.in_use: StorageState | None = None
        self.extra_bytes = 0  # held for this route alone, so far
        self._own_share = 0  # of those, once other routes have taken theirs
        self._work_left = MAX_WORK * state.row.nbytes
        self._follow(state)
        if not self.in_use and 2 * self._own_share > state.row.nbytes:  # rule 4
            raise _MustKeep(KeptBecause.NO_SOURCE)

    def _follow(self, state: StorageState) -> None:
        if state.step is None or state.step.is_for_budget:
            raise _MustKeep(KeptBecause.NO_SOURCE)
        self._spend(state)
        for source in reversed(state.sources):
            if self.in_use:
                return
            if isinstance(source, Tensor):
                self.extra_bytes += source.nbytes
                self._own_share += source.nbytes
            elif source.is_in_use():
                self.in_use = source
            elif source.is_saved:
                if not source.row.is_needed:  # a part: it costs nothing if it can be freed itself
                    self.in_use = _decide(source)
                self._need(source)
            else:
                self._follow(source)

    def _need(self, state: StorageState) -> None:
        if state in self.needs:
            return
        self.needs.add(state)
        if state.is_freed:
            self._spend(state)
            if not state.row.is_needed:  # a part, which has no row of its own
                self.extra_bytes += state.row.extra_bytes
        elif not state.row.is_needed:
            self.extra_bytes += state.row.nbytes
            self._own_share += state.row.nbytes // len(state.users)

    def _spend(self, state: StorageState) -> None:
        self._work_left -= state.row.nbytes
        if self._work_left < 0:
            raise _MustKeep(KeptBecause.TOO_FAR)


def _free(state: StorageState, route: _Route) -> None:
    if has_to_raise(users := state.users.alive()):
        raise _MustKeep(KeptBecause.WRITTEN)
    if state.plan and state.plan.read_by:
        raise _MustKeep(KeptBecause.PEAK)  # it lies between two segments, so the budget decides
    if state.depth + _height(route.needs) > MAX_DEPTH:
        raise _MustKeep(KeptBecause.TOO_FAR)
    recomputation = Recomputation(_formula(state), state.users)
    for saved in users:
        saved.free(recomputation)
    state.row.kept_because, state.row.extra_bytes = None, route.extra_bytes
    state.needs = route.needs
    _deepen(state)


def has_to_raise(users: list[FreeableTensor]) -> bool:
    """Whether backward would find the storage overwritten, in stock and so here."""
    return any(saved.tensor is not None and saved.is_overwritten for saved in users)


def _formula(state: StorageState) -> Formula:
    assert state.step is not None
    return Formula(state.step, [_source(source) for source in state.sources])


def _source(source: StorageState | Tensor) -> Tensor | FreeableTensor | Formula:
    if isinstance(source, Tensor):
        return source
    if not source.is_saved:
        return _formula(source)
    saved = source.users.alive()[0].another()
    source.users.join(saved)
    source.row.is_needed = True
    return saved


def _height(needs: Collection[StorageState]) -> int:
    """The longest chain of freed tensors that would end in one with these needs."""
    return 1 + max((_height(each.needs) for each in needs if each.is_freed), default=0)


def _deepen(state: StorageState) -> None:
    for needed in state.needs:
        if needed.depth <= state.depth:
            needed.depth = state.depth + 1
            _deepen(needed)
