"""When a saved tensor may be freed.

Only once the program has let go of it, and of all that its recipe reads. No write can reach any
of them after that, by whatever means, so the recipe is right for good.
"""

from collections.abc import Collection

from torch import Tensor

from fusedlab.recompute.report import Fate
from fusedlab.recompute.saves import Formula, Recipe, Save
from fusedlab.recompute.values import Value

MAX_WORK = 10  # bytes computed to get one byte back; GELU written out by hand takes 8
MAX_STEPS = 16  # from one saved value to the next
MAX_DEPTH = 6  # freed values that wait on each other, and so come back at the same time
_CHECKS_A_SAVE = 8


def is_negligible(nbytes: int, largest_saved: int) -> bool:
    """Freeing takes the same Python time at any size, so it does not pay for a model's crumbs."""
    return nbytes < min(2**20, largest_saved // 6)


class Waiting:
    """The saved values that have a step, each under a value that the program is still using."""

    def __init__(self) -> None:
        self._under: dict[Value, list[Value]] = {}
        self._credit = 0

    def add(self, value: Value) -> None:
        value.entry.fate = Fate.IN_USE
        self._under.setdefault(value, []).append(value)

    def tick(self) -> None:
        """Sweep now and then, so that a long wait costs no more for each save than a short one."""
        self._credit += _CHECKS_A_SAVE
        if self._credit >= len(self._under):
            self.sweep()

    def sweep(self) -> None:
        self._credit = 0
        for released in [value for value in self._under if not value.is_in_use()]:
            for value in self._under.pop(released):
                if in_use := _settle(value):
                    self._under.setdefault(in_use, []).append(value)


class _Obstacle(Exception):
    def __init__(self, fate: Fate) -> None:
        self.fate = fate


def _settle(value: Value) -> Value | None:
    """Free the value or decide to keep it, or return the value that it has to wait for."""
    if value.check() and value.claims and value.entry.fate is Fate.IN_USE:
        try:
            plan = _Plan(value)
            if plan.in_use:
                return plan.in_use
            _free(value, plan)
        except _Obstacle as obstacle:
            value.entry.fate = obstacle.fate
    value.spares = ()
    if value.entry.is_needed:  # or the way to a later value may still lead through its step
        value.forget_step()
    return None


class _Plan:
    """The steps that lead to a value from snapshots and saved values. Raises if there are none."""

    def __init__(self, value: Value) -> None:
        self.needs: set[Value] = set()
        self.in_use = value if value.is_in_use() else None
        self.extra_bytes = 0  # held for this plan alone, so far
        self._own_share = 0  # of those, once other plans have taken theirs
        self._work_left = MAX_WORK * value.entry.nbytes
        self._follow(value)
        if not self.in_use and 2 * self._own_share > value.entry.nbytes:
            raise _Obstacle(Fate.NO_SOURCE)

    def _follow(self, value: Value) -> None:
        if value.step is None:
            raise _Obstacle(Fate.NO_SOURCE)
        self._spend(value)
        for source in reversed(value.sources):
            if self.in_use:
                return
            if isinstance(source, Tensor):
                self.extra_bytes += source.nbytes
                self._own_share += source.nbytes
            elif source.check() and source.is_in_use():
                self.in_use = source
            elif _is_saved(source):
                if not source.entry.is_needed:  # a part: it costs nothing if it can be freed itself
                    self.in_use = _settle(source)
                self._need(source)
            else:
                self._follow(source)

    def _need(self, value: Value) -> None:
        if value in self.needs:
            return
        self.needs.add(value)
        if value.is_freed:
            self._spend(value)
        elif not value.entry.is_needed:
            self.extra_bytes += value.entry.nbytes
            self._own_share += value.entry.nbytes // len(value.claims)

    def _spend(self, value: Value) -> None:
        self._work_left -= value.entry.nbytes
        if self._work_left < 0:
            raise _Obstacle(Fate.TOO_FAR)


def _is_saved(value: Value) -> bool:
    return value.is_intact and bool(value.claims)


def _free(value: Value, plan: _Plan) -> None:
    saves = value.claims.saves()
    if any(save.is_stale for save in saves):
        raise _Obstacle(Fate.WRITTEN)  # it has to stay, and raise as it does in stock
    if value.depth + _height(plan.needs) > MAX_DEPTH:
        raise _Obstacle(Fate.TOO_FAR)
    recipe = Recipe(_formula(value), value.claims)
    for save in saves:
        save.let_go(recipe)
    value.needs = plan.needs
    value.entry.fate, value.entry.extra_bytes = Fate.FREED, plan.extra_bytes
    _deepen(value)


def _formula(value: Value) -> Formula:
    assert value.step is not None
    return Formula(value.step, [_source(source) for source in value.sources])


def _source(source: Value | Tensor) -> Tensor | Save | Formula:
    if isinstance(source, Tensor):
        return source
    if not _is_saved(source):
        return _formula(source)
    claim = source.claims.any().another()
    source.claims.join(claim)
    source.entry.is_needed = True
    return claim


def _height(needs: Collection[Value]) -> int:
    """The longest chain of freed values that would end in one with these needs."""
    return 1 + max((_height(each.needs) for each in needs if each.is_freed), default=0)


def _deepen(value: Value) -> None:
    for needed in value.needs:
        if needed.depth <= value.depth:
            needed.depth = value.depth + 1
            _deepen(needed)
