"""Steps that only a budget asks for: matmuls, convolutions, attention and a few small calls.

1. Such a call picks its kernel by global switches, and by which arguments need gradients. So it
   runs again with both as they were.
2. One run gives its result, and all that it saved on the way.
3. Under autocast it may have read an older weight, from the cache. It gets that very cast again.
4. Nothing random runs again. Attention's dropout is handed the mask that was drawn the first time.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusedlab.observe import internals
from fusedlab.observe.interrupts import interrupt_safe
from fusedlab.recompute import layers
from fusedlab.recompute.describe import Private, TrackedCall
from fusedlab.recompute.internals import kernel_choices
from fusedlab.recompute.planner import StorageState
from fusedlab.recompute.settings import autocast_dtype
from fusedlab.recompute.steps import RecomputeStep, collecting_saves

_FACTORIES = (torch.zeros, torch.ones, torch.full, torch.arange)
Choices = dict[Callable[[Any], object], Any]


@dataclass(slots=True)
class CostlyStep(RecomputeStep):
    """It gives a list: what the call saved, and then its result (rule 2)."""

    flops: float = 0
    choices: Choices = field(default_factory=dict)
    has_mask: bool = False  # as its last source

    def run(self, sources: list[Tensor]) -> Any:
        args, kwargs = self._arguments(sources, with_gradients=True)
        masked = _known_mask()(sources[-1]) if self.has_mask else nullcontext()
        with self.settings.restored(), _restored(self.choices), masked, collecting_saves() as saves:
            result = self.func(*args, **kwargs)
        return [*saves, result.detach()]


def _restored(choices: Choices) -> Any:
    present = kernel_choices()
    return nullcontext() if present == choices else _in_place_of(choices, present)


@interrupt_safe
def _in_place_of(choices: Choices, present: Choices) -> Iterator[None]:
    with ExitStack() as stack:
        for change, wanted in choices.items():
            if wanted != present[change]:
                stack.callback(change, present[change])
                change(wanted)
        yield


@cache
def _known_mask() -> Any:
    """A dispatch mode that gives dropout the mask it had (rule 4). Its base class is private."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class KnownMask(TorchDispatchMode):
        def __init__(self, bits: Tensor) -> None:
            super().__init__()
            self._bits = bits

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or PyTorch would import its compiler, which takes seconds

        @internals.never_compiled(nor_callees=True)
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if func is not torch.ops.aten.bernoulli_.float:
                return func(*args, **(kwargs or {}))
            noise = args[0]
            ones_and_zeros = layers.mask_from_bits(self._bits, noise.new_ones(()))
            return noise.copy_(ones_and_zeros.as_strided(noise.shape, noise.stride()))

    return KnownMask


def describe_costly(
    call: TrackedCall, run: StorageState, result: Tensor, flops: float, is_product: bool
) -> None:
    """Give `run`, which stands for one run of the call, its step. Some calls cannot have one."""
    args, kwargs = call.args, call.kwargs
    if is_product and autocast_dtype(result.device.type) and any(map(_is_cached, call.tensors)):
        if call.name in ("einsum", "_grouped_mm"):  # they may cast only further in, or not at all
            return
        args = tuple(map(_as_cast, args))
        kwargs = dict(zip(kwargs, map(_as_cast, kwargs.values()), strict=True))
    if call.func in _FACTORIES:  # a default device will not be there in backward
        kwargs = kwargs | {"device": result.device}
    bits = _bits_of_mask(call) if _drops(call) else []
    if bits is None:
        return
    call.describe(run, result, call.func, args, kwargs)
    if step := run.step:
        run.sources = [*run.sources, *bits]
        recorded = (step.func, step.args, step.kwargs, step.settings)
        run.step = CostlyStep(
            *recorded,
            is_for_budget=True,
            flops=flops,
            choices=kernel_choices(),
            has_mask=bool(bits),
        )


def _drops(call: TrackedCall) -> bool:
    if call.func is not functional.scaled_dot_product_attention:
        return False
    return (call.args[4] if len(call.args) > 4 else call.kwargs.get("dropout_p", 0)) != 0


def _bits_of_mask(call: TrackedCall) -> list[Any] | None:
    """None if a fused kernel drew the mask."""
    for tensor, _ in call.saved:
        state = call.known.get(id(tensor))
        if state and state.step and state.step.func is layers.mask_from_bits:
            is_the_calls_own = tensor.untyped_storage() not in call.storages
            if is_the_calls_own and tensor.is_floating_point():
                return [state.sources[0]]
    return None


def _is_cached(argument: object) -> bool:
    """Whether autocast casts it only once, and then reads the cast from its cache."""
    return (
        isinstance(argument, Tensor)
        and argument.dtype is torch.float32
        and argument.is_leaf
        and argument.requires_grad
        and internals.base_of(argument) is argument
        and torch.is_autocast_cache_enabled()
    )


class _Found(Exception):
    pass


def _as_cast(argument: Any) -> Any:
    """Rule 3. The cache can be read only through a call, so stop one as it saves its input."""
    if not _is_cached(argument):
        return argument
    casts: list[Tensor] = []

    def stop(cast: Tensor) -> None:
        casts.append(cast.detach())
        raise _Found

    slope = argument.new_zeros(1)
    with suppress(_Found), torch.autograd.graph.saved_tensors_hooks(stop, lambda _: slope):
        torch.prelu(argument, slope)
    cast = casts.pop()
    return Private(cast.nbytes, lambda: cast, requires_grad=True)
