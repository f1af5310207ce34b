"""What a CPU convolution's backward allocates for itself, from real runs on a few samples."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fusedlab.memory import profiler
from fusedlab.memory.trace import Allocation
from fusedlab.observe import internals

_MOST_BYTES = 2**26  # of what a trial run is given


def convolution_scratch(arguments: tuple[Any, ...]) -> int:
    """For the arguments of `convolution_backward`. 0 where it cannot be tried."""
    gradient, input, weight, *options = arguments
    batch = max(len(input), 1)
    # On one thread, PyTorch gives a 1x1 convolution another kernel from 16 samples on.
    few = 16 if batch >= 16 and weight.size(-1) == 1 and torch.get_num_threads() == 1 else 2
    needed = (few + 2) * (gradient.nbytes + input.nbytes) // batch + weight.nbytes
    if not input.is_cpu or needed > _MOST_BYTES or profiler.is_running():
        return 0
    layouts = tuple(_layout(each) for each in (gradient, input, weight))
    fixed = tuple(tuple(each) if isinstance(each, list) else each for each in options)
    if batch <= 2:
        return _tried(batch, layouts, fixed)
    first, second = (_tried(samples, layouts, fixed) for samples in (few, few + 2))
    return first + max(second - first, 0) * (batch - few) // 2


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    """With no batch size, so that one trial serves all of them."""
    is_last = tensor.dim() == 4 and not tensor.is_contiguous() and tensor.stride(1) == 1
    memory_format = torch.channels_last if is_last else torch.contiguous_format
    return tuple(tensor.shape[1:]), tensor.dtype, memory_format


@lru_cache(maxsize=1024)
def _tried(samples: int, layouts: Any, options: tuple[Any, ...]) -> int:
    (gradient, *_), (input, *_), _ = layouts
    is_transposed = options[4]
    rows = (samples, samples, (input if is_transposed else gradient)[0])
    with internals.no_dispatch_modes(), torch.no_grad():
        tensors = [
            torch.empty(count, *shape, dtype=dtype, device="cpu", memory_format=layout).zero_()
            for count, (shape, dtype, layout) in zip(rows, layouts, strict=True)
        ]
        with profiler.profiling() as events:
            results = torch.ops.aten.convolution_backward(*tensors, *options)
    live = peak = 0
    for change in (each for each in profiler.read(events)[1] if isinstance(each, Allocation)):
        peak = max(peak, live := live + change.size)
    return max(peak - sum(each.nbytes for each in results if each is not None), 0)
