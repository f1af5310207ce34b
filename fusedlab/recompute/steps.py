"""One call, recorded so that it can run again with the same result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedlab.recompute.settings import Settings

# A tensor's shape, strides and offset. Strides decide which kernel runs, and so how it rounds.
View = tuple[tuple[int, ...], tuple[int, ...], Any]


def view_of(tensor: Tensor) -> View:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


@dataclass(slots=True)
class Placeholder:
    """Stands for a tensor among a step's arguments."""

    source: int
    view: View | None  # None takes the source as it is
    requires_grad: bool


@dataclass(slots=True)
class RecomputeStep:
    """A call with a placeholder for each tensor."""

    func: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    settings: Settings
    writes: bool = False  # into its first source
    inner: int | None = None  # it gives this one of the call's saved tensors, and not its result
    is_for_budget: bool = False  # it runs only to meet a budget

    def run(self, sources: list[Tensor]) -> Tensor:
        """Make the call. Each source is any tensor on the storage that a placeholder views."""
        args, kwargs = self._arguments(sources, with_gradients=self.inner is not None)
        with self.settings.restored():
            if self.inner is None:
                return self.func(*args, **kwargs)
            with collecting_saves() as saves:
                self.func(*args, **kwargs)
            return saves[self.inner]

    def _arguments(self, sources: list[Tensor], with_gradients: bool) -> tuple[Any, Any]:
        args = self._filled(self.args, sources, with_gradients)
        if not self.kwargs:
            return args, self.kwargs
        values = self._filled(self.kwargs.values(), sources, with_gradients)
        return args, dict(zip(self.kwargs, values, strict=True))

    def _filled(self, items: Any, sources: list[Tensor], with_gradients: bool) -> list[Any]:
        filled = []
        for item in items:
            if type(item) is Placeholder:
                placeholder, item = item, sources[item.source]
                if placeholder.view is not None:
                    item = item.as_strided(*placeholder.view)
                if with_gradients and placeholder.requires_grad:
                    item = _needing_gradient(item)
            elif type(item) in (list, tuple):
                item = type(item)(self._filled(item, sources, with_gradients))
            filled.append(item)
        return filled


def _needing_gradient(tensor: Tensor) -> Tensor:
    """A view of a leaf, since autocast's cache would keep a cast of the leaf itself."""
    with torch.enable_grad():
        return tensor.detach().requires_grad_().as_strided(*view_of(tensor))


@contextmanager
def collecting_saves() -> Iterator[list[Tensor]]:
    """What the block saves for backward, in order. Its graph cannot be used."""
    saves: list[Tensor] = []
    collect = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saves.append(tensor.detach()), lambda nothing: nothing
    )
    with torch.enable_grad(), collect:
        yield saves


def whole_storage(tensor: Tensor) -> Tensor:
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.as_strided((length,), (1,), 0)


def convert(tensor: Tensor, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Any cast or copy."""
    return tensor.new_empty_strided(tensor.shape, strides, dtype=dtype).copy_(tensor)


def identity(tensor: Tensor) -> Tensor:
    """As a step that writes, this is a copy that is free where nothing else needs the original."""
    return tensor
