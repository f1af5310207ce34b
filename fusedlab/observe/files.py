"""Keep files as they were. Under an `Overlay` a program sees its own writes, and the disk does not.

1. Python's file functions, `torch.save` and `sqlite3.connect` are replaced, under every name that a
   loaded module has for them. Each changed path gets a copy under one temporary folder.
2. A file that was already open takes no writes, and one that is left open goes on to the real path.
3. Another program could change any file, so starting one can be refused.
4. A `Backup` lets the writes happen, and keeps what they replace. An overlay can start from there.

A C library that opens files by itself gets past this. `autofix/isolate.py` has the kernel stop it.
"""

import gc
import glob
import io
import os
import shutil
import sqlite3
import subprocess
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial, wraps
from itertools import chain, compress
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
    """Redirects a program's writes to copies under `root`, except those in the `free` folders.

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
    def installed(self, has_open_files: bool = True) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._reconnect_open_files)
            stack.callback(setattr, self, "_applies", lambda: False)  # for names bound meanwhile
            for file in files_open_for_writing() if has_open_files else ():
                stack.callback(self._mute(file))
            stack.enter_context(_replaced(self._replacements()))
            yield

    def start_from(self, backup: str, created: list[str]) -> None:
        """Show the files as they were before the `Backup` with this root and list (rule 4)."""
        if os.path.isdir(backup):
            shutil.copytree(backup, self._root, copy_function=os.link, dirs_exist_ok=True)
        self._removed += (self._copy_path(path) + os.sep for path in created)

    def is_free(self, path: str) -> bool:
        """Whether writes to the path go through. Not in /dev/shm, where users keep files too."""
        whole = _whole(path) + os.sep
        is_device = whole.startswith("/dev/") and not whole.startswith("/dev/shm/")
        return is_device or whole.startswith(self._free)

    def _replacements(self) -> dict[int, Function]:
        """The replacement for each file function, keyed by the id of the original."""
        table: list[tuple[list[Function], Function]] = [
            ([open], self._open),
            ([os.open], self._open_descriptor),
            ([os.stat, os.lstat, os.access, os.readlink], self._read),
            ([os.listdir], self._list),
            ([os.scandir], self._scan),
            (_in_os("mkdir chmod chown utime truncate mkfifo"), self._write),
            ([internals.checkpoint_writer()], self._overwrite),
            ([sqlite3.connect], self._open_database),
            ([os.remove, os.unlink, os.rmdir, shutil.rmtree], self._remove),
            ([os.rename, os.replace], self._move),
            ([os.symlink, os.link], self._link),
        ]
        found = _redirections(table, lambda: self._applies())
        if not self._may_start_programs:
            starters = _in_os("system execv execve forkpty")
            starters.append(subprocess.Popen.__init__)
            found |= {id(each): self._refused(each) for each in starters}
        return found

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
            elif os.path.isfile(copy) and os.stat(copy).st_nlink > 1:  # it is still the backup's
                os.replace(shutil.copyfile(copy if contents else os.devnull, copy + "~"), copy)
        return copy

    def _read(self, call: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        return call(self._current(path), *args, **kwargs)

    def _list(self, call: Function, path: Any) -> list[Any]:
        return [entry.name for entry in self._scan(os.scandir, path)]

    def _scan(self, call: Function, path: Any) -> Any:
        copy = self._copy_path(os.path.realpath(path))
        has_changes = os.path.isdir(copy) or any(each.startswith(copy) for each in self._removed)
        if self.is_free(path) or not has_changes or isinstance(path, bytes):
            return call(self._current(path))
        entries: dict[str, _Entry] = {}
        for folder in dict.fromkeys([self._current(path), *[copy] * os.path.isdir(copy)]):
            entries |= {each.name: _Entry(each, path) for each in call(folder)}
        is_there = (os.path.lexists(self._current(each.path)) for each in entries.values())
        return _Listing(list(compress(entries.values(), is_there)))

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
        """Copy the file in place of linking it, since a write through a link would reach it."""
        original = self._current(os.path.join(os.path.dirname(dst), path))
        if os.path.isfile(original):
            shutil.copyfile(original, self._copied(dst))

    def _mute(self, file: Any) -> Callable[[], None]:
        """Drop the writes to an open file (rule 2), and return a function that undoes this.

        Every layer of buffering ends in the raw file's `write`, so only that is replaced.
        """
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
        """Point files that are left open at their real paths, or a logger would lose its output."""
        for file, path in list(self._opened.items()):
            if not file.closed:
                file.flush()
                _raw(file).write = partial(_write_to_real_path, weakref.proxy(_raw(file)), path)


class _Entry:
    """An `os.DirEntry` under the path that the program knows."""

    def __init__(self, entry: os.DirEntry[str], folder: str) -> None:
        self._entry, self.path = entry, os.path.join(folder, entry.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> str:
        return self.path


class _Listing(chain):
    """What `os.scandir` returns."""

    def __enter__(self) -> "_Listing":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    close = __exit__


class Backup:
    """Lets writes happen, but copies each file under `root` before its first change (rule 4)."""

    def __init__(self, root: str) -> None:
        self.root, self.created = root, list[str]()
        self._seen: set[str] = set()

    @interrupt_safe
    def installed(self) -> Iterator[None]:
        process, is_over = os.getpid(), False
        changes = _in_os("mkdir truncate remove unlink rmdir rename replace symlink link")
        table: list[tuple[list[Function], Function]] = [
            ([open], self._open),
            ([os.open], self._open_descriptor),
            ([*changes, shutil.rmtree, internals.checkpoint_writer()], self._change),
            ([sqlite3.connect], self._open_database),
        ]
        with _replaced(_redirections(table, lambda: not is_over and os.getpid() == process)):
            try:
                yield
            finally:
                is_over = True

    def _open(self, call: Function, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode) & set("wax+"):
            self._keep(os.path.realpath(path))
        return call(path, mode, *args, **kwargs)

    def _open_descriptor(
        self, call: Function, path: Any, flags: int, *args: Any, **kwargs: Any
    ) -> Any:
        if flags & _WRITING and not os.path.isdir(path):
            self._keep(os.path.realpath(path))
        return call(path, flags, *args, **kwargs)

    def _open_database(self, call: Function, name: Any, *args: Any, **kwargs: Any) -> Any:
        path = os.fsdecode(name).removeprefix("file:").partition("?")[0]
        for each in [path, f"{path}-wal"] * (path not in ("", ":memory:")):
            self._keep(os.path.realpath(each))
        return call(name, *args, **kwargs)

    def _change(self, call: Function, *args: Any, **kwargs: Any) -> Any:
        paths = [each for each in args if isinstance(each, (str, bytes, os.PathLike))]
        for path in paths[1:] if call.__name__ in ("link", "symlink") else paths:
            if not (call.__name__ == "mkdir" and os.path.lexists(path)):
                self._keep(_whole(path))
        return call(*args, **kwargs)

    def _keep(self, path: Any) -> None:
        if (path := os.fsdecode(path)) in self._seen:
            return
        self._seen.add(path)
        if os.path.dirname(path) in self.created:
            return
        copy = self.root + os.path.splitdrive(path)[1]
        with suppress(OSError):  # the backup must not stop the program, nor fill its disk
            if not os.path.lexists(path):
                self.created += [path] * os.path.isdir(os.path.dirname(path))
            elif os.path.isfile(path):
                os.makedirs(os.path.dirname(copy), exist_ok=True)
                if os.path.getsize(path) < shutil.disk_usage(self.root).free / 2:
                    os.replace(shutil.copy2(path, copy + "~"), copy)
            elif os.path.isdir(path) and not os.path.islink(path):
                os.makedirs(copy, exist_ok=True)
                for name in os.listdir(path):
                    self._keep(os.path.join(path, name))


class _LikeABuiltin:
    """Wraps a function so that, like a builtin, it gets no `self` as a class's attribute."""

    def __init__(self, function: Function) -> None:
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def _redirections(
    table: list[tuple[list[Function], Function]], applies: Callable[[], bool]
) -> dict[int, Function]:
    """Build the table's replacements, keyed by the id of the original function.

    Each redirect is called with the original, and then the original's arguments.
    """

    def redirected(original: Function, redirect: Function) -> Function:
        def replacement(*args: Any, **kwargs: Any) -> Any:
            for name in ("file", "path", "src", "database"):
                if name in kwargs and not args:
                    args = (kwargs.pop(name),)
            args = args or (".",) * (original.__name__ in ("listdir", "scandir"))
            has_path = args and isinstance(args[0], (str, bytes, os.PathLike))
            is_direct = _is_inside.get() or kwargs.get("dir_fd") is not None
            if not has_path or is_direct or not applies():
                return original(*args, **kwargs)
            token = _is_inside.set(True)
            try:
                return redirect(original, os.fspath(args[0]), *args[1:], **kwargs)
            finally:
                _is_inside.reset(token)

        return wraps(original, updated=())(_LikeABuiltin(replacement))

    return {id(each): redirected(each, how) for functions, how in table for each in functions}


