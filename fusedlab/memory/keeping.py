"""The line that keeps a tensor: follow the user's lines until one changes the holder."""

import sys
from collections.abc import Callable, Sized
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from fusedlab.memory.holders import Root, objects_to
from fusedlab.observe import internals
from fusedlab.observe.objects import SEQUENCES, Found, attributes
from fusedlab.observe.places import Locator, Owner, Place, owner_of
from fusedlab.observe.variables import user_frames, variables_of

_MOST_LINES = 50_000  # in all, since tracing is slow


@dataclass
class _Probe:
    read: Callable[[FrameType], object]  # None if the holder is out of this frame's sight
    state: object = None


class LineFollower:
    """It does nothing under a debugger or a coverage tool, which need `sys.settrace` too."""

    def __init__(self) -> None:
        self.kept_at: dict[str, Place | None] = {}
        self._probes: dict[str, _Probe] = {}
        self._locator, self._lines_left = Locator(), _MOST_LINES
        self._last: Place | None = None
        self._functions: set[CodeType] = set()  # whose variables a probe reads
        self._tracer = self._trace

    def follow(self, name: str, holder: Found) -> None:
        if (
            name in self.kept_at
            or not self._lines_left
            or sys.gettrace() not in (None, self._tracer)
        ):
            return
        self.kept_at[name] = None
        if isinstance(holder.key, Root) and isinstance(holder.key.scope, CodeType):
            self._functions.add(holder.key.scope)
        probe = self._probes[name] = _Probe(_reader(holder))
        for frame in reversed(list(user_frames())):
            probe.state = probe.read(frame) or probe.state
            frame.f_trace = self._tracer
        self._last = self._locator.here()
        sys.settrace(self._tracer)

    def stop_if_done(self) -> None:
        if not self._probes:
            self.stop()

    def stop(self) -> None:
        self._probes.clear()
        self._functions.clear()
        if sys.gettrace() is self._tracer:
            sys.settrace(None)
            for frame in user_frames():
                frame.f_trace = None
                _forget_locals(frame)

    @internals.never_compiled(nor_callees=True)
    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        if frame.f_code in self._functions:
            _ = frame.f_locals  # before Python 3.13 a copy, which must not keep old values alive
        if not self._probes or owner_of(frame.f_code.co_filename) is not Owner.USER:
            return None
        with internals.no_function_modes():
            for name, probe in list(self._probes.items()):
                state = probe.read(frame)
                if state and probe.state and _has_kept(probe.state, state):
                    self.kept_at[name] = self._last
                    del self._probes[name]
                probe.state = state or probe.state
        running = frame.f_back if event == "return" else frame
        self._last = self._locator.here(running) if running else None
        self._lines_left = max(self._lines_left - 1, 0)
        if self._probes and self._lines_left:
            return self._tracer
        self._probes.clear()
        return None


def _has_kept(before: Any, now: Any) -> bool:
    return now[0] > before[0] if len(now) == 1 else now != before


def _reader(holder: Found) -> Callable[[FrameType], object]:
    """A container's length, or else the tensor that stands under the holder's name."""
    if issubclass(type(holder.value), (dict, *SEQUENCES)) and type(holder.value) is not tuple:
        return _length_of([holder.value])
    if hasattr(type(holder.value), "cache_info"):
        cache = holder.value
        return lambda _: (cache.cache_info().currsize,)
    key = holder.key
    if isinstance(key, Root):
        scope = key.scope
        if isinstance(scope, CodeType):
            return lambda f: _identity(f.f_locals.get(key.name)) if f.f_code is scope else None
        return lambda _: _identity(scope.get(key.name.rpartition(".")[2]))
    parent = objects_to(holder)[-2]
    return lambda _: _identity(_member(parent, key))


def _length_of(box: list[Sized]) -> Callable[[FrameType], object]:
    def read(_: FrameType) -> object:
        if box and sys.getrefcount(box[0]) <= 2:  # the program has let go of it
            box.clear()
        return (len(box[0]),) if box else None

    return read


def _member(parent: Any, key: Any) -> object:
    if issubclass(type(parent), Tensor):
        return getattr(parent, key, None)
    if issubclass(type(parent), dict):
        return dict.get(parent, key)
    if issubclass(type(parent), (list, tuple)):
        return parent[key] if isinstance(key, int) and key < len(parent) else None
    fields = attributes(parent)
    return fields.get(key, fields.get("_buffers", {}).get(key))


def _identity(value: object) -> object:
    if value is None:
        return None
    return id(value), internals.version(value) if isinstance(value, Tensor) else None


def _forget_locals(frame: FrameType) -> None:
    """Tracing leaves a copy of the variables on the frame, which reading them clears."""
    variables_of(frame)
