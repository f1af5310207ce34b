"""Describe the result of a cheap call as a step, with a source for each of its tensors."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fusedlab.observe.internals import plain_version
from fusedlab.observe.storages import exact_copy, span_of
from fusedlab.recompute import layers
from fusedlab.recompute.internals import dropout_probability
from fusedlab.recompute.planner import MAX_STEPS, StorageState
from fusedlab.recompute.report import KeptBecause, ReportRow
from fusedlab.recompute.saved import FreeableTensor
from fusedlab.recompute.settings import Settings, autocast_dtype
from fusedlab.recompute.steps import Placeholder, RecomputeStep, convert, identity, view_of

SMALL = 8  # an operand this many times smaller than the result is copied, and may then be written
_CONSTANTS = (int, float, str, type(None), torch.dtype, torch.device, torch.memory_format)
# Each with the argument which says that it takes its statistics from its input.
WITH_STATISTICS: dict[Callable[..., Any], str] = {
    functional.batch_norm: "training",
    functional.instance_norm: "use_input_stats",
}


class Private(NamedTuple):
    """Among a step's arguments, a tensor that `lean` makes for itself."""

    nbytes: int
    make: Callable[[], Tensor]
    requires_grad: bool = False


class _NotRecomputable(Exception):
    """Backward could not get some argument as it is now."""


