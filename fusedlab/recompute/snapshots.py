"""A storage's present values, kept safe from the program at no cost until it writes.

A snapshot is a copy-on-write clone. It shares the memory, and whoever asks for a writable pointer
to the original gets a copy to write to. A fake tensor has no values, so a view of it serves.
"""

import threading

import torch
from torch import Tensor, UntypedStorage

from fusedlab.observe import internals
from fusedlab.observe.storages import is_shared_with_outside
from fusedlab.recompute.internals import as_fake

marking = threading.Lock()  # threads share weights, and two may not mark one storage at once


def snapshot_of(tensor: Tensor) -> Tensor | None:
    """None if PyTorch cannot see every write to this memory."""
    if not internals.has_values(tensor):
        return tensor.detach()
    if is_shared_with_outside(tensor.untyped_storage()):
        return None
    try:
        with marking, internals.no_dispatch_modes():
            return torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return None


def as_weight(snapshot: Tensor) -> Tensor:
    """So that `measure` does not count it as held for backward."""
    if type(snapshot) is not Tensor:
        return snapshot
    with internals.no_dispatch_modes():
        return torch.nn.Parameter(snapshot, requires_grad=False)


def tensor_on(storage: UntypedStorage, dtype: torch.dtype, like: Tensor) -> Tensor:
    """A view of the whole storage. If that is a fake tensor's, `like` has to be a fake too."""
    with internals.no_dispatch_modes():
        tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
        return as_fake(tensor, like) if tensor.is_meta else tensor
