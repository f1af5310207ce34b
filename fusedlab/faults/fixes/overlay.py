"""Copy on write for files. The program sees its own checkpoints and logs, and the disk does not."""

import builtins
import io
import os
import shutil
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps
from itertools import product
from types import ModuleType
from typing import Any

from fusedlab.observe import internals

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_is_inside: ContextVar[bool] = ContextVar("inside the overlay", default=False)


class Overlay:
    """Each changed path has a shadow under `root`. A listing of a real folder shows no shadows."""

    def __init__(self, root: str, free: list[str]) -> None:
        self._root = root
        self._free = tuple(folder + os.sep for folder in free)
        self._removed: list[str] = []

    def install(self) -> None:
        """For the rest of this process's life."""
        table: list[tuple[tuple[ModuleType, ...], list[str], Callable[..., Any]]] = [
            ((builtins, io), ["open"], self._open),
            ((os,), ["open"], self._open_descriptor),
            ((os,), ["stat", "lstat", "listdir", "scandir", "access", "readlink"], self._read),
            ((os,), ["mkdir", "chmod", "utime", "truncate"], self._write),
            ((os,), ["remove", "unlink", "rmdir"], self._remove),
            ((shutil,), ["rmtree"], self._remove),
            ((os,), ["rename", "replace"], self._move),
            ((os,), ["symlink", "link"], self._link),
        ]
        for owners, names, reroute in table:
            for owner, name in product(owners, names):
                setattr(owner, name, _rerouted(reroute, getattr(owner, name)))
        internals.wrap_checkpoint_writer(partial(_rerouted, self._overwrite))

    def is_free(self, path: str) -> bool:
        """Whether the program may really change it. Users keep files in shared memory too."""
        whole = _whole(path) + os.sep
        is_device = whole.startswith("/dev/") and not whole.startswith("/dev/shm/")
        return is_device or whole.startswith(self._free)

    def _shadow(self, path: str) -> str:
        return _whole(path) if self.is_free(path) else self._root + _whole(path)

    def _current(self, path: str) -> str:
        shadow = self._shadow(path)
        is_removed = (shadow + os.sep).startswith(tuple(self._removed))
        is_changed = os.path.lexists(shadow) and not os.path.isdir(path)
        return shadow if is_removed or is_changed else path

    def _copied(self, path: str, contents: bool = True) -> str:
        shadow = self._shadow(path)
        if shadow.startswith(self._root):
            os.makedirs(os.path.dirname(shadow), exist_ok=True)
            if self._current(path) == path and os.path.isdir(path):
                os.makedirs(shadow, exist_ok=True)
            elif self._current(path) == path and os.path.isfile(path):
                shutil.copyfile(path if contents else os.devnull, shadow)
        return shadow

    def _read(self, call: Callable[..., Any], path: str, *args: Any, **kwargs: Any) -> Any:
        return call(self._current(path), *args, **kwargs)

    def _write(self, call: Callable[..., Any], path: str, *args: Any, **kwargs: Any) -> Any:
        return call(self._copied(path), *args, **kwargs)

    def _overwrite(self, call: Callable[..., Any], path: str, *args: Any, **kwargs: Any) -> Any:
        return call(self._copied(path, contents=False), *args, **kwargs)

    def _open(self, call: Any, path: str, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        reroute = self._write if set(mode) & set("ax+") else self._read
        return (self._overwrite if "w" in mode else reroute)(call, path, mode, *args, **kwargs)

    def _open_descriptor(self, call: Any, path: str, flags: int, *args: Any, **kwargs: Any) -> Any:
        reroute = self._write if flags & WRITING else self._read
        return reroute(call, path, flags, *args, **kwargs)

    def _remove(self, call: Any, path: str, *args: Any, **kwargs: Any) -> None:
        self._overwrite(call, path, *args, **kwargs)
        self._removed.append(self._shadow(path) + os.sep)

    def _move(self, call: Any, path: str, target: Any, **kwargs: Any) -> None:
        self._copied(path)
        self._remove(call, path, self._copied(os.fsdecode(target), contents=False), **kwargs)

    def _link(self, call: Any, path: str, target: Any, *args: Any, **kwargs: Any) -> None:
        """A copy, since a write through a link would reach the real file."""
        original = self._current(os.path.join(os.path.dirname(target), path))
        if os.path.isfile(original):
            shutil.copyfile(original, self._copied(os.fsdecode(target)))


def _whole(path: str) -> str:
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(os.path.realpath(folder), name)


def _rerouted(reroute: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        for name in ("file", "path"):
            if name in kwargs and not args:
                args = (kwargs.pop(name),)
        has_path = args and isinstance(args[0], (str, os.PathLike))
        if not has_path or _is_inside.get() or kwargs.get("dir_fd") is not None:
            return original(*args, **kwargs)
        token = _is_inside.set(True)
        try:
            return reroute(original, os.fsdecode(args[0]), *args[1:], **kwargs)
        finally:
            _is_inside.reset(token)

    return wraps(original)(partial(stand_in))  # like a built-in, a partial binds no `self`
