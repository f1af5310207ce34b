"""One cheap call, written down so that it can be made again with the same result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fusedlab.recompute.settings import Settings

_ALIGNMENT = 16  # elements; a CUDA kernel may choose its algorithm by a pointer's alignment


class View(NamedTuple):
    """Where a tensor lies in its storage. Strides decide which kernel runs, and how it rounds."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    @property
    def span(self) -> int:
        """The number of elements from its first to its last."""
        steps = zip(self.shape, self.strides, strict=True)
        return 0 if 0 in self.shape else 1 + sum((size - 1) * stride for size, stride in steps)

    def on(self, memory: Tensor) -> Tensor:
        return memory.as_strided(*self)


class Slot(NamedTuple):
    """Stands for a tensor among a step's arguments."""

    view: View
    requires_grad: bool


@dataclass(frozen=True, slots=True)
class Step:
    """A call with a slot for each tensor."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    settings: Settings
    writes: bool = False  # into its first tensor
    inner: int | None = None  # it stands for this one of the call's saves, and not for its result

    def run(self, memories: list[Tensor]) -> Tensor:
        """Make the call. Each memory is any tensor on the storage that a slot looks into."""
        remaining = iter(memories)

        def fill(slot: Slot) -> Tensor:
            tensor = slot.view.on(next(remaining))
            if self.inner is None:
                return tensor
            return tensor.detach().requires_grad_(slot.requires_grad)

        args, kwargs = substitute(Slot, fill, self.args, self.kwargs)
        with self.settings.restored():
            if self.inner is None:
                return self.func(*args, **kwargs)
            return saves_of(self.func, *args, **kwargs)[self.inner]


def saves_of(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Tensor]:
    """What a call saves for backward, in order."""
    saves: list[Tensor] = []
    collect = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saves.append(tensor.detach()), lambda nothing: nothing
    )
    with torch.enable_grad(), collect:
        func(*args, **kwargs)
    return saves


def substitute(
    kind: type, change: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Change each argument of a kind, in order. Lists are copied, as their owner may edit them."""
    new_args = _changed(args, kind, change)
    return new_args, {name: _changed(item, kind, change) for name, item in kwargs.items()}


def _changed(item: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(item, kind):
        return change(item)
    if isinstance(item, (list, tuple)):
        return tuple(_changed(each, kind, change) for each in item)
    return item


def snapshot(tensor: Tensor) -> tuple[Tensor, View]:
    """A private copy of the memory that a tensor spans, and the tensor's place in that copy."""
    view = View.of(tensor)
    lead = view.offset % _ALIGNMENT
    stretch = View((lead + view.span,), (1,), view.offset - lead)
    return stretch.on(tensor.detach()).clone(), view._replace(offset=lead)


def copy_of(memory: Tensor) -> Tensor:
    """A copy of the tensor's whole storage."""
    length = memory.untyped_storage().nbytes() // memory.element_size()
    return View((length,), (1,), 0).on(memory).clone()


def convert(tensor: Tensor, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """What any cast or copy comes to."""
    return tensor.new_empty_strided(tensor.shape, strides, dtype=dtype).copy_(tensor)


def as_it_is(tensor: Tensor) -> Tensor:
    """As a step that writes, this is a copy that is free where nothing else needs the original."""
    return tensor
