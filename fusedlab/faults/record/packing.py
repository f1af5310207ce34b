"""What saved-tensor hooks take and keep, and what a checkpoint saves when it runs again."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from fusedlab.faults.record.accounts import Account
from fusedlab.faults.record.ledger import Ledger
from fusedlab.faults.record.saves import Keeper, Save
from fusedlab.observe.calls import tensors_in
from fusedlab.observe.places import Place

_OP = "a saved-tensor hook"


@dataclass(slots=True)
class Token:
    """Travels with what a hook has packed."""

    save: Save
    copies: list[Save] = field(default_factory=list)  # the tensors that the hook made of it
    is_cut_short: bool = False  # a checkpoint ends its second run by raising from the hook


class Recomputed(NamedTuple):
    """A tensor that was packed during backward, and the written memory that this run has read."""

    token: Token
    sources: list[Account]


class Packing:
    """A checkpoint drops the graph of its second run, so the saves of that run are kept here."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._sources: list[Account] = []
        self._recomputed: dict[int, Recomputed] = {}  # by account
        self._latest: deque[Token] = deque(maxlen=2)  # an op saves its inputs before it runs

    def packed(self, tensor: Tensor, place: Place | None) -> Token:
        token = Token(self._ledger.save(tensor, _OP, place, kept_by=Keeper.HOOK))
        if self._ledger.passes:
            self._recomputed.setdefault(token.save.account.number, Recomputed(token, self._sources))
            self._latest.append(token)
            for each in self._latest:
                each.is_cut_short = each.save.event.place is place
        return token

    def stowed(self, token: Token, content: object) -> None:
        ledger, save = self._ledger, token.save
        for each in self._latest:
            each.is_cut_short = False
        token.copies = [
            ledger.save(copy, _OP, save.event.place, kept_by=Keeper.UNKNOWN)
            for copy in tensors_in(content)
            if ledger.accounts.of(copy) is not save.account
        ]

    def recomputed(self, tensor: Tensor) -> Recomputed | None:
        return self._recomputed.get(self._ledger.accounts.of(tensor).number)

    def note(self, tensors: list[Tensor]) -> None:
        """A call during backward is about to use these."""
        self._sources += (each for each in map(self._ledger.accounts.of, tensors) if each.writes)

    def next_node(self) -> None:
        self._sources = []
        self._latest.clear()

    def backward_ended(self) -> None:
        self.next_node()
        self._recomputed = {}
