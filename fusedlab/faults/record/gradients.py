"""Whether a gradient that reaches the user's code is one that another branch is still to read."""

import weakref
from typing import NamedTuple

from torch import Tensor

from fusedlab.faults.record.accounts import Account
from fusedlab.faults.record.ledger import Ledger
from fusedlab.faults.record.saves import Keeper, Save
from fusedlab.observe import internals
from fusedlab.observe.calls import Op
from fusedlab.observe.storages import holders


class Lent(NamedTuple):
    """A shared gradient, as it was when a backward or a hook got it."""

    save: Save
    is_surely_shared: bool  # the others may hold other parts of its memory, as after `cat`


class Gradients:
    """The engine holds a gradient once for each node that waits for it, so count its holders."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._callers = weakref.WeakKeyDictionary[Account, int]()

    def given(self, gradients: list[Tensor]) -> None:
        """Backward starts from these. Their holders so far are no branches, nor is the engine."""
        for gradient in filter(internals.has_values, gradients):
            self._callers[self._ledger.accounts.of(gradient)] = sum(holders(gradient)) + 1

    def lend(self, gradient: Tensor | None) -> Lent | None:
        if gradient is None or not internals.has_values(gradient) or not gradient.numel():
            return None
        ledger, (own, others) = self._ledger, holders(gradient)
        expected = 1 + self._callers.get(ledger.accounts.of(gradient), 0)
        sizes = zip(gradient.shape, gradient.stride(), strict=True)
        is_expanded = any(size > 1 and stride == 0 for size, stride in sizes)
        if own + others <= expected and not is_expanded:
            return None
        is_whole = gradient.nbytes >= gradient.untyped_storage().nbytes()
        ledger.forget_sums()  # the engine adds gradients up in place
        save = ledger.save(gradient, Op.BACKWARD, ledger.backward_place, kept_by=Keeper.UNKNOWN)
        return Lent(save, is_expanded or is_whole or own > expected)
