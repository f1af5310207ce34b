"""What a CPU convolution allocates for itself, from real runs on a few samples."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedlab.memory import profiler
from fusedlab.memory.trace import Allocation
from fusedlab.observe import internals
from fusedlab.observe.objects import tensors_in

_MOST_BYTES = 2**26  # of what a trial run is given
_SAMPLES = (16, 2)  # the first that fits, since PyTorch picks other kernels for a small batch
FORWARD, BACKWARD = torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default


def convolution_scratch(op: Any, arguments: tuple[Any, ...], result: Any) -> int:
    """For a call of `FORWARD` or `BACKWARD`. 0 where it cannot be tried."""
    count = 1 if op is FORWARD else 2  # the arguments that have a batch size come first
    batched, weight = arguments[:count], arguments[count]
    batch = max(len(batched[0]), 1)
    each_sample = sum(each.nbytes for each in (*batched, *tensors_in(result)[: 2 - count])) // batch
    fitting = [n for n in _SAMPLES if (n + 2) * each_sample + weight.nbytes <= _MOST_BYTES]
    if not (weight.is_cpu and fitting) or profiler.is_running():
        return 0
    fixed = tuple(_fixed(each, at < count) for at, each in enumerate(arguments))
    few = next((n for n in fitting if n <= batch), batch)
    first = _tried(op, few, fixed)
    if few == batch:
        return first
    return first + max(_tried(op, few + 2, fixed) - first, 0) * (batch - few) // 2


class _Layout(NamedTuple):
    shape: tuple[int | None, ...]  # None for the batch size, so that one trial serves all of them
    dtype: torch.dtype
    memory_format: torch.memory_format

    def zeros(self, samples: int) -> Tensor:
        shape = [samples if size is None else size for size in self.shape]
        options: dict[str, Any] = {"dtype": self.dtype, "memory_format": self.memory_format}
        return torch.empty(shape, device="cpu", **options).zero_()


def _fixed(argument: Any, is_batched: bool) -> Any:
    """The argument as a key for the cache."""
    if not isinstance(argument, Tensor):
        return tuple(argument) if isinstance(argument, list) else argument
    is_last = argument.dim() == 4 and not argument.is_contiguous() and argument.stride(1) == 1
    shape = (None if is_batched else len(argument), *argument.shape[1:])
    return _Layout(
        shape, argument.dtype, torch.channels_last if is_last else torch.contiguous_format
    )


@lru_cache(maxsize=1024)
def _tried(op: Any, samples: int, fixed: tuple[Any, ...]) -> int:
    with internals.no_dispatch_modes(), torch.no_grad():
        arguments = [each.zeros(samples) if isinstance(each, _Layout) else each for each in fixed]
        with profiler.profiling() as events:
            results = tensors_in(op(*arguments))
    live = peak = 0
    for change in (each for each in profiler.read(events)[1] if isinstance(each, Allocation)):
        peak = max(peak, live := live + change.size)
    return max(peak - sum(each.nbytes for each in results), 0)
