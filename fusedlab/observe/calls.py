"""The function mode that shows an observer each call into PyTorch.

1. It is a function mode, since a dispatch mode or a saved-tensor hook hides the version error.
2. Every call goes on unchanged. The observer hears of it before and after.
3. An observer's own code runs hidden from every mode. An error in it becomes a blind spot.
4. What a function mode never sees, such as `Function.apply`, comes in through `patches.py`.
"""

import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusedlab.observe import internals, interrupts
from fusedlab.observe.internals import Node, never_compiled
from fusedlab.observe.objects import tensors_in as tensors_in

# These neither read nor write values, and they are most of the calls that a program makes.
_METADATA = frozenset(
    {"size", "dim", "numel", "stride", "element_size", "storage_offset", "__len__", "__hash__"}
    | {"is_contiguous", "is_floating_point", "is_complex", "requires_grad_", "_set_grad_enabled"}
    | {"_record_function_enter_new", "_record_function_exit", "_RecordFunction"}
)
_TENSOR_PROPERTIES = frozenset({"data", "grad", "T", "mT", "H", "mH", "real", "imag"})
BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class Op(StrEnum):
    """The names of the operations that get special treatment. Others keep PyTorch's name."""

    BACKWARD = "backward"
    BROADCAST = "broadcast_buffers"
    DATA = ".data"
    DETACH = "detach_"
    GRAD = ".grad"
    REGISTER_HOOK = "register_hook"
    SET_DATA = ".data ="
    SET_GRAD = ".grad ="
    SET_ITEM = "__setitem__"
    RESET = "version reset"
    OUTSIDE = "a write from outside PyTorch"
    UNSEEN = "unseen write"


COMPILED = "CompiledFunction"  # the name of a compiled region's autograd Function


@dataclass(slots=True)
class Call:
    """One call into PyTorch.

    Inner calls are seen too in a custom "function" and in a "backward". An "op" touches only its
    arguments, while "opaque" code, such as TorchScript, may touch any tensor.
    """

    name: str
    kind: Literal["op", "opaque", "function", "backward"]
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Tensor]
    notes: Any = None  # what the observer wants to remember from `before` to `after`

    @property
    def is_compiled(self) -> bool:
        return self.name.startswith(COMPILED)


class Observer:
    """The events that a tool can handle. Methods run one at a time, hidden from every mode."""

    needs_plain_saves = False  # if so, `lean` leaves each saved tensor in its node

    def before(self, call: Call) -> None:
        """The call is about to run."""

    def after(self, call: Call, result: Any) -> None:
        """The call has returned."""

    def failed(self, call: Call, error: BaseException) -> None:
        """The call has raised."""

    def marked_dirty(self, ctx: Node) -> None:
        """A custom Function declares a write."""

    def unseen_function(self, ctx: Node) -> None:
        """A custom Function is about to run, with no `before` and no `after`."""

    def unseen_backward(self) -> None:
        """A thread that is older than this observer runs a backward pass."""

    def kept(self, tensor: Tensor, holder: object) -> None:
        """A checkpoint keeps its input, with a version check, for as long as `holder` lives."""

    def packed(self, tensor: Tensor) -> Any:
        """A saved-tensor hook takes the tensor. The result comes back to `unpacked`."""

    def hook_returned(self, token: Any, content: object) -> None:
        """The pack hook has returned `content`. `token` is what `packed` returned."""

    def unpacked(self, token: Any, tensor: Tensor) -> Any:
        """A saved-tensor hook hands this tensor to backward. A result takes its place."""


@lru_cache(maxsize=4096)
def op_name(func: Callable[..., Any]) -> str | None:
    """A call's name, such as "relu_", ".data" or ".data =". None if it only reads metadata."""
    name = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        if attribute not in _TENSOR_PROPERTIES:
            return None
        return f".{attribute}" if name == "__get__" else f".{attribute} ="
    name = name.partition(".")[0]  # torch.ops names the overload too
    return None if name in _METADATA else name


_all: "weakref.WeakSet[Interceptor]" = weakref.WeakSet()


class _Waiting(threading.local):
    """This thread's interceptors that are in the middle of a call of `backward` or `grad`.

    PyTorch takes a mode off its stack while the mode handles a call. `patches.run_backward` puts
    these back, so that they see what happens inside backward.
    """

    interceptors: tuple["Interceptor", ...] = ()


waiting = _Waiting()


class RecomputeMode(TorchFunctionMode):
    """A mode that changes what is saved, and not what is computed. Interceptors go beneath it."""

    def before_unseen_code(self, tensors: list[Tensor]) -> None:
        """A custom Function or TorchScript will get these tensors, and may pass them to C++."""


class Interceptor(TorchFunctionMode):
    """The function mode that reports each call to one observer."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self.observer = observer
        self.active = True
        self.blind_spots: list[str] = []
        self.threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self.first_thread = threading.current_thread()
        self.threads_started = 0
        self._lock = threading.RLock()
        _all.add(self)

    @never_compiled(nor_callees=False)
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        return self._intercept(func, args, kwargs)

    @never_compiled(nor_callees=True)
    def _intercept(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = op_name(func)
        if name is None or not self.active or torch.jit.is_tracing():
            return func(*args, **kwargs)
        if func not in BACKWARDS:
            tensors = tensors_in((*args, *kwargs.values()))
            return self.run(Call(name, "op", func, args, kwargs, tensors))
        outer = waiting.interceptors
        waiting.interceptors = (self, *outer)
        try:
            return func(*args, **kwargs)
        finally:
            waiting.interceptors = outer

    @never_compiled(nor_callees=False)
    @interrupts.holds_interrupts
    def run(self, call: Call) -> Any:
        self.tell(self.observer.before, call)
        try:
            result = call.func(*call.args, **call.kwargs)
        except BaseException as error:
            self.tell(self.observer.failed, call, error)
            raise
        self.tell(self.observer.after, call, result)
        interrupts.deliver()
        return result

    @never_compiled(nor_callees=True)
    @interrupts.holds_interrupts
    def tell(self, method: Callable[..., Any], *args: Any) -> Any:
        """Run an observer's method, hidden from every mode. An error is a blind spot (rule 3)."""
        if not self.active:
            return None
        try:
            with self._lock, internals.no_function_modes(), internals.no_dispatch_modes():
                return method(*args)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            self.cannot_see(f"some of the run, because of {type(error).__name__}: {reason}")
            return None

    def cannot_see(self, what: str) -> None:
        if what not in self.blind_spots and len(self.blind_spots) < 20:
            self.blind_spots.append(what)

    def follows_this_thread(self) -> bool:
        thread = threading.current_thread()
        return thread is self.first_thread or thread in self.threads

    def stop(self) -> None:
        with self._lock:  # another thread may be in the middle of `tell`
            self.active = False


def watching() -> list[Interceptor]:
    """The interceptors that would see a call made now, on this thread."""
    modes = internals.mode_stack() if _all else ()
    return [mode for mode in modes if isinstance(mode, Interceptor) and mode.active]


def needs_plain_saves() -> bool:
    """Whether an observer that would see a call made now has to find each save in its node."""
    return bool(_all) and any(each.observer.needs_plain_saves for each in watching())


def active_interceptors() -> list[Interceptor]:
    """The active interceptors of all threads, even those that are off the mode stack just now."""
    return [each for each in list(_all) if each.active]


def _stop_in_child() -> None:
    for interceptor in _all:
        interceptor.active = False  # a DataLoader's worker has nobody to report to


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
