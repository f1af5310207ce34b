"""`estimate`: a dry run on fake tensors, which have shapes and no values.

1. Each real tensor is swapped for a fake one as it enters a call (`observe/sandbox.py`).
2. A dispatch mode counts the storages that each op returns, in place of the profiler.
3. Files stay as they are (`observe/files.py`), and no fake tensor stays behind (`fake_cleanup.py`).
4. A meta tensor becomes a fake CPU tensor, since on meta, attention takes a path that saves more.
"""

import io
import os
import sqlite3
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)

from fusedlab.memory.data import Usage
from fusedlab.memory.fake_cleanup import has_fake, keeping_generators, leaving_no_fakes
from fusedlab.memory.fake_patches import run_as_on_cuda, training_code_runs
from fusedlab.memory.reach import older_saves, within_reach
from fusedlab.memory.recorder import MemoryRecorder
from fusedlab.memory.scratch import BACKWARD, FORWARD, convolution_scratch
from fusedlab.memory.trace import Allocation, AllocationLog, MemoryTrace, RunningNode
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call, Interceptor, watching
from fusedlab.observe.files import Overlay
from fusedlab.observe.interrupts import interrupt_safe
from fusedlab.observe.objects import tensors_in
from fusedlab.observe.patches import Patches
from fusedlab.observe.sandbox import CopyingInterceptor, sandbox
from fusedlab.observe.storages import StorageTable

_NO_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
_READ_VALUES = ("numpy", "__array__", "tolist", "data_ptr")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_PAGE, _CACHE_LINE, _FLOAT = 4096, 64, 4
_META, _CPU = torch.device("meta"), torch.device("cpu")
_WAIT_FOR_THREADS = 2.0  # seconds


def run_fake(run: Callable[[], object], root: FrameType, like_cuda: bool) -> Usage:
    log: AllocationLog = []
    trace = MemoryTrace(log.append, lambda tensor: id(internals.storage_of(tensor)))
    recorder = _FakeRecorder(root, trace, like_cuda)
    counter = _StorageCounter(recorder, log, like_cuda)
    reached = within_reach(run)
    for older in older_saves(reached):
        trace.add_older(*older)
    try:
        with (
            leaving_no_fakes(reached, lambda: bool(counter.alive.values())),
            _read_only([each for each in reached if issubclass(type(each), sqlite3.Connection)]),
            keeping_generators(reached),
            training_code_runs(like_cuda),
            _faking(recorder, counter),
        ):
            _run_with_note(run)
    finally:
        counter.alive.clear()
    return recorder.usage(log, "cuda" if like_cuda else "fake tensors", estimated=True)


def _run_with_note(run: Callable[[], object]) -> None:
    try:
        run()
    except RuntimeError as error:
        if "estimate" not in str(error):
            error.add_note(
                "fusedlab.estimate runs on fake tensors, on which PyTorch can do less. "
                "If this code runs by itself, use fusedlab.measure."
            )
        raise


class _FakeMode(fake_tensor.FakeTensorMode):
    """A fake tensor brings its mode into every op that it meets, also after the run."""

    is_over = False

    def __init__(self, **options: Any) -> None:
        # PyTorch's mode is for one thread, and `from_pretrained` loads weights on several.
        self._lock, self._thread = threading.RLock(), threading.local()
        super().__init__(**options)

    @property
    def in_kernel_invocation(self) -> bool:
        return getattr(self._thread, "is_in_kernel", False)

    @in_kernel_invocation.setter
    def in_kernel_invocation(self, value: bool) -> None:
        self._thread.is_in_kernel = value

    def dispatch(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_over:
            raise RuntimeError(
                "this is a fake tensor, with no values, that was stored during fusedlab.estimate. "
                "Clear the cache or list that holds it, or build that object again."
            )
        with self._lock:
            return super().dispatch(*args, **kwargs)


@interrupt_safe
def _faking(recorder: MemoryRecorder, counter: "_StorageCounter") -> Iterator[None]:
    mode = _FakeMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)

    def make_fake(tensor: Tensor) -> Tensor:
        with mode._lock:
            fake = _fake_of(mode, tensor)
        recorder.interceptor.tell(recorder.trace.count_as_one, fake, tensor)
        if (storage := internals.storage_of(fake)) is not None and storage not in counter.alive:
            counter.alive[storage] = (0, 0)  # the run did not allocate it
        return fake

    recorder.interceptor = copies = CopyingInterceptor(recorder, _is_real, make_fake)
    try:
        with _keeping_files(copies), sandbox(copies), _patches, mode, counter, recorder.recording():
            yield
    finally:
        mode.is_over = True
        # Its weak references to the real tensors would break `torch.utils.swap_tensors`.
        mode.fake_tensor_converter = fake_tensor.FakeTensorConverter()


