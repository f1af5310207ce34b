"""Ctrl-C at any moment leaves PyTorch as it was.

Python raises KeyboardInterrupt between any two instructions, so also halfway through a `finally`,
or inside a callback from C++ that must not throw. So an interrupt is sometimes deferred:

1. During the setup or cleanup of an `interrupt_safe` context manager, it waits until that is done.
2. Inside such a block, in a function marked `holds_interrupts`, it waits for the next `deliver`.
   It does not wait in the user's code, nor if it is the second Ctrl-C.
3. After an interrupt, the thread's modes, hooks and grad mode are put back as the block found them.
4. Under `libraries_survive_interrupts`, it waits for an import to finish.
"""

import _thread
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

# The functions of rule 2. `handle_torch_function` takes a mode off the stack, and if it were
# interrupted it would put that mode back after our cleanup.
_held: set[CodeType] = {handle_torch_function.__code__}
_exits: set[CodeType] = set()
_waiting: list["_Guard[Any]"] = []


def holds_interrupts(function: F) -> F:
    """Defer an interrupt in this function, but not in user code that it calls (rule 2)."""
    _held.add(function.__code__)
    return function


def ends_a_block(function: F) -> F:
    """Mark an `__exit__` that calls that of an `interrupt_safe` block as part of it (rule 1)."""
    _exits.add(function.__code__)
    return function


@internals.never_compiled(nor_callees=True)
def deliver() -> None:
    """Raise the deferred interrupt, if there is one. Call it where that is safe (rule 2)."""
    if _waiting and threading.current_thread() is threading.main_thread():
        _waiting.pop().pass_on()


def interrupt_safe(generator: Callable[P, Iterator[T]]) -> Callable[P, AbstractContextManager[T]]:
    """`contextmanager`, where setting up and cleaning up are never cut short.

    After an interrupt it also takes off any mode or hook that the block left on this thread.
    """
    manager = contextmanager(generator)
    return wraps(generator)(lambda *args, **kwargs: _Guard(manager(*args, **kwargs)))


@contextmanager
def libraries_survive_interrupts() -> Iterator[None]:
    """After Ctrl-C in this block, the same code can run again in the same process.

    A package that is cut off in its import stays half made, so the interrupt waits for the import.
    And Ctrl-C also ends Inductor's C++ compiler, whose failure it would remember.
    """
    outer, depth, is_due = signal.getsignal(signal.SIGINT), _imports_under_way(), False
    if threading.current_thread() is not threading.main_thread() or not callable(outer):
        yield
        return

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal is_due
        if is_due := _imports_under_way() > depth:
            threading.Timer(0.02, lambda: _thread.interrupt_main() if is_due else None).start()
        else:
            outer(number, frame)

    signal.signal(signal.SIGINT, handle)
    try:
        try:
            yield
        finally:
            was_due, is_due = is_due, False
            signal.signal(signal.SIGINT, outer)
            if was_due:
                outer(signal.SIGINT, None)
    except KeyboardInterrupt:
        internals.forget_compiled_kernels()
        raise


def _imports_under_way() -> int:
    return sum(frame.f_code.co_name == "_find_and_load" for frame in _outwards(sys._getframe()))


class _Guard(Generic[T]):
    """Wraps a context manager, and handles SIGINT for as long as it is open (rules 1 to 3)."""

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
        """Call the handler that ours replaced. To another guard, no frame means a safe point."""
        self._is_due, self._was_interrupted = False, True
        self._outer(signal.SIGINT, None)

    def _stand_down(self) -> None:
        if self._outer and (handler := signal.getsignal(signal.SIGINT)) == self._handle:
            signal.signal(signal.SIGINT, self._outer)
        elif self._outer:  # as with generators, a block that began later may end later
            while isinstance(guard := getattr(handler, "__self__", None), _Guard):
                if (handler := guard._outer) == self._handle:
                    guard._outer = self._outer
        if self in _waiting:
            _waiting.remove(self)
            self._is_due = True
        if self._is_due:
            self.pass_on()

    def _handle(self, _: int, frame: FrameType | None) -> None:
        frames = list(_outwards(frame or sys._getframe()))
        is_ending = frame is not None and any(each.f_code in _exits for each in frames)
        if is_ending or any(f.f_code in _EDGES and f.f_locals["self"] is self for f in frames):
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
