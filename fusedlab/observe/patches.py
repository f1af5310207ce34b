"""The ways into PyTorch that a function mode never sees, wrapped while anyone observes.

1. `PATCHES` has a row for each function. Its wrapper takes the original as its first argument.
2. The wrappers go in when the first observer starts, and come out when the last one stops.
3. Backward reaches the observers here, in `run_backward`, as one call of the kind "backward".
4. If this PyTorch lacks a function, its row is skipped. The row names the blind spot, if any.
"""

import inspect
import os
import pkgutil
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial, wraps
from itertools import chain
from multiprocessing.process import BaseProcess
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fusedlab.observe import internals
from fusedlab.observe.calls import (
    Call,
    Interceptor,
    Op,
    RecomputeMode,
    active_interceptors,
    waiting,
    watching,
)
from fusedlab.observe.internals import never_compiled
from fusedlab.observe.interrupts import interrupt_safe
from fusedlab.observe.objects import tensors_in
from fusedlab.observe.saved_hooks import Hooks, observed

Original = Callable[..., Any]
# The processes that these modules start never run backward.
_HELPERS = ("torch.utils.data.", "torch._inductor.", "multiprocessing.managers")
_LAUNCHERS = ("python", "torchrun", "accelerate", "deepspeed", "mpirun", "srun")


@never_compiled(nor_callees=False)
def _run_observed(
    watchers: list[Interceptor], name: str, kind: Any, func: Original, args: Any, kwargs: Any
) -> Any:
    if not watchers:
        return func(*args, **kwargs)

    @never_compiled(nor_callees=False)
    def inner(*args: Any, **kwargs: Any) -> Any:
        return _run_observed(watchers[1:], name, kind, func, args, kwargs)

    tensors = tensors_in((*args, *kwargs.values()))
    return watchers[0].run(Call(name, kind, inner, args, kwargs, tensors))


