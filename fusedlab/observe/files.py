"""Copy on write for files. A program sees its own checkpoints and logs, and the disk does not.

1. Python's file functions, `torch.save` and `sqlite3.connect` are replaced, under every name that a
   loaded module has for them. Each changed path gets a copy under one temporary folder.
2. A file that was already open takes no writes, and one that is left open goes on to the real path.
3. Another program could change any file, so starting one can be refused.

A C library that opens files by itself gets past this. `autofix/isolate.py` has the kernel stop it.
"""

import gc
import io
import os
import shutil
import sqlite3
import subprocess
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from functools import partial, wraps
from types import ModuleType
from typing import Any

from fusedlab.observe import internals
from fusedlab.observe.interrupts import interrupt_safe
from fusedlab.observe.objects import attributes
from fusedlab.observe.places import Owner, owner_of

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_is_inside: ContextVar[bool] = ContextVar("inside the overlay", default=False)
Function = Callable[..., Any]


class Overlay:
    """Paths under the `free` folders are really written. A folder's listing shows no new files.

    `applies` says whether the running code is the program's.
    """

    def __init__(
        self,
        root: str,
        free: list[str],
        may_start_programs: bool,
        applies: Callable[[], bool] = lambda: True,
    ) -> None:
        self._root, self._may_start_programs, self._applies = root, may_start_programs, applies
        self._free = tuple(os.path.realpath(folder) + os.sep for folder in (root, *free))
        self._removed: list[str] = []
        self._opened = weakref.WeakKeyDictionary[Any, str]()

    @interrupt_safe
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._reconnect_open_files)
            stack.callback(setattr, self, "_applies", lambda: False)  # for names bound meanwhile
            for file in _files_open_for_writing():
                stack.callback(self._mute(file))
            replacements = self._replacements()
            modules = [each for each in sys.modules.copy().values() if type(each) is ModuleType]
            for owner in (*modules, subprocess.Popen):
                for name, value in vars(owner).copy().items():
                    if id(value) in replacements:
                        stack.callback(setattr, owner, name, value)
                        setattr(owner, name, replacements[id(value)])
            yield

    def is_free(self, path: str) -> bool:
        """Whether the program may really change it. Users keep files in shared memory too."""
        whole = _whole(path) + os.sep
        is_device = whole.startswith("/dev/") and not whole.startswith("/dev/shm/")
        return is_device or whole.startswith(self._free)

    def _replacements(self) -> dict[int, Function]:
        """By the id of the original."""
        table: list[tuple[list[Function], Function]] = [
            ([open], self._open),
            ([os.open], self._open_descriptor),
            ([os.stat, os.lstat, os.listdir, os.scandir, os.access, os.readlink], self._read),
            (_in_os("mkdir chmod chown utime truncate mkfifo"), self._write),
            ([internals.checkpoint_writer()], self._overwrite),
            ([sqlite3.connect], self._open_database),
            ([os.remove, os.unlink, os.rmdir, shutil.rmtree], self._remove),
            ([os.rename, os.replace], self._move),
            ([os.symlink, os.link], self._link),
        ]
        found = {id(f): self._redirected(f, how) for functions, how in table for f in functions}
        if not self._may_start_programs:
            starters = [*_in_os("system execv execve forkpty"), subprocess.Popen.__init__]
            found |= {id(each): self._refused(each) for each in starters}
        return found

    def _redirected(self, original: Function, redirect: Function) -> Function:
        def replacement(*args: Any, **kwargs: Any) -> Any:
            for name in ("file", "path", "src", "database"):
                if name in kwargs and not args:
                    args = (kwargs.pop(name),)
            has_path = args and isinstance(args[0], (str, bytes, os.PathLike))
            is_direct = _is_inside.get() or kwargs.get("dir_fd") is not None
            if not has_path or is_direct or not self._applies():
                return original(*args, **kwargs)
            token = _is_inside.set(True)
            try:
                return redirect(original, os.fspath(args[0]), *args[1:], **kwargs)
            finally:
                _is_inside.reset(token)

        return wraps(original, updated=())(
            partial(replacement)
        )  # like a built-in, it binds no self

    def _refused(self, original: Function) -> Function:
        @wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
            plumbing = ("subprocess", "os", "asyncio", "fusedlab")
            caller = next(f for f in frames if _package_of(f.f_globals) not in plumbing)
            # PyTorch starts compilers, and Python asks the system about itself.
            if self._applies() and owner_of(caller.f_code.co_filename) is not Owner.PLUMBING:
                raise PermissionError(
                    "a trial run may not start a program, which could change files"
                )
            return original(*args, **kwargs)

        return replacement

    def _copy_path(self, path: Any) -> str:
        whole = _whole(path)
        return whole if self.is_free(path) else self._root + os.path.splitdrive(whole)[1]

    def _current(self, path: Any) -> Any:
        copy = self._copy_path(path)
        is_removed = (copy + os.sep).startswith(tuple(self._removed))
        is_changed = not self.is_free(path) and os.path.lexists(copy) and not os.path.isdir(path)
        return copy if is_removed or is_changed else path

    def _copied(self, path: Any, contents: bool = True) -> str:
        copy = self._copy_path(path)
        if not self.is_free(path):
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            if self._current(path) == path and os.path.isdir(path):
                os.makedirs(copy, exist_ok=True)
            elif self._current(path) == path and os.path.isfile(path):
                shutil.copyfile(path if contents else os.devnull, copy)
        return copy

    def _read(self, call: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        return call(self._current(path), *args, **kwargs)

    def _write(self, call: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        return call(self._copied(path), *args, **kwargs)

    def _overwrite(self, call: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        return call(self._copied(path, contents=False), *args, **kwargs)

    def _open(self, call: Function, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener"):  # which opens it with `os.open`
            _is_inside.set(False)
            return call(path, mode, *args, **kwargs)
        if not set(mode) & set("wax+"):
            return self._read(call, path, mode, *args, **kwargs)
        file = (self._overwrite if "w" in mode else self._write)(call, path, mode, *args, **kwargs)
        if not self.is_free(path):
            self._opened[file] = _whole(path)
        return file

    def _open_descriptor(
        self, call: Function, path: Any, flags: int, *args: Any, **kwargs: Any
    ) -> Any:
        return (self._write if flags & _WRITING else self._read)(call, path, flags, *args, **kwargs)

    def _open_database(self, call: Function, name: Any, *args: Any, **kwargs: Any) -> Any:
        path, mark, options = os.fsdecode(name), "", ""
        if is_uri := bool(kwargs.get("uri")) and path.startswith("file:"):
            path, mark, options = path.removeprefix("file:").partition("?")
        if path in ("", ":memory:") or "mode=memory" in options:
            return call(name, *args, **kwargs)
        self._copied(path + "-wal")  # the latest rows may still be in there
        return call("file:" * is_uri + self._copied(path) + mark + options, *args, **kwargs)

    def _remove(self, call: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        self._overwrite(call, path, *args, **kwargs)
        self._removed.append(self._copy_path(path) + os.sep)

    def _move(self, call: Function, path: Any, dst: Any, **kwargs: Any) -> None:
        self._copied(path)
        self._remove(call, path, self._copied(dst, contents=False), **kwargs)

    def _link(self, call: Function, path: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        """A copy, since a write through a link would reach the real file."""
        original = self._current(os.path.join(os.path.dirname(dst), path))
        if os.path.isfile(original):
            shutil.copyfile(original, self._copied(dst))

    def _mute(self, file: Any) -> Callable[[], None]:
        """Rule 2. Every layer of buffering ends in the raw file's `write`. Returns the undo."""
        raw = _raw(file)
        file.flush()
        position, write, truncate = raw.tell(), raw.write, raw.truncate
        was_used = False

        def write_nothing(data: Any) -> int:
            nonlocal was_used
            was_used |= self._applies()
            return memoryview(data).nbytes if self._applies() else write(data)

        def undo() -> None:
            with suppress(ValueError):  # it has been closed
                file.flush()
                if was_used:
                    file.seek(position)
            del raw.write, raw.truncate

        raw.write = write_nothing
        raw.truncate = lambda *size: 0 if self._applies() else truncate(*size)
        return undo

    def _reconnect_open_files(self) -> None:
        """A logger that the program set up must not lose what it writes later."""
        for file, path in list(self._opened.items()):
            if not file.closed:
                file.flush()
                _raw(file).write = partial(_write_to_real_path, weakref.proxy(_raw(file)), path)


def _write_to_real_path(raw: Any, path: str, data: Any) -> int:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with io.FileIO(path, raw.mode) as real:
        os.dup2(real.fileno(), raw.fileno())
    del raw.write
    return raw.write(data)


def _files_open_for_writing() -> list[Any]:
    """The outermost object for each, such as a text file and not its buffer."""
    layers = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)
    files = [each for each in gc.get_objects() if type(each) in layers]
    outermost = {}
    for file in sorted(files, key=lambda each: -layers.index(type(each))):
        with suppress(ValueError):  # it is closed, or detached from its buffer
            raw = _raw(file)
            is_named = type(raw) is io.FileIO and not isinstance(raw.name, int)
            is_ordinary = is_named and "write" not in attributes(raw) and os.path.isfile(raw.name)
            if is_ordinary and raw.writable():
                outermost[raw] = file
    return list(outermost.values())


def _raw(file: Any) -> Any:
    buffer = getattr(file, "buffer", file)
    return getattr(buffer, "raw", buffer)


def _in_os(names: str) -> list[Function]:
    """Those that this system has."""
    return [getattr(os, name) for name in names.split() if hasattr(os, name)]


def _package_of(names: dict[str, Any]) -> str:
    return names.get("__name__", "").partition(".")[0]


def _whole(path: Any) -> str:
    folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
    return os.path.join(os.path.realpath(folder), name)