@interrupt_safe
def _keeping_files(interceptor: Interceptor) -> Iterator[None]:
    def is_the_function() -> bool:
        """A library that is imported on the way may make folders that it needs later."""
        if not (interceptor.follows_this_thread() or internals.running_node()):
            return False
        return _imports_running() <= imports_before

    imports_before = _imports_running()
    with (
        tempfile.TemporaryDirectory(prefix="fusedlab-") as folder,
        Overlay(folder, [], may_start_programs=False, applies=is_the_function).installed(),
    ):
        try:
            yield
        finally:  # a thread may still be writing a checkpoint
            deadline = time.monotonic() + _WAIT_FOR_THREADS
            for thread in list(interceptor.threads):
                if thread.is_alive() and not thread.daemon:
                    thread.join(max(deadline - time.monotonic(), 0))


@interrupt_safe
def _read_only(databases: list[sqlite3.Connection]) -> Iterator[None]:
    """A connection that is open already cannot be redirected to a copy."""
    with ExitStack() as stack:
        for database in databases:
            with suppress(sqlite3.ProgrammingError):  # it is closed, or belongs to another thread
                (cursor := database.cursor()).row_factory = None
                (before,) = cursor.execute("pragma query_only").fetchone()
                stack.push(suppress(sqlite3.ProgrammingError))
                stack.callback(cursor.execute, f"pragma query_only = {before}")
                cursor.execute("pragma query_only = 1")
        yield


def _imports_running() -> int:
    frames = traceback.walk_stack(sys._getframe())
    return sum(frame.f_code.co_name == "_find_and_load" for frame, _ in frames)