def run_backward(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Run the engine as an observed call (rule 3).

    The modes go back on the stack, so that hooks, custom backwards and recomputation are seen.
    """
    returning, waiting.interceptors = waiting.interceptors, ()
    old = internals.swap_mode_stack(lambda modes: [*modes, *returning])
    try:
        if not (watchers := watching()):
            for interceptor in active_interceptors():
                if not interceptor.follows_this_thread():
                    interceptor.tell(interceptor.observer.unseen_backward)
        return _run_observed(watchers, Op.BACKWARD, "backward", original, args, kwargs)
    finally:
        internals.swap_mode_stack(lambda _: old)
        waiting.interceptors = returning


@never_compiled(nor_callees=False)
def apply_function(original: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
    apply = original.__get__(None, cls)
    _tell_recompute_modes(args, kwargs)
    if not (watchers := watching()) and internals.is_compiled_graph(cls):
        # From PyTorch 2.16 on, a compiled graph runs with all modes off the stack.
        watchers = [each for each in active_interceptors() if each.follows_this_thread()]
    return _run_observed(watchers, f"{cls.__name__}.apply", "function", apply, args, kwargs)


@never_compiled(nor_callees=False)
def run_script(original: Original, *args: Any, **kwargs: Any) -> Any:
    _tell_recompute_modes(args, kwargs)
    return as_one_op("TorchScript", original, *args, **kwargs)


@never_compiled(nor_callees=True)
def _tell_recompute_modes(args: Any, kwargs: Any) -> None:
    for mode in internals.mode_stack():
        if isinstance(mode, RecomputeMode):
            mode.before_unseen_code(tensors_in((*args, *kwargs.values())))


@never_compiled(nor_callees=True)
def make_ctx(original: Original, ctx: Any, *args: Any) -> None:
    """Report a custom Function that got past `apply_function`, as its ctx is made.

    That happens through a name that was bound to the C `apply` before the recording.
    """
    original(ctx, *args)
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name in ("patched", "_fn"):  # ours, and the compiler's
        frame = frame.f_back
    if frame is None or frame.f_globals is not globals():
        for interceptor in watching():
            interceptor.tell(interceptor.observer.unseen_function, ctx)


@never_compiled(nor_callees=True)
def mark_dirty(original: Original, ctx: Any, *tensors: Tensor) -> None:
    for interceptor in watching():
        interceptor.tell(interceptor.observer.marked_dirty, ctx)
    original(ctx, *tensors)


@never_compiled(nor_callees=True)
def keep_checkpoint_input(original: Original, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    holder = original(tensor, *args, **kwargs)
    for interceptor in watching():
        interceptor.tell(interceptor.observer.kept, tensor, holder)
    return holder


@never_compiled(nor_callees=True)
def push_hooks(original: Original, pack: Original, unpack: Original) -> None:
    interceptors = watching()
    if not interceptors or isinstance(pack, torch.fx.GraphModule):  # the compiler inlines those
        return original(pack, unpack)
    return original(*observed(Hooks(pack, unpack), interceptors))


def start_thread(original: Original, thread: threading.Thread) -> None:
    """Give a new thread the interceptors of the one that starts it, as modes are per thread."""
    if interceptors := watching():
        run = thread.run

        def observed_run() -> None:
            del thread.run
            internals.swap_mode_stack(lambda _: list(interceptors))
            try:
                run()
            finally:
                internals.swap_mode_stack(lambda _: [])

        thread.run = observed_run  # type: ignore[method-assign]
        for interceptor in interceptors:
            interceptor.threads.add(thread)
            interceptor.threads_started += 1
    original(thread)


@never_compiled(nor_callees=False)
def as_one_op(name: str, original: Original, *args: Any, **kwargs: Any) -> Any:
    """Show the observers one "opaque" call, and none of the calls inside it."""
    interceptors = watching()
    old = internals.swap_mode_stack(lambda modes: [m for m in modes if m not in interceptors])
    try:
        return _run_observed(interceptors, name, "opaque", original, args, kwargs)
    finally:
        internals.swap_mode_stack(lambda _: old)


@never_compiled(nor_callees=False)
def keep_fast_path(original: Original, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run an attention layer in evaluation without our modes, or it would leave its fast path."""
    operands = chain(tensors_in(args[:1]), module.parameters())
    if module.training or (torch.is_grad_enabled() and any(t.requires_grad for t in operands)):
        return original(module, *args, **kwargs)
    old = internals.swap_mode_stack(lambda ms: [m for m in ms if not isinstance(m, RecomputeMode)])
    try:
        return as_one_op(type(module).__name__, partial(original, module), *args, **kwargs)
    finally:
        internals.swap_mode_stack(lambda _: old)


def start_process(original: Original, process: BaseProcess) -> None:
    _cannot_see_child()
    original(process)


def start_program(
    original: Original, popen: "subprocess.Popen[Any]", *args: Any, **kwargs: Any
) -> None:
    original(popen, *args, **kwargs)
    words = popen.args if isinstance(popen.args, (list, tuple)) else str(popen.args).split()
    if any(os.path.basename(str(word)).startswith(_LAUNCHERS) for word in words[:1]):
        _cannot_see_child()


def _cannot_see_child() -> None:
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    if any(module.startswith(_HELPERS) for module in callers):
        return
    for interceptor in watching():
        interceptor.cannot_see(
            "the processes that the program starts. If they train, put `with fusedlab.watch():` "
            "around what they run, or launch them with `torchrun -m fusedlab explain`"
        )


_FUNCTION, _C = "torch.autograd.function", "torch:_C._autograd"
_as_op = partial(partial, as_one_op)
# Each row: the owner, its attribute, the wrapper, and what goes unseen if the attribute is missing.
Row = tuple[str, str, Callable[..., Any], str | None]
_FOR_OBSERVERS: list[Row] = [
    ("torch.autograd", "_engine_run_backward", run_backward, "backward passes"),
    (f"{_FUNCTION}:FunctionCtx", "mark_dirty", mark_dirty, "custom Functions"),
    (_C, "_push_saved_tensors_default_hooks", push_hooks, "saved-tensor hooks"),
    # Where this one is missing, a custom Function keeps a checkpoint's inputs.
    ("torch.utils.checkpoint", "_make_saved_tensor", keep_checkpoint_input, None),
    ("torch.distributed", "_broadcast_coalesced", _as_op(Op.BROADCAST), None),
    (_C, "_unsafe_set_version_counter", _as_op(Op.RESET), None),
    ("threading:Thread", "start", start_thread, "other threads"),
    ("multiprocessing.process:BaseProcess", "start", start_process, "other processes"),
    ("subprocess:Popen", "__init__", start_program, "other processes"),
]
_FOR_EVERY_MODE: list[Row] = [
    (f"{_FUNCTION}:_SingleLevelFunction", "apply", apply_function, "custom Functions"),
    ("torch:ScriptFunction", "__call__", run_script, "TorchScript"),
    ("torch:ScriptMethod", "__call__", run_script, "TorchScript"),
    ("torch.nn:TransformerEncoder", "forward", keep_fast_path, None),
    ("torch.nn:TransformerEncoderLayer", "forward", keep_fast_path, None),
    ("torch.nn:MultiheadAttention", "forward", keep_fast_path, None),
]
# From PyTorch 2.14 on, `Function.apply` is C code, which does not pass through its base class.
if not isinstance(vars(torch.autograd.Function)["apply"], classmethod):
    _FOR_EVERY_MODE += [("torch.autograd:Function", "apply", apply_function, "custom Functions")]
    _FOR_OBSERVERS += [(f"{_FUNCTION}:BackwardCFunction", "__init__", make_ctx, None)]
PATCHES = [*_FOR_OBSERVERS, *_FOR_EVERY_MODE]


class Patches:
    """Installs its rows at the first `__enter__` on any thread, until the last exit (rule 2)."""

    def __init__(self, rows: list[Row]) -> None:
        self.unseen: list[str] = []
        self._rows, self._users = rows, 0
        self._lock, self._undo = threading.Lock(), ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._install()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    def _install(self) -> None:
        self.unseen.clear()
        for path, name, wrapper, needed_for in self._rows:
            try:
                owner = pkgutil.resolve_name(path)
                original = inspect.getattr_static(owner, name)
            except (AttributeError, ImportError):
                if needed_for:
                    self.unseen.append(f"{needed_for}, because this PyTorch has no {name}")
                continue
            if name in vars(owner):
                self._undo.callback(setattr, owner, name, original)
            else:
                self._undo.callback(delattr, owner, name)
            setattr(owner, name, _wrapped(original, wrapper, is_classmethod=name == "apply"))


_for_observers, for_every_mode = Patches(_FOR_OBSERVERS), Patches(_FOR_EVERY_MODE)


@interrupt_safe
def observing(interceptor: Interceptor) -> Iterator[None]:
    """Show the interceptor what this thread does, and what the threads that it starts do."""
    with _for_observers, for_every_mode:
        try:
            for what in (*_for_observers.unseen, *for_every_mode.unseen):
                interceptor.cannot_see(what)
            internals.swap_mode_stack(lambda modes: _with(interceptor, modes))
            yield
        finally:
            interceptor.stop()
            # Remove ours, and not the top one: the program may have left a mode of its own.
            internals.swap_mode_stack(lambda modes: [m for m in modes if m is not interceptor])


def _with(interceptor: Interceptor, modes: list[Any]) -> list[Any]:
    """The mode stack with the interceptor added, beneath any `RecomputeMode` at its top."""
    at = len(modes)
    while at and isinstance(modes[at - 1], RecomputeMode):
        at -= 1
    return [*modes[:at], interceptor, *modes[at:]]


def _wrapped(original: Any, wrapper: Callable[..., Any], is_classmethod: bool) -> Any:
    is_compiling = torch.compiler.is_compiling

    @internals.never_compiled(nor_callees=False)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if not is_classmethod and is_compiling():
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    if is_classmethod:
        return classmethod(patched)
    if not inspect.isfunction(original):
        return patched
    # TorchScript reads the original's source, and looks its names up in the wrapper's globals.
    at_home = FunctionType(patched.__code__, original.__globals__, closure=patched.__closure__)
    return wraps(original)(at_home)
