"""What one call did to memory: what it wrote, what it gave a second name, and what it read."""

import re
from functools import lru_cache

from torch import Tensor

from fusedlab.faults.record.accounts import Account
from fusedlab.faults.record.ledger import EXPORTS, Ledger
from fusedlab.observe import internals
from fusedlab.observe.calls import Call, Op
from fusedlab.observe.places import Place

# Calls that may write to an argument and leave its version counter alone.
_UNCOUNTING = re.compile(
    r"_fused_\w+|\w*(batch|instance)_norm\w*|\w*fake_quant\w*|_amp_\w+|apply_|map2?_"
    r"|all_(reduce|gather|to_all)\w*|reduce(_scatter\w*)?|broadcast(_buffers)?|i?recv"
)
_may_write_uncounted = lru_cache(maxsize=1024)(_UNCOUNTING.fullmatch)
_READS_NO_VALUES = re.compile(r"new_\w+|\w+_like|zero_|fill_|copy_|__setitem__|\.grad( =)?")


def book_writes(ledger: Ledger, call: Call, place: Place | None) -> list[Tensor]:
    """Returns the tensors whose version the call has moved."""
    if call.name == Op.RESET:
        for tensor in call.tensors:
            ledger.reset(tensor, place)
        return []
    written, booked = [], set()
    for tensor, before in zip(call.tensors, call.notes.versions, strict=True):
        if (after := internals.version(tensor)) != before:
            written.append(tensor)
            # An operand that is a view of the target shows the same step of the same counter.
            account = ledger.accounts.of(tensor)
            if (account, before, after) not in booked:
                booked.add((account, before, after))
                ledger.write(account, tensor, call.name, place, before)
    if call.name == Op.SET_DATA:
        ledger.rebind(call.tensors[0], call.notes.old_account, place)
    elif call.name == Op.DETACH:
        ledger.detach(call.tensors[0], place)
    elif call.kind == "function" or _may_write_uncounted(call.name):
        is_step = bool(place and place.in_optimizer and call.name.startswith("_fused_"))
        for account, tensor in {ledger.accounts.of(each): each for each in call.tensors}.items():
            if (is_step and tensor.requires_grad) or account.has_news():
                account.name(tensor, call.name, place)
                ledger.uncounted(account, call.name, place)
    return written


def book_aliases(
    ledger: Ledger, call: Call, outputs: list[Tensor], written: list[Tensor], place: Place | None
) -> None:
    accounts = ledger.accounts
    if call.name in EXPORTS:
        account = accounts.of(call.tensors[0])
        account.add_alias(call.tensors[0], account, call.name, place)
        ledger.export(account)
    outputs = [output for output in outputs if not any(output is each for each in written)]
    sources = {accounts.of(each): each for each in reversed(call.tensors)} if outputs else {}
    for output in outputs:
        account = accounts.of(output)
        if account not in sources:
            account.made_by = account.made_by or (call.name, place)
            account.chains.pop(id(output), None)
        else:
            account.add_alias(sources[account], output, call.name, place)


def read_by(
    ledger: Ledger, call: Call, outputs: list[Tensor], written: list[Tensor]
) -> list[Tensor]:
    """The arguments whose values went into the result. Making a view reads nothing."""
    tensors = call.tensors[1:] if _READS_NO_VALUES.fullmatch(call.name) else call.tensors
    if _may_write_uncounted(call.name):  # running statistics are only kept up to date
        return [tensor for tensor in tensors if tensor.requires_grad]
    if written:
        return [tensor for tensor in tensors if tensor is not call.kwargs.get("out")]
    viewed: set[Account] = set(map(ledger.accounts.of, outputs))
    return [tensor for tensor in tensors if ledger.accounts.of(tensor) not in viewed]
