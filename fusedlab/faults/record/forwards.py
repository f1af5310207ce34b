"""What a custom Function's forward used. Its backward may get at any of that, with no check.

A reentrant checkpoint does so by design: its backward runs the whole forward again.
"""

import threading
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fusedlab.faults.record.accounts import Account
from fusedlab.faults.record.fingerprint import Region, region_of
from fusedlab.faults.record.ledger import Ledger
from fusedlab.faults.record.nodes import NodeRecord
from fusedlab.faults.record.saves import Keeper
from fusedlab.observe import internals
from fusedlab.observe.calls import Call
from fusedlab.observe.places import Place

_SKETCH = 251  # sums


class _Use(NamedTuple):
    tensor: Tensor
    op: str
    place: Place | None


@dataclass
class _Forward:
    call: Call
    first_account: int
    uses: dict[tuple[Account, Region | None], _Use] = field(default_factory=dict)
    read: set[Account] = field(default_factory=set)
    states: set[Account] = field(default_factory=set)  # read and then updated, as statistics are


class Forwards:
    """Follows the outermost Function that is running on each thread."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.running: dict[int, _Forward] = {}

    def begin(self, call: Call) -> None:
        records = torch.is_grad_enabled() and any(each.requires_grad for each in call.tensors)
        if records and not call.is_compiled:
            forward = _Forward(call, self._ledger.accounts.unused_number())
            self.running.setdefault(threading.get_ident(), forward)

    def note(self, read: list[Tensor], written: list[Tensor], op: str, place: Place | None) -> None:
        """A call inside forward has used these. What forward made is its own affair."""
        if forward := self.running.get(threading.get_ident()):
            for tensor in read:
                account = self._ledger.accounts.of(tensor)
                if account.number < forward.first_account or account.made_by is None:
                    forward.uses.setdefault((account, region_of(tensor)), _Use(tensor, op, place))
                    forward.read.add(account)
            forward.states |= forward.read & set(map(self._ledger.accounts.of, written))

    def end(
        self, call: Call, outputs: list[Tensor], record: NodeRecord | None, place: Place | None
    ) -> None:
        forward = self.running.get(threading.get_ident())
        if forward is None or forward.call is not call:
            return
        del self.running[threading.get_ident()]
        if record is None:
            return
        ledger = self._ledger
        uses = {key: use for key, use in forward.uses.items() if key[0] not in forward.states}
        for tensor in (*call.tensors, *outputs):
            key = (ledger.accounts.of(tensor), region_of(tensor))
            uses.setdefault(key, _Use(tensor, call.name, place))
        for save in record.saves:
            uses.pop((save.account, save.region), None)
        record.used = [
            ledger.save(*use, record.name, kept_by=Keeper.UNKNOWN) for use in uses.values()
        ]
        if "Checkpoint" in record.name:
            record.sketches = [sketch(each) for each in outputs if can_sketch(each)]


def can_sketch(tensor: Tensor) -> bool:
    return internals.has_values(tensor) and tensor.is_floating_point()


def sketch(tensor: Tensor) -> Tensor:
    """A few sums, and then the rounding that is allowed for.

    A checksum is too strict: with no graph to record, PyTorch picks other kernels.
    """
    values = tensor.detach().flatten().float().nan_to_num(0, 0, 0)
    padded = torch.nn.functional.pad(values, (0, -len(values) % _SKETCH))
    sums = padded.view(-1, _SKETCH).sum(0)
    device = tensor.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype
    share = max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps) ** 0.6
    return torch.cat([sums, share * torch.maximum(sums.norm(), values.norm())[None]]).cpu()


def is_like(first: Tensor, again: Tensor) -> bool:
    return bool((first[:-1] - again[:-1]).norm() <= first[-1])
