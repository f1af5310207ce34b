"""Ctrl-C at any moment leaves PyTorch as it was.

Python raises KeyboardInterrupt between any two instructions, so also halfway through a `finally`,
or inside a callback from C++ that must not throw. There we hold it back until the next safe point.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from types import CodeType, FrameType
from typing import Any, Generic, ParamSpec, TypeVar

from torch.overrides import handle_torch_function

from fusedlab.observe import internals
from fusedlab.observe.internals import F
from fusedlab.observe.places import Owner, owner_of

P = ParamSpec("P")
T = TypeVar("T")

# It takes a mode off the stack. Cut short, it would put that back after our cleaning up.
_held: set[CodeType] = {handle_torch_function.__code__}
_waiting: list["_Guard[Any]"] = []


def holds_interrupts(function: F) -> F:
    """An interrupt waits for `deliver` while this runs, except in the user's code under it."""
    _held.add(function.__code__)
    return function


@internals.never_compiled(nor_callees=True)
def deliver() -> None:
    """A safe point."""
    if _waiting and threading.current_thread() is threading.main_thread():
        _waiting.pop().pass_on()


def interrupt_safe(generator: Callable[P, Iterator[T]]) -> Callable[P, AbstractContextManager[T]]:
    """`contextmanager`, where setting up and cleaning up are never cut short.

    After an interrupt it also takes off any mode or hook that the block left on this thread.
    """
    manager = contextmanager(generator)
    return wraps(generator)(lambda *args, **kwargs: _Guard(manager(*args, **kwargs)))


class _Guard(Generic[T]):
    def __init__(self, manager: AbstractContextManager[T]) -> None:
        self._manager = manager
        self._outer: Any = None  # the handler that ours stands in for
        self._is_due = self._was_interrupted = False

    def __enter__(self) -> T:
        with internals.naming_what_is_missing():
            self._restore = internals.thread_state_restorer()
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and callable(outer := signal.getsignal(signal.SIGINT)):
            self._outer = outer
            signal.signal(signal.SIGINT, self._handle)
        try:
            value = self._manager.__enter__()
        except BaseException:
            self._stand_down()
            raise
        while self._is_due:
            try:
                self.pass_on()
            except BaseException as error:
                self.__exit__(type(error), error, error.__traceback__)
                raise
        return value

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool | None:
        try:
            return self._manager.__exit__(kind, error, traceback)
        finally:
            if self._was_interrupted or kind is KeyboardInterrupt:
                self._restore()
            self._stand_down()

    def pass_on(self) -> None:
        """To the handler outside ours. With no frame, another guard takes it for a safe point."""
        self._is_due, self._was_interrupted = False, True
        self._outer(signal.SIGINT, None)

    def _stand_down(self) -> None:
        if self._outer and signal.getsignal(signal.SIGINT) == self._handle:
            signal.signal(signal.SIGINT, self._outer)
        if self in _waiting:
            _waiting.remove(self)
            self._is_due = True
        if self._is_due:
            self.pass_on()

    def _handle(self, _: int, frame: FrameType | None) -> None:
        frames = list(_outwards(frame or sys._getframe()))
        if any(f.f_code in _EDGES and f.f_locals["self"] is self for f in frames):
            self._is_due = True
        elif frame and _is_held(frames) and not _waiting:  # a second Ctrl-C does not wait
            _waiting.append(self)
        else:
            _waiting.clear()
            self.pass_on()


_EDGES = (_Guard.__enter__.__code__, _Guard.__exit__.__code__)


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_held(frames: list[FrameType]) -> bool:
    # A handler of another signal, such as a timer's, may have sent this one. It runs on top of
    # whatever it interrupted, and that is what counts.
    handlers = {getattr(signal.getsignal(each), "__code__", None) for each in signal.Signals}
    for frame in (frame for frame in frames if frame.f_code not in handlers):
        if frame.f_code in _held or owner_of(frame.f_code.co_filename) is Owner.USER:
            return frame.f_code in _held
    return False
