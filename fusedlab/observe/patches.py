"""Put the wrappers in place while anyone observes, and take them away afterwards."""

import inspect
import pkgutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch

from fusedlab.observe import internals, wrappers
from fusedlab.observe.calls import Op
from fusedlab.observe.interceptor import Interceptor
from fusedlab.observe.interrupts import interrupt_safe

_FUNCTION, _C = "torch.autograd.function", "torch:_C._autograd"
_as_op = partial(partial, wrappers.as_one_op)
# Each row: the owner, its attribute, the wrapper, and what goes unseen if the attribute is missing.
PATCHES: list[tuple[str, str, Callable[..., Any], str | None]] = [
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
    ("torch.nn:TransformerEncoder", "forward", wrappers.keep_fast_path, None),
    ("torch.nn:TransformerEncoderLayer", "forward", wrappers.keep_fast_path, None),
    ("torch.nn:MultiheadAttention", "forward", wrappers.keep_fast_path, None),
    ("threading:Thread", "start", wrappers.start_thread, "other threads"),
]
# From PyTorch 2.14 on, `Function.apply` is C code, which does not pass through its base class.
if not isinstance(vars(torch.autograd.Function)["apply"], classmethod):
    PATCHES += [
        ("torch.autograd:Function", "apply", wrappers.apply_function, "custom Functions"),
        (f"{_FUNCTION}:BackwardCFunction", "__init__", wrappers.make_ctx, None),
    ]

_lock = threading.Lock()
_users: list[Interceptor] = []
_undo = ExitStack()
_unseen: list[str] = []


@interrupt_safe
def observing(interceptor: Interceptor) -> Iterator[None]:
    """Show the interceptor what this thread does, and what the threads that it starts do."""
    try:
        with _lock:
            _users.append(interceptor)
            if len(_users) == 1:
                _install()
        for what in _unseen:
            interceptor.cannot_see(what)
        internals.swap_mode_stack(lambda modes: [*modes, interceptor])
        yield
    finally:
        interceptor.stop()
        with _lock:
            _users.remove(interceptor)
            if not _users:
                _undo.close()
        # By identity: the program may have left a mode of its own on top.
        internals.swap_mode_stack(lambda modes: [m for m in modes if m is not interceptor])


def _install() -> None:
    _unseen.clear()
    for path, name, wrapper, needed_for in PATCHES:
        try:
            owner = pkgutil.resolve_name(path)
            original = inspect.getattr_static(owner, name)
        except (AttributeError, ImportError):
            if needed_for:
                _unseen.append(f"{needed_for}, because this PyTorch has no {name}")
            continue
        if name in vars(owner):
            _undo.callback(setattr, owner, name, original)
        else:
            _undo.callback(delattr, owner, name)
        setattr(owner, name, _stand_in(original, wrapper, is_classmethod=name == "apply"))


def _stand_in(original: Any, wrapper: Callable[..., Any], is_classmethod: bool) -> Any:
    @internals.never_compiled(nor_callees=False)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if not is_classmethod and torch.compiler.is_compiling():
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    if is_classmethod:
        return classmethod(stand_in)
    return wraps(original)(stand_in) if inspect.isfunction(original) else stand_in