@contextmanager
def _replaced(replacements: dict[int, Function]) -> Iterator[None]:
    """Put the replacements under every name that the originals have (rule 1).

    From Python 3.13 on, a class in `glob` has names for some of them too.
    """
    original = open
    modules = [each for each in sys.modules.copy().values() if type(each) is ModuleType]
    classes = [each for each in vars(glob).values() if isinstance(each, type)]
    with ExitStack() as stack:
        for owner in (*modules, *classes, subprocess.Popen):
            for name, value in vars(owner).copy().items():
                is_static = type(value) is staticmethod
                if new := replacements.get(id(value.__func__ if is_static else value)):
                    stack.callback(setattr, owner, name, value)
                    setattr(owner, name, staticmethod(new) if is_static else new)
        # NumPy keeps `open` in a dict. A class's dict may not be changed behind its back.
        for table in gc.get_referrers(original):
            if type(table) is dict and "__module__" not in table and "__wrapped__" not in table:
                for key, value in table.copy().items():
                    if new := replacements.get(id(value)):
                        stack.callback(table.__setitem__, key, value)
                        table[key] = new
        yield


def _write_to_real_path(raw: Any, path: str, data: Any) -> int:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with io.FileIO(path, raw.mode) as real:
        os.dup2(real.fileno(), raw.fileno())
    del raw.write
    return raw.write(data)


def files_open_for_writing() -> list[Any]:
    """The files that are open for writing, each as its outermost object and not its buffer."""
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
    """The functions of `os` with these names, leaving out any that this system lacks."""
    return [getattr(os, name) for name in names.split() if hasattr(os, name)]


def _package_of(names: dict[str, Any]) -> str:
    return names.get("__name__", "").partition(".")[0]


def _whole(path: Any) -> str:
    """The absolute path, with links resolved in its folder but not in its last part."""
    folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
    return os.path.join(os.path.realpath(folder), name)
