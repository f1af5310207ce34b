"""The function mode that shows an observer each call.

A dispatch mode or a saved-tensor hook would see more, but each hides the version error itself.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusedlab.observe import internals, interrupts
from fusedlab.observe.calls import Call, Observer, op_name, tensors_in
from fusedlab.observe.internals import never_compiled

_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_all: "weakref.WeakSet[Interceptor]" = weakref.WeakSet()


class _Waiting(threading.local):
    """PyTorch takes a mode off its stack for the length of a call. These want to see backward."""

    interceptors: tuple["Interceptor", ...] = ()


waiting = _Waiting()


class Economiser(TorchFunctionMode):
    """A mode that changes what is saved, and not what is computed. Interceptors go beneath it."""


class Interceptor(TorchFunctionMode):
    """Passes every call on unchanged. A fault in the observer becomes a blind spot, no more."""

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
        if func not in _BACKWARDS:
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
        """Run some of the observer's code where it can neither be seen nor do harm."""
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

    def stop(self) -> None:
        with self._lock:  # another thread may be in the middle of telling
            self.active = False


def watching() -> list[Interceptor]:
    """The interceptors that would see a call made now, on this thread."""
    modes = internals.mode_stack() if _all else ()
    return [mode for mode in modes if isinstance(mode, Interceptor) and mode.active]


def needs_plain_saves() -> bool:
    """Whether an observer that would see a call made now has to find each save in its node."""
    return bool(_all) and any(each.observer.needs_plain_saves for each in watching())


def at_work() -> list[Interceptor]:
    """The interceptors of this thread, whether they are on the stack or not."""
    others = strangers()
    return [each for each in list(_all) if each.active and each not in others]


def strangers() -> list[Interceptor]:
    """The interceptors at work that have never heard of this thread."""
    thread = threading.current_thread()
    return [
        each
        for each in list(_all)
        if each.active and thread is not each.first_thread and thread not in each.threads
    ]


def _stop_in_child() -> None:
    for interceptor in _all:
        interceptor.active = False  # a DataLoader's worker has nobody to report to


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