def _save(original: Callable[..., None], obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
    """Fake tensors cannot be pickled, so the run's own copy of the file gets a note instead."""
    if any(isinstance(each.observer, _FakeRecorder) for each in watching()):
        if not isinstance(f, (str, os.PathLike, io.BufferedWriter)):  # it may go anywhere
            _refuse_values("torch.save")
        original("fusedlab.estimate has no values to save", f, *args, **kwargs)
    elif not has_fake(obj, limit=10_000):  # an older thread's files are not redirected
        original(obj, f, *args, **kwargs)


def _is_real(tensor: Tensor) -> bool:
    return not isinstance(tensor, fake_tensor.FakeTensor)


def _swap_fakes(original: Callable[..., None], one: Tensor, other: Tensor) -> None:
    """`module.half()` swaps fake weights, which PyTorch refuses as it refers to each weakly."""
    if not any(isinstance(each, _StorageCounter) for each in _get_current_dispatch_mode_stack()):
        original(one, other)  # on another thread
    elif _is_real(one) or _is_real(other):
        raise RuntimeError(
            "`swap_tensors` would change a real tensor for good, which estimate never does. "
            "Convert or load the model first."
        )
    else:
        one.__dict__, other.__dict__ = other.__dict__, one.__dict__
        torch._C._swap_tensor_impl(one, other)


_patches = Patches(
    [("torch.utils", "swap_tensors", _swap_fakes, None), ("torch", "save", _save, None)]
)


def _fake_of(mode: fake_tensor.FakeTensorMode, tensor: Tensor) -> Tensor:
    convert = partial(mode.fake_tensor_converter.from_real_tensor, mode)
    with _disable_current_modes():
        if tensor.is_meta:  # rule 4
            fake = convert(tensor.detach())
            fake.fake_device = _CPU
            is_weight = isinstance(tensor, nn.Parameter)
            return (nn.Parameter(fake, False) if is_weight else fake).requires_grad_(
                tensor.requires_grad
            )
        if not tensor.is_leaf:  # its history is real, so backward has to end here
            return convert(tensor.detach()).requires_grad_().clone()
        if tensor.dim() == 0 and not tensor.requires_grad:
            return convert(tensor.clone(), make_constant=True)  # an optimizer reads its step count
        return convert(tensor)


class _FakeRecorder(MemoryRecorder):
    def __init__(self, root: FrameType, trace: MemoryTrace, like_cuda: bool) -> None:
        super().__init__(root, trace)
        self._like_cuda = like_cuda

    def before(self, call: Call) -> None:
        super().before(call)
        if call.name in _RECURRENT and (self._like_cuda or call.tensors[0].is_cuda):
            self.trace.cannot_count(
                "what cuDNN keeps for a recurrent layer, which only a GPU can tell"
            )
        elif call.name.startswith("conv"):
            self.trace.cannot_count("some of the scratch memory of convolutions")
        elif call.name == "scaled_dot_product_attention" and _is_masked_by_transformers(call):
            self.trace.cannot_count(
                "what transformers saves by dropping a needless attention mask, which it does "
                "only for real tensors, so this may be too high"
            )
        if _moves_to_missing_cuda(call):
            call.func = _refuse_cuda
        elif call.name in _READ_VALUES:
            call.func = partial(_refuse_values, call.name)
        elif call.kind == "op":
            if self._like_cuda:
                run_as_on_cuda(call)
            call.func = partial(_or_refuse_values, call.name, call.func)


class _StorageCounter(TorchDispatchMode):
    """Misses what a kernel allocates for itself, which is why the result is an estimate."""

    def __init__(self, recorder: MemoryRecorder, log: AllocationLog, like_cuda: bool) -> None:
        super().__init__()
        self._recorder, self._log, self._like_cuda = recorder, log, like_cuda
        self.alive = StorageTable[tuple[int, int]](lambda each: self._add(each[0], -each[1]))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # saves importing the compiler, which takes longer than the estimate

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with internals.no_function_modes():  # in backward they would see how a fake is made
            return self._run(func, args, kwargs or {})

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if kwargs.get("device") == _META:  # rule 4
            kwargs = {**kwargs, "device": _CPU}
        result = func(*args, **kwargs)
        if func is torch.ops.aten.mkldnn_rnn_layer.default and torch.is_grad_enabled():
            result = (*result[:3], result[3].new_empty(_lstm_workspace_bytes(args[0], result[0])))
            self._recorder.trace.cannot_count(
                "the scratch memory of an LSTM, which can be several times its weights"
            )
        if outputs := tensors_in(result):
            inputs = list(map(internals.storage_of, tensors_in((args, kwargs))))
            for storage in map(internals.storage_of, outputs):
                if storage is not None and storage not in inputs and storage not in self.alive:
                    self.alive[storage] = allocation = id(storage), storage.nbytes()
                    self._add(*allocation)
        # Where a backward can follow, that one's scratch memory sets the peak.
        is_tried = func is BACKWARD or (func is FORWARD and not torch.is_grad_enabled())
        if is_tried and not self._like_cuda:
            scratch = convolution_scratch(func, args, result)
            self._add(id(self), scratch)
            self._add(id(self), -scratch)
        return result

    def _add(self, address: int, size: int) -> None:
        if size and self._recorder.trace.is_open:
            node = internals.running_node()
            running = node and RunningNode(graph.node_name(node), internals.node_number(node))
            self._log.append(Allocation(address, size, self._recorder.backward_depth > 0, running))


def _is_masked_by_transformers(call: Call) -> bool:
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    has_mask = len(call.tensors) > 3
    return has_mask and any(name.startswith("transformers.") for name in callers)


def _moves_to_missing_cuda(call: Call) -> bool:
    values = (call.name, *call.args, *call.kwargs.values())
    devices = (str(value) for value in values if isinstance(value, (str, torch.device)))
    return any(name.startswith("cuda") for name in devices) and not torch.cuda.is_available()


def _refuse_cuda(*args: Any, **kwargs: Any) -> NoReturn:
    # Autograd would abort the process on a fake CUDA tensor.
    raise RuntimeError(
        "this machine has no CUDA, so estimate cannot put tensors there. "
        "Leave them on the CPU and call fusedlab.estimate_for_cuda."
    )


def _or_refuse_values(name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return func(*args, **kwargs)
    except _NO_VALUES:
        _refuse_values(name)
    except fake_tensor.UnsupportedOperatorException:
        raise RuntimeError(
            f"PyTorch cannot run `{name}` on fake tensors, which estimate needs. "
            "Leave that step out, or use fusedlab.measure."
        ) from None


def _refuse_values(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f"`{name}` needs real values, and estimate runs on fake tensors, which have only shapes. "
        "Leave that step out, or use fusedlab.measure."
    ) from None


def _lstm_workspace_bytes(input: Tensor, output: Tensor) -> int:
    """What oneDNN saves for one layer and direction. On fake tensors, PyTorch says 0 bytes."""
    steps, batch, hidden = output.shape
    item, widest = input.element_size(), max(input.size(-1), hidden)
    rows, state_rows = steps * batch, 2 * (steps + 1) * batch
    areas = (
        rows * _padded(4 * hidden, item),  # the gates
        rows * _padded(hidden, item),
        *[state_rows * _padded(widest, item)] * 2,  # the states, by layer and by step
        state_rows * _padded(widest, _FLOAT),
        *[state_rows * hidden * _FLOAT] * 2,  # the cells
    )
    return sum(_round_up(area, _PAGE) for area in areas)


def _padded(width: int, item: int) -> int:
    """A row's bytes: whole cache lines, and never a multiple of 256 elements."""
    row = _round_up(width * item, _CACHE_LINE)
    return row + _CACHE_LINE * (row % (256 * item) == 0)


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step