@dataclass(slots=True)
class TrackedCall:
    """A call, as it was just before it ran. Each `describe` method gives a state its step."""

    name: str
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Tensor]
    storages: list[torch.UntypedStorage]
    versions: list[int]
    is_forecast: bool  # then no step will ever run, and nothing may be allocated
    known: dict[int, StorageState] = field(default_factory=dict)  # by the id of a tensor
    unwatched: list[tuple[StorageState, Tensor]] = field(default_factory=list)
    saved: list[tuple[Tensor, FreeableTensor]] = field(default_factory=list)
    copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # (argument, saved copy)
    is_for_budget: bool = False  # so are the steps from here on, which may have any source

    def is_input(self, tensor: Tensor) -> bool:
        """An argument that the call has written is its output."""
        for argument, before in zip(self.tensors, self.versions, strict=True):
            if argument is tensor:
                return plain_version(tensor) == before
        return False

    def describe_result(self, state: StorageState, result: Tensor, writes: bool) -> None:
        """The call itself can run again."""
        if self.name == "prelu" and autocast_dtype(result.device.type):
            return  # it may have read an older weight, from autocast's cache
        if self.kwargs.get("out") is None and (not writes or result is self.tensors[0]):
            self.describe(state, result, self.func, self.args, self.kwargs, writes)

    def describe_norm(self, state: StorageState, result: Tensor) -> None:
        """Its running statistics must change only once."""
        named = dict(zip(self.func.__code__.co_varnames, self.args, strict=False)) | self.kwargs
        x, weight, bias = named["input"], named["weight"], named["bias"]
        if named[WITH_STATISTICS[self.func]]:
            named |= {"running_mean": None, "running_var": None}
            may_reuse_mean = self.func is functional.batch_norm and not self.is_forecast
            if may_reuse_mean and self.saved and layers.is_normalized_exactly(x, self.tensors[1:]):
                (mean, _), (inverse_std, _) = self.saved[-2:]
                factors = layers.norm_factors(mean, inverse_std, weight, bias)
                private = Private(factors.nbytes, lambda: factors)
                return self.describe(state, result, layers.normalized, (x, private))
        return self.describe(state, result, self.func, (), named)

    def describe_pooling(self, state: StorageState, result: Tensor, indices: Tensor) -> None:
        """A narrow copy of the indices gives both them and the result."""
        x, dims = self.tensors[0], int(self.name.removeprefix("max_pool")[0])
        dtype = layers.pooling_index_dtype(x, dims)
        narrow = Private(indices.numel() * dtype.itemsize, lambda: indices.to(dtype))
        widening = (narrow, indices.stride(), indices.dtype)
        self.describe(self.known[id(indices)], indices, convert, widening)
        picking = (x, indices, dims, result.shape, result.stride(), result.dtype)
        self.describe(state, result, layers.pooled, picking)

    def describe_mask(self, mask: Tensor) -> None:
        bits = Private(-(-mask.numel() // 8), lambda: layers.mask_as_bits(mask))
        kept = Private(mask.itemsize, mask.amax)
        self.describe(self.known[id(mask)], mask, layers.mask_from_bits, (bits, kept))

    def describe_dropped(
        self, state: StorageState, result: Tensor, x: Tensor, mask: Tensor, writes: bool
    ) -> None:
        scale = None
        if mask.dtype is torch.bool and type(mask) is Tensor and not self.is_forecast:
            scale = layers.dropout_scale(x.device, x.dtype, dropout_probability(result.grad_fn))
            if scale is None:
                return
        if writes:
            self.describe(state, result, layers.drop_in_place, (x, mask), writes=True)
        else:
            self.describe(state, result, layers.drop, (x, mask, scale, result.stride()))

    def describe_copy(self, state: StorageState, copy: Tensor, original: Tensor) -> None:
        if _is_exact_copy(copy, original):
            self.describe(state, copy, identity, (original,), writes=True)
        elif copy.shape == original.shape and copy.storage_offset() == 0:
            self.describe(state, copy, convert, (original, copy.stride(), copy.dtype))

    def describe_original(self, original: Tensor, copy: Tensor, of_copy: StorageState) -> None:
        """The copy is saved, which the original may never be. It serves if it lost nothing."""
        is_wider = torch.promote_types(copy.dtype, original.dtype) == copy.dtype
        if _is_exact_copy(copy, original):
            self.known[id(original)] = of_copy
        elif is_wider and _fills_storage(original):
            row = ReportRow("", original.nbytes, KeptBecause.COSTLY)
            state = StorageState(row, lambda: None, original.dtype)
            self.known[id(copy)] = of_copy
            self.describe_copy(state, original, copy)
            del self.known[id(copy)]
            self.known[id(original)] = state

    def describe(
        self,
        state: StorageState,
        result: Tensor,
        func: Callable[..., Any],
        args: Iterable[Any],
        kwargs: dict[str, Any] | None = None,
        writes: bool = False,
    ) -> None:
        if state.step:
            return
        sources = _Sources(self, result, writes)
        try:
            args = sources.replace_tensors(args)
            values = sources.replace_tensors(kwargs.values()) if kwargs else ()
        except _NotRecomputable:
            return
        named = dict(zip(kwargs or (), values, strict=True))
        settings = Settings.now(result.device.type)
        state.step = RecomputeStep(func, args, named, settings, writes, None, self.is_for_budget)
        state.sources = sources.found
        state.length = 0 if self.is_for_budget else sources.length + 1


class _Sources:
    """Finds where backward can get each tensor of one step."""

    def __init__(self, call: TrackedCall, result: Tensor, writes: bool) -> None:
        self._call, self._result, self._writes = call, result, writes
        self.found: list[StorageState | Tensor] = []
        self.length = 0

    def replace_tensors(self, items: Iterable[Any], may_copy: bool = True) -> list[Any]:
        replaced: list[Any] = []
        for item in items:
            if isinstance(item, _CONSTANTS):
                replaced.append(item)
            elif isinstance(item, Tensor):
                replaced.append(self._placeholder(item, may_copy))
            elif type(item) is Private:
                replaced.append(self._private(item))
            elif isinstance(item, (list, tuple)):  # the small parts of a join add up
                parts = self.replace_tensors(item, may_copy=False)
                replaced.append(parts if isinstance(item, list) else tuple(parts))  # as in an index
            else:
                raise _NotRecomputable
        return replaced

    def _placeholder(self, tensor: Tensor, may_copy: bool) -> Placeholder:
        if tensor.device != self._result.device and tensor.dim():
            raise _NotRecomputable
        if may_copy and self._is_small(tensor):
            nbytes = span_of(tensor) * tensor.itemsize
            return self._private(Private(nbytes, lambda: exact_copy(tensor), tensor.requires_grad))
        if (state := self._call.known.get(id(tensor))) is None:
            raise _NotRecomputable
        if not state.users:
            self.length = max(self.length, state.length)
        if (self.length >= MAX_STEPS or state.is_outside) and not self._call.is_for_budget:
            raise _NotRecomputable
        self.found.append(state)
        return Placeholder(len(self.found) - 1, view_of(tensor), tensor.requires_grad)

    def _private(self, private: Private) -> Placeholder:
        if self._call.is_forecast:
            self.found.append(torch.empty(private.nbytes, dtype=torch.uint8, device="meta"))
        else:
            self.found.append(private.make())
        return Placeholder(len(self.found) - 1, None, private.requires_grad)

    def _is_small(self, tensor: Tensor) -> bool:
        if self._writes and tensor.untyped_storage() is self._result.untyped_storage():
            return False  # it is too late for a copy
        if self._call.is_for_budget and tensor.dim() > 1 and id(tensor) in self._call.known:
            return False  # as a small layer's weight, which takes no memory as it is
        return span_of(tensor) * SMALL <= self._result.numel()


def _is_exact_copy(copy: Tensor, original: Tensor) -> bool:
    lie_alike = copy.dtype == original.dtype and view_of(copy) == view_of(original)
    return lie_alike and _fills_storage(original)


def _fills_storage(tensor: Tensor) -> bool:
    return span_of(tensor) == tensor.numel() and tensor.nbytes == tensor.untyped_storage().nbytes()
