"""Custom Functions that overwrite an input and never call `mark_dirty`."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fusedlab.faults.record.accounts import Account
from fusedlab.faults.record.fingerprint import checksum_of
from fusedlab.faults.record.ledger import Ledger
from fusedlab.faults.record.nodes import Nodes, StaleInput
from fusedlab.faults.record.saves import Write
from fusedlab.observe import graph
from fusedlab.observe.calls import Call
from fusedlab.observe.internals import Node
from fusedlab.observe.places import Place


class FunctionInput(NamedTuple):
    tensor: Tensor
    history: list[Node]
    checksum: int | None
    clock: int


class UndeclaredWrites:
    """Such a write is harmless until the input itself, not the output, goes on into a loss."""

    def __init__(self, ledger: Ledger, nodes: Nodes) -> None:
        self._ledger, self._nodes = ledger, nodes
        self._stale: dict[int, tuple[int, str, Write]] = {}  # by id; the account's number first

    def before_function(self, call: Call) -> list[FunctionInput]:
        if not torch.is_grad_enabled() or call.is_compiled:
            return []
        # A Function that clips or quantises a parameter means its new values to be the weights.
        inputs = (t for t in call.tensors if t.requires_grad and not isinstance(t, nn.Parameter))
        return [
            FunctionInput(t, graph.nodes_of([t]), checksum_of(t), self._ledger.clock)
            for t in inputs
        ]

    def after_function(
        self,
        call: Call,
        inputs: Iterable[FunctionInput],
        outputs: list[Tensor],
        place: Place | None,
    ) -> None:
        for tensor, history, total, clock in inputs:
            is_declared = any(tensor is output for output in outputs) and (
                graph.nodes_of([tensor]) != history
            )
            if not is_declared and checksum_of(tensor) != total:
                account = self._ledger.accounts.of(tensor)
                write = self._first_write(account, clock, call, place)
                self._stale[id(tensor)] = (account.number, call.name.removesuffix(".apply"), write)

    def check_use(self, call: Call, made: list[Node], place: Place | None) -> None:
        for tensor in call.tensors if self._stale and made else ():
            account, function, write = self._stale.get(id(tensor), (None, "", None))
            if write and account == self._ledger.accounts.of(tensor).number:
                record = self._nodes.ensure_record(made[0])
                record.stale_inputs = (*record.stale_inputs, StaleInput(function, write, place))

    def clear(self) -> None:
        self._stale.clear()

    def _first_write(self, account: Account, clock: int, call: Call, place: Place | None) -> Write:
        if not any(write.event.number >= clock for write in account.writes):
            self._ledger.uncounted(account, call.name, place)
        return next(write for write in account.writes if write.event.number >= clock)
