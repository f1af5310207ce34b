"""Writes through NumPy or a raw pointer, which never call PyTorch.

1. While a saved tensor's memory is exported, `sys.settrace` follows the user's lines, and the
   checksum is compared after each.
2. The write gets an interval in place of a line if another thread has run, if a debugger is
   tracing, or if the comparisons have taken too much of the run's time.
"""

import contextlib
import sys
import threading
import time
from types import CodeType, FrameType
from typing import Any

from fusedlab.faults.detectors.base import Detector
from fusedlab.observe.calls import Call, Op
from fusedlab.observe.places import Owner, Place, owner_of

_FREE_SECONDS = 0.2
_SHARE = 0.15  # of the run's time that the comparisons may take


class NumpyWrites(Detector):
    def start(self) -> None:
        self._thread = threading.get_ident()
        self._began, self._spent = time.perf_counter(), 0.0
        self._longest = 0.0  # the slowest comparison is not counted: it may have run the GC
        self._on = False
        self._since: Place | None = None
        self._exact = True
        self._threads_started = 0
        self._clocks: dict[int | None, int | None] = {}

    def after(self, call: Call, result: Any) -> None:
        if self._on or not self.trace.exported:
            return
        if sys.gettrace() or threading.get_ident() != self._thread:
            return
        self._is_alone()  # reads the other threads' clocks
        self._on, self._since, self._exact = True, call.notes.place, self._is_alone()
        self._set_tracer(self._on_line)

    def stop(self) -> None:
        if self._on and sys.gettrace() == self._on_line:
            self._set_tracer(None)
        self._on = False

    def _set_tracer(self, tracer: Any) -> None:
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if owner_of(frame.f_code.co_filename) is Owner.USER:
                frame.f_trace = tracer
            frame = frame.f_back
        sys.settrace(tracer)

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self._on or not _is_written_by_user(frame.f_code):
            return None
        now = time.perf_counter()
        if self._spent - self._longest > _FREE_SECONDS + _SHARE * (now - self._began):
            self._exact = False
        else:
            self.interceptor.tell(self._compare, frame.f_back if event == "return" else frame)
            took = time.perf_counter() - now
            self._spent, self._longest = self._spent + took, max(self._longest, took)
        return self._on_line if self._on else None

    def _compare(self, next_frame: FrameType | None) -> None:
        trace, alone = self.trace, self._is_alone()
        place = self.locator.here(next_frame) if next_frame else None
        for storage in list(trace.exported):
            if not storage.saves:
                trace.exported.discard(storage)
            elif storage.has_new_values():
                if self._exact and alone:
                    trace.uncounted_write(storage, Op.OUTSIDE, self._since)
                else:
                    trace.uncounted_write(storage, Op.OUTSIDE, None, between=(self._since, place))
        self._since, self._exact = place, alone
        if not trace.exported:
            self.stop()

    def _is_alone(self) -> bool:
        """Whether no other thread of the program can have written since the last comparison."""
        started, self._threads_started = self._threads_started, self.interceptor.threads_started
        ignored = (threading.current_thread(), threading.main_thread())
        others = [
            thread
            for thread in threading.enumerate()
            if thread in self.interceptor.threads or not (thread.daemon or thread in ignored)
        ]
        before, self._clocks = self._clocks, {t.native_id: _cpu_time(t) for t in others}
        return started == self._threads_started and all(
            clock is not None and clock == before.get(key) for key, clock in self._clocks.items()
        )


def _is_written_by_user(code: CodeType) -> bool:
    """Whether this is the user's code, and no generated method of a dataclass or named tuple."""
    is_generated = code.co_filename == "<string>" and code.co_name.startswith(("__", "<lambda>"))
    return owner_of(code.co_filename) is Owner.USER and not is_generated


def _cpu_time(thread: threading.Thread) -> int | None:
    """A thread's CPU time, if known. If that stands still, the thread has only waited."""
    if sys.platform == "linux" and thread.native_id and thread is not threading.current_thread():
        # Linux's clock for a thread id. pthread_getcpuclockid can crash on a thread that has ended.
        with contextlib.suppress(OSError):
            return time.clock_gettime_ns(~thread.native_id << 3 | 6)
    return None
