"""Live bytes over time, from what the allocators tell PyTorch's profiler. Its API is private."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fusedlab.memory.data import Sample


def profile(run: Callable[[], object]) -> tuple[str, tuple[Sample, ...]]:
    """The device that the run used, which is the CPU only if it used no other, and its samples."""
    if torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled:
        raise RuntimeError(
            "measure cannot run inside another profiler or measure, where PyTorch would report "
            "no memory at all. Call it outside, or use fusedlab.estimate."
        )
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints a line at each start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
        run()
    results: Any = profiler.kineto_results
    allocations = sorted(_allocations(results.experimental_event_tree()), key=lambda a: a[0])

    blocks: dict[tuple[str, int], int] = {}
    samples: dict[str, list[Sample]] = {}
    for _, block, in_backward in allocations:
        device = str(block.device)
        if block.alloc_size > 0:
            change = blocks[device, block.ptr] = block.alloc_size
        elif not (change := -blocks.pop((device, block.ptr), 0)):
            continue  # it was allocated before the run
        history = samples.setdefault(device, [Sample(0, False)])
        history.append(Sample(history[-1].live_bytes + change, in_backward))
    if not samples:
        raise RuntimeError(
            "measure saw no allocation. The function must do its work when it is called, on this "
            "thread and on real tensors; for meta or fake ones, use fusedlab.estimate."
        )
    device = max(samples, key=lambda name: (name != "cpu", max(samples[name])))
    return device, tuple(samples[device])


def _allocations(events: list[Any], inside: bool = False) -> Iterator[tuple[int, Any, bool]]:
    in_backward = inside
    for event in sorted(events, key=lambda event: event.start_time_ns):
        if event.tag == torch._C._profiler._EventType.Allocation:
            yield event.start_time_ns, event.extra_fields, in_backward
        else:
            in_backward = inside or event.name.startswith("autograd::engine")
            yield from _allocations(event.children, in_backward)
