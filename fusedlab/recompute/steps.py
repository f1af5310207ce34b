"""One cheap call, written down so that it can be made again with the same result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedlab.recompute.settings import Settings

_ALIGNMENT = 16  # elements; a CUDA kernel may choose its algorithm by a pointer's alignment

# A tensor's shape, strides and offset. Strides decide which kernel runs, and so how it rounds.
View = tuple[tuple[int, ...], tuple[int, ...], Any]


def view_of(tensor: Tensor) -> View:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def span_of(tensor: Tensor) -> int:
    """The number of places in memory from the tensor's first element to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


@dataclass(slots=True)
class Slot:
    """Stands for a tensor among a step's arguments."""

    source: int
    view: View | None  # None takes the source as it is
    requires_grad: bool


@dataclass(slots=True)
class Step:
    """A call with a slot for each tensor."""

    func: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    settings: Settings
    writes: bool = False  # into its first source
    inner: int | None = None  # it stands for this one of the call's saves, and not for its result

    def run(self, memories: list[Tensor]) -> Tensor:
        """Make the call. Each memory is any tensor on the storage that a slot looks into."""
        args = self._filled(self.args, memories)
        kwargs = dict(zip(self.kwargs, self._filled(self.kwargs.values(), memories), strict=True))
        with self.settings.restored():
            if self.inner is None:
                return self.func(*args, **kwargs)
            return saves_of(self.func, *args, **kwargs)[self.inner]

    def _filled(self, items: Any, memories: list[Tensor]) -> list[Any]:
        filled = []
        for item in items:
            if type(item) is Slot:
                slot, item = item, memories[item.source]
                if slot.view is not None:
                    item = item.as_strided(*slot.view)
                if self.inner is not None:
                    item = item.detach().requires_grad_(slot.requires_grad)
            elif type(item) in (list, tuple):
                item = type(item)(self._filled(item, memories))
            filled.append(item)
        return filled


def saves_of(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Tensor]:
    """What a call saves for backward, in order."""
    saves: list[Tensor] = []
    collect = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saves.append(tensor.detach()), lambda nothing: nothing
    )
    with torch.enable_grad(), collect:
        func(*args, **kwargs)
    return saves


def snapshot(tensor: Tensor) -> tuple[Tensor, View | None]:
    """A private copy of the memory that a tensor spans, and the tensor's place in that copy."""
    shape, strides, offset = view_of(tensor)
    lead = offset % _ALIGNMENT
    if not lead and tensor.is_contiguous():
        return tensor.detach().clone(), None
    stretch = tensor.detach().as_strided((lead + span_of(tensor),), (1,), offset - lead)
    return stretch.clone(), (shape, strides, lead)


def copy_of(memory: Tensor) -> Tensor:
    """A copy of the tensor's whole storage."""
    length = memory.untyped_storage().nbytes() // memory.element_size()
    return memory.as_strided((length,), (1,), 0).clone()


def convert(tensor: Tensor, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """What any cast or copy comes to."""
    return tensor.new_empty_strided(tensor.shape, strides, dtype=dtype).copy_(tensor)


def as_it_is(tensor: Tensor) -> Tensor:
    """As a step that writes, this is a copy that is free where nothing else needs the original."""
    return tensor
