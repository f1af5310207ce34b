"""The ways in which a run can end early, each of which still has to give a report."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, NoReturn

from fusedlab.observe.steps import after_each_step


class _Enough(BaseException):
    """Not an Exception, so that it passes the script's handlers as Ctrl-C would."""


@contextmanager
def stopping_after(steps: int | None, say: Callable[[str], None]) -> Iterator[None]:
    """Unwind the script after so many steps. Where that cannot end it, exit on the spot."""
    taken = count(1)

    def stepped(_: object) -> None:
        if steps is None or (step := next(taken)) < steps:
            return
        if step == steps:
            say(f"Stopped after {steps} optimizer step{'s' * (steps > 1)}.")
        has_threads = any(not each.daemon for each in threading.enumerate()[1:])
        if step > steps or has_threads or threading.current_thread().daemon:
            os._exit(0)
        raise _Enough

    with suppress(_Enough), after_each_step(stepped):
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
