"""A run's allocations, from what the allocators tell PyTorch's profiler. Its API is private."""

import ctypes
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch

from fusedlab.memory.trace import Allocation, AllocationLog, RunningNode
from fusedlab.observe.interrupts import interrupt_safe

_C: Any = torch._C
_TICK = "fusedlab tick "
_ERRORS_ONLY = 2


class NothingAllocated(RuntimeError):
    """The profiler saw no allocation."""


def is_running() -> bool:
    return torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled


@interrupt_safe
def profiling() -> Iterator[Any]:
    if is_running():
        raise RuntimeError(
            "measure cannot run inside another profiler or measure, where PyTorch would report "
            "no memory at all. Call it outside, or use fusedlab.estimate."
        )
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints a line at each start and stop
    with ExitStack() as stack:
        # The allocator logs a warning when the run frees something older. Python has no switch.
        with suppress(OSError, ValueError):
            level = ctypes.c_int.in_dll(ctypes.CDLL(_C.__file__), "FLAGS_caffe2_log_level")
            stack.callback(setattr, level, "value", level.value)
            level.value = max(level.value, _ERRORS_ONLY)
        profiler = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
        # The event tree leaves out a root event on an accelerator, such as a free between two ops.
        with profiler, _C._profiler._RecordFunctionFast("fusedlab.measure"):
            yield profiler


def ignoring_open_ranges(stop: Callable[[], None]) -> None:
    """The profiler warns if it stops inside nested ranges, as in an optimizer's closure."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*profiler.collection\.cpp")
        # A warning from C++ is given when the innermost call into PyTorch returns. So make one,
        # or that would be the program's call.
        _C._disabled_torch_function_impl(stop, (), (), {})


def mark(tick: int) -> None:
    with _C._profiler._RecordFunctionFast(f"{_TICK}{tick}"):
        pass


def read(profiler: Any) -> tuple[str, AllocationLog]:
    """The device that the run used, which is the CPU only if it used no other, and its log."""
    tree = profiler.kineto_results.experimental_event_tree()
    events = sorted(_events(tree), key=lambda event: event[0])
    allocated: dict[str, int] = defaultdict(int)
    for _, device, step in events:
        if isinstance(step, Allocation) and step.size > 0:
            allocated[device] += step.size
    if not allocated:
        raise NothingAllocated(
            "measure saw no allocation. The function must do its work when it is called, on this "
            "thread and on real tensors; for meta or fake ones, use fusedlab.estimate."
        )
    chosen = max(allocated, key=lambda name: (name != "cpu", allocated[name]))
    return chosen, [step for _, device, step in events if device in (chosen, "")]


def _events(
    events: list[Any], inside: bool = False, node: RunningNode | None = None
) -> Iterator[tuple[int, str, Allocation | int]]:
    in_backward, allocation = inside, _C._profiler._EventType.Allocation
    for event in sorted(events, key=lambda event: event.start_time_ns):
        if event.tag == allocation:
            block = event.extra_fields
            change = Allocation(block.ptr, block.alloc_size, in_backward, node)
            yield event.start_time_ns, str(block.device), change
        elif (name := event.name).startswith(_TICK):
            yield event.start_time_ns, "", int(name.removeprefix(_TICK))
        elif name.startswith("autograd::engine"):
            in_backward = True
            running = RunningNode(
                name.rpartition(":")[2].strip(), event.extra_fields.sequence_number
            )
            yield from _events(event.children, True, running)
        else:
            in_backward = inside
            yield from _events(event.children, inside, node)
