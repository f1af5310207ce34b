"""The plain memory behind a tensor of any kind, and who else holds it. These APIs are private."""

from typing import Any

import torch
from torch import Tensor

from fusedlab.observe import internals

_C: Any = torch._C


def parts_of(tensor: Tensor) -> list[Tensor] | None:
    """The strided tensors that hold its values. None if they are out of our reach."""
    if internals.has_values(tensor):
        return [tensor]
    with internals.outside_transforms():
        inner = _inner_tensors(tensor)
    parts = [parts_of(each) for each in inner or ()]
    if inner is None or None in parts:
        return None
    return [part for each in parts for part in each or ()]


def _inner_tensors(tensor: Any) -> list[Tensor] | None:
    if len(layers := internals.layers_of(tensor)) > 1:
        return layers[-1:]
    if hasattr(tensor, "__tensor_flatten__"):  # jagged, distributed and quantised subclasses
        members = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [member for member in members if isinstance(member, Tensor)]
    if tensor.is_meta or tensor._is_zerotensor():
        return []
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    tensor = tensor.detach()
    if tensor.layout is torch.sparse_coo:
        return [tensor._values(), tensor._indices()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]
    return [tensor.values()] if tensor.is_nested else None


def holders(tensor: Any) -> tuple[int, int]:
    """How many references C++ has to the tensor, and how many to its memory through others."""
    storage = tensor.untyped_storage()
    base: Any = internals.base_of(tensor)
    # Each Python object holds one, the tensor holds its storage, and a view holds its base.
    others = _C._storage_Use_Count(internals.identity(storage)) - 2
    if base is not tensor:
        others += base._use_count() - 3
    return tensor._use_count() - 1, others
