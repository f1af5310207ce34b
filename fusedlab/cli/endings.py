"""The ways in which a run can end early, each of which still has to give a report."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import count
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from torch import Tensor
from torch.optim import Optimizer

from fusedlab.observe.files import files_open_for_writing
from fusedlab.observe.objects import STATEFUL, walk
from fusedlab.observe.places import Owner, owner_of
from fusedlab.observe.steps import after_each_step


class _Enough(BaseException):
    """Not an Exception, so that it passes the script's handlers as Ctrl-C would."""


@contextmanager
def stopping_after(
    steps: int | None,
    say: Callable[[str], None],
    each_step: Callable[..., AbstractContextManager[Any]] = after_each_step,
) -> Iterator[None]:
    """Unwind the script after so many steps. Where that cannot end it, exit on the spot."""
    taken = count(1)

    def stepped(by: object) -> None:
        if steps is None or (step := next(taken)) < steps:
            return
        if step == steps:
            kind = "optimizer " * isinstance(by, Optimizer)
            say(f"Stopped after {steps} {kind}step{'s' * (steps > 1)}.")
        has_threads = any(not each.daemon for each in threading.enumerate()[1:])
        if step > steps or has_threads or threading.current_thread().daemon:
            for file in files_open_for_writing():
                file.flush()
            os._exit(0)
        raise _Enough

    with suppress(_Enough), each_step(stepped):
        yield


@contextmanager
def before_sudden_exit(
    finish: Callable[[BaseException | None], int], on_sigterm: bool
) -> Iterator[None]:
    """`os._exit` runs no `finally`. `finish` gets the reason for the exit, and gives the status.

    SIGTERM is left alone unless asked for, since a handler cannot run while C code blocks.
    """
    exit_now, process = os._exit, os.getpid()

    def leave(status: int, reason: BaseException | None) -> NoReturn:
        try:
            if os.getpid() == process:  # and not a forked worker
                status = finish(reason)
        finally:
            exit_now(status)

    def terminated(number: int, _: Any) -> None:
        if signal.getsignal(number) is terminated:  # and not called by the script's own handler
            leave(128 + number, InterruptedError("SIGTERM"))

    os._exit = lambda status: leave(status, SystemExit(status) if status else None)
    if on_sigterm:
        signal.signal(signal.SIGTERM, terminated)
    try:
        yield
    finally:
        os._exit = exit_now
        if on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # until this rank has reported


@contextmanager
def ending_as_python_does() -> Iterator[Callable[[], None]]:
    """Gives a call that runs the script's exit handlers, and then frees its variables."""
    register, modules, handlers = atexit.register, set(sys.modules) - {"__main__"}, []

    def noting(function: Any, *args: Any, **kwargs: Any) -> Any:
        if owner_of(sys._getframe(1).f_code.co_filename) is Owner.USER:
            handlers.append(partial(function, *args, **kwargs))
        return register(function, *args, **kwargs)

    def end() -> None:
        while handlers:
            atexit.unregister((handler := handlers.pop()).func)
            with suppress(Exception):
                handler()
        for name in set(sys.modules) - modules:
            names = getattr(sys.modules[name], "__dict__", {})
            file = names.get("__file__")
            if isinstance(file, str) and os.path.isabs(file) and owner_of(file) is Owner.USER:
                names.update({key: None for key, value in names.items() if _holds_tensors(value)})

    atexit.register = noting  # type: ignore[assignment]
    try:
        yield end
    finally:
        atexit.register = register


def _holds_tensors(value: object) -> bool:
    """Other variables stay, since a library may yet call the script's functions."""
    is_code = issubclass(type(value), (type, ModuleType, FunctionType))
    found = () if is_code else walk({"": value}, limit=200)
    return any(issubclass(type(each.value), (Tensor, *STATEFUL)) for each in found)
