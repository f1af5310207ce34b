"""Storages: a table that keeps none alive, who holds one, and the writes that no counter sees.

1. A tensor and its views share a storage, so what a tool knows of memory is kept by storage.
   `StorageTable` refers to each weakly, and drops its item when it is freed.
2. A version counter misses two kinds of write: those from outside PyTorch, after one of the
   `EXPORTS`, and those of the calls for which `may_write_uncounted` is true.
3. `watch_for_writes` notices any later request to write, with no copy and no checksum.
4. A copy that stands in for a tensor keeps its strides, since they decide how a kernel rounds.
"""

import re
import weakref
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, UntypedStorage

from fusedlab.observe import internals
from fusedlab.observe.interrupts import holds_interrupts

T = TypeVar("T")
_C: Any = torch._C
_MAX_SPREAD = 8  # a snapshot keeps a view's strides unless that takes this many times the memory

# After one of these calls, code outside PyTorch can write to the tensor's memory.
EXPORTS = frozenset(
    {"numpy", "__array__", "__dlpack__", "data_ptr", "share_memory_"}
    | {"untyped_storage", "storage", "__reduce_ex__"}
)
# These calls may write to an argument and leave its version counter alone.
_UNCOUNTED_WRITES = re.compile(
    r"_fused_\w+|\w*(batch|instance)_norm\w*|\w*fake_quant\w*|_amp_\w+|apply_|map2?_"
    r"|all_(reduce|gather|to_all)\w*|reduce(_scatter\w*)?|broadcast(_buffers)?|i?recv"
)


@lru_cache(maxsize=1024)
def may_write_uncounted(name: str) -> bool:
    return _UNCOUNTED_WRITES.fullmatch(name) is not None


def is_shared_with_outside(storage: UntypedStorage) -> bool:
    """Whether NumPy or another library owns the memory, or `.numpy()` has handed it out."""
    return not storage.resizable()


class StorageTable(Generic[T]):
    """An item for each live storage. When a storage is freed, its item goes to `on_free`.

    Call `clear` when done. Otherwise the table's weak references wait for the garbage collector,
    and Python 3.11 can crash if one of their storages is freed in the meantime.
    """

    def __init__(self, on_free: Callable[[T], object] | None = None) -> None:
        self._on_free = on_free
        # Both are keyed by id. A storage has one Python object for as long as it lives.
        self._items: dict[int, T] = {}
        self._references: dict[int, weakref.ref[UntypedStorage]] = {}

    def get(self, storage: UntypedStorage | None) -> T | None:
        return self._items.get(id(storage))

    def __contains__(self, storage: UntypedStorage | None) -> bool:
        return id(storage) in self._items

    def __setitem__(self, storage: UntypedStorage, item: T) -> None:
        key = id(storage)
        if key not in self._references:
            self._references[key] = weakref.ref(storage, partial(self._freed, key))
        self._items[key] = item

    def values(self) -> list[T]:
        return list(self._items.values())

    def items(self) -> list[tuple[UntypedStorage, T]]:
        pairs = [
            (self._references[key](), item)
            for key, item in self._items.copy().items()
            if key in self._references
        ]
        return [(storage, item) for storage, item in pairs if storage is not None]

    def clear(self) -> None:
        self._references.clear()
        self._items.clear()

    @internals.never_compiled(nor_callees=True)
    @holds_interrupts  # Python would swallow an interrupt that is raised in a callback
    def _freed(self, key: int, _: object) -> None:
        if self._references.pop(key, None) is not None:
            item = self._items.pop(key)
            if self._on_free:
                self._on_free(item)


def watch_for_writes(tensor: Tensor) -> bool:
    """Mark the storage as copy-on-write. False if its allocator does not allow that.

    PyTorch takes the mark off when anyone asks for a writable pointer: an op on any thread, NumPy,
    DLPack or a C++ extension. The lazy clone is dropped at once, so nothing is ever copied.

    PyTorch refuses to take the mark off inside a parallel loop. So call `stop_watching` before any
    code that is known to use the tensor.
    """
    try:
        with internals.no_dispatch_modes():
            torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def is_unwritten(tensor: Tensor) -> bool:
    """Whether the storage still has the mark of `watch_for_writes`."""
    return _C._is_cow_tensor(tensor)


def stop_watching(storage: UntypedStorage) -> None:
    storage.data_ptr()


def tensors_on(storage: UntypedStorage) -> int:
    """How many tensors there are on a storage, wherever they are held."""
    return _C._storage_Use_Count(storage._cdata) - 1  # one use is `storage` itself


def holders(tensor: Any) -> tuple[int, int]:
    """Count C++'s references to the tensor, and those to its memory through other tensors."""
    base: Any = internals.base_of(tensor)
    # The tensor holds its storage, a view holds its base, and each Python object holds its tensor.
    others = tensors_on(tensor.untyped_storage()) - 1
    if base is not tensor:
        others += base._use_count() - 3
    return tensor._use_count() - 1, others


def span_of(tensor: Tensor) -> int:
    """How many elements of its storage a tensor spans, from its first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def exact_copy(tensor: Tensor) -> Tensor:
    """A copy with the same strides and alignment, since both decide how a kernel rounds."""
    lead = int(tensor.storage_offset()) % 64
    if not lead and tensor.is_contiguous():
        return tensor.detach().clone()
    memory = tensor.detach().as_strided(
        (lead + span_of(tensor),), (1,), tensor.storage_offset() - lead
    )
    return memory.clone().as_strided(tensor.shape, tensor.stride(), lead)


def snapshot_of(tensor: Tensor) -> Tensor:
    """A copy of a saved tensor for a reference run, with the same strides wherever it can."""
    is_plain = internals.has_values(tensor) and tensor.numel() > 0
    if is_plain and span_of(tensor) <= _MAX_SPREAD * max(tensor.numel(), 1024):
        return exact_copy(tensor)
    return tensor.detach().clone()


def parts_of(tensor: Tensor) -> list[Tensor] | None:
    """The strided tensors that hold the values of a tensor of any kind. None if it hides them."""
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
