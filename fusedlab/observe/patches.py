"""Put the wrappers in place while anyone observes, and take them away afterwards."""

import inspect
import pkgutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial, wraps
from types import FunctionType
from typing import Any

import torch

from fusedlab.observe import children, internals, wrappers
from fusedlab.observe.calls import Op
from fusedlab.observe.interceptor import Economiser, Interceptor
from fusedlab.observe.interrupts import interrupt_safe

_FUNCTION, _C = "torch.autograd.function", "torch:_C._autograd"
_as_op = partial(partial, wrappers.as_one_op)
# Each row: the owner, its attribute, the wrapper, and what goes unseen if the attribute is missing.
Row = tuple[str, str, Callable[..., Any], str | None]
PATCHES: list[Row] = [
    ("torch.autograd", "_engine_run_backward", wrappers.run_backward, "backward passes"),
    (f"{_FUNCTION}:_SingleLevelFunction", "apply", wrappers.apply_function, "custom Functions"),
    (f"{_FUNCTION}:FunctionCtx", "mark_dirty", wrappers.mark_dirty, "custom Functions"),
    (_C, "_push_saved_tensors_default_hooks", wrappers.push_hooks, "saved-tensor hooks"),
    # Where this one is missing, a custom Function keeps a checkpoint's inputs.
    ("torch.utils.checkpoint", "_make_saved_tensor", wrappers.keep_checkpoint_input, None),
    ("torch.distributed", "_broadcast_coalesced", _as_op(Op.BROADCAST), None),
    (_C, "_unsafe_set_version_counter", _as_op(Op.RESET), None),
    ("torch:ScriptFunction", "__call__", _as_op("TorchScript"), "TorchScript"),
    ("torch:ScriptMethod", "__call__", _as_op("TorchScript"), "TorchScript"),
    ("threading:Thread", "start", wrappers.start_thread, "other threads"),
    ("multiprocessing.process:BaseProcess", "start", children.start_process, "other processes"),
    ("subprocess:Popen", "__init__", children.start_program, "other processes"),
]
# From PyTorch 2.14 on, `Function.apply` is C code, which does not pass through its base class.
if not isinstance(vars(torch.autograd.Function)["apply"], classmethod):
    PATCHES += [
        ("torch.autograd:Function", "apply", wrappers.apply_function, "custom Functions"),
        (f"{_FUNCTION}:BackwardCFunction", "__init__", wrappers.make_ctx, None),
    ]

_FAST_PATHS: list[Row] = [
    (f"torch.nn:{layer}", "forward", wrappers.keep_fast_path, None)
    for layer in ("TransformerEncoder", "TransformerEncoderLayer", "MultiheadAttention")
]


class Patches:
    """In place from the first user's entry to the last one's exit, on whichever threads."""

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
            setattr(owner, name, _stand_in(original, wrapper, is_classmethod=name == "apply"))


_for_observers, fast_paths_kept = Patches(PATCHES), Patches(_FAST_PATHS)


@interrupt_safe
def observing(interceptor: Interceptor) -> Iterator[None]:
    """Show the interceptor what this thread does, and what the threads that it starts do."""
    with _for_observers, fast_paths_kept:
        try:
            for what in _for_observers.unseen:
                interceptor.cannot_see(what)
            internals.swap_mode_stack(lambda modes: _with(interceptor, modes))
            yield
        finally:
            interceptor.stop()
            # By identity: the program may have left a mode of its own on top.
            internals.swap_mode_stack(lambda modes: [m for m in modes if m is not interceptor])


def _with(interceptor: Interceptor, modes: list[Any]) -> list[Any]:
    at = len(modes)
    while at and isinstance(modes[at - 1], Economiser):
        at -= 1
    return [*modes[:at], interceptor, *modes[at:]]


def _stand_in(original: Any, wrapper: Callable[..., Any], is_classmethod: bool) -> Any:
    is_compiling = torch.compiler.is_compiling

    @internals.never_compiled(nor_callees=False)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if not is_classmethod and is_compiling():
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    if is_classmethod:
        return classmethod(stand_in)
    if not inspect.isfunction(original):
        return stand_in
    # TorchScript reads the original's source, and looks its names up in the stand-in's globals.
    at_home = FunctionType(stand_in.__code__, original.__globals__, closure=stand_in.__closure__)
    return wraps(original)(at_home)
