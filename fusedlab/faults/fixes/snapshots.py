"""The reference run: every write happens as written, and every save is a snapshot.

So forward computes what the program says, and backward differentiates just that.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from fusedlab.observe import internals

_ALIGNMENT = 64  # elements
_SPARSEST = 8  # a view that covers less of its span than one in so many is copied densely


def save_snapshots() -> None:
    """From now on, in this process. Hooks that the program sets, as checkpoints do, still run."""
    internals.wrap_saved_tensor_hooks(_beside_snapshots)
    saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing).__enter__()


def _beside_snapshots(pack: Callable[..., Any], unpack: Callable[..., Any]) -> tuple[Any, Any]:
    @internals.never_compiled(nor_callees=False)
    def pack_both(tensor: Tensor) -> tuple[Tensor, Any]:
        return _snapshot(tensor), pack(tensor)

    @internals.never_compiled(nor_callees=False)
    def unpack_snapshot(packed: tuple[Tensor, Any]) -> Tensor:
        unpack(packed[1])  # a checkpoint's second forward has effects, as on running statistics
        return _snapshot(packed[0])  # a custom backward may write to what it gets

    return pack_both, unpack_snapshot


@internals.never_compiled(nor_callees=True)
def _snapshot(tensor: Tensor) -> Tensor:
    """With the same strides and alignment, so that backward rounds as it would have."""
    with internals.no_function_modes(), internals.no_dispatch_modes():
        tensor = tensor.detach()
        if not internals.has_values(tensor) or tensor.numel() == 0:
            return tensor.clone()
        span = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        if span > _SPARSEST * max(tensor.numel(), 1024):
            return tensor.clone()
        offset = tensor.storage_offset()
        padding = offset % _ALIGNMENT
        memory = tensor.as_strided((padding + span,), (1,), offset - padding).clone()
        return memory.as_strided(tensor.shape, tensor.stride(), padding)
