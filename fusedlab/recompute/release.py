"""When a saved tensor may be freed.

Only once the program has let go of it, and of all that its recipe reads. No write can reach any
of them after that, by whatever means, so the recipe is right for good.
"""

import weakref

from torch import Tensor

from fusedlab.recompute.report import Fate
from fusedlab.recompute.saves import Formula, Recipe, Save, living
from fusedlab.recompute.values import Value

MAX_WORK = 10  # bytes computed to get one byte back; GELU written out by hand takes 8
MAX_STEPS = 16
MAX_DEPTH = 6  # freed values that wait on each other, and so come back at the same time
_CHECKS_A_CALL = 4


class Waiting:
    """The values that have a step, and whose fate is open."""

    def __init__(self) -> None:
        self._values: list[Value] = []
        self._credit = 0

    def add(self, value: Value) -> None:
        if value.step is not None:
            value.entry.fate = Fate.IN_USE
            self._values.append(value)

    def tick(self) -> None:
        """Sweep now and then, so that a long list costs no more for each call than a short one."""
        self._credit += _CHECKS_A_CALL
        if self._credit >= len(self._values):
            self.sweep()

    def sweep(self) -> None:
        self._credit = 0
        self._values = [value for value in self._values if not _settle(value)]

    def close(self) -> None:
        self.sweep()
        for value in self._values:
            value.forget_step()


class _Obstacle(Exception):
    def __init__(self, fate: Fate) -> None:
        self.fate = fate


def _settle(value: Value) -> bool:
    """Free the value if that is possible, and say whether its fate is now known."""
    is_intact = value.check()
    if is_intact and not value.is_private():
        return False
    saves = living(value.claims) if is_intact else []
    try:
        plan = _Plan(value)
        if saves:
            _free(value, plan, saves)
    except _Obstacle as obstacle:
        if obstacle.fate is Fate.IN_USE:
            return False
        if is_intact:
            value.entry.fate = obstacle.fate
        value.forget_step()
    return True


class _Plan:
    """The steps that lead to a value from snapshots and saved values. Raises if there are none."""

    def __init__(self, value: Value) -> None:
        self.needs: list[Value] = []
        self.extra_bytes = 0  # held for this plan alone, so far
        self.own_share = 0  # of those, once other plans have taken theirs
        self._work_left = MAX_WORK * value.entry.nbytes
        self._steps_left = MAX_STEPS
        self._is_early = False
        self._follow(value)
        if 2 * self.own_share > value.entry.nbytes:
            raise _Obstacle(Fate.NO_SOURCE)
        if self._is_early:
            raise _Obstacle(Fate.IN_USE)

    def _follow(self, value: Value) -> None:
        if value.step is None:
            raise _Obstacle(Fate.NO_SOURCE)
        self._steps_left -= 1
        self._spend(value)
        for source in value.sources:
            if isinstance(source, Tensor):
                self.extra_bytes += source.nbytes
                self.own_share += source.nbytes
            elif source.recipe is not None and _is_saved(source):
                self._spend(source)
                self.needs.append(source)
            elif source.check() and not source.is_private():
                self._is_early = True
            elif _is_saved(source):
                self._need(source)
            else:
                self._follow(source)

    def _need(self, value: Value) -> None:
        self.needs.append(value)
        claims = living(value.claims)
        if all(claim.is_spare for claim in claims):
            self.extra_bytes += value.entry.nbytes
            self.own_share += value.entry.nbytes // len(claims)

    def _spend(self, value: Value) -> None:
        self._work_left -= value.entry.nbytes
        if self._work_left < 0 or self._steps_left < 0:
            raise _Obstacle(Fate.TOO_FAR)


def _is_saved(value: Value) -> bool:
    return (value.recipe is not None or value.is_intact) and bool(living(value.claims))


def _free(value: Value, plan: _Plan, saves: list[Save]) -> None:
    if any(save.is_stale for save in saves):
        raise _Obstacle(Fate.WRITTEN)  # it has to stay, and raise as it does in stock
    if value.depth + 1 + max(map(_height, plan.needs), default=0) > MAX_DEPTH:
        raise _Obstacle(Fate.TOO_FAR)
    recipe = Recipe(_formula(value), value.claims)
    for save in saves:
        save.let_go(recipe)
    value.recipe, value.needs = recipe, plan.needs
    value.entry.fate, value.entry.extra_bytes = Fate.FREED, plan.extra_bytes
    value.forget_step()
    _deepen(value)


def _formula(value: Value) -> Formula:
    assert value.step is not None
    return Formula(value.step, [_source(source) for source in value.sources])


def _source(source: Value | Tensor) -> Tensor | Save | Formula:
    if isinstance(source, Tensor):
        return source
    if not _is_saved(source):
        return _formula(source)
    claim = living(source.claims)[0].another()
    source.claims.append(weakref.ref(claim))
    return claim


def _height(value: Value) -> int:
    return 0 if value.recipe is None else 1 + max(map(_height, value.needs), default=0)


def _deepen(value: Value) -> None:
    for needed in value.needs:
        if needed.depth <= value.depth:
            needed.depth = value.depth + 1
            _deepen(needed)
