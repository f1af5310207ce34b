"""Repeat a norm without touching its running statistics, and with no second search for its mean."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusedlab.observe import internals
from fusedlab.recompute.call import SavingCall
from fusedlab.recompute.steps import saves_of

# Each with the argument which says that it takes its statistics from its input.
WITH_STATISTICS: dict[Callable[..., Any], str] = {
    functional.batch_norm: "training",
    functional.instance_norm: "use_input_stats",
}


def to_repeat(call: SavingCall) -> tuple[Callable[..., Any], dict[str, Any], Iterable[Tensor]]:
    """A function with no side effect, its arguments, and those of them that are ours alone."""
    named = dict(zip(call.func.__code__.co_varnames, call.args, strict=False)) | call.kwargs
    if not named[WITH_STATISTICS[call.func]]:
        return call.func, named, ()
    x, weight, bias = named["input"], named["weight"], named["bias"]
    if call.func is functional.batch_norm and call.saved and _has_shortcut(x, call.tensors[1:]):
        (mean, _), (inverse_std, _) = call.saved[-2:]
        factors = _factors(mean, inverse_std, weight, bias)
        return _normalized, {"x": x, "factors": factors}, [factors]
    return call.func, named | {"running_mean": None, "running_var": None}, ()


def _factors(
    mean: Tensor, inverse_std: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """The mean, the scale and the shift of each channel, in the kernel's own precision."""
    if mean.itemsize < 4:
        mean, inverse_std = mean.float(), inverse_std.float()
    scale = inverse_std if weight is None else inverse_std * weight.detach()
    return torch.stack([mean, scale, torch.zeros_like(mean) if bias is None else bias.detach()])


def _normalized(x: Tensor, factors: Tensor) -> Tensor:
    """The second pass of a CPU batch norm, through its kernel for evaluation."""
    mean, scale, shift = factors.unbind()
    return torch.native_batch_norm(x, scale, shift, mean, torch.ones_like(mean), False, 0, 0)[0]


def _has_shortcut(x: Tensor, parameters: list[Tensor]) -> bool:
    if not x.is_cpu or not all(each.is_contiguous() for each in parameters):
        return False
    layout = torch.contiguous_format if x.is_contiguous() else torch.channels_last
    dtype = parameters[0].dtype if parameters else x.dtype
    return x.is_contiguous(memory_format=layout) and _shortcut_is_exact(x.dtype, dtype, layout)


@cache
def _shortcut_is_exact(
    dtype: torch.dtype, weights: torch.dtype, layout: torch.memory_format
) -> bool:
    """PyTorch does not promise that the two kernels round alike, so try them."""
    with internals.no_dispatch_modes(), torch.device("cpu"):
        draws = torch.randn(2 + 4 * 35, 67, generator=torch.Generator().manual_seed(0))
        weight, bias = draws[:2].to(weights)
        x = draws[2:].view(4, 67, 5, 7).to(dtype, memory_format=layout).requires_grad_()
        arguments = (x, None, None, weight, bias, True)
        *_, mean, inverse_std = saves_of(functional.batch_norm, *arguments)
        with torch.no_grad():
            again = _normalized(x, _factors(mean, inverse_std, weight, bias))
            return torch.equal(again, functional.batch_norm(*arguments))
